"""What a view shows of the machine, as arguments for bubblewrap. Its keeper then masks the secrets in it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from connectonion.access.paths import outermost, resolve, scan_folder, within
from connectonion.helper.link import PACKAGE_ROOT

ISOLATION = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")
OWN_FOLDER = "/.sandbox"  # holds the spawner's code, and a HOME where the scope covers the real one
PUBLISHED = f"{OWN_FOLDER}/proxy"  # files that tell programs about the proxy
STAGE = "/dev/.keeper"  # where the keeper prepares its mounts
SCRATCH = "/dev/.scratch"  # the one writable folder in the view of the whole machine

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

    bubblewrap: str
    python: str
    landlock: int
    scratch: str | None = None  # for the view of the whole machine. A caller's sandbox has None, and all that follows.
    project: str = ""
    home: str = ""
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()
    system: tuple[str, ...] = ()
    search_path: str = ""
    shares_network: bool = False
    processes: int = 0
    memory_bytes: int = 0
    tmp_bytes: int = 0
    draft: str | None = None  # the folder to show in place of the project
    beside_draft: tuple[str, ...] = ()  # the project's own paths that show in it, read-only

    @property
    def is_sandbox(self) -> bool:
        return self.scratch is None


class Shown(NamedTuple):
    """Which of the machine's files a view shows. The keeper sends this to the host, which chooses the masks by it."""

    mounts: Mapping[str, str]  # as in `Root`
    scope: Sequence[str]  # the outermost paths of the scope, in which a secret may lie at any depth
    env: Mapping[str, str]  # added to each command's environment


class MachineLayout:
    """The whole machine, read-only. It stands behind the shipped entries, whose guards keep to each scope."""

    package_root = PACKAGE_ROOT

    def __init__(self, spec: Spec) -> None:
        self.shown = Shown({"/": "read", "/dev": "own", "/dev/shm": "read"}, (), {"TMPDIR": SCRATCH})
        self.arguments = ["--ro-bind", "/", "/", "--dev", "/dev", "--ro-bind-try", "/dev/shm", "/dev/shm"]
        self.arguments += ["--bind", str(spec.scratch), SCRATCH]
        if os.geteuid() == 0:
            self.arguments += ["--cap-add", "CAP_DAC_READ_SEARCH"]


class SandboxLayout:
    """One caller's scope, the system and its toolchains, in namespaces of their own."""

    package_root = OWN_FOLDER

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.devices = [path for path in spec.write if within(path, "/dev") and path != "/dev" and os.path.exists(path)]
        self.write = list(self._mountable(spec.write))
        scope = outermost({*self.write, *self._mountable(spec.read)})
        self._links: set[str] = set(resolve(spec.home, "/").links)
        system = [path for path in spec.system if not any(within(path, folder) for folder in _KERNEL_FOLDERS)]
        system += ["/etc/resolv.conf", *(_FOR_DEVICES if self.devices else ["/sys/devices/system"])]
        self.roots = outermost({*scope, *self._real(system)})  # the outermost paths of the machine that show inside
        self.roots = outermost({*self.roots, *self._toolchains()})

        home = os.path.realpath(spec.home)
        private_home = f"{OWN_FOLDER}/home" if self.shows(home) or home == "/" or within(home, "/dev") else home
        self.private = [path for path in ("/tmp", "/var/tmp", private_home) if not self.shows(path)]
        env = {"HOME": private_home} if "/tmp" in self.private else {"HOME": private_home, "TMPDIR": private_home}

        # The home folder and the project show as empty if they are outside the scope, even inside a system folder such
        # as /usr/src/app. The project must exist all the same, since commands start there.
        unread = [path for path in (home, spec.project) if not any(within(path, root) for root in scope)]
        emptied = [path for path in unread if self.shows(path) or (path == spec.project and path != private_home)]
        self._mounts = dict.fromkeys(emptied, "--tmpfs") | dict.fromkeys([*self.roots, *scope], "--ro-bind")
        if spec.draft:
            self._mounts[spec.project] = "--bind" if self.lets_write(spec.project) else "--ro-bind"
        self._mounts |= dict.fromkeys(self.write, "--bind")
        self._mounts |= dict.fromkeys(filter(os.path.exists, (*spec.protected, *spec.beside_draft)), "--ro-bind")
        self._mounts |= dict.fromkeys(self.devices, "--dev-bind")
        # The file that each of these must show. A caller could put a link in the way before bubblewrap gets there.
        checked = (*scope, *self.write, *filter(self._mounts.__contains__, spec.beside_draft))
        self.expected = {path: _status(self._source(path)) for path in checked}

        self.arguments = [*ISOLATION, "--as-pid-1", "--proc", "/proc", "--dev", "/dev", *self._mount_arguments()]
        if not spec.shares_network:
            self.arguments.append("--unshare-net")
        mounts = {path: self._access(path, option) for path, option in self._mounts.items()}
        self.shown = Shown({"/": "own", **mounts}, [path for path in scope if mounts[path] != "own"], env)

    def shows(self, path: str) -> bool:
        return any(within(path, root) for root in self.roots)

    def lets_write(self, path: str) -> bool:
        """Whether a path lies in a writable mount, protected or not."""
        return any(within(path, root) for root in self.write)

    def _source(self, path: str) -> str:
        """Where the machine keeps what shows at a path."""
        spec = self.spec
        if spec.draft and within(path, spec.project) and not any(within(path, real) for real in spec.beside_draft):
            return spec.draft + path[len(spec.project) :]
        return path

    def _access(self, path: str, option: str) -> str:
        if option == "--tmpfs" or self._source(path) != path:
            return "own"
        return "write" if self.lets_write(path) else "read"

    def _mount_arguments(self) -> Iterator[str]:
        yield from ("--ro-bind", f"{PACKAGE_ROOT}/connectonion", f"{OWN_FOLDER}/connectonion")
        for folder in (*self.private, f"{OWN_FOLDER}/shm", PUBLISHED):
            yield from ("--dir", folder)
        for path, option in sorted(self._mounts.items()):
            yield from (option, path) if option == "--tmpfs" else (option, self._source(path), path)
        for link in sorted(self._links):
            if not self.shows(link):
                yield from ("--symlink", os.readlink(link), link)
        for path, option in self._mounts.items():
            if option == "--tmpfs":
                yield from ("--remount-ro", path)

    def _mountable(self, paths: Iterable[str]) -> Iterator[str]:
        """The scope's paths that exist, less the kernel's own. One that has become a link is left out."""
        for path in paths:
            source = self._source(path)
            if path == "/":
                yield from self._mountable(entry.path for entry in scan_folder("/") if entry.name != "tmp")
            elif (
                path.split("/")[1] not in ("proc", "dev")
                and os.path.exists(source)
                and os.path.realpath(source) == source
            ):
                yield path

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
        found = [path for path in found if self._source(path) == path]  # a draft has its own copy of the project's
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


def _status(path: str) -> os.stat_result:
    """The status of the file at a real path. Raises OSError if a caller has just put a link on the way to it."""
    fd = os.open(path, os.O_PATH)
    try:
        if os.readlink(f"/proc/self/fd/{fd}") != path:
            raise OSError(f"{path} changed while the sandbox was being built")
        return os.fstat(fd)
    finally:
        os.close(fd)
