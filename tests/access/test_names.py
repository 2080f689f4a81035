"""The quick tests of names must agree with the plain rules."""

import fnmatch
import random
import re

import pytest

from connectonion.access import known, names

GLOBS = (".co", *known.NAMES, *known.FILE_NAMES, *known.KEY_NAMES, *known.UNLESS_TRACKED, *known.IN_FOLDER, "*.git")
ODD = ["", "", "a", ".", "#", "_", "-", "\n", "é", "\u212a", "\u017f", "\u0130", "\u0131", "\udc80", "env", "key", "id"]
LOOKALIKES = {"k": "\u212a", "s": "\u017f", "i": "\u0131\u0130"}  # the letters that `re` folds to these


def near_miss(rng):
    """A name made from some glob, often with a backup's ending, in another case, or with a small change."""
    glob = (
        rng.choice(["", "", ".", "#"])
        + rng.choice(GLOBS)
        + "".join(rng.choices(known.BACKUP_ENDINGS, k=rng.randrange(3)))
    )
    name = re.sub(r"\*|\[(.+?)\]", lambda found: rng.choice(found[1] or ODD), glob)
    letters = [rng.choice([c] * 20 + [c.upper()] * 3 + list(LOOKALIKES.get(c, ""))) for c in name]
    if rng.random() < 0.4:
        at = rng.randrange(len(letters))
        letters[at : at + rng.randrange(2)] = rng.choice(ODD)
    return "".join(letters)


@pytest.mark.parametrize(
    ("quick", "globs"),
    [
        (names.is_suspect, GLOBS),
        (names.is_secret_name, known.NAMES),
        (names.is_secret_file_name, known.FILE_NAMES),
        (names.is_key_name, known.KEY_NAMES),
        (names.is_secret_unless_tracked, known.UNLESS_TRACKED),
    ],
)
def test_a_quick_test_agrees_with_the_plain_rule(quick, globs):
    choices = ("|".join(fnmatch.translate(glob)[:-2] for glob in each) for each in (globs, known.BACKUP_ENDINGS))
    plain, rng = re.compile("[.#]?(?:{})(?:{})*".format(*choices), re.IGNORECASE).fullmatch, random.Random(1)
    verdicts = {name: bool(plain(name)) for name in (near_miss(rng) for _ in range(4000))}
    assert {name: quick(name) for name in verdicts} == verdicts
    assert 100 < sum(verdicts.values()) < len(verdicts) - 100
