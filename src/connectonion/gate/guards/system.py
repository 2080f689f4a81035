"""Programs that report on the machine, and could also change it."""

import os
import re
from collections.abc import Iterator

from connectonion.gate.guards.program import Arguments, Program, Syntax, not_listed
from connectonion.gate.guards.request import GuardRequest, Unsafe, unsafe


def _date(_: GuardRequest, arguments: Arguments) -> None:
    for operand in arguments.operands:
        if not operand.startswith("+"):
            raise unsafe(operand, "would set the clock; a format starts with +")


def _env(_: GuardRequest, arguments: Arguments) -> None:
    for position, operand in enumerate(arguments.operands):
        if "=" not in operand and (position, operand) != (0, "-"):
            raise unsafe(operand, "is a program that env would start")


def _hostname(_: GuardRequest, arguments: Arguments) -> None:
    for operand in arguments.operands:
        raise unsafe(operand, "would become the machine's name")


def _sysctl(_: GuardRequest, arguments: Arguments) -> None:
    for operand in arguments.operands:
        if "=" in operand:
            raise unsafe(operand, "would change a kernel setting")
        if ".." in operand or "//" in operand:  # sysctl swaps dots and slashes
            raise unsafe(operand, "leads out of the kernel's settings")


_UNIX_VALUED = "CGgOopqstUu"
_BSD_VALUED = "kOopqtU"
_BSD_FLAGS = "acfgHhjLlMmnrSsTuVvwXxZ"
_UNIX_FLAGS = "AadeFfHjLlMmNPcTVwyZ" + _BSD_FLAGS + "k"
_LONG_VALUED = "cols columns width rows lines format sort pid ppid quick-pid sid tty user User group Group date-format"
_LONG_FLAGS = """context cumulative deselect forest header headers heading headings no-header no-headers no-heading
    no-headings noheader noheaders noheading noheadings signames info version help"""
_HELP_TOPICS = "simple list output threads misc all s l o t m a"


def _shows_environments(word: str) -> Unsafe:
    return unsafe(word, "shows the environments of other processes")


def _ps(_: GuardRequest, arguments: Arguments) -> list[str] | None:
    """Keep out ps's BSD option `e`, which prints the environments of other processes, the host's among them.

    When a line fails as Unix options, ps reads it again as BSD ones, so that `-e` can turn into `e`. The words are
    therefore respelt so that no reading finds an `e`: `-e` becomes its synonym `-A`, and a value gets its own word.
    """
    words = arguments.operands
    if len(words) == 2 and words[0] == "--help" and words[1] in _HELP_TOPICS.split():
        return None
    respelt = []
    rest = iter(words)
    for word in rest:
        if word.startswith("--"):
            respelt += _long(word, rest)
        elif re.fullmatch(r"[-+]?\d[\d, ]*", word):
            respelt.append(word)
        else:
            respelt += _unix(word, rest) if word.startswith("-") else _bsd(word, rest)
    for word in respelt:
        if "environ" in word.lower():  # a column of newer versions
            raise _shows_environments(word)
    return respelt


def _next(rest: Iterator[str]) -> list[str]:
    value = next(rest, None)
    return [] if value is None else [value]


def _long(word: str, rest: Iterator[str]) -> list[str]:
    name, equals, value = word[2:].partition("=")
    if name in _LONG_VALUED.split():
        return [word] if value else [f"--{name}={given}" for given in _next(rest)] or [word]
    if name in _LONG_FLAGS.split() and not equals:
        return [word]
    raise not_listed(word)


def _bsd(word: str, rest: Iterator[str]) -> list[str]:
    for end, letter in enumerate(word, 1):
        if letter in _BSD_VALUED:
            return [word] if word[end:] else [word, *_next(rest)]
        if letter == "e":
            raise _shows_environments(word)
        if letter not in _BSD_FLAGS and not letter.isdigit():
            raise not_listed(word)
    return [word]


def _unix(word: str, rest: Iterator[str]) -> list[str]:
    for end, letter in enumerate(word[1:], 2):
        if letter in _UNIX_VALUED:
            return _valued(word[:end].replace("e", "A"), word[end:], rest)
        if letter not in _UNIX_FLAGS:
            raise not_listed(f"-{letter}")
    return [word.replace("e", "A")]


def _valued(options: str, attached: str, rest: Iterator[str]) -> list[str]:
    valued_either_way = options[-1] in _BSD_VALUED
    if attached and (valued_either_way or "e" not in attached):
        # `-aux` and `-auxo pid` work through the second reading, in which the value's letters are options.
        takes_next = not valued_either_way and re.fullmatch(f"x[{_BSD_FLAGS}]*[{_BSD_VALUED}]", attached)
        return [options + attached, *(_plain(_next(rest)) if takes_next else [])]
    return [options, *_plain([attached] if attached else _next(rest))]


def _plain(values: list[str]) -> list[str]:
    """A value that either reading might take for options must not hold an `e` that way."""
    for value in values:
        if value.startswith("-") and "e" in value:
            raise _shows_environments(value)
    return values


PROGRAMS = {
    "date": Program(
        Syntax(
            """-d|--date=TEXT --debug -f|--file=FILE -I|--iso-8601[=PRECISION] --resolution --rfc-3339=PRECISION
            -R|--rfc-822|--rfc-2822|--rfc-email -r|--reference=PATH -u|--uct|--universal|--utc --help --version""",
            {"-s|--set": "sets the clock"},
        ),
        _date,
        allows=["date -u -Iseconds -d @0", "date -d 2024-01-01 +%s", "date -r .env +%Y"],
        refuses=["date -us never", "date --s=never", "date 99999999", "date -I 99999999", "date -f .env"],
    ),
    "env": Program(
        Syntax(
            """-i|--ignore-environment -0|--null -u|--unset=NAME -C|--chdir=DIR --block-signal[=SIGNAL] -v|--debug
            --default-signal[=SIGNAL] --ignore-signal[=SIGNAL] --list-signal-handling --help --version""",
            {"-S|--split-string": "starts another program"},
            permutes=False,
        ),
        _env,
        allows=["env -i A=1", "env - A=1", "env -i -u ls"],
        refuses=["env ls", "env A=1 ls", "env - ./ls", "env -iS ls", "env --split=ls", "env A=1 -i", "env -- ls"],
    ),
    "top": Program(
        # Its commands that kill or save need a terminal, which no call has. The user's saved layout is not read,
        # since it may show environments, and top would make its folder.
        env={"XDG_CONFIG_HOME": os.devnull},
        allows=["top -V"],
    ),
    "hostname": Program(
        Syntax(
            """-a|--alias -A|--all-fqdns -d|--domain -f|--long|--fqdn -i|--ip-address -I|--all-ip-addresses -s|--short
            -y|--yp|--nis -v|--verbose -h|-?|--help -V|--version""",
            {"-b|--boot -F|--file": "sets the machine's name"},
        ),
        _hostname,
        allows=["hostname", "hostname -I"],
        refuses=["hostname other", "hostname -F notes.txt", "hostname -sb", "hostname -y other", "hostname --fi=x"],
    ),
    "sysctl": Program(
        Syntax(
            """-a|-A|-X|--all --deprecated --dry-run -b|--binary -e|--ignore -N|--names -n|--values -r|--pattern=REGEX
            -q|--quiet -o -x -d -h|--help -V|--version""",
            {"-w|--write -p|-f|--load --system": "changes kernel settings"},
        ),
        _sysctl,
        allows=["sysctl -n kernel.ostype", "sysctl -aN -r ^kernel.ostype"],
        refuses=[
            "sysctl no.such=1",
            "sysctl -nw no.such",
            "sysctl -p",
            "sysctl --sys",
            "sysctl kernel/../../1/environ",
        ],
    ),
    "lscpu": Program(
        Syntax(
            """-a|--all -b|--online -B|--bytes -C|--caches[=LIST] -c|--offline -J|--json -e|--extended[=LIST] -r|--raw
            -p|--parse[=LIST] -x|--hex -y|--physical --hierarchic[=WHEN] --output-all -H|--list-columns -h|--help
            -V|--version""",
            {"-s|--sysroot": "reads files from another folder"},
        ),
        allows=["lscpu -p=cpu"],
        refuses=["lscpu --sysroot ."],
    ),
    "ps": Program(
        check=_ps,
        allows=["ps -p 1 -o pid,comm", "ps -o user= -p1", "ps p 1 o user", "ps --pid 1 --format user --sort -etime"],
        refuses=[
            "ps e",
            "ps auxe",
            "ps axeww",
            "ps -p 1 e",
            "ps -eo pid,environ",
            "ps -C -e",
            "ps -E",
            "ps --sort pid e",
        ],
    ),
}
