"""The shipped whitelist, and the guards that hold each of its entries to the program's read-only uses."""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from connectonion.access.scope import Scope
from connectonion.gate.guards.program import Program
from connectonion.gate.guards.request import Guarded, GuardRequest, flavour_of, unsafe


def _patterns(text: str) -> tuple[str, ...]:
    return tuple(pattern.strip() for pattern in text.split(","))


SHIPPED_TOOLS = ("read", "read_file", "glob", "grep", "search", "list_files", "ask_user")

SYSTEMCTL_VERBS = _patterns("""
    status, cat, show, is-active, is-enabled, is-failed, is-system-running,
    list-units, list-unit-files, list-timers, list-sockets, list-jobs, list-dependencies
""")

# Guarded, but given only to the `operator` role, the owner and admins.
OPERATOR_PATTERNS = _patterns(f"""
    journalctl *, dmesg *, {", ".join(f"systemctl {verb} *" for verb in SYSTEMCTL_VERBS)}, timedatectl *,
    ss *, netstat *, ip *, getent *, openssl x509 *,
    pgrep *, pidof *, pstree *, lsof *, vmstat *, lscpu *, w *, who *, last *,
    mount *, findmnt *, lsblk *,
    dpkg -l *, dpkg --list *, dpkg -L *, dpkg -s *, dpkg -S *, dpkg --get-selections *
""")

# `id` and `git status` stand beside their `*` forms, since an entry keeps its guard only if it repeats one exactly.
SHIPPED_PATTERNS = _patterns("""
    co *,
    cat *, head *, tail *, nl *, wc *, file *, stat *, diff *, tree *, du *, grep *, rg *, find *,
    basename *, dirname *, realpath *, readlink *,
    echo *, sort *, uniq *, cut *, tr *, column *, jq *, sed *, zcat *,
    md5sum *, sha256sum *, shasum *, cksum *,
    pwd, ls *, uname *, df *, free *, ps *, top *, uptime *, whoami, date *, which *, env *, hostname *,
    id, id *, groups *, printenv *, locale, arch, nproc *, lsb_release *,
    python --version, python3 --version, pip --version, node -v, npm --version, git --version, go version,
    pip list *, pip freeze, pip show *, npm list *, npm ls *,
    git status, git status *, git diff *, git log *, git branch *, git show *, git remote *, git blame *,
    git ls-files *, git grep *, git rev-parse *, git config --get *, git tag *, git check-ignore *,
    pytest *, npm test,
    true, false, test *, [ *
""")

# Not shipped, but upstream's `co init` writes them into host.yaml, where they keep a guard.
_UPSTREAM_PATTERNS = _patterns("""
    sw_vers, system_profiler *, sysctl *, vm_stat *, node --version,
    git describe *, git shortlog *, git stash list, git config --list
""")

GUARDED_PATTERNS = frozenset(SHIPPED_PATTERNS + OPERATOR_PATTERNS + _UPSTREAM_PATTERNS)

# The module that holds each program's table, which is loaded when one of its programs is first called.
FAMILIES = {
    "text": "cat head tail nl wc sort uniq cut column tr zcat md5sum sha256sum shasum cksum jq",
    "files": "ls stat readlink realpath basename dirname test [ file tree du diff",
    "search": "grep rg find",
    "sed": "sed",
    "system": """echo pwd true false whoami arch groups nproc printenv which locale uptime uname id lsb_release free df
        sw_vers vm_stat system_profiler date env hostname sysctl lscpu""",
    "processes": "ps top pgrep pidof pstree lsof w",
    "incident": """journalctl systemctl timedatectl dmesg ss netstat ip getent openssl vmstat who last mount findmnt
        lsblk dpkg""",
    "git.commands": "git",
    "packages": "pip npm python python3 node go pytest",
}
# BSD's versions give these programs' letters other meanings, and some of those show environments.
_OFF_ON_BSD = ("ps", "top", "pgrep")
_OPERATORS_OFF_ON_BSD = ("w", "last", "netstat", "dmesg", "vmstat")  # theirs read a file that an option names
_OFF = "is off on this host, because its guard knows only Linux's version of the program"
_FAMILY_OF = {program: family for family, programs in FAMILIES.items() for program in programs.split()}

_PYTHON = re.compile(r"python(?:3(?:\.\d+)?)?")
# The options that may come before a program's verb, and take the next word.
_VALUED_BEFORE_VERB = {
    "git": ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source"),
    "python": ("-W", "-X"),
    "systemctl": _patterns("-t, --type, --state, -n, --lines, -o, --output, -p, --property, -H, --host, -M, --machine"),
}


@cache
def programs(family: str) -> Mapping[str, Program]:
    table: Mapping[str, Program] = importlib.import_module(f"{__package__}.{family}").PROGRAMS
    return table


def guard(argv: Sequence[str], cwd: str, scope: Scope, executable: str | None) -> Guarded:
    """What to run for an argv that matched a guarded pattern. Raises Unsafe, OutOfScope or SecretError.

    `executable` is where PATH has the program, which tells whose version of it this is.
    """
    request = GuardRequest(tuple(argv), cwd, scope, executable)
    if argv[0] in (*_OFF_ON_BSD, *_OPERATORS_OFF_ON_BSD) and request.flavour == "bsd":
        raise unsafe(argv[0], _OFF)
    plain = plain_form(argv) or argv
    if plain[0] != argv[0]:
        return _guard_module(request, plain)
    if family := _FAMILY_OF.get(argv[0]):
        for length in (1, 2):
            if program := programs(family).get(" ".join(plain[:length])):
                return program.guard(request, length)
    raise unsafe(" ".join(plain[:2]), "has no read-only form that the host knows")


def _guard_module(request: GuardRequest, plain: Sequence[str]) -> Guarded:
    """Guard `python -m pytest` as `pytest`."""
    python, *options = request.argv[: len(request.argv) - len(plain) + 1]
    if not re.fullmatch(r"(?:-[Bu]+ )*-[Bu]*m ?pytest", " ".join(options)):
        raise unsafe(" ".join(options), "may hold no option of Python's but -B and -u")
    guarded = guard(plain, request.cwd, request.scope, None)
    return guarded._replace(argv=(python, *options, *guarded.argv[1:]))


def switched_off(find_program: Callable[[str], str | None]) -> list[str]:
    """A warning for each entry that is off here, because its guard cannot vouch for this system's program."""
    return [f"`{name} *` {_OFF}." for name in _OFF_ON_BSD if flavour_of(find_program(name)) == "bsd"]


def plain_form(argv: Sequence[str]) -> tuple[str, ...] | None:
    """The command as entries spell it, or None if it is spelt so already.

    `python -m pytest -q` is `pytest -q`, and `git -C src log` is `git log`. Only deny entries and guarded entries may
    match this form, since the words that it drops can change what the command does.
    """
    name = argv[0] if argv else ""
    if _PYTHON.fullmatch(name):
        name = "python"
    if name not in _VALUED_BEFORE_VERB:
        return None
    start = 1
    while start < len(argv) and argv[start].startswith("-"):
        if name == "python" and (module := re.fullmatch(r"-[^cmWX-]*m(.*)", argv[start])):
            words = (module[1], *argv[start + 1 :]) if module[1] else tuple(argv[start + 1 :])
            return words if words[:1] == ("pytest",) else None
        start += 2 if argv[start] in _VALUED_BEFORE_VERB[name] else 1
    if name == "systemctl" and start == len(argv):
        return (name, "list-units", *argv[1:])
    return (name, *argv[start:]) if name != "python" and 1 < start < len(argv) else None
