import pytest

from connectonion.core.text import parse_duration, parse_size, spell_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        (" 5M ", 300),
        ("2 h", 7200),
        ("1.5d", 129600),
        ("250ms", 0.25),
        (".5", 0.5),
        ("1e3", 1000),
    ]
    + [(text, None) for text in ("", "s", "-1", "inf", "nan", "5 minutes", "1,5", "1h30m", "1e999")],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4,096", 4096),
        ("64K", 65536),
        ("1MiB", 1 << 20),
        ("1MB", 10**6),
        ("1.1 kb", 1100),
        ("1x", None),
        ("1e30", None),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["45s", "90s", "5m", "36h", "7d", "0.5s"])
def test_a_duration_is_spelt_as_it_would_be_typed(text):
    assert spell_duration(parse_duration(text)) == text
