import os
import random
from contextlib import suppress

import pytest

from connectonion.core.errors import UsageError
from connectonion.core.url import Url, checked_url


@pytest.mark.parametrize(
    ("text", "saved", "dialled"),
    [
        (" box:8000\n", "ws://box:8000", "ws://box:8000"),
        ("HTTPS://Box/", "https://Box/", "wss://box:443"),
        ("http://[::1]:81/co/ws", "http://[::1]:81/co/ws", "ws://[::1]:81/co/ws"),
        ("ws://box:", "ws://box:", "ws://box:80"),
        ("my_box/a?b=ws://c", "ws://my_box/a?b=ws://c", "ws://my_box:80/a?b=ws://c"),
        ("wss://bücher.example", "wss://bücher.example", "wss://xn--bcher-kva.example:443"),
    ],
)
def test_a_url_is_saved_as_typed_and_dialled_in_one_spelling(text, saved, dialled):
    assert (checked_url(text), str(Url.parse(text))) == (saved, dialled)


@pytest.mark.parametrize(
    "text", ["", "a b", "ftp://h", "ws://", "h:0", "h:65536", "h:x", "me@h", "h?q", "ws://[", "h/a\r\nb", "h/é", "::1"]
)
def test_what_cannot_be_dialled_is_refused(text):
    with pytest.raises(UsageError, match="is not a URL"):
        checked_url(text)


@pytest.mark.fuzz
def test_any_text_is_refused_or_gives_a_url_that_is_safe_in_a_request():
    rng, parts = random.Random(1), ["ws://", "https://", "h", "[::1]", "80", "é", "\ud800", "℀", *":/@?#[]%. \n\0"]
    for _ in range(5000 * int(os.environ.get("FUZZ_SCALE", 1))):
        with suppress(UsageError):
            url = Url.parse("".join(rng.choices(parts, k=rng.randint(1, 6))))
            assert all("!" <= character <= "~" for character in str(url))
            assert str(url) == str(Url.parse(str(url)))
