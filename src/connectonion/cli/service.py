"""The systemd units that `--print-service` prints. As a module, it is a host's ExecStop, and root's ExecStart."""

import math
import os
import pwd
import re
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from connectonion.config.load import load_settings
from connectonion.core.errors import UsageError, UserError
from connectonion.core.text import printable
from connectonion.server.options import HostOptions
from connectonion.trust import levels
from connectonion.view.limits import enter_delegated_group
from connectonion.view.toolchains import locating_variables

# A host's commands read the user's files and /proc, and bubblewrap and Chromium need namespaces, so this is all that
# a host can have. RestrictSUIDSGID would disable openat2(), which bubblewrap and GNU tar use. ProtectClock would close
# every device, GPUs included, before systemd 252.
_HOST_HARDENING = """\
NoNewPrivileges=yes
ProtectSystem=full
ProtectKernelModules=yes
RestrictRealtime=yes
LockPersonality=yes
CapabilityBoundingSet=~CAP_SYS_TIME CAP_WAKE_ALARM
"""

# A relay only talks to the network. The home folder stays readable, as Python may be installed there.
RELAY_HARDENING = """\
NoNewPrivileges=yes
ProtectSystem=strict
ProtectControlGroups=yes
ProtectKernelModules=yes
RestrictRealtime=yes
LockPersonality=yes
RestrictSUIDSGID=yes
ProtectClock=yes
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

# What decides the host's owner, programs, relay and browser. Anyone can read a unit, so no key or proxy login goes in.
_CARRIED = r"HOME|LANG|TZ|CO_RELAY|CO_BROWSER_\w+"
_STOP_MARGIN_SECONDS = 15  # for ending the calls that outlast the drain, and the browser


def unit_text(
    description: str,
    arguments: Sequence[str],
    *,
    directory: str | None = None,
    environment: Mapping[str, str] | None = None,
    settings: str = "",
    module: str = "connectonion",
) -> str:
    """A system unit that runs `co ARGUMENTS...` as this user, with this Python. `settings` are further lines."""
    if "=" in sys.executable:  # `env` would take it for a variable
        raise UserError(f"a unit cannot run {sys.executable!r}: install Python under a path without =")
    certificates = {name: os.environ[name] for name in ("SSL_CERT_FILE", "SSL_CERT_DIR") if os.environ.get(name)}
    service = [
        f"ExecStart={_python(module, *arguments)}",
        f"User={_user()}",
        *([f"WorkingDirectory={_bare(directory)}"] if directory else []),
        *(
            f"Environment={_quoted(f'{name}={value}')}"
            for name, value in {**(environment or {}), **certificates}.items()
        ),
        "SyslogIdentifier=co",
        "Restart=on-failure",
        "RestartSec=2",
        "KillMode=mixed",
        "LimitNOFILE=131072",
    ]
    return "\n".join(
        [
            "[Unit]",
            f"Description={_bare(description)}",
            "Wants=network-online.target",
            "After=network-online.target",
            "\n[Service]",
            *service,
            *settings.splitlines(),
            "\n[Install]",
            "WantedBy=multi-user.target\n",
        ]
    )


def _python(module: str, *arguments: str) -> str:
    """A command line. With -P, a file in the working directory cannot stand in for one of our modules.

    Under SELinux, systemd may not start a program in a home folder, where pipx puts ours. `env` may.
    """
    words = "/usr/bin/env", sys.executable, "-P", "-m", module, *arguments
    return " ".join(_quoted(word).replace("$", "$$") for word in words)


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


def host_unit(project: str, options: HostOptions, argv: Sequence[str], *, allow_sudo: bool) -> str:
    """Refuses what the host itself would refuse at start, which systemd would otherwise retry for ever."""
    settings = load_settings(project)
    options.relay(settings, levels.load(options.trust or settings.trust, project).level)
    if options.port is not None and options.port not in range(65536):
        raise UsageError(f"--port must be from 0 to 65535, and not {options.port}")
    environment = {name: value for name, value in os.environ.items() if value and re.fullmatch(_CARRIED, name)}
    environment |= locating_variables(os.environ)
    environment["PATH"] = os.pathsep.join(dict.fromkeys(filter(os.path.isabs, os.get_exec_path())))
    service = (
        f"ExecStop={_python(__name__)} $MAINPID\n"
        f"TimeoutStopSec={math.ceil(settings.limits.drain_seconds) + _STOP_MARGIN_SECONDS}\n"
        "OOMPolicy=continue\n"  # or one command that is killed for memory would stop the host
        "TasksMax=75%\n"  # the default, 15%, is what one or two sandboxes may use on a small machine
    )
    # RLIMIT_NPROC spares root, so its sandboxes need control groups of their own. Any other host needs none.
    is_root = os.getuid() == 0
    service += "Delegate=pids\n" if is_root else ""
    hardening = _HOST_HARDENING if is_root else f"{_HOST_HARDENING}ProtectControlGroups=yes\n"
    return unit_text(
        f"ConnectOnion host ({printable(settings.name or os.path.basename(project))})",
        ["host", *(word for word in argv if word not in ("--print-service", "--allow-sudo"))],
        directory=project,
        environment=environment,
        # Each line of the hardening either implies NoNewPrivileges or would bind root's commands too.
        settings=service if allow_sudo else service + hardening,
        module=__name__ if is_root else "connectonion",
    )


def _stop_host(pids: Sequence[str]) -> None:
    """Let the host drain, and then let a browser that it started save its logins. systemd kills what is left."""
    from connectonion.browser import lifecycle

    for pid in pids:  # none if the host has ended by itself
        with suppress(ProcessLookupError, FileNotFoundError):
            os.kill(int(pid), signal.SIGTERM)
            while not _is_zombie(pid):  # not a pidfd, which some builds of Python lack
                time.sleep(0.05)
    with suppress(OSError, UserError):  # no browser has run
        lifecycle.stop_if_in_this_cgroup()


def _is_zombie(pid: str) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] == b"Z"


if __name__ == "__main__":
    if sys.argv[1:2] == ["host"]:
        enter_delegated_group()
        os.execv(sys.executable, [sys.executable, "-P", "-m", "connectonion", *sys.argv[1:]])
    _stop_host(sys.argv[1:])
