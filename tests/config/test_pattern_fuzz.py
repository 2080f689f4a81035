"""Random patterns: how they are read, and what they then match."""

import os
import random
import shlex

import pytest

from connectonion.config.pattern import NeverMatches, parse_pattern
from support.gates import Project

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))


def words(rng, letters, most=3):
    return ["".join(rng.choices(letters, k=rng.randint(1, 3))) for _ in range(rng.randint(1, most))]


@pytest.mark.parametrize("deny", [False, True])
def test_any_text_is_refused_or_reads_back_as_the_same_pattern(deny):
    rng, pieces, read = random.Random(1), [*"ab *:'\"\\|>$~[=()!é\n\t", " *", ":*", "git ", "~/", "Bash("], 0
    for _ in range(3000 * SCALE):
        text = rng.choice(["Bash({})", "bash ({})", "{}"]).format("".join(rng.choices(pieces, k=rng.randrange(8))))
        try:
            pattern = parse_pattern(text, deny=deny)
        except NeverMatches:
            continue
        assert parse_pattern(str(pattern), deny=deny) == pattern, text
        read += 1
    assert read > 300


def test_an_allow_entry_matches_its_own_words_and_no_others(tmp_path):
    rng, project = random.Random(2), Project(tmp_path)
    for _ in range(60 * SCALE):
        listed, more = ["printf", *words(rng, "ab *?[:'\"\\$|é")], rng.random() < 0.5
        project.configure([f"Bash({shlex.join(listed)}{' *' if more else ''})"], defaults=False)
        project.restart()
        assert project.allows(shlex.join(listed)), listed
        assert project.allows(shlex.join([*listed, "x"])) == more, listed
        for other in (listed[:-1], [*listed[:-1], listed[-1] + "x"], [*listed[:-1], "x"]):
            assert not project.allows(shlex.join(other)), (listed, other)


def test_a_star_in_a_deny_entry_matches_any_text(tmp_path):
    rng, project = random.Random(3), Project(tmp_path)
    for _ in range(60 * SCALE):
        denied = [*words(rng, "ab-.[?*"), "end"]
        project.configure({"allow": ["Bash(printf *)"], "deny": [f"Bash(printf {' '.join(denied)})"]}, defaults=False)
        project.restart()
        for _ in range(5):
            filled = [word.replace("*", rng.choice(["", "x", "x y", "\n", "*", "é/["])) for word in denied]
            assert not project.allows(shlex.join(["printf", *filled])), (denied, filled)
            assert project.allows(shlex.join(["printf", *filled[:-1], "other"])), (denied, filled)
            if "?" in "".join(denied):  # it is only text
                assert project.allows(shlex.join(["printf", *filled]).replace("?", "z")), (denied, filled)
