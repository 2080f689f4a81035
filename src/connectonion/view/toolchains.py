"""Which of the machine's folders hold its compilers and interpreters, so that a sandbox can show them and no more."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from connectonion.access.paths import resolve, scan_folder, within

# Each variable that names a toolchain's folder, and where a version manager has that in the home folder by default.
_FOLDERS = {
    **dict.fromkeys(("JAVA_HOME", "JDK_HOME", "GRAALVM_HOME", "GOROOT", "DOTNET_ROOT", "CONDA_PREFIX"), ""),
    **dict.fromkeys(("ANDROID_HOME", "ANDROID_SDK_ROOT", "ANDROID_NDK_HOME", "CUDA_HOME", "CUDA_PATH"), ""),
    **dict.fromkeys(("MAVEN_HOME", "M2_HOME", "GRADLE_HOME"), ""),
    "RUSTUP_HOME": ".rustup",
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "NVM_DIR": ".nvm",
    "VOLTA_HOME": ".volta",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
}
_MAVEN = ("bin", "boot", "lib", "conf/logging")  # the rest of `conf` may hold a repository's password
# Only these parts of each folder are shown. The rest is the manager's state, of which the caller has its own.
_ONLY_PARTS = {
    "MAVEN_HOME": _MAVEN,
    "M2_HOME": _MAVEN,
    "NVM_DIR": ("versions", "alias", "nvm.sh"),
    "ASDF_DATA_DIR": ("installs", "plugins", "shims"),
    "MISE_DATA_DIR": ("installs", "plugins", "shims"),
}
_VERSIONS = ("RUSTUP_TOOLCHAIN", "PYENV_VERSION", "RBENV_VERSION", "GOTOOLCHAIN")
# A folder with one of these is all one toolchain: a venv, conda, pyenv and its like, a JDK, Go or Homebrew.
_MARKS = ("pyvenv.cfg", "conda-meta", "shims", "jmods", "lib/jrt-fs.jar", "go.env", "Cellar")
_PARTS = ("lib", "lib64", "libexec", "include", "boot", "conf/logging")
_PROGRAM_FOLDERS = ("bin", "sbin", "shims", "condabin")
_SETTINGS_BYTES = 1 << 20


def locating_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those of the host's variables that only say where a toolchain is, or which version to use."""
    folders = {name: value for name in _FOLDERS if (value := environment.get(name, "")).startswith("/")}
    return folders | {name: environment[name] for name in _VERSIONS if name in environment}


class Toolchains:
    """The folders on a PATH and in `variables`, and what their programs need, but never a whole home folder.

    `is_callers` says whether a caller could have made a path. Such a link is not followed, or it could expose anything.
    """

    def __init__(
        self, programs: Iterable[str], variables: Mapping[str, str], home: str, is_callers: Callable[[str], bool]
    ) -> None:
        self._home, self._is_callers = home, is_callers
        self.links: set[str] = set()  # on the way to the folders
        self.folders = set(self._real(programs))
        self.folders.update([linked for folder in self.folders for linked in self._linked_programs(folder)])
        self.folders.update([part for folder in self.folders for part in self._beside(folder)])
        self.variables = dict(variables)
        self.defaults: dict[str, str] = {}  # the variables to add where HOME is not the home folder's path
        for name, default in _FOLDERS.items():
            if folder := variables.get(name) or (default and f"{home}/{default}"):
                paths = (f"{folder}/{part}" for part in _ONLY_PARTS.get(name, (".",)))
                found = list(self._real(filter(self._is_owners, paths)))
                self.folders.update(found)
                self.defaults |= {name: folder} if found else {}
        self.folders.update(self._real(filter(self._is_owners, [f"{home}/.tool-versions"])))
        self.folders = {folder for folder in self.folders if not within(home, folder)}

    def mise_settings(self) -> bytes | None:
        """The versions that the owner chose in mise, without the rest of its settings, which may hold secrets."""
        if "MISE_DATA_DIR" not in self.defaults:
            return None
        import tomllib

        with (
            suppress(OSError, ValueError, AttributeError),
            open(f"{self._home}/.config/mise/config.toml", "rb") as file,
        ):
            tools = tomllib.loads(file.read(_SETTINGS_BYTES).decode()).get("tools", {})
            versions = {name: each.get("version") if isinstance(each, dict) else each for name, each in tools.items()}
            chosen = (f"{json.dumps(name)} = {json.dumps(each)}\n" for name, each in versions.items() if _is_text(each))
            return "".join(("[tools]\n", *chosen)).encode()
        return None

    def _real(self, paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            real, links, status = resolve(path, "/")
            if status and path:
                self.links.update(links)
                yield real

    def _is_owners(self, path: str) -> bool:
        return not any(map(self._is_callers, resolve(path, "/").links))

    def _beside(self, folder: str) -> Iterator[str]:
        """What the programs in a folder need of the folder above it."""
        prefix, name = os.path.split(folder)
        if name not in _PROGRAM_FOLDERS or within(self._home, prefix) or prefix == "/usr":
            return
        if any(os.path.exists(f"{prefix}/{mark}") for mark in _MARKS) and os.path.basename(prefix) != "mise":
            yield prefix
            return
        # A program's own folder in `share` is a part of it, but in ~/.local it holds the owner's data.
        is_local = os.path.basename(prefix) == ".local"
        programs = {"cmake"} if is_local else {entry.name for entry in scan_folder(folder)}
        shared = (each.name for each in scan_folder(f"{prefix}/share") if re.split(r"-|\d", each.name)[0] in programs)
        parts = (f"{prefix}/{part}" for part in (*_PARTS, *(f"share/{name}" for name in shared)))
        yield from (part for part in parts if os.path.isdir(part) and os.path.realpath(part) == part)

    def _linked_programs(self, folder: str) -> Iterator[str]:
        """What the links in a folder on PATH lead to: each program, or the whole of the `bin` folder that it is in."""
        for entry in scan_folder(folder):
            if not entry.is_symlink() or not (real := _real_file(entry.path)):
                continue
            if within(real, "/usr") or os.path.dirname(real) == folder:
                continue
            further_links = (link for link in resolve(entry.path, "/").links if os.path.dirname(link) != folder)
            for program in () if any(map(self._is_callers, further_links)) else self._real([entry.path]):
                parent = os.path.dirname(program)
                yield parent if os.path.basename(parent) == "bin" else program


def _real_file(path: str) -> str | None:
    """The real path of a regular file, or None. The kernel is asked, as `realpath` is slow for all of /usr/bin."""
    with suppress(OSError):
        fd = os.open(path, os.O_PATH)
        try:
            return os.readlink(f"/proc/self/fd/{fd}") if os.path.isfile(fd) else None
        finally:
            os.close(fd)
    return None


def _is_text(version: object) -> bool:
    return all(isinstance(each, str) for each in (version if isinstance(version, list) else [version]))
