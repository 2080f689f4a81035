"""Warnings for the owner: where an entry or a scope gives more, or less, than it seems to."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from connectonion.access.paths import within
from connectonion.access.scope import Scope
from connectonion.config.pattern import SHELL, Pattern
from connectonion.config.settings import Settings
from connectonion.core.calls import RESERVED_ROLES
from connectonion.core.errors import UserError
from connectonion.core.result import SHELL_TOOL
from connectonion.gate.environment import RUNS_A_FILE
from connectonion.gate.own_cli import BROWSER
from connectonion.gate.rules import SHIPPED, Rule
from connectonion.trust.store import TrustStore

# Programs whose arguments can name any command, or hold code.
_LAUNCHERS = re.compile(
    rf"{RUNS_A_FILE.pattern}|busybox|pip[\d.]*|[gmn]?awk|sed|find|fd|xargs|parallel|su|runuser|pkexec|chroot|nsenter"
    r"|unshare|systemd-run|watch|flock|taskset|strace|ltrace|gdb|script|expect|tmux|screen|at|crontab"
    r"|ssh|scp|rsync|nc|ncat|socat|vim?|nvim|emacs|ed|less|man|make|tar|zip|sqlite3|psql|mysql|sort|rg|pytest|co"
    r"|git|docker|podman|kubectl|npm|npx|yarn|pnpm|uvx|pipx|cargo|go|apt(-get)?"
)
# A last word after which the caller still supplies the code.
_CODE_FOLLOWS = frozenset({"-c", "-lc", "-e", "-m", "--", "run", "exec", "install", "config"})
# Programs that a later argument can make start another, whatever words come first.
_LAUNCH_FROM_ANY_ARGUMENT = ("find", "tar", "rsync", "sed", "make")
_WRITERS = ("tee", "cp", "mv", "ln", "dd", "install", "curl", "wget")
_OPTION_OR_NUMBER = re.compile(r"-|\d")
_CLAUDE_TOOLS = re.compile(
    r"Read|Write|Edit|MultiEdit|Glob|Grep|LS|Task|Agent|Skill|Web(Fetch|Search)|(Todo|Notebook)(Read|Write|Edit)|mcp__.*"
)


def entry_warning(rule: Rule) -> str | None:
    """What the owner should know about one entry. It completes a sentence that begins with the pattern."""
    pattern, entry = rule.pattern, rule.entry
    if not entry.allowed:
        return _deny_warning(pattern)
    command = entry.when.get("command", "")
    if "*" in command and "/" in command:
        return "has a `when` whose `*` also matches other arguments and paths. To bound what is read, use `read:`"
    if _CLAUDE_TOOLS.fullmatch(pattern.tool):
        return "is one of Claude Code's tools, and allows nothing here unless the host has a tool by that name"
    if pattern.tool != SHELL_TOOL and (entry.sandbox or entry.tty):
        return "is a tool, which runs inside the host. `sandbox` and `tty` apply only to commands"
    return _unconfined_warning(pattern) if rule.is_unconfined else None


def _unconfined_warning(pattern: Pattern) -> str | None:
    """What an entry with no guard and no sandbox opens.

    No list of dangerous programs is complete, so every pattern that ends in `*` gets some warning.
    """
    fix = "`co allow --sandbox` (`sandbox: true`) confines it"
    if pattern == SHELL:
        return f"is a real shell, which no pattern, deny entry or secret rule can bind. Treat it as a login; {fix}"
    if not pattern.more or pattern.words[:2] == BROWSER:
        return None
    if not pattern.words:
        return f"lets callers run any program, which hands over a shell. {fix}"
    program, last = os.path.basename(pattern.words[0]), pattern.words[-1]
    ends_in_launcher = last in _CODE_FOLLOWS or _LAUNCHERS.fullmatch(os.path.basename(last))
    is_open = ends_in_launcher or program in _LAUNCH_FROM_ANY_ARGUMENT
    names_nothing = all(map(_OPTION_OR_NUMBER.match, pattern.words[1:]))  # as in `timeout 5 *`
    if names_nothing and program in _WRITERS:
        return f"hands over a shell, since `{program}` can overwrite host.yaml. {fix}"
    if (is_open or names_nothing) and _LAUNCHERS.fullmatch(program):
        return f"hands over a shell, since `{program}` can start any program. {fix}"
    return f"takes any arguments, so it opens all that `{program}` can read, write or run as you, secrets too. {fix}"


def _deny_warning(pattern: Pattern) -> str | None:
    name = pattern.tool.strip("*")
    if pattern.whole_line:
        return "has shell syntax, so it is compared with a line's text, which is easy to respell. Deny its programs"
    if _CLAUDE_TOOLS.fullmatch(name) and name != "LS" and Pattern(name.lower()) not in SHIPPED:
        return "is one of Claude Code's tools, and denies nothing here unless the host has a tool by that name"
    return None


def slips(project: str, settings: Settings) -> list[str]:
    """Warnings about what looks like a rule to the owner, and is none."""
    found = []
    if os.path.lexists(os.path.join(project, ".co", "host.yml")):
        found.append("`.co/host.yml` is ignored. Move what it says into `.co/host.yaml`")
    denials = [entry for entry in settings.all_entries if entry.callers and not entry.allowed]
    with suppress(UserError):  # a damaged file of callers is reported by itself
        names = {record.name for record in TrustStore.read(project).callers.values() if record.name} if denials else ()
        by_lower = {name.lower(): name for name in names}
        for entry, typed in [(each, name) for each in denials for name in each.callers if name not in names]:
            start = f"host.yaml, line {entry.line}: `{entry.pattern}` is denied to `{typed}`, which is no caller's name"
            if meant := by_lower.get(typed.lower()):
                found.append(f"{start}. Write `{meant}`")
            elif typed in (*settings.role_names, *RESERVED_ROLES):
                found.append(f"{start}. `callers` takes no role: put the entry under `roles`, or deny it to all")
    return found


def scope_warnings(scope: Scope, swappable: Sequence[str]) -> list[str]:
    """Warnings about a scope. `swappable` are its paths that were left out for a link that a caller can change."""
    found = [
        f"`{path}` is left out, as it goes through a link that a caller can change. Name its target"
        for path in swappable
    ]
    if scope.network is True:
        found.append("`network: true` lets sandboxed commands reach all that the host can, its loopback included")
    for root in scope.write:
        if why := scope.why_unwritable(root):
            found.append(f"`{root}` is under `write`, but {why}")
        elif ".git" in root.split("/"):
            found.append(f"`{root}` is writable, and hooks and settings there run as you")
        elif within(scope.secrets.home, root):
            found.append(f"`{root}` is writable, and the start-up files in your home folder run as you")
    # Name the protected folders, such as `src` after `pip install -e .`. A venv is expected to be read-only.
    folders = {held.path: held.reason for held in scope.protected if os.path.isdir(held.path)}
    for folder, reason in folders.items():
        is_outermost = not any(other != folder and within(folder, other) for other in folders)
        if is_outermost and folder not in scope.write and not os.path.isfile(f"{folder}/pyvenv.cfg"):
            found.append(f"`{folder}` is read-only, because {reason}")
    return found
