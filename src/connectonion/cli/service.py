"""The systemd units that `--print-service` prints."""

import math
import os
import pwd
import re
import sys
from collections.abc import Mapping, Sequence

from connectonion.config.load import load_settings
from connectonion.core.errors import UsageError, UserError
from connectonion.core.text import printable
from connectonion.server.options import HostOptions
from connectonion.trust import levels

# Safe for a host too: its commands read the user's files and /proc, and Chromium needs namespaces and a JIT.
_HARDENING = """\
NoNewPrivileges=yes
ProtectSystem=full
ProtectClock=yes
ProtectControlGroups=yes
ProtectKernelModules=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
"""

# For a service that only talks to the network. The home folder stays readable, as Python may be installed there.
_CONFINEMENT = """\
ProtectSystem=strict
ProtectHome=read-only
PrivateDevices=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelTunables=yes
ProtectProc=invisible
RestrictNamespaces=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
CapabilityBoundingSet=CAP_NET_BIND_SERVICE
AmbientCapabilities=CAP_NET_BIND_SERVICE
SystemCallArchitectures=native
SystemCallFilter=@system-service
UMask=0077
"""


def unit_text(
    description: str,
    arguments: Sequence[str],
    *,
    directory: str | None = None,
    environment: Mapping[str, str] | None = None,
    network_only: bool = False,
    stop_seconds: int | None = None,
) -> str:
    """A system unit that runs `co ARGUMENTS...` as this user, with this Python."""
    if re.search(r"""[\x00-\x1f\x7f"'\\$]""", sys.executable):
        raise UserError(f"systemd cannot run {sys.executable!r}: install Python under a path without quotes or $")
    # -P: a module in the working directory must not stand in for one of ours.
    words = [sys.executable, "-P", "-m", "connectonion", *arguments]
    service = [
        "ExecStart=" + " ".join(_quoted(word).replace("$", "$$") for word in words),
        f"User={_user()}",
        *([f"WorkingDirectory={_bare(directory)}"] if directory else []),
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in (environment or {}).items()),
        "Restart=on-failure",
        "RestartSec=2",
        *([f"TimeoutStopSec={stop_seconds}"] if stop_seconds else []),
        "KillMode=mixed",
        "LimitNOFILE=131072",
    ]
    hardening = dict(line.split("=") for line in (_HARDENING + (_CONFINEMENT if network_only else "")).splitlines())
    return "\n".join(
        [
            "[Unit]",
            f"Description={_bare(description)}",
            "Wants=network-online.target",
            "After=network-online.target",
            "\n[Service]",
            *service,
            *(f"{name}={value}" for name, value in hardening.items()),
            "\n[Install]",
            "WantedBy=multi-user.target\n",
        ]
    )


def _user() -> str:
    try:
        return _bare(pwd.getpwuid(os.getuid()).pw_name)
    except KeyError:
        return str(os.getuid())


def _quoted(word: str) -> str:
    """One word of a setting that systemd splits and unescapes."""
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return '"' + "".join(escaped).replace("%", "%%") + '"'


def _bare(text: str) -> str:
    """The value of a setting that has no quoting, so that some text cannot be said at all."""
    if not text.isprintable() or text != text.strip() or text.endswith("\\"):
        raise UserError(f"a systemd unit cannot hold {text!r}: rename it, without odd characters or outer spaces")
    return text.replace("%", "%%")


# What decides the host's owner, programs and relay. Anyone can read a unit, so no key or proxy login goes in.
_CARRIED = ("HOME", "LANG", "TZ", "CO_RELAY")
_STOP_MARGIN_SECONDS = 15  # for ending the calls that outlast the drain


def host_unit(project: str, options: HostOptions, argv: Sequence[str]) -> str:
    """Refuses what the host itself would refuse at start, which systemd would otherwise retry for ever."""
    settings = load_settings(project)
    options.relay(settings, levels.load(options.trust or settings.trust, project).level)
    if options.port is not None and options.port not in range(65536):
        raise UsageError(f"--port must be from 0 to 65535, and not {options.port}")
    environment = {name: os.environ[name] for name in _CARRIED if os.environ.get(name)}
    environment["PATH"] = os.pathsep.join(dict.fromkeys(filter(os.path.isabs, os.get_exec_path())))
    return unit_text(
        f"ConnectOnion host ({printable(settings.name or os.path.basename(project))})",
        ["host", *(word for word in argv if word != "--print-service")],
        directory=project,
        environment=environment,
        stop_seconds=math.ceil(settings.limits.drain_seconds) + _STOP_MARGIN_SECONDS,
    )
