"""Programs that report on the machine, and could also change it."""

import os

from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.guards.options import Arguments, Syntax
from connectonion.gate.guards.program import Program


def _date(_: Request, arguments: Arguments) -> None:
    for operand in arguments.operands:
        if not operand.startswith("+"):
            raise unsafe(operand, "would set the clock; a format starts with +")


def _env(_: Request, arguments: Arguments) -> None:
    for position, operand in enumerate(arguments.operands):
        if "=" not in operand and (position, operand) != (0, "-"):
            raise unsafe(operand, "is a program that env would start")


def _hostname(_: Request, arguments: Arguments) -> None:
    for operand in arguments.operands:
        raise unsafe(operand, "would become the machine's name")


def _sysctl(_: Request, arguments: Arguments) -> None:
    for operand in arguments.operands:
        if "=" in operand:
            raise unsafe(operand, "would change a kernel setting")
        if ".." in operand or "//" in operand:  # sysctl swaps dots and slashes
            raise unsafe(operand, "leads out of the kernel's settings")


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
}
