"""The unit that `co host --print-service` prints."""

import math
import os
from collections.abc import Sequence

from connectonion.cli.service import unit_text
from connectonion.config.load import load_settings
from connectonion.display import printable
from connectonion.errors import UsageError
from connectonion.server.options import HostOptions
from connectonion.trust import policy

# What decides the host's owner, programs and relay. Anyone can read a unit, so no key or proxy login goes in.
_CARRIED = ("HOME", "LANG", "TZ", "CO_RELAY")
_STOP_MARGIN_SECONDS = 15  # for ending the calls that outlast the drain


def host_unit(project: str, options: HostOptions, argv: Sequence[str]) -> str:
    """Refuses what the host itself would refuse at start, which systemd would otherwise retry for ever."""
    settings = load_settings(project)
    options.relay(settings, policy.load(options.trust or settings.trust, project).level)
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
