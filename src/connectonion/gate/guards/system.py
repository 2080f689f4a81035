"""Programs that report on the machine. The options with which they would change it are refused."""

from dataclasses import replace

from connectonion.gate.guards.program import Program, takes_no_operand
from connectonion.gate.guards.request import GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments, Syntax


def _date(request: GuardRequest, arguments: Arguments) -> None:
    for position, operand in enumerate(arguments.operands):
        if position or not operand.startswith("+"):
            raise unsafe(operand, "would set the clock; give one format, which starts with +")
    request.describes(*arguments.values("--reference"))


def _env(_: GuardRequest, arguments: Arguments) -> None:
    for operand in arguments.operands:
        if "=" not in operand:
            raise unsafe(operand, "is a program that env would start")


def _hostname(_: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands:
        raise unsafe(arguments.operands[0], "would become the machine's name")


def _sysctl(_: GuardRequest, arguments: Arguments) -> None:
    for operand in arguments.operands:
        if "=" in operand:
            raise unsafe(operand, "would change a kernel setting")
        if ".." in operand or "//" in operand:  # sysctl swaps dots and slashes
            raise unsafe(operand, "leads out of the kernel's settings")


_REPORTS = {
    "echo": Program(),  # the host runs this and pwd itself
    "pwd": Program(),
    "true": Program(),
    "false": Program(),
    "whoami": Program(Syntax()),
    "arch": Program(Syntax(), takes_no_operand, refuses=["arch ls"]),  # macOS's would start that program
    "groups": Program(Syntax()),
    "nproc": Program(Syntax("--all --ignore=N")),
    "printenv": Program(Syntax("-0|--null", permutes=False), allows=["printenv HOME TZ"]),
    "which": Program(Syntax("-a|--all -s", permutes=False), allows=["which -a sort"]),
    "locale": Program(Syntax("-a|--all-locales -m|--charmaps -c|--category-name -k|--keyword-name -v|--verbose")),
    "uptime": Program(
        Syntax("-p|--pretty -s|--since -r|--raw -c|--container -h -V"), takes_no_operand, refuses=["uptime .env"]
    ),
    "uname": Program(
        Syntax(
            """-a|--all -s|--kernel-name -n|--nodename -r|--kernel-release -v|--kernel-version -m|--machine
            -p|--processor -i|--hardware-platform -o|--operating-system"""
        ),
        allows=["uname -sr --mach"],
        refuses=["uname -S other"],
    ),
    "id": Program(Syntax("-a -Z|--context -g|--group -G|--groups -n|--name -r|--real -u|--user -z|--zero -F -p -P")),
    "lsb_release": Program(Syntax("-h -v -i|--id -d|--description -r|--release -c|--codename -a|--all -s|--short")),
    "free": Program(
        Syntax(
            """-b|--bytes --kilo --mega --giga --tera --peta -k|--kibi -m|--mebi -g|--gibi --tebi --pebi -h|--human --si
            -l|--lohi -L|--line -t|--total -v|--committed -s|--seconds=N -c|--count=N -w|--wide -V"""
        )
    ),
    "df": Program(
        Syntax(
            """-a|--all -B|--block-size=SIZE -h|--human-readable -H|--si -i|--inodes -k -m -l|--local --no-sync --sync
            --output[=FIELDS] -P|--portability --total -t|--type=TYPE -T|--print-type -x|--exclude-type=TYPE -v"""
        ),
        bsd=Syntax("-a -b -c -g -h -H -i -I -k -l -m -n -P -Y -T=TYPE"),
        allows=["df . --output=target"],
    ),
    "sw_vers": Program(Syntax()),
    "vm_stat": Program(Syntax("-c=N")),
    "system_profiler": Program(
        Syntax(flag_words="-(?:json|xml|listDataTypes|detailLevel|timeout)", spelling="as typed")
    ),
    "date": Program(
        Syntax(
            """-d|--date=TEXT --debug -f|--file=FILE -I|--iso-8601[=PRECISION] --resolution --rfc-3339=PRECISION
            -R|--rfc-822|--rfc-2822|--rfc-email -r|--reference=PATH -u|--uct|--universal|--utc --help --version""",
            {"-s|--set": "sets the clock"},
        ),
        _date,
        bsd=Syntax("-u -j -n -R -I[=PRECISION] -r=SECONDS -v=CHANGE -z=ZONE"),
        allows=["date -u -Iseconds -d @0", "date -d 2024-01-01 +%s", "date -r .env +%Y"],
        refuses=[
            "date -us never",
            "date --s=never",
            "date 99999999",
            "date -I 99999999",
            "date -f .env",
            "date +%s +1",
        ],
    ),
    "env": Program(
        Syntax(
            """-i|--ignore-environment -0|--null -u|--unset=NAME -C|--chdir=DIR --block-signal[=SIGNAL] -v|--debug
            --default-signal[=SIGNAL] --ignore-signal[=SIGNAL] --list-signal-handling --help --version""",
            {"-S|--split-string": "starts another program"},
            permutes=False,
            aliases={"-": "-i"},
        ),
        _env,
        allows=["env -i A=1", "env - A=1", "env -i -u ls"],
        refuses=["env ls", "env A=1 ls", "env - ./ls", "env -iS ls", "env --split=ls", "env A=1 -i", "env -- ls"],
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

PROGRAMS = {name: replace(program, shows_contents=False) for name, program in _REPORTS.items()}
