"""What `co status` says, at the host's own terminal and to a remote caller."""

import json
from collections.abc import Mapping

from connectonion.display import printable


def render_status(status: Mapping[str, object], *, as_json: bool) -> str:
    if as_json:
        return json.dumps(status) + "\n"
    shown = {name: value for name, value in status.items() if value is not None and name != "running"}
    if "running" in status:
        shown["host"] = "running" if status["running"] else "not running (start it with: co host)"
    return "".join(f"{name:<8} {printable(str(value))}\n" for name, value in shown.items())


def describe_sandbox(mode: str, landlock_version: int) -> str:
    if mode == "off":
        return "off (set in host.yaml)"
    if not landlock_version:
        return "unavailable (this system has no Landlock), so the guards stand alone"
    return "landlock" if landlock_version >= 4 else "landlock (files only: this kernel cannot stop TCP)"
