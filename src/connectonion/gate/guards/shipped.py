"""The shipped whitelist, and the guards that hold each of its entries to the program's read-only uses."""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache

from connectonion.gate.guards.program import Program
from connectonion.gate.guards.request import Guarded, GuardRequest, unsafe
from connectonion.gate.secrets import Secrets


def _patterns(text: str) -> tuple[str, ...]:
    return tuple(pattern.strip() for pattern in text.split(","))


SHIPPED_TOOLS = ("read", "read_file", "glob", "grep", "search", "list_files", "ask_user")

SHIPPED_PATTERNS = _patterns("""
    co *,
    cat *, head *, tail *, nl *, wc *, file *, stat *, diff *, tree *, du *,
    basename *, dirname *, realpath *, readlink *,
    echo *, sort *, uniq *, cut *, tr *, column *, jq *,
    md5sum *, sha256sum *, shasum *, cksum *,
    pwd, ls *, uname *, df *, free *, ps *, top *, uptime *, whoami, date *, which *, env *,
    id, groups *, printenv *, locale, arch, nproc *, lsb_release *,
    python --version, python3 --version, pip --version, node -v, npm --version, git --version, go version,
    pip list *, pip freeze, pip show *, npm list *, npm ls *,
    git status, git diff *, git log *, git branch *, git show *, git remote *, git blame *, git ls-files *,
    git config --get *,
    pytest *, npm test,
    grep *, git status *, git rev-parse *, id *
""")

# Not shipped, but upstream's `co init` writes them into host.yaml, where they keep a guard.
_UPSTREAM_PATTERNS = _patterns("""
    lscpu *, sw_vers, system_profiler *, sysctl *, vm_stat *, hostname *, node --version,
    git describe *, git shortlog *, git stash list, git config --list
""")

GUARDED_PATTERNS = frozenset(SHIPPED_PATTERNS + _UPSTREAM_PATTERNS)

# No option of these writes, starts a program or shows what is in a file. Some are listed only with exact arguments.
_ANY_ARGUMENTS = """
    ls stat df basename dirname realpath readlink echo tr pwd uname free uptime whoami which id groups printenv
    locale arch nproc lsb_release sw_vers system_profiler vm_stat
"""
_HARMLESS = frozenset(_ANY_ARGUMENTS.split())

# The module that holds each program's table, which is loaded when one of its programs is first called.
FAMILIES = {
    "text": "cat head tail nl wc sort uniq cut column md5sum sha256sum shasum cksum jq",
    "files": "file tree du diff",
    "grep": "grep",
    "system": "date env top hostname sysctl lscpu ps",
    "git.commands": "git",
    "packages": "pip npm python python3 node go pytest",
}
_FAMILY_OF = {program: family for family, programs in FAMILIES.items() for program in programs.split()}


@cache
def programs(family: str) -> Mapping[str, Program]:
    table: Mapping[str, Program] = importlib.import_module(f"{__package__}.{family}").PROGRAMS
    return table


def guard(argv: Sequence[str], cwd: str, secrets: Secrets) -> Guarded:
    """What to run for an argv that matched a guarded pattern. Raises Unsafe or SecretError."""
    words = tuple(argv)
    if words[0] in _HARMLESS:
        return Guarded(words)
    if family := _FAMILY_OF.get(words[0]):
        for length in (1, 2):
            if program := programs(family).get(" ".join(words[:length])):
                return program.guard(GuardRequest(words, cwd, secrets), length)
    raise unsafe(" ".join(words[:2]), "has no read-only form that the host knows")
