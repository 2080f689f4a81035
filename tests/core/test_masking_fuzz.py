"""Masking, on random lines."""

import os
import random
import re

import pytest

from connectonion.core.masking import MASK, mask, mask_words

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
FORMS = [
    *("--password={}", "--db-password {}", "--api-key '{}'", "PGPASSWORD={}", 'GITHUB_TOKEN="{}"', "-Dapp.secret={}"),
    *("https://me:{}@git.test/a", "redis://:{}@db:6379/0", "-H 'Authorization: Bearer {}'", """'{{"token": "{}"}}'"""),
]
HARMLESS = ["ls", "-l", "--password-file=a.txt", "--no-auth", "ssh://git@host/a", "http://db:80/a@b", "&&", "|", "é"]
SYNTAX = [*" \n\t;&|<>()`$'\"\\=:@{}*", "$(", "://", "TOKEN=", "--password ", "token: ", "Bearer ", "reboot", "a"]


def secret(rng):
    return "x" + "".join(rng.choices("aZ09_-+.%!~/=é", k=rng.randint(1, 40)))


@pytest.mark.parametrize("plain_words_only", [False, True])
def test_each_secret_is_masked_and_all_else_is_kept(plain_words_only):
    rng = random.Random(1)
    for _ in range(1000 * SCALE):
        forms = rng.choices(FORMS + HARMLESS, k=rng.randint(1, 6))
        line = " ".join(form.format(secret(rng)) for form in forms)
        expected = " ".join(map(masked_form, forms))
        if not plain_words_only:  # a listing masks up to the next blank, so a header's closing quote goes too
            expected = expected.replace(f"Bearer {MASK}'", f"Bearer {MASK}")
        assert mask(line, plain_words_only=plain_words_only) == expected, line


def masked_form(form):
    return re.sub(r"://\w*:\{\}@", "://{}@", form).format(MASK)


def test_a_record_keeps_all_of_the_shells_syntax():
    rng, masked = random.Random(2), 0
    for _ in range(5000 * SCALE):
        line = "".join(rng.choices(SYNTAX, k=rng.randint(2, 9)))
        record = mask(line, plain_words_only=True)
        assert re.findall(r"""[\s;&|<>()`$'"\\{}]""", record) == re.findall(r"""[\s;&|<>()`$'"\\{}]""", line), line
        masked += record != line
    assert masked > 100


def test_an_argument_is_masked_whatever_it_holds():
    rng = random.Random(3)
    for _ in range(1000 * SCALE):
        value = "x" + "".join(rng.choices(SYNTAX, k=rng.randrange(6)))
        words = ["app", "--token", value, f"DB_PASSWORD={value}", "-v"]
        assert mask_words(words) == ["app", "--token", MASK, f"DB_PASSWORD={MASK}", "-v"]
