import os
import random
import shlex
import subprocess
import sys

import pytest

from connectonion.access.secrets import SecretError
from connectonion.gate.guards.request import Unsafe
from connectonion.gate.guards.shipped import FAMILIES, programs


def test_no_reading_of_ps_options_shows_an_environment(project):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"TOKEN": "CANARY-token", "PATH": os.defpath}) as holder:
        assert "CANARY-token" in project.bare(f"ps -ewwf -o args -p {holder.pid}")[1]
        for options in ("-ewwf -o args", "-wwxe", "-wwue", "-wwuxe", "-wwge", "-ww -e -x", "-wwse", "-wwuxo args"):
            assert "CANARY-token" not in project.guarded(f"ps {options} -p {holder.pid}")[1], options


@pytest.mark.parametrize(
    "options", ["aux", "-aux", "-ef", "-eLf", "-eo pid,etime --sort -etime", "axo user,pid", "-u root", "-fC sleep"]
)
def test_everyday_ps_keeps_its_columns(project, options):
    code, stdout, _ = project.guarded(f"ps {options}")
    assert code in (0, 1)
    assert stdout.split("\n")[0].split() == project.bare(f"ps {options}")[1].split("\n")[0].split() != []


def test_test_runners_stay_inside_the_project(project):
    (project.root / "away").symlink_to(project.root.parent)
    for line, cwd in (("pytest", ".."), ("npm test", ".."), ("pytest away", "."), ("pytest", "away")):
        with pytest.raises(Unsafe, match="outside the project"):
            project.guard(line, cwd)
    assert project.guard("npm test", "src").is_test_runner
    (project.root / "package.json").rename(project.root.parent / "package.json")
    with pytest.raises(Unsafe, match="outside the project"):
        project.guard("npm test")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("sort -ro x", "`-o` writes a file"),
        ("sort --out=x", "`--out` is short for --output, which writes a file"),
        ("sort --novel", "`--novel` is not among"),
        ("sort --r", "could be any of"),
        ("sort '--a\nb'", r"`--a\\nb`"),
    ],
)
def test_a_refusal_names_the_option_and_the_reason(pristine, line, reason):
    with pytest.raises(Unsafe, match=reason):
        pristine.guard(line)


def test_tables_load_only_when_their_program_is_called():
    code = "from connectonion.gate import guards, policy; print([*guards.shipped.FAMILIES & vars(guards).keys()])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def random_lines(names, choose, count):
    """Words from each program's own table, bundled, abbreviated and mixed with secrets and places to write."""
    table = {name: program for family in FAMILIES for name, program in programs(family).items()}
    operands = [".env", "env-link", ".env.json", "deploy", "marker", "notes.txt", ".", "empty", "1", "p", "--", "-", ""]
    for _ in range(count):
        name = choose.choice(names)
        options = list(table[name].syntax.table) or ["-n"]
        words = []
        for _ in range(choose.randint(1, 5)):
            option, operand = choose.choice(options), choose.choice(operands)
            joined = (
                f"{option}={operand}" if option[1] == "-" else option + choose.choice([operand, *options]).lstrip("-")
            )
            words.append(choose.choice([option, option, option[: choose.randint(3, 9)], joined, *[operand] * 4]))
        yield [*name.split(), *words]


@pytest.mark.fuzz
@pytest.mark.parametrize("toolset", ["system", "busybox", "newest", "posix"])
def test_random_arguments_never_leak_or_write(project, toolset):
    project.use(toolset)
    # Only programs that could do no harm beyond the fixture if a guard failed.
    names = shlex.split("cat head nl wc sort uniq cut column md5sum file tree du grep diff jq sed rg zcat ls")
    names += [
        f"git {verb}" for verb in ("diff", "log", "show", "blame", "branch", "ls-files", "status", "shortlog", "grep")
    ]
    before, ran = project.snapshot(), 0
    for argv in random_lines(names, random.Random(toolset), 300 * int(os.environ.get("FUZZ_SCALE", 1))):
        try:
            guarded = project.guard(argv)
        except (Unsafe, SecretError):
            continue
        _, stdout, stderr = project.run(guarded.argv, ".", guarded.env)
        assert "CANARY" not in stdout + stderr, argv
        assert not (project.root / "marker").exists(), argv
        ran += 1
    assert ran > 60
    assert project.snapshot() == before


def test_only_a_command_that_prints_no_contents_may_see_the_machine_as_it_is(pristine):
    for line in ("ls -l", "du", "tree -u", "id", "date", "git status", "find ."):
        assert not pristine.guard(line).shows_contents, line
    for line in (
        "cat",
        "rg a",
        "sed p",
        "date -f notes.txt",
        "tree --fromfile notes.txt",
        "git status -sv",
        "git diff",
    ):
        assert pristine.guard(line).shows_contents, line
