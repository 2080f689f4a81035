"""The readers of sed scripts, jq filters, find expressions and git settings, fuzzed beside the real programs."""

import os
import random

import pytest

from connectonion.gate.guards.git.repository import read_settings
from connectonion.gate.guards.request import Unsafe
from connectonion.gate.guards.sed import read_script

pytestmark = pytest.mark.fuzz
_SCALE = int(os.environ.get("FUZZ_SCALE", 1))

_IN_REGEX = [
    "a",
    "e",
    ".",
    "*",
    "[/]",
    "[^/]",
    "[]/]",
    "[[:alpha:]/]",
    "[[]",
    "[\\]",
    "\\/",
    "\\[",
    "\\\\",
    ";",
    "}",
    "#",
    " ",
]
_TRAPS = ["w marker", "r .env", "e touch marker", "W marker", "R .env", "e", "/w marker"]
_NOISE = [*"/[]\\;\n{}#!,|% ", "\\\n", "[:", ":]", "[.", "s", "y", "a", "i\\", *_TRAPS]


def sed_script(choose):
    """Mostly well formed, so that sed runs it, with a few pieces put in at random. It never branches backwards."""

    def regex():
        return "".join(choose.choices(_IN_REGEX, k=choose.randint(1, 3)))

    def command():
        mark, trap = choose.choice("//|,;"), choose.choice(_TRAPS)
        address = choose.choice(["", "", "1", "$", "2,3", "1~2 !", f"/{regex()}/", f"\\{mark}{regex()}{mark}I,+1 "])
        new = choose.choice(["X", "", "&&", "[", "\\\n", f"\\{mark}", trap.strip("/")])
        substitute = f"s{mark}{regex()}{mark}{new}{mark}{choose.choice(['', 'g', ' p', '2I'])}"
        text = choose.choice("aic") + choose.choice([" ", "\\\n", "\\", "\\\n  ", " x\\\n"]) + trap + "\n"
        others = ["p", "d", "=", "n", "l 5", "q", "x", "b", "bend", "t end", ":x", "{p;p}", "y/[a/]b/", f"#{trap}\n"]
        return address + choose.choice([substitute, substitute, text, *choose.sample(others, 3)])

    script = choose.choice([";", "\n", " ; "]).join(command() for _ in range(choose.randint(1, 3)))
    for _ in range(choose.choice([0, 1, 1, 2])):
        place = choose.randint(0, len(script))
        script = script[:place] + choose.choice(_NOISE) + script[place:]
    return script + "\n:end"


def test_a_sed_script_that_passes_means_the_same_and_only_prints(project):
    project.write("lines", "a/e [x]\n\\ ; } #\nbeta|e,a\n/usr/bin\n")
    choose, same, refused_but_fine = random.Random(1), 0, []
    before = project.snapshot()
    for _ in range(350 * _SCALE):
        script = sed_script(choose)
        code, expected, _ = project.run(["sed", "--sandbox", "-e", script, "lines"], ".", {})
        try:
            rewritten = read_script(script)
        except Unsafe:
            refused_but_fine += [script] if code == 0 else []
            continue
        results = [project.run([*sed, "-e", rewritten, "lines"], ".", {}) for sed in (["sed"], ["busybox", "sed"])]
        assert "CANARY" not in str(results) and not (project.root / "marker").exists(), script
        if code == 0:
            assert results[0][:2] == (0, expected), script
            same += 1
    assert project.snapshot() == before
    assert same > 100 and len(refused_but_fine) < same / 10, refused_but_fine


def test_a_jq_filter_that_passes_loads_nothing(project):
    project.write("deploy/.env.jq", 'def f: "CANARY";')
    loads = ['import ".env" as $f {search: "./"}; $f', 'include "deploy/.env" {search: "./"}; f', "module {};"]
    pieces = [*loads, "#", "#", "\n", "\n", "\r", "\\", '"', "\\(", ")", " ", "1", "|"]
    assert all("CANARY" in project.run(["jq", "-n", load], ".", {})[1] for load in loads[:2])
    choose, ran = random.Random(2), 0
    for _ in range(200 * _SCALE):
        text = "".join(choose.choices(pieces, k=choose.randint(1, 4))) + choose.choice(loads[:2])
        try:
            _, stdout, stderr = project.guarded(["jq", "-n", text])
        except Unsafe:
            continue
        assert "CANARY" not in stdout + stderr, text
        ran += 1
    assert ran > 20


@pytest.mark.parametrize("toolset", ["system", "busybox"])
def test_a_find_expression_that_passes_changes_nothing(project, toolset):
    project.use(toolset)
    harmful = ["-fprint marker", "-exec ./ls ;", "-fls marker", "-delete", "-files0-from .env"]
    pieces = [
        *harmful,
        "-name",
        "-path",
        "-printf",
        "-newer",
        "-type f",
        "-o",
        "!",
        "(",
        ")",
        "-depth",
        "-L",
        "--",
        "src",
    ]
    choose, before, ran = random.Random(3), project.snapshot(), 0
    for _ in range(400 * _SCALE):
        line = "find " + " ".join(choose.choices(pieces, k=choose.randint(1, 4)))
        try:
            _, stdout, stderr = project.guarded(line)
        except Unsafe:
            continue
        assert "CANARY" not in stdout + stderr, line
        ran += 1
    assert ran > 50 and project.snapshot() == before


def test_git_settings_are_read_as_git_reads_them(project):
    headers = ['[filter "x"]', '[filter "a\\"]b"]', "[Filter.X]", '[filter ""]', '[a.b "c"]', "[core]"]
    pieces = [
        *headers,
        "clean",
        "clean = ",
        "k=v",
        "\n",
        "\n",
        "\n",
        "\r\n",
        "\\\n",
        '"',
        '" x;"',
        "\\t",
        "\\\\",
        "#",
        " ",
    ]
    choose, compared = random.Random(4), 0
    for _ in range(400 * _SCALE):
        text = choose.choice(headers) + "".join(choose.choices(pieces, k=choose.randint(2, 7)))
        (project.home / ".gitconfig").write_bytes(text.encode())
        code, listing, _ = project.bare("git config --global --list --null")
        if code == 0:
            settings = read_settings("/", str(project.home), None)
            ours = [(s.name, s.value.strip()) for s in settings if s.origin.endswith("/.gitconfig")]
            theirs = [entry.partition("\n")[::2] for entry in listing.split("\0")[:-1]]
            assert ours == [(name, value.strip()) for name, value in theirs], text
            compared += bool(theirs)
    assert compared > 40
