"""What a command inherits: a minimal environment, and programs from fixed places."""

import os
import pwd
import re
import time
from collections.abc import Mapping, Sequence

_INHERITED = ("USER", "LOGNAME", "LANG", "LANGUAGE", "TZ")
_REMEMBER_SECONDS = 1  # walking PATH costs as much as the rest of a check
_LOCALE = re.compile(r"(?!\.)[A-Za-z0-9_.@+-]{0,64}")
_ZONE = re.compile(r"(?!:?/|.*\.\.)[A-Za-z0-9_+:,./<>-]{0,128}")


class Environment:
    def __init__(self, host: Mapping[str, str], home: str, pass_env: Sequence[str] = ()) -> None:
        # A relative entry would let a file in the caller's working folder pass for a listed program.
        absolute = [folder for folder in host.get("PATH", "").split(":") if folder.startswith("/")]
        folders = absolute or os.defpath.split(":")
        self._search = [os.path.join(folder, "") for folder in dict.fromkeys(folders)]
        inherited = {name: value for name, value in host.items() if name in _INHERITED or name.startswith("LC_")}
        self._found: dict[str, tuple[str, float]] = {}
        self.home = home
        self.minimal: Mapping[str, str] = {**inherited, "PATH": ":".join(folders), "HOME": home}
        self.variables: Mapping[str, str] = {**_set_by_bash(), **self.minimal}  # what `$NAME` can be in a line
        self.for_owner: Mapping[str, str] = {**{name: host[name] for name in pass_env if name in host}, **self.minimal}

    def find_program(self, name: str, cwd: str) -> str | None:
        if "/" in name:
            return os.path.join(cwd, name)
        now = time.monotonic()
        path, found_at = self._found.get(name, ("", 0.0))
        if path and now - found_at < _REMEMBER_SECONDS and os.access(path, os.X_OK):
            return path
        for folder in self._search:
            if os.access(folder + name, os.X_OK) and os.path.isfile(folder + name):
                self._found[name] = (folder + name, now)
                return folder + name
        return None


def _set_by_bash() -> dict[str, str]:
    try:
        shell = pwd.getpwuid(os.getuid()).pw_shell
    except KeyError:
        shell = "/bin/sh"
    return {"SHELL": shell, "HOSTNAME": os.uname().nodename, "UID": str(os.getuid()), "EUID": str(os.geteuid())}


def names_no_file(name: str, value: str) -> bool:
    """The C library reads a file for a locale or a zone, and takes a path for either."""
    return name == "NO_COLOR" or (_ZONE if name == "TZ" else _LOCALE).fullmatch(value) is not None
