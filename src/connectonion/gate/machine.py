"""Recognise commands such as `ps`, which in a sandbox would fail, or describe it as if it were the machine.

These tests only add a refusal or choose its advice. Nothing is permitted because of them.
"""

import os
import re
from collections.abc import Sequence

_REPORTS = re.compile(
    r"ps|pgrep|pidof|pidstat|pmap|pstree|pwdx|fuser|lsof|[ahb]?top|iotop|ss|netstat|ip|ifconfig|route|arp|nft|iptables"
    r"|w|who|users|last|lastb|lastlog|dmesg|mount|findmnt|df|lsblk|lsmod|lsns|lslocks|lslogins|ipcs|crontab|atq"
    r"|dpkg(-query)?|apt(-\w+)?|aptitude|rpm|dnf|yum|zypper|apk|pacman|snap|flatpak|needrestart"
    r"|service|systemd-[\w-]+|(system|journal|login|timedate|hostname|network|resolve|machine|coredump|bus|sys)ctl"
)
_REACHES_OUT = re.compile(
    r"co|sudo|doas|docker|podman|helm|terraform|gh|aws|gcloud|az|\w+ctl|nvidia-smi|kill|pkill|killall|hostname|date"
    r"|ssh|scp|rsync|curl|wget|ping|dig|host|nslookup|getent|nc|traceroute|mtr|psql|mysql|redis-cli|reboot|shutdown"
)
_PROCESS_FILE = re.compile(r"/proc/(?!self/|cpuinfo|meminfo|loadavg|uptime|version)[^\s'\"]+")
_STARTS_ITS_OPERAND = frozenset({"xargs", "env", "timeout", "nice", "nohup", "stdbuf", "time"})
_SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
# An option of one of those programs with its value, where that is the next word; or a variable, or a duration.
_BEFORE_THE_PROGRAM = re.compile(r"(?:-\w*[adEILnPsuk]\0[^\0]*|-[^\0]*|\w+=[^\0]*|[\d.]+[smhd]?)\0")
_IN_SHELL = re.compile(r"(?:^|[|;&(`\n]|\b(?:do|then|else|xargs|sudo)\s)\s*([\w./-]+)(?![\w=./-])")
_IN_AWK = re.compile(r'system\s*\(\s*"([\w./-]+)|"([\w./-]+)[^"]*"[^|;{}"]*\|\s*getline|\|\s*"([\w./-]+)')


def misled_part(argv: Sequence[str]) -> str | None:
    """The program or /proc file in a command that would describe the sandbox and not the machine, or None."""
    while argv and os.path.basename(argv[0]) in _STARTS_ITS_OPERAND:
        rest, start = "\0".join([*argv[1:], ""]), 0
        while skipped := _BEFORE_THE_PROGRAM.match(rest, start):
            start = skipped.end()
        argv = rest[start:].split("\0")[:-1]
    if not argv:
        return None
    program, text = os.path.basename(argv[0]), "\n".join(argv[1:])
    if program in _SHELLS:
        return misled_in_line(text)
    started = ["".join(names) for names in _IN_AWK.findall(text)] if program.endswith("awk") else []
    return _first_misled([program, *started], text)


def misled_in_line(line: str) -> str | None:
    """As `misled_part`, for the text of a shell's line."""
    return _first_misled(_IN_SHELL.findall(line), line)


def _first_misled(programs: Sequence[str], text: str) -> str | None:
    file = _PROCESS_FILE.search(text)
    return next((name for name in programs if _REPORTS.fullmatch(os.path.basename(name))), file and file[0])


def is_useless_in_sandbox(argv: Sequence[str], executable: str | None) -> bool:
    """Whether a command reports on the machine, administers it, or needs its network and logins."""
    is_for_administrators = os.path.dirname(executable or "").endswith("/sbin")
    return is_for_administrators or bool(_REACHES_OUT.fullmatch(argv[0]) or misled_part(argv))
