"""What a sandbox shows of the machine, as arguments for bubblewrap. The keeper then masks the secrets in it."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from connectonion.access.paths import resolve, scan_folder, within
from connectonion.helper.link import PACKAGE_ROOT

ISOLATION = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")
OWN_FOLDER = "/.sandbox"  # holds the spawner's code, and a HOME where the scope covers the real one
STAGE = "/dev/.keeper"  # where the keeper prepares its mounts
WALL_SCRATCH = "/dev/.scratch"

_KERNEL_FOLDERS = ("/proc", "/dev", "/sys")
_FOR_DEVICES = ("/sys/bus", "/sys/class", "/sys/dev", "/sys/devices", "/sys/module")
# Where version managers keep what their shims, and the venvs made from them, start.
_MANAGED = (
    *(".pyenv", ".rustup", ".nvm/versions", ".asdf/installs"),
    *(".local/share/uv/python", ".local/share/mise/installs"),
)
# A folder with one of these is all one toolchain: a venv, conda, pyenv and its like, a JDK, Go or Homebrew.
_TOOLCHAIN_MARKS = ("pyvenv.cfg", "conda-meta", "shims", "jmods", "go.env", "Cellar")
_TOOLCHAIN_PARTS = ("lib", "lib64", "libexec", "include")


class Spec(NamedTuple):
    """What the host asks a keeper to build. Paths are real."""

    isolated: bool  # a caller's sandbox; otherwise the wall, which shows the whole machine but for its secrets
    bubblewrap: str
    python: str
    landlock: int
    project: str
    home: str
    secrets: tuple[str, ...]  # the owner's list
    read: tuple[str, ...]
    write: tuple[str, ...] = ()  # for the wall, its scratch folder
    protected: tuple[str, ...] = ()
    system: tuple[str, ...] = ()
    search_path: str = ""
    shares_network: bool = False
    processes: int = 0
    memory_bytes: int = 0
    tmp_bytes: int = 0


class Layout:
    """The mounts of one sandbox or wall."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.write: list[str] = []
        self.devices: list[str] = []
        self.expected: dict[str, os.stat_result] = {}  # the file that each path of the scope must show
        self.private: list[str] = []  # folders in the sandbox's own temporary space
        self.roots: list[str]  # the outermost paths of the machine that show inside
        self.scope: list[str]  # those of them that are searched for secrets to any depth
        if spec.isolated:
            self._plan_sandbox()
        else:
            self._plan_wall()

    def shows(self, path: str) -> bool:
        return any(within(path, root) for root in self.roots)

    def lets_write(self, path: str) -> bool:
        """Whether a path lies in a writable mount, protected or not."""
        return any(within(path, root) for root in self.write)

    def _plan_wall(self) -> None:
        self.roots, self.scope = ["/"], _outermost([self.spec.project, *self.spec.read])
        self.env = {"TMPDIR": WALL_SCRATCH}
        self.package_root = PACKAGE_ROOT
        self.arguments = ["--ro-bind", "/", "/", "--dev", "/dev", "--ro-bind-try", "/dev/shm", "/dev/shm"]
        self.arguments += ["--bind", self.spec.write[0], WALL_SCRATCH]
        if os.geteuid() == 0:
            self.arguments += ["--cap-add", "CAP_DAC_READ_SEARCH"]

    def _plan_sandbox(self) -> None:
        spec = self.spec
        self.devices = [path for path in spec.write if within(path, "/dev") and path != "/dev" and os.path.exists(path)]
        self.write = list(_mountable(spec.write))
        self.scope = _outermost([*self.write, *_mountable(spec.read)])
        self.expected = {path: _status(path) for path in (*self.scope, *self.write)}
        self._links: set[str] = set(resolve(spec.home, "/").links)
        system = [path for path in spec.system if not any(within(path, folder) for folder in _KERNEL_FOLDERS)]
        system += ["/etc/resolv.conf", *(_FOR_DEVICES if self.devices else ["/sys/devices/system"])]
        self.roots = _outermost([*self.scope, *self._real(system)])
        self.roots = _outermost([*self.roots, *self._toolchains()])

        home = os.path.realpath(spec.home)
        private_home = f"{OWN_FOLDER}/home" if self.shows(home) or home == "/" or within(home, "/dev") else home
        self.private = [path for path in ("/tmp", "/var/tmp", private_home) if not self.shows(path)]
        self.env = {"HOME": private_home} if "/tmp" in self.private else {"HOME": private_home, "TMPDIR": private_home}
        self.package_root = OWN_FOLDER

        # The home folder and the project show as empty if they are outside the scope, even inside a system folder such
        # as /usr/src/app. The project must exist all the same, since commands start there.
        unread = [path for path in (home, spec.project) if not any(within(path, root) for root in self.scope)]
        emptied = [path for path in unread if self.shows(path) or (path == spec.project and path != private_home)]
        self._mounts = (
            dict.fromkeys(emptied, "--tmpfs")
            | dict.fromkeys([*self.roots, *self.scope], "--ro-bind")
            | dict.fromkeys(self.write, "--bind")
            | dict.fromkeys(filter(os.path.exists, spec.protected), "--ro-bind")
            | dict.fromkeys(self.devices, "--dev-bind")
        )
        self.arguments = [*ISOLATION, "--as-pid-1", "--proc", "/proc", "--dev", "/dev", *self._mount_arguments()]
        if not spec.shares_network:
            self.arguments.append("--unshare-net")

    def _mount_arguments(self) -> Iterator[str]:
        yield from ("--ro-bind", f"{PACKAGE_ROOT}/connectonion", f"{OWN_FOLDER}/connectonion")
        for folder in (*self.private, f"{OWN_FOLDER}/shm"):
            yield from ("--dir", folder)
        for path, option in sorted(self._mounts.items()):
            yield from (option, path) if option == "--tmpfs" else (option, path, path)
        for link in sorted(self._links):
            if not self.shows(link):
                yield from ("--symlink", os.readlink(link), link)
        for path, option in self._mounts.items():
            if option == "--tmpfs":
                yield from ("--remount-ro", path)

    def _real(self, paths: Iterable[str]) -> Iterator[str]:
        """Where the paths that exist lead. The links on the way are made inside too."""
        for path in paths:
            real, links, status = resolve(path, "/")
            if status:
                self._links.update(links)
                yield real

    def _toolchains(self) -> list[str]:
        """The folders on the host's PATH, and what their programs need, but never a whole home folder or project."""
        spec = self.spec
        home = os.path.realpath(spec.home)
        folders = set(self._real([*spec.search_path.split(":"), os.path.dirname(spec.python)]))
        for folder in list(folders):
            folders.update(self._linked_programs(folder))
        found = list(self._real(f"{home}/{path}" for path in _MANAGED))
        for folder in folders:
            prefix, name = os.path.split(folder)
            found.append(folder)
            if name in ("bin", "sbin", "shims", "condabin") and not within(home, prefix):
                is_whole = any(os.path.exists(f"{prefix}/{mark}") for mark in _TOOLCHAIN_MARKS)
                parts = (f"{prefix}/{part}" for part in _TOOLCHAIN_PARTS)
                found += [prefix] if is_whole else [p for p in parts if os.path.isdir(p) and not os.path.islink(p)]
        return [path for path in found if not within(home, path) and not within(spec.project, path)]

    def _linked_programs(self, folder: str) -> Iterator[str]:
        """What the links in a folder on PATH lead to: each program, or the whole of the `bin` folder that it is in."""
        for entry in scan_folder(folder):
            if not entry.is_symlink() or not os.path.isfile(entry) or self.shows(os.path.realpath(entry)):
                continue
            further_links = (link for link in resolve(entry.path, "/").links if os.path.dirname(link) != folder)
            if any(within(link, self.spec.project) or self.lets_write(link) for link in further_links):
                continue  # a link that a caller could have made must not choose what is shown
            for program in self._real([entry.path]):
                parent = os.path.dirname(program)
                yield parent if os.path.basename(parent) == "bin" else program


def _mountable(paths: Iterable[str]) -> Iterator[str]:
    """The scope's paths that exist, less the kernel's own. One that has become a link since it was read is left out."""
    for path in paths:
        if path == "/":
            yield from _mountable(entry.path for entry in scan_folder("/") if entry.name != "tmp")
        elif path.split("/")[1] not in ("proc", "dev") and os.path.exists(path) and os.path.realpath(path) == path:
            yield path


def _status(path: str) -> os.stat_result:
    """The status of the file at a real path. Raises OSError if a caller has just put a link on the way to it."""
    fd = os.open(path, os.O_PATH)
    try:
        if os.readlink(f"/proc/self/fd/{fd}") != path:
            raise OSError(f"{path} changed while the sandbox was being built")
        return os.fstat(fd)
    finally:
        os.close(fd)


def _outermost(paths: Iterable[str]) -> list[str]:
    found: list[str] = []
    for path in sorted(set(paths), key=len):
        if not any(within(path, other) for other in found):
            found.append(path)
    return found
