"""The readers of times, sizes and private keys, on random text."""

import os
import random

import pytest

from connectonion import UsageError, address
from connectonion.core.text import parse_duration, parse_size, spell_duration

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))


def test_any_text_is_no_quantity_or_a_finite_one():
    rng, pieces, read = random.Random(1), [*"0159.,_-+e smhdkM٣²", "000", "e308", "inf", "nan", "iB"], 0
    for _ in range(5000 * SCALE):
        text = "".join(rng.choices(pieces, k=rng.randrange(6)))
        for quantity in (parse_duration(text), parse_size(text)):
            assert quantity is None or 0 <= quantity < 1 << 63, text
            read += quantity is not None
    assert read > 300


def test_a_time_reads_back_as_itself():
    rng = random.Random(2)
    for _ in range(1000 * SCALE):
        seconds = rng.randrange(1000) * rng.choice([0.25, 1, 60, 3600, 86400])
        assert parse_duration(spell_duration(seconds)) == seconds


def test_a_damaged_key_is_refused_without_being_shown():
    rng = random.Random(3)
    for _ in range(300 * SCALE):
        keys = address.from_seed(rng.randbytes(32))
        text = address.to_text(keys)
        assert address.from_text(f" {text}\n", "CO_KEY")["address"] == keys["address"]
        at = rng.randrange(1, len(text))
        with pytest.raises(UsageError) as refusal:
            address.from_text(text[:at] + rng.choice(["", "g", "00", "٣", "\0"]) + text[at + 1 :], "CO_KEY")
        assert text[10:18] not in str(refusal.value) and text[-8:] not in str(refusal.value)
