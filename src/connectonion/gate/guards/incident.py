"""The programs that an operator needs in an incident: services, logs, the network, disks, logins and packages."""

import os
import re
from collections import deque
from dataclasses import replace

from connectonion.gate.guards.program import Program, reads_operands, takes_no_operand
from connectonion.gate.guards.request import Guarded, GuardRequest, unsafe
from connectonion.gate.guards.shipped import SYSTEMCTL_VERBS
from connectonion.gate.guards.syntax import Arguments, Syntax, not_listed


def _systemctl(request: GuardRequest, arguments: Arguments) -> list[str]:
    verb = arguments.operands[0] if arguments.operands else "list-units"
    if verb not in SYSTEMCTL_VERBS:
        raise unsafe(verb, f"is not read-only; only {', '.join(SYSTEMCTL_VERBS)} are")
    properties = " ".join(arguments.values("--property"))
    if request.scope.is_guest and arguments.has("--value") and re.search(r"^\W*$|Environment|Credential", properties):
        raise unsafe("--value", "would print an environment that cannot be masked; name other properties with -p")
    return ["--no-pager", "--no-ask-password", *arguments.portable()]


def _systemctl_for_guest(_: GuardRequest, arguments: Arguments, guarded: Guarded) -> Guarded:
    """A unit's processes, its settings and even its description can hold command lines."""
    if arguments.operands and arguments.operands[0].startswith("is-"):
        return guarded
    formats = arguments.values("--output") if arguments.operands[:1] == ["status"] else []
    if any(not name.startswith(("short", "cat")) for name in formats):
        raise unsafe("--output", "would print the journal's fields unmasked; use journalctl for them")
    return guarded._replace(argv=("systemctl", "--full", *guarded.argv[1:]), masking=("units",))


def _journalctl_for_guest(_: GuardRequest, arguments: Arguments, guarded: Guarded) -> Guarded:
    """The journal keeps the command line of each message's sender, which its longer formats print."""
    for word in (*arguments.operands, *arguments.values("--field", "--output-fields")):
        if "CMDLINE" in word.partition("=")[0]:
            raise unsafe(word, "picks out command lines, which hold passwords; `-o verbose` shows them masked")
    if "export" in (formats := arguments.values("--output")):
        raise unsafe("export", "is a binary format, which cannot be masked; use `-o json`")
    has_fields = any(name.startswith(("verbose", "json")) for name in formats)
    return guarded._replace(masking=("journal",)) if has_fields else guarded


_IP_OPTIONS = """-4 -6 -0 -s -stats -statistics -d -details -o -oneline -r -resolve -br -brief -j -json -p -pretty -h
    -human -human-readable -iec -N -Numeric -c -color -c=never -c=always -c=auto -color=never -color=always -V"""
_IP_OBJECTS = ("address", "route", "rule", "neighbour", "neighbor", "link", "maddress", "netconf")


def _ip(_: GuardRequest, arguments: Arguments) -> list[str]:
    """ip takes any prefix for a word, and `ip link s` means `set`. So its object and verb are spelt out."""
    rest, options = deque(arguments.operands), []
    while rest and rest[0].startswith("-"):
        options.append(rest.popleft())
        if options[-1].replace("--", "-", 1) not in _IP_OPTIONS.split():
            raise not_listed(options[-1])
    if not rest:
        return options
    typed = rest.popleft()
    kind = next((name for name in _IP_OBJECTS if typed and name.startswith(typed)), None)
    if kind is None:
        raise unsafe(typed, f"is not among the objects that may be shown: {', '.join(_IP_OBJECTS)}")
    verb = rest.popleft() if rest else "show"
    if verb and "get".startswith(verb) and kind in ("route", "neighbour", "neighbor"):
        return [*options, kind, "get", *rest]
    if verb and any(name.startswith(verb) for name in ("show", "list", "lst")) and (kind, verb) != ("link", "s"):
        return [*options, kind, "show", *rest]
    raise unsafe(verb, "is not read-only; only show, list and get are")


_DATABASES = "hosts ahosts ahostsv4 ahostsv6 passwd group initgroups services protocols networks rpc ethers netgroup"


def _getent(_: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands and arguments.operands[0] not in _DATABASES.split():
        raise unsafe(arguments.operands[0], f"is not among the databases that hold no password: {_DATABASES}")


def _who(request: GuardRequest, arguments: Arguments) -> None:
    if len(arguments.operands) == 1:  # two are `am i`
        reads_operands(request, arguments)


def _timedatectl(_: GuardRequest, arguments: Arguments) -> list[str]:
    if arguments.operands and arguments.operands[0] not in ("status", "show", "timesync-status", "show-timesync"):
        raise unsafe(arguments.operands[0], "is not read-only; only status, show and timesync-status are")
    return ["--no-pager", "--no-ask-password", *arguments.portable()]


_X509_FLAGS = """-noout -nocert -text -subject -issuer -dates -startdate -enddate -serial -fingerprint -sha1 -sha256
    -sha512 -md5 -hash -subject_hash -issuer_hash -purpose -pubkey -modulus -email -ocsp_uri -ocspid -alias -help"""
_X509_VALUED = "-in -inform -outform -ext -nameopt -certopt -dateopt -checkend -checkhost -checkemail -checkip"


def _x509(request: GuardRequest, arguments: Arguments) -> list[str]:
    rest, words = deque(arguments.operands), []
    while rest:
        words.append(option := rest.popleft())
        if option in _X509_FLAGS.split():
            continue
        if option not in _X509_VALUED.split():
            raise not_listed(option)
        if not rest:
            raise unsafe(option, "lacks its value")
        value = rest.popleft()
        if option == "-in" and value != "-":
            request.reads(value)
            value = os.path.join(".", value)  # or openssl would take `file:NAME` and `http://NAME` for addresses
        words.append(value)
    return words


_DPKG = Program(
    Syntax(
        """-l|--list -L|--listfiles -s|--status -S|--search --get-selections --print-architecture --no-pager""",
        {"--admindir --root --instdir": "reads another database"},
        abbreviations=False,
    ),
    lambda _, arguments: ["--no-pager", *arguments.portable()],
    allows=["dpkg -l dpkg 'libc*'", "dpkg -S /usr/bin/dpkg", "dpkg -L dpkg", "dpkg -s dpkg"],
    refuses=["dpkg -l --pre-invoke=./ls", "dpkg -l --log marker", "dpkg -l --admindir .", "dpkg -i x.deb"],
)

_REPORTS = {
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
        for_guest=_journalctl_for_guest,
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
            --timestamp=FORMAT -n|--lines=N -o|--output=FORMAT -p|--property=NAMES --value --after --before -h""",
            {"-H|--host -M|--machine --root --image": "turns to another machine"},
        ),
        _systemctl,
        needs_full_rights=["--user"],  # Landlock closes the user's sockets, through which any program can be started
        for_guest=_systemctl_for_guest,
        allows=[
            "systemctl is-active -q no-such",
            "systemctl --no-pager status no-such -n 3",
            "systemctl --failed",
            "systemctl cat no-such",
            "systemctl show -p MainPID --value no-such",
        ],
        refuses=[
            "systemctl status -H other",
            "systemctl -n status stop no-such",
            "systemctl list-units --root=.",
            "systemctl -p cat edit no-such",
            "systemctl show-environment",
        ],
    ),
    "timedatectl": Program(
        Syntax("-a|--all -p|--property=NAME --value --no-pager -h"),
        _timedatectl,
        allows=["timedatectl show -p Timezone"],
        refuses=["timedatectl set-timezone No/Such", "timedatectl -H other"],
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
        needs_full_rights=["--processes", "--threads", "--context", "--contexts"],
        allows=["ss -tln 'sport = :1'", "ss sport = :1 -uH"],
        refuses=["ss -tK sport = :1", "ss --di=marker", "ss -tD marker", "ss -F .env"],
    ),
    "netstat": Program(
        Syntax(
            """-r|--route -i|--interfaces -g|--groups -s|--statistics -v|--verbose -W|--wide -n|--numeric -e|--extend
            -p|--programs -o|--timers -c|--continuous -l|--listening -a|--all -t|--tcp -u|--udp -w|--raw
            -x|--unix -4 -6"""
        ),
        takes_no_operand,
        needs_full_rights=["--programs"],
        allows=["netstat -rn"],
    ),
    "ip": Program(
        check=_ip,
        allows=["ip a s lo", "ip -br -4 addr show dev lo", "ip r", "ip route get 127.0.0.1", "ip -j l ls lo", "ip ru"],
        refuses=[
            "ip l s no-such up",
            "ip a a 192.0.2.1 dev no-such",
            "ip route flush dev no-such",
            "ip -b notes.txt",
            "ip -n other a",
            "ip netns exec other ./ls",
            "ip xfrm state",
            "ip r sa",
        ],
    ),
    "getent": Program(
        Syntax("-i|--no-idn -A|--no-addrconfig -V", {"-s|--service": "loads a library by its name"}),
        _getent,
        allows=["getent hosts localhost", "getent passwd root", "getent services 22"],
        refuses=["getent shadow", "getent gshadow root", "getent -s files passwd"],
    ),
    "vmstat": Program(
        Syntax(
            """-a|--active -f|--forks -m|--slabs -n|--one-header -s|--stats -d|--disk -D|--disk-sum -p|--partition=NAME
            -S|--unit=UNIT -w|--wide -t|--timestamp -y|--no-first -h -V"""
        ),
        allows=["vmstat -V"],
    ),
    "dmesg": Program(
        Syntax(
            """-f|--facility=LIST -H|--human -J|--json -k|--kernel -L|--color[=WHEN] -l|--level=LIST -P|--nopager
            -p|--force-prefix -r|--raw -S|--syslog -s|--buffer-size=N -u|--userspace -w|--follow -W|--follow-new
            -x|--decode -d|--show-delta -e|--reltime -T|--ctime -t|--notime --time-format=FORMAT --since=TIME
            --until=TIME -h -V""",
            {
                "-C|--clear -c|--read-clear": "empties the kernel's log",
                "-D|--console-off -E|--console-on -n|--console-level": "changes what the console shows",
                "-F|--file -K|--kmsg-file": "reads a log other than the kernel's",
            },
        ),
        lambda _, arguments: ["--nopager", *arguments.portable()] if arguments.has("--human") else None,
        needs_full_rights=True,
        allows=["dmesg -T --level emerg"],
        refuses=["dmesg -Tc", "dmesg --cl", "dmesg -n 1", "dmesg -F .env"],
    ),
    "who": Program(
        Syntax(
            """-a|--all -b|--boot -d|--dead -H|--heading -l|--login -m -p|--process -q|--count -r|--runlevel -s|--short
            -t|--time -T|-w|--mesg -u|--users"""
        ),
        _who,
        allows=["who -b", "who am i"],
        refuses=["who .env"],
    ),
    "last": Program(
        Syntax(
            """-a|--hostlast -d|--dns -f|--file=FILE -F|--fulltimes -i|--ip -n|--limit=N -R|--nohostname -s|--since=TIME
            -t|--until=TIME -p|--present=TIME -w|--fullnames -x|--system --time-format=FORMAT -h -V""",
            aliases={r"-(\d+)": r"-n\1"},
        ),
        allows=["last -n 3", "last -3 -x reboot"],
        refuses=["last -f .env"],
    ),
    "mount": Program(
        Syntax("-l|--show-labels -t|--types=TYPES"),
        takes_no_operand,
        allows=["mount -t proc"],
        refuses=["mount -a", "mount -t tmpfs none empty", "mount -l empty"],
    ),
    "findmnt": Program(
        Syntax(
            """-s|--fstab -m|--mtab -A|--all -a|--ascii -b|--bytes -D|--df -f|--first-only -i|--invert -J|--json
            -l|--list -n|--noheadings -O|--options=LIST -o|--output=LIST -P|--pairs -R|--submounts -r|--raw --real
            --pseudo -S|--source=DEVICE -T|--target=PATH -M|--mountpoint=PATH -t|--types=TYPES
            -U|--uniq -u|--notruncate""",
            {"-F|--tab-file": "reads a table other than the machine's"},
        ),
        allows=["findmnt -T . -no TARGET"],
        refuses=["findmnt -F .env"],
    ),
    "lsblk": Program(
        Syntax(
            """-a|--all -b|--bytes -D|--discard -d|--nodeps -e|--exclude=LIST -f|--fs -I|--include=LIST -i|--ascii
            -J|--json -l|--list -m|--perms -n|--noheadings -o|--output=LIST -O|--output-all -P|--pairs -p|--paths
            -r|--raw -S|--scsi -s|--inverse -t|--topology -x|--sort=COLUMN -h -V""",
            {"--sysroot": "reads files from another folder"},
        ),
        allows=["lsblk -o NAME,SIZE"],
        refuses=["lsblk --sysroot ."],
    ),
    "dpkg": _DPKG,
}

PROGRAMS = {
    **{name: replace(program, shows_contents=False) for name, program in _REPORTS.items()},
    "openssl x509": Program(
        check=_x509,
        allows=["openssl x509 -noout -dates -in README.md"],
        refuses=[
            "openssl x509 -noout -in .env",
            "openssl x509 -in notes.txt -out marker",
            "openssl x509 -engine ./ls",
            "openssl x509 -req -signkey .env",
            "openssl x509 -in=.env",
        ],
    ),
}
