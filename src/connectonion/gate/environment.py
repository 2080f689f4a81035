"""What a command inherits from the host, and which files it would run."""

import os
import pwd
import re
import time
from collections.abc import Iterable, Mapping, Sequence

_INHERITED = ("USER", "LOGNAME", "LANG", "LANGUAGE", "TZ")
_REMEMBER_SECONDS = 1  # walking PATH costs as much as the rest of a check
# Programs that run a script, or another program, which their arguments name.
RUNS_A_FILE = re.compile(
    r"(ba|da|z|k|c|tc|fi|a|pw)?sh|(python|pypy|perl|ruby|php|lua|tclsh)[\d.]*|node|deno|bun|Rscript|java"
    r"|env|sudo|doas|nice|ionice|nohup|timeout|time|setsid|stdbuf|uv|poetry"
)


class Environment:
    """What a command inherits: a minimal set of variables, and programs from fixed places."""

    def __init__(self, host: Mapping[str, str], home: str, pass_env: Sequence[str] = ()) -> None:
        # A relative entry would let a file in the caller's working folder pass for a listed program.
        absolute = [folder for folder in host.get("PATH", "").split(":") if folder.startswith("/")]
        folders = absolute or os.defpath.split(":")
        self._search = [os.path.join(folder, "") for folder in dict.fromkeys(folders)]
        inherited = {name: value for name, value in host.items() if name in _INHERITED or name.startswith("LC_")}
        self._found: dict[str, tuple[str, float]] = {}
        self._first_code: dict[tuple[str, ...], list[str]] = {}
        self._host, self.home = host, home
        self.minimal: Mapping[str, str] = {**inherited, "PATH": ":".join(folders), "HOME": home}
        self.variables: Mapping[str, str] = {**_set_by_bash(), **self.minimal}  # what `$NAME` can be in a line
        self._passed = {name: host[name] for name in pass_env if name in host}

    @property
    def for_owner(self) -> Mapping[str, str]:
        """What a command of the owner's own entries gets."""
        return {**self.user_services, **self._passed, **self.minimal}

    @property
    def user_services(self) -> Mapping[str, str]:
        """XDG_RUNTIME_DIR, by which `systemctl --user` and rootless containers find the user's services.

        A host that runs as a service lacks the variable, and the folder comes and goes with the user's logins, so it is
        looked for each time.
        """
        folder = self._host.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
        return {"XDG_RUNTIME_DIR": folder} if os.path.isdir(folder) else {}

    def of_role(self, env: Iterable[tuple[str, str]], pass_env: Iterable[str]) -> dict[str, str]:
        """What a role adds for its sandboxed commands."""
        return {**{name: self._host[name] for name in pass_env if name in self._host}, **dict(env)}

    def passing(self, pass_env: Sequence[str]) -> "Environment":
        """The same, with other variables passed to the owner's entries."""
        changed = Environment(self._host, self.home, pass_env)
        changed._first_code = self._first_code
        return changed

    def first_code_of(self, argv: tuple[str, ...], cwd: str) -> list[str]:
        """The real paths of `code_of`, as they were when this was first asked. A later file may be a caller's."""
        if argv not in self._first_code:
            files = self.code_of(argv, cwd)
            self._first_code[argv] = [os.path.realpath(file) for file in files if os.path.isfile(file)]
        return self._first_code[argv]

    def code_of(self, argv: Sequence[str], cwd: str) -> list[str]:
        """The files that a command is known to run: its program, a script handed to that, and their interpreters."""
        files = [program] if (program := self.find_program(argv[0], cwd)) else []
        if RUNS_A_FILE.fullmatch(os.path.basename(argv[0])):
            paths = [os.path.join(cwd, word) for word in argv[1:] if not word.startswith("-")]
            files += [path for path in paths if os.path.isfile(path)][:1]
        return files + [interpreter for file in files if (interpreter := _interpreter(file))]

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


def _interpreter(script: str) -> str | None:
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        return None
    with open(script, "rb") as file:
        found = re.match(rb"#![ \t]*(/[^\s\0]+)", file.read(256))
    return os.fsdecode(found[1]) if found else None


def _set_by_bash() -> dict[str, str]:
    try:
        shell = pwd.getpwuid(os.getuid()).pw_shell
    except KeyError:
        shell = "/bin/sh"
    return {"SHELL": shell, "HOSTNAME": os.uname().nodename, "UID": str(os.getuid()), "EUID": str(os.geteuid())}
