"""Programs that report on the machine. Many could also change it, and may not."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from connectonion.gate.guards.program import Arguments, Program, Syntax, not_listed
from connectonion.gate.guards.request import GuardRequest, Unsafe, unsafe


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


def _takes_no_operand(_: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands:
        raise not_listed(arguments.operands[0])


def _systemctl(_: GuardRequest, arguments: Arguments) -> list[str]:
    verb = arguments.operands[0] if arguments.operands else "list-units"
    if verb not in ("status", "is-active", "list-units"):
        raise unsafe(verb, "is not read-only; only status, is-active and list-units are")
    return ["--no-pager", "--no-ask-password", *arguments.portable()]


def _sysctl(_: GuardRequest, arguments: Arguments) -> None:
    for operand in arguments.operands:
        if "=" in operand:
            raise unsafe(operand, "would change a kernel setting")
        if ".." in operand or "//" in operand:  # sysctl swaps dots and slashes
            raise unsafe(operand, "leads out of the kernel's settings")


# ps has three kinds of option: Unix letters after a dash, BSD letters without one, and long names.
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
            respelt += _ps_long_option(word, rest)
        elif re.fullmatch(r"[-+]?\d[\d, ]*", word):
            respelt.append(word)
        else:
            respelt += _ps_unix_options(word, rest) if word.startswith("-") else _ps_bsd_options(word, rest)
    for word in respelt:
        if "environ" in word.lower():  # a column of newer versions
            raise _shows_environments(word)
    return respelt


def _next_word(rest: Iterator[str]) -> list[str]:
    """The next word as a list, which is empty at the end."""
    value = next(rest, None)
    return [] if value is None else [value]


def _ps_long_option(word: str, rest: Iterator[str]) -> list[str]:
    name, equals, value = word[2:].partition("=")
    if name in _LONG_VALUED.split():
        given = [] if value else _next_word(rest)
        return [f"--{name}={given[0]}"] if given else [word]
    if name in _LONG_FLAGS.split() and not equals:
        return [word]
    raise not_listed(word)


def _ps_bsd_options(word: str, rest: Iterator[str]) -> list[str]:
    for end, letter in enumerate(word, 1):
        if letter in _BSD_VALUED:
            return [word] if word[end:] else [word, *_next_word(rest)]
        if letter == "e":
            raise _shows_environments(word)
        if letter not in _BSD_FLAGS and not letter.isdigit():
            raise not_listed(word)
    return [word]


def _ps_unix_options(word: str, rest: Iterator[str]) -> list[str]:
    for end, letter in enumerate(word[1:], 2):
        if letter in _UNIX_VALUED:
            return _ps_unix_value(word[:end].replace("e", "A"), word[end:], rest)
        if letter not in _UNIX_FLAGS:
            raise not_listed(f"-{letter}")
    return [word.replace("e", "A")]


def _ps_unix_value(options: str, attached: str, rest: Iterator[str]) -> list[str]:
    """The words for Unix options that end in one that takes a value, which is `attached` or the next word."""
    valued_either_way = options[-1] in _BSD_VALUED
    if attached and (valued_either_way or "e" not in attached.lower()):
        # `-aux` and `-auxo pid` work through the second reading, in which the value's letters are options.
        takes_next = not valued_either_way and re.fullmatch(f"x[{_BSD_FLAGS}]*[{_BSD_VALUED}]", attached)
        return [options + attached, *(_without_hidden_e(_next_word(rest)) if takes_next else [])]
    return [options, *_without_hidden_e([attached] if attached else _next_word(rest))]


def _without_hidden_e(values: list[str]) -> list[str]:
    """The values, unless one could be read as options that include `e`."""
    for value in values:
        if value.startswith("-") and "e" in value.lower():
            raise _shows_environments(value)
    return values


_REPORTS = {
    "echo": Program(),  # the host runs this and pwd itself
    "pwd": Program(),
    "true": Program(),
    "false": Program(),
    "whoami": Program(Syntax()),
    "arch": Program(Syntax(), _takes_no_operand, refuses=["arch ls"]),  # macOS's would start that program
    "groups": Program(Syntax()),
    "nproc": Program(Syntax("--all --ignore=N")),
    "printenv": Program(Syntax("-0|--null", permutes=False), allows=["printenv HOME TZ"]),
    "which": Program(Syntax("-a|--all -s", permutes=False), allows=["which -a sort"]),
    "locale": Program(Syntax("-a|--all-locales -m|--charmaps -c|--category-name -k|--keyword-name -v|--verbose")),
    "uptime": Program(
        Syntax("-p|--pretty -s|--since -r|--raw -c|--container -h -V"), _takes_no_operand, refuses=["uptime .env"]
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
    "journalctl": Program(
        Syntax(
            """--system --user -m|--merge --namespace=NAME -S|--since=DATE -U|--until=DATE -c|--cursor=CURSOR
            --after-cursor=CURSOR -b|--boot[=ID] -u|--unit=UNIT --user-unit=UNIT -t|--identifier=TEXT -I
            --invocation=ID -T|--exclude-identifier=TEXT -p|--priority=RANGE --facility=NAMES -g|--grep=REGEX
            --case-sensitive[=BOOL] -k|--dmesg -o|--output=FORMAT --output-fields=NAMES -n|--lines[=N] -r|--reverse
            --show-cursor --utc -x|--catalog -W|--no-hostname -l|--full --no-full -a|--all -f|--follow --no-tail
            --truncate-newline -q|--quiet --no-pager -e|--pager-end -h -N|--fields -F|--field=NAME --list-boots
            --list-invocations --list-namespaces --disk-usage --header --list-catalog --dump-catalog""",
            {
                "--vacuum-size --vacuum-files --vacuum-time --rotate --flush --sync": "changes the journal",
                "--relinquish-var --smart-relinquish-var --setup-keys --update-catalog --cursor-file": "writes files",
                "-D|--directory -i|--file --root --image -M|--machine": "reads a journal other than this machine's",
            },
            next_word={"--lines": r"\+?\d+|all", "--boot": r"[-+]?\d+|all|[0-9a-f-]{32,36}(?:[-+]\d+)?"},
        ),
        lambda _, arguments: ["--no-pager", *arguments.portable()],
        allows=[
            "journalctl -u no-such -n 5 --since '1 hour ago'",
            "journalctl -qb -1 -xe _PID=0",
            "journalctl -qn _PID=0",
        ],
        refuses=[
            "journalctl --vacuum-t=1s",
            "journalctl -n --rotate",
            "journalctl --cursor-f=marker",
            "journalctl -D .",
        ],
    ),
    "systemctl": Program(
        Syntax(
            """--system --user -t|--type=TYPE --state=STATE --failed -a|--all -l|--full -r|--recursive --plain
            -q|--quiet --no-pager --no-legend --legend=BOOL --no-ask-password --with-dependencies --reverse
            --timestamp=FORMAT -n|--lines=N -o|--output=FORMAT -h""",
            {"-H|--host -M|--machine --root --image": "turns to another machine"},
        ),
        _systemctl,
        allows=["systemctl is-active -q no-such", "systemctl --no-pager status no-such -n 3", "systemctl --failed"],
        refuses=["systemctl status -H other", "systemctl -n status stop no-such", "systemctl list-units --root=."],
    ),
    "ss": Program(
        Syntax(
            """-n|--numeric -r|--resolve -a|--all -l|--listening -o|--options -e|--extended -m|--memory -p|--processes
            -T|--threads -i|--info -s|--summary --tos --cgroup -E|--events -Z|--context -z|--contexts
            -4|--ipv4 -6|--ipv6 -h -V
            -0|--packet -t|--tcp -M|--mptcp -S|--sctp -u|--udp -d|--dccp -w|--raw -x|--unix --tipc --vsock --xdp
            -f|--family=FAMILY -H|--no-header -Q|--no-queues -O|--oneline --inet-sockopt -A|--socket|--query=TABLES
            -B|--bound-inactive -F|--filter=FILE""",
            {"-K|--kill": "closes sockets", "-D|--diag": "writes a file", "-N|--net": "enters another namespace"},
        ),
        allows=["ss -tln 'sport = :1'", "ss sport = :1 -uH"],
        refuses=["ss -tK sport = :1", "ss --di=marker", "ss -tD marker", "ss -F .env"],
    ),
    "pgrep": Program(
        Syntax(
            """-d|--delimiter=TEXT -l|--list-name -a|--list-full -v|--inverse -w|--lightweight -c|--count -f|--full
            -g|--pgroup=IDS -G|--group=IDS -i|--ignore-case -n|--newest -o|--oldest -O|--older=SECONDS -P|--parent=IDS
            -s|--session=IDS -t|--terminal=TTYS -u|--euid=IDS -U|--uid=IDS -x|--exact -F|--pidfile=FILE -L|--logpidfile
            -r|--runstates=STATES -A|--ignore-ancestors --cgroup=NAMES --ns=PID --nslist=NAMES -h -V""",
            {"--env": "tells what the environments of other processes hold", "--signal": "is for sending signals"},
        ),
        allows=["pgrep no-such-name -cx", "pgrep -P 0 -o"],
        refuses=["pgrep --env API_TOKEN=guess", "pgrep -F .env", "pgrep -9 no-such-name"],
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
    "top": Program(
        Syntax(
            """-A|--apply-defaults -b|--batch-mode -c|--cmdline-toggle -d|--delay=SECONDS -E|--scale-summary-mem=UNIT
            -e|--scale-task-mem=UNIT -H|--threads-show -i|--idle-toggle -n|--iterations=N -O|--list-fields -p|--pid=PIDS
            -o|--sort-override=FIELD -S|--accum-time-toggle -s|--secure-mode -U|--filter-any-user=USER -h -v -V
            -u|--filter-only-euser=USER -w|--width[=N] -1|--single-cpu-toggle""",
            next_word={"--width": r"\d+"},
        ),
        _takes_no_operand,
        # Its commands that kill or save need a terminal, which no call has. The user's saved layout is not read,
        # since it may show environments, and top would make its folder.
        env={"XDG_CONFIG_HOME": os.devnull},
        allows=["top -V"],
        refuses=["top -Y", "top b"],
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

PROGRAMS = {name: replace(program, shows_contents=False) for name, program in _REPORTS.items()}
