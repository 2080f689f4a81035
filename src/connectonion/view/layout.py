"""What a view shows of the machine. bubblewrap starts it, and its keeper mounts the rest and masks the secrets."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from connectonion.access.paths import outermost, prefixes, resolve, scan_folder, within
from connectonion.core.modules import PACKAGE_ROOT, ROOT_IN_SANDBOX
from connectonion.view.toolchains import Toolchains

ISOLATION = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")
OWN_FOLDER = ROOT_IN_SANDBOX  # holds the spawner's code, and a HOME where the scope covers the real one
PUBLISHED = f"{OWN_FOLDER}/proxy"  # files that tell programs about the proxy
STAGE = "/dev/.keeper"  # where the keeper prepares its mounts
SCRATCH = "/dev/.scratch"  # the one writable folder in the view of the whole machine

_KERNEL_FOLDERS = ("/proc", "/dev", "/sys")
_FOR_DEVICES = ("/sys/bus", "/sys/class", "/sys/dev", "/sys/devices", "/sys/module")
# Some systems keep these elsewhere, and link to them.
_LINKED = (
    "/etc/resolv.conf",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
    "/var/lib/ca-certificates",
)


class Spec(NamedTuple):
    """What the host asks a keeper to build. Paths are real."""

    bubblewrap: str
    python: str
    landlock: int
    scratch: str | None = None  # set for the view of the whole machine. The fields below are for a sandbox.
    project: str = ""
    home: str = ""
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()
    system: tuple[str, ...] = ()
    search_path: str = ""
    variables: tuple[tuple[str, str], ...] = ()  # those of the host's that locate toolchains
    shares_network: bool = False
    processes: int = 0
    memory_bytes: int = 0
    tmp_bytes: int = 0
    disk_free_bytes: int = 0
    kept_home: str | None = None  # the folder to show as HOME. With None, that is in memory.
    ignored_by_git: bytes = b""  # the owner's own ignore rules
    git_settings: str = ""  # the value of GIT_CONFIG_PARAMETERS, if it needs one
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
    """The whole machine, read-only. Shipped entries run in it, and their guards enforce each caller's scope."""

    package_root = PACKAGE_ROOT

    def __init__(self, spec: Spec) -> None:
        self.shown = Shown({"/": "read", "/dev": "own", "/dev/shm": "read"}, (), {"TMPDIR": SCRATCH})
        self.arguments = ["--ro-bind", "/", "/", "--dev", "/dev", "--ro-bind-try", "/dev/shm", "/dev/shm"]
        self.arguments += ["--bind", str(spec.scratch), SCRATCH]
        if os.geteuid() == 0:
            self.arguments += ["--cap-add", "CAP_DAC_READ_SEARCH"]


class Mount(NamedTuple):
    """What a sandbox has at one path."""

    source: str  # a real path of the machine, or with `in_memory`, a path in the sandbox's tmpfs
    is_writable: bool = False
    is_callers: bool = False  # a HOME or a draft, in which the caller chooses every name
    in_memory: bool = False
    is_device: bool = False
    contents: bytes | None = None  # of a file that is made in memory


class SandboxLayout:
    """One caller's scope, the system and its toolchains, in namespaces of their own.

    Old versions of bubblewrap follow a link on the way to a mount point, even out of the sandbox. So `arguments` hold
    only `base`, whose paths lie in no other mount, and which is enough to start Python. The keeper adds the rest.
    """

    package_root = OWN_FOLDER

    def __init__(self, spec: Spec) -> None:
        self.spec, home = spec, os.path.realpath(spec.home)
        devices = [path for path in spec.write if within(path, "/dev") and path != "/dev" and os.path.exists(path)]
        self._write = list(self._mountable(spec.write))
        self.scope = outermost({*self._write, *self._mountable(spec.read)})
        programs = [*spec.search_path.split(":"), os.path.dirname(spec.python)]
        toolchains = Toolchains(programs, dict(spec.variables), home, self._could_be_callers)
        links = {*resolve(spec.home, "/").links, *toolchains.links}
        base = {path for path in toolchains.folders if self._source(path) == path and not within(spec.project, path)}
        system = [path for path in spec.system if not any(within(path, folder) for folder in _KERNEL_FOLDERS)]
        for path in (*system, *_LINKED, *(_FOR_DEVICES if devices else ["/sys/devices/system"])):
            if (found := resolve(path, "/")).status:
                links.update(found.links)
                base.add(found.path)
        self.base = outermost(base)
        self._roots = outermost({*self.scope, *base})  # the outermost paths of the machine that show inside
        self.links = {link: os.readlink(link) for link in links if not self.shows(link)}

        self.mounts: dict[str, Mount] = {}
        self._env = dict(toolchains.variables)
        self._env |= {"GIT_CONFIG_PARAMETERS": spec.git_settings} if spec.git_settings else {}
        self._add_private_folders(home, toolchains)
        self._add_scope()
        self.mounts |= {path: Mount(path, is_device=True) for path in devices}
        self._add_files(toolchains)

        self.arguments = [*ISOLATION, "--as-pid-1", "--proc", "/proc", "--dev", "/dev", "--dir", PUBLISHED]
        self.arguments += [] if spec.shares_network else ["--unshare-net"]
        self.arguments += ["--ro-bind", f"{PACKAGE_ROOT}/connectonion", f"{OWN_FOLDER}/connectonion"]
        for path in sorted(outermost({*base, *links})):
            self.arguments += ["--ro-bind", path, path] if path in base else ["--symlink", os.readlink(path), path]

    @property
    def shown(self) -> Shown:
        mounts = {
            path: "own" if self._is_own(path) else "write" if self._lets_write(path) else "read" for path in self.mounts
        }
        return Shown({"/": "own", **mounts}, [path for path in self.scope if mounts[path] != "own"], self._env)

    def shows(self, path: str) -> bool:
        return not self._roots.isdisjoint(prefixes(path))

    def _is_own(self, path: str) -> bool:
        return self.mounts[path].in_memory or self.mounts[path].source != path

    def _lets_write(self, path: str) -> bool:
        """Whether a path lies in a writable mount, protected or not."""
        return any(within(path, root) for root in self._write)

    def _could_be_callers(self, path: str) -> bool:
        return within(path, self.spec.project) or self._lets_write(path)

    def _add_private_folders(self, home: str, toolchains: Toolchains) -> None:
        spec = self.spec
        # The home folder and the project show as empty if they are outside the scope, even inside a system folder such
        # as /usr/src/app. The project must exist all the same, since commands start there.
        for path in (home, spec.project):
            if self.scope.isdisjoint(prefixes(path)) and (self.shows(path) or path == spec.project):
                self.mounts[path] = Mount(f"{OWN_FOLDER}/empty{path}", in_memory=True)
        for path in ("/tmp", "/var/tmp", "/dev/shm"):
            if not self.shows(path):
                self.mounts[path] = Mount(f"{OWN_FOLDER}/private{path}", is_writable=True, in_memory=True)
        if self.shows(home) or home == "/" or within(home, "/dev"):
            home, self._env = f"{OWN_FOLDER}/home", toolchains.defaults | self._env
        self.mounts[home] = Mount(f"{OWN_FOLDER}/private/home", is_writable=True, in_memory=True)
        if spec.kept_home:
            self.mounts[home] = Mount(spec.kept_home, is_writable=True, is_callers=True)
        self._env |= {"HOME": home, "TMPDIR": home} if self.shows("/tmp") else {"HOME": home}

    def _add_scope(self) -> None:
        spec = self.spec
        held = filter(os.path.exists, (*spec.protected, *spec.beside_draft))
        writable = dict.fromkeys((*self._roots, *self.scope), False)
        writable |= {spec.project: self._lets_write(spec.project)} if spec.draft else {}
        writable |= dict.fromkeys(self._write, True) | dict.fromkeys(held, False)
        for path, is_writable in writable.items():
            self.mounts[path] = Mount(self._source(path), is_writable, is_callers=self._source(path) != path)

    def _add_files(self, toolchains: Toolchains) -> None:
        home, files = self._env["HOME"], {}
        if self.spec.ignored_by_git:
            files[f"{home}/.config/git/ignore"] = self.spec.ignored_by_git
        if versions := toolchains.mise_settings():
            files[f"{home}/.config/mise/conf.d/host.toml"] = versions
        if not self.spec.shares_network and (hosts := _hosts_with_own_name()):
            files["/etc/hosts"] = hosts
        if users := _users_with_home(home):
            files["/etc/passwd"] = users
        for path, contents in files.items():
            if self.shows(path) != within(path, home) and self.scope.isdisjoint(prefixes(path)):
                self.mounts[path] = Mount(f"{OWN_FOLDER}/files{path}", in_memory=True, contents=contents)

    def _source(self, path: str) -> str:
        """Where the machine keeps what shows at a path."""
        spec = self.spec
        if spec.draft and within(path, spec.project) and not any(within(path, real) for real in spec.beside_draft):
            return spec.draft + path[len(spec.project) :]
        return path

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


def _users_with_home(home: str) -> bytes | None:
    """/etc/passwd with this home folder for the host's user, if it has another. Java and ssh ignore HOME."""
    own = rb"(?m)^([^:\n]*:[^:\n]*:%d:[^:\n]*:[^:\n]*:)[^:\n]*" % os.getuid()
    with suppress(OSError), open(os.open("/etc/passwd", os.O_NOFOLLOW), "rb") as file:
        changed = re.sub(own, lambda match: match[1] + os.fsencode(home), users := file.read())
        return changed if changed != users else None
    return None


def _hosts_with_own_name() -> bytes | None:
    """/etc/hosts with the machine's name, if it lacks that. A sandbox has no DNS to ask, and Java fails without it."""
    name = os.fsencode(os.uname().nodename)
    with suppress(OSError), open(os.open("/etc/hosts", os.O_NOFOLLOW), "rb") as file:
        hosts = file.read()
        if not any(name in line.partition(b"#")[0].split() for line in hosts.splitlines()):
            return b"%b\n127.0.1.1 %b\n" % (hosts, name)
    return None
