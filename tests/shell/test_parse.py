import os
import random
import sys

import pytest

from connectonion.shell.expand import Budget, Expander
from connectonion.shell.parse import parse
from connectonion.shell.tree import Command, Line, Redirection, Step, TooBig, Unsupported

SCALE = int(os.environ.get("FUZZ_SCALE", 1))


def test_the_tree():
    a, b, c, d = (Command((name,)) for name in "abcd")
    assert parse("a|b &&\n c # x; y\n\n d;") == Line((Step(";", (a, b)), Step("&&", (c,)), Step(";", (d,))))
    assert parse("a||b") == Line((Step(";", (a,)), Step("||", (b,))))
    assert parse("a;#b") == parse("a")
    assert parse(" # only a comment\n") == Line(())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a 2>&1 >/dev/null", [(2, 1), (1, None)]),
        ("a &>'/dev/null'", [(1, None), (2, 1)]),
        ("a >&/dev/null", [(1, None), (2, 1)]),
        ("a >&2 2>> /dev/null", [(1, 2), (2, None)]),
        ("a 2\\\n>/dev/null", [(2, None)]),
        ("<file a 0</dev/null", [(0, "file"), (0, None)]),
        ("a |& b", [(2, 1)]),
    ],
)
def test_redirects(text, expected):
    assert parse(text).steps[0].pipeline[0] == Command(("a",), (), tuple(Redirection(*pair) for pair in expected))


def test_a_quoted_number_is_an_argument_not_a_descriptor():
    assert parse("a '2'>/dev/null").steps[0].pipeline[0] == Command(("a", "2"), (), (Redirection(1, None),))


REFUSED = {
    "command substitution": ["a $(b)", 'a "$(b)"', "a `b`", 'a "`b`"', "a < $(b)", "a $\\\n(b)"],
    "arithmetic": ["a $((1+2))", "a $[1]"],
    "parameter expansion": ["a ${V:-x}", "a ${#V}", "a ${V", "a ${1}"],
    "$?": ["a $?", 'a "$?"'],
    "special parameter": ["a $$", "a $1", 'a "$@"', "a $#"],
    "shell variable": ["a $RANDOM", "a ${PPID}", "a $BASH_VERSION", "a$IFS"],
    "lone `$`": ["a $V$"],
    "process substitution": ["a <(b)", "a >(b)", "a < <(b)"],
    "here-document": ["a <<EOF\nx\nEOF", "a <<-'EOF'"],
    "here-string": ["a <<< x"],
    "background": ["a &", "a & b", "a&\\\n&b"],
    "subshell": ["(a)", "f() { a; }", "a )", "a @(b)"],
    "brace expansion": ["a {b,c}", "a {1..3}", "a x{,}", "a {b},c}", "a {{b,c}", "{a,b}"],
    "~user": ["a ~root", "a ~+", "a x=~root"],
    "loop": ["for a in b; do c; done", "while a; do b; done"],
    "conditional": ["if a; then b; fi", "i\\\nf a", "[[ a ]]"],
    "group in braces": ["{ a; }"],
    "leading `!`": ["! a", "a && ! b"],
    "`time`": ["time a"],
    "shell builtin": ["export A=1", "source x", ". x", "eval a"],
    "prefix `PATH=`": ["PATH=. a", "PATH=.; a", "LANG=C PATH=. a", ">/dev/null PATH=. a"],
    "prefix `LANG+=`": ["LANG+=x a"],
    "on its own": ["LANG=C", "TZ=UTC; a"],
    "array": ["a[1]=b c"],
    "the redirect": [
        *["a > f", "a>>f", "a 2>f", "a >| f", "a <> f", "a &>f", "a >&f", "a 3>&1", "a >&-", "a <&1", "a >$V"],
        *["a {fd}>/dev/null", "a >/dev/null/../x", "a >/dev/nul?", "a 1<f", "a 2>&/dev/null"],
    ],
    "never closed": ["a 'b", 'a "b', "a $'b\\'"],
    "is missing": ["a &&", "| a", "a ;; b", "; a", "a | | b", "a <", "a > #b"],
    "backslash": ["a \\"],
    "NUL": ["a \0"],
    "not a character": ["a \ud800"],
}


@pytest.mark.parametrize(
    ("name", "text"), [(name, text) for name, texts in REFUSED.items() for text in texts], ids=ascii
)
def test_the_rest_is_refused_by_name(name, text):
    with pytest.raises(Unsupported) as refusal:
        parse(text)
    assert name in str(refusal.value)


def test_subcommands_are_counted():
    assert len(parse("a;a|a", 3).steps) == 2
    with pytest.raises(TooBig, match="subcommands"):
        parse("a;a|a&&a", 3)


@pytest.mark.fuzz
def test_any_text_gives_a_tree_or_a_refusal(tmp_path):
    rng = random.Random(5)
    pieces = [*"ab12 \t\n\r|&;<>(){}[]*?~$#!=,.-'\"\\`\0é\udcff\ud800", "$'", "${", "LANG=", "/dev/null", "\\x", "\\c"]
    trees = 0
    for _ in range(20_000 * SCALE):
        try:
            line = parse("".join(rng.choices(pieces, k=rng.randrange(12))))
        except Unsupported:
            continue
        trees += 1
        for command in (command for step in line.steps for command in step.pipeline):
            assert "\0" not in "".join(Expander({}, str(tmp_path), Budget()).arguments(command.words))
    assert trees > 1000


def calls_made_by(text):
    count = 0

    def counter(*_):
        nonlocal count
        count += 1

    sys.setprofile(counter)
    try:
        parse(text, len(text))
    except Unsupported:
        pass
    finally:
        sys.setprofile(None)
    return count


REPEATS = [
    "a",
    "a ",
    "a;",
    "{",
    "{a}",
    "[",
    "'a'",
    '"\\""',
    "\\\n",
    "$V",
    "$",
    "$'\\x41'",
    "~",
    "x=~:",
    "2>&1 ",
    "\n#",
    "=",
]


@pytest.mark.fuzz
@pytest.mark.parametrize("unit", REPEATS, ids=ascii)
def test_work_is_linear(unit):
    assert calls_made_by("a " + unit * 3000) < 11 * calls_made_by("a " + unit * 300)


@pytest.mark.fuzz
@pytest.mark.parametrize("unit", ["a", "{", "]", "1", "\\\n", " "], ids=ascii)
@pytest.mark.parametrize("start", ["a ", 'a "', "a $V", "a {b[", "a b["])
def test_no_regular_expression_is_quadratic(start, unit):
    """Counting calls cannot see inside one. At this length a quadratic one would outlast the suite's timeout."""
    text = start + unit * 300_000 + ">"
    with pytest.raises(Unsupported):
        parse(text)
