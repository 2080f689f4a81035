import json
from pathlib import Path

import pytest

from connectonion.access.secrets import SecretError
from connectonion.gate.guards.request import Unsafe
from connectonion.gate.guards.shipped import FAMILIES, GUARDED_PATTERNS, OPERATOR_PATTERNS, SHIPPED_PATTERNS, programs

PROGRAMS = {name: program for family in FAMILIES for name, program in programs(family).items() if name != "npm list"}


@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if program.allows])
def test_allowed_examples_change_nothing_and_match_the_bare_program(project, name):
    before = project.snapshot()
    results = {line: project.guarded(line) for line in PROGRAMS[name].allows}
    assert project.snapshot() == before
    for line, (code, stdout, stderr) in results.items():
        assert "CANARY" not in stdout + stderr, line
        assert (code, stdout) == project.bare(line)[:2], line


@pytest.mark.parametrize("line", [line for program in PROGRAMS.values() for line in program.refuses])
def test_refused_examples(pristine, line):
    with pytest.raises((Unsafe, SecretError)):
        pristine.guard(line)


@pytest.mark.parametrize("pattern", sorted(GUARDED_PATTERNS - {"co *"}))
def test_every_pattern_has_a_guard_that_passes_its_plainest_use(pristine, pattern):
    words = pattern.removesuffix(" *")
    guarded = pristine.guard(words)
    assert guarded.argv[0] == words.split()[0]
    assert guarded.is_test_runner == (words in ("pytest", "npm test"))


def test_all_of_upstreams_list_is_guarded():
    vectors = json.loads((Path(__file__).parents[2] / "data" / "vectors.json").read_text())
    assert set(vectors["default_permissions"]["bash"]) | {*SHIPPED_PATTERNS, *OPERATOR_PATTERNS} == GUARDED_PATTERNS


def test_a_program_without_a_guard_is_refused(pristine):
    for line in ("touch marker", "git commit", "git -c a=b status", "npm install"):
        with pytest.raises(Unsafe):
            pristine.guard(line)
