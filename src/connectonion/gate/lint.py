"""Patterns that read as one program and hand over the whole account."""

import os
import re

from connectonion.config.pattern import SHELL, Pattern
from connectonion.gate.guards.shipped import SHIPPED_PATTERNS, SHIPPED_TOOLS
from connectonion.gate.rules import Rule

# Programs whose arguments can name any command, or hold code.
_LAUNCHERS = re.compile(
    r"(ba|da|z|k|c|tc|fi|a|pw)?sh|busybox|(python|pypy|perl|ruby|php|lua|tclsh|pip)[\d.]*|node|deno|bun|Rscript|java"
    r"|[gmn]?awk|sed|find|fd|xargs|parallel|env|sudo|doas|su|runuser|pkexec|chroot|nsenter|unshare|setsid|systemd-run"
    r"|nice|ionice|nohup|timeout|time|watch|stdbuf|flock|taskset|strace|ltrace|gdb|script|expect|tmux|screen|at|crontab"
    r"|ssh|scp|rsync|nc|ncat|socat|vim?|nvim|emacs|ed|less|man|make|tar|zip|sqlite3|psql|mysql|sort|rg|pytest|co"
    r"|git|docker|podman|kubectl|npm|npx|yarn|pnpm|uvx?|pipx|poetry|cargo|go|apt(-get)?"
)
# A last word after which the caller still supplies the code.
_OPENINGS = frozenset({"-c", "-lc", "-e", "-m", "--", "run", "exec", "install", "config"})
# For these, no leading words close the door: later arguments can still start a program.
_ANYWHERE = ("find", "tar", "rsync", "sed", "make")
_WRITERS = ("tee", "cp", "mv", "ln", "dd", "install", "curl", "wget")
_OPTION_OR_NUMBER = re.compile(r"-|\d")


def hazard(pattern: Pattern) -> str | None:
    """Why an unguarded entry for this pattern is more than it seems, if it is."""
    if pattern == SHELL:
        return "is a real shell, which no pattern, deny entry or secret rule can bind. Treat it as a login"
    if not pattern.more:
        return None
    if not pattern.words:
        return "lets callers run any program, which hands over a shell. List the programs that they need"
    program, last = os.path.basename(pattern.words[0]), pattern.words[-1]
    is_open = last in _OPENINGS or _LAUNCHERS.fullmatch(os.path.basename(last)) or program in _ANYWHERE
    names_nothing = all(map(_OPTION_OR_NUMBER.match, pattern.words[1:]))  # as in `timeout 5 *`
    if names_nothing and program in _WRITERS:
        return f"hands over a shell, since `{program}` can overwrite host.yaml. Allow a fuller command or a script"
    if (is_open or names_nothing) and _LAUNCHERS.fullmatch(program):
        return f"hands over a shell, since `{program}` can start any program. Allow a fuller command or a script"
    return None


def surprise(rule: Rule) -> str | None:
    """Where an entry allows more, or refuses less, than it seems to."""
    if rule.entry.allowed:
        return None if rule.guarded else hazard(rule.pattern)
    name = rule.pattern.tool
    if name in SHIPPED_TOOLS:
        return None
    if name.lower() in SHIPPED_TOOLS:
        return f"does not switch off the tool `{name.lower()}`. Write its name in lower case"
    if any(pattern.split()[0] == name for pattern in SHIPPED_PATTERNS):
        return f"names a tool, so the program still runs. To refuse that, write `Bash({name} *)`"
    return None
