"""The same text goes to real bash and to our parser, and must come out the same."""

import os
import random
import subprocess

import pytest

from connectonion.shell.builtins import change_dir, echo
from connectonion.shell.expand import Budget, Expander
from connectonion.shell.parse import parse
from connectonion.shell.quote import join
from connectonion.shell.tree import Unsupported
from support import lines

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
SHOW = "show() { for word; do printf '%s\\0' \"$word\"; done; printf 'END-OF-ONE\\0'; }\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "top" / "project").mkdir(parents=True)
    return lines.make_folder(tmp_path / "top" / "project")


def bash(script, cwd, env):
    return subprocess.run(["bash"], input=os.fsencode(script), cwd=cwd, env=env, capture_output=True).stdout


def assert_same_arguments(texts, cwd, env):
    printed = bash(SHOW + "".join(f"show {text}\n" for text in texts), cwd, env).split(b"END-OF-ONE\0")[:-1]
    for text, expected in zip(texts, printed, strict=True):
        [step] = parse(f"show {text}").steps
        ours = Expander(env, cwd, Budget()).arguments(step.pipeline[0].words)
        assert [os.fsencode(word) for word in ours[1:]] == expected.split(b"\0")[:-1], text


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_awkward_words(folder, locale):
    cwd, env = folder
    texts = [
        r"""'it'\''s' "a"\b "a\\b \n c" d\\e '' "" "5$" $ {} a!b HEAD@{1}..HEAD@{2} %{a},%{b} issue#7""",
        r"""$'\t' $'a\0b'c $'\xc3\xa9' $'\x{41}' $'\c?' $'\777' $"a $USER" $'\x'""",
        '$HO\\\nME $\\\nHOME "$\\\nHOME" ~\\\n/x a\\\nb $UNSET "$UNSET" $USER"" x${USER}y ""$UNSET $LOGNAME',
        "~ ~/ ~/* '~' \\~ a~ x=~ x=~/a:~/b --x=~ x+=~ 'x'=~ x=a=~",
        "? ?? .* */ */. l* l*/ lost* */../a [[:alpha:]] [[:nothing:]] [a [] [!] [[.a.]] *' '* \\*  a\\* '[a]'* é*",
    ]
    assert_same_arguments(texts, cwd, {**env, "LC_ALL": locale})


@pytest.mark.fuzz
def test_generated_words_expand_as_in_bash(folder):
    rng = random.Random(1)
    assert_same_arguments([lines.words(rng) for _ in range(3000 * SCALE)], *folder)


@pytest.mark.fuzz
def test_whatever_is_accepted_means_what_it_means_to_bash(folder):
    rng = random.Random(2)
    pieces = [*"ab1d.,=:{}[]!^*?~$#'\"\\ -", "..", "d/", "$USER", "${UNSET}", "\\\n", "$'", "x=", "[:alpha:]"]
    texts = []
    while len(texts) < 4000 * SCALE:
        text = "".join(rng.choices(pieces, k=rng.randrange(1, 9)))
        if "-[:" in text:
            continue  # POSIX leaves a range that ends in a class undefined, and bash reads it in two ways at once
        try:
            if len(parse(f"show {text}").steps) == 1 and not text.endswith("\n"):
                texts.append(text)
        except Unsupported:
            continue
    assert_same_arguments(texts, *folder)


@pytest.mark.fuzz
def test_generated_lines_parse():
    rng = random.Random(3)
    for _ in range(1000 * SCALE):
        assert parse(lines.line(rng)).steps


@pytest.mark.fuzz
def test_echo(folder):
    rng = random.Random(4)
    pieces = [*"ab018 -neEcxuU\\\\\\'\"", "\\0", "\\x4", "\\u00e9", "\\U1F600", "\\ud800", "\\U7fffffff", "é", "\udcff"]
    options = [[], ["-e"], ["-e"], ["-n"], ["-ne"], ["-eE"], ["-E", "-e"], ["--"], ["-"], ["-ex"]]
    cases = [
        rng.choice(options) + ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(rng.randrange(3))]
        for _ in range(2000 * SCALE)
    ]
    printed = bash("".join(f"echo {join(args)}; printf END-OF-ONE\n" for args in cases), *folder)
    for args, expected in zip(cases, printed.split(b"END-OF-ONE")[:-1], strict=True):
        assert echo(args) == expected, args


@pytest.mark.parametrize(
    "args",
    [
        *[[], [""], ["."], [".."], ["d"], ["d//e/"], ["link"], ["link/.."], ["link/../b.txt"], ["link/../e"], ["/"]],
        *[["-P", "link"], ["-PL", "link"], ["--", "d"], ["missing"], ["missing/.."], ["a"], ["a/.."], ["lost"]],
        *[["d", "d"], ["-x", "d"], ["x" * 5000]],
    ],
    ids=lambda args: " ".join(args)[:20],
)
def test_cd(folder, args):
    cwd, env = folder
    try:
        ours = change_dir(args, cwd, env["HOME"])
    except OSError:
        ours = "failed"
    assert ours == bash(f"cd {join(args)} && pwd || echo failed", cwd, env).decode().removesuffix("\n")
