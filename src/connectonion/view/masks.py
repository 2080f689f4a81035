"""Find what a sandbox must not read or change, at any depth, and keep it masked as files come and go.

A mask is a mount on one file, so it falls off when the owner saves that file by rename. Every folder of the scope is
therefore watched.
"""

import os
import stat
from collections import deque
from collections.abc import Iterable

from connectonion.access import known
from connectonion.access.mounts import current_mounts
from connectonion.access.paths import folders_above, lstat, resolve, scan_folder, within
from connectonion.access.rules import SecretRules
from connectonion.access.secrets import SecretIndex, link_target
from connectonion.access.watch import Change, FolderWatch
from connectonion.view.layout import Layout
from connectonion.view.mounts import MountView

_WALL_FOLDERS = 50_000  # the wall stands behind the guards, so it need not walk a huge project to its end
_SETTLING_ROUNDS = 1000
_DEEPEST_BYTES = 3500  # a deeper folder is masked whole, since its paths may be too long for the kernel
_FIRST_IN_HOME = frozenset(path.partition("/")[0] for path in known.IN_HOME)


class Masks:
    """The masks of one view. Any method raises OSError if one cannot be put on, and the view must then be ended."""

    def __init__(self, layout: Layout, view: MountView) -> None:
        self._layout, self._view, self._spec = layout, view, layout.spec
        self._home = os.path.realpath(self._spec.home)
        self._rules = SecretRules(self._spec.project, self._home, self._spec.secrets, current_mounts())
        self._settings = os.path.realpath(f"{self._spec.project}/.co")
        self._trees = [*layout.scope, "/etc"] if self._spec.isolated else layout.scope  # walked to any depth
        self._places: set[str] = set()  # secrets known by their path, existing or not
        self._on_the_way: set[str] = set()  # the folders above those, and above what is protected
        self._link_targets: set[str] = set()
        self._files: dict[int, str] = {}  # the secret files by inode, to know a hard link
        self._repositories: set[str] = set()  # each `.git` that is not yet read-only
        self._system_files: set[str] = set()  # those of /etc that were private when last seen
        self._places_changed = self._needs_walk = True
        self.watch = FolderWatch()
        for root in layout.roots:
            for folder in folders_above(root):
                if any(within(folder, private) for private in layout.private):
                    view.pin(folder, is_real=False)  # or the scope could be moved away from its masks
        for path in layout.write:
            self._pin_above(path)

    def update(self, *, poll_all: bool) -> bool:
        """Mask what has appeared. Returns whether a folder was moved, which may have hidden something from a walk."""
        changes = set(self.watch.changes(None if poll_all else (self._spec.project, self._settings)))
        for change in sorted(changes, key=lambda change: change.is_folder):  # a folder may take long to walk
            self._follow(change)
        moved = any(change.is_folder and change.is_move for change in changes)
        while self._places_changed or self._needs_walk:
            if self._places_changed:
                self._mask_places()
            if self._needs_walk:
                self._needs_walk, moved = False, True
                self._walk(self._trees, again=True)
        return moved

    def prepare_for_command(self, *, poll_all: bool) -> None:
        """Bring the masks up to date, and add those that are put on only between commands.

        A new `.git` becomes read-only only now, so that `git init` can finish. A private file in /etc is masked only
        now, since a public one often starts as a private draft.
        """
        if all(self.update(poll_all=poll_all) for _ in range(_SETTLING_ROUNDS)):
            raise OSError("folders in the scope are being moved too fast to be searched for secrets")
        while self._repositories:
            self._make_read_only(self._repositories.pop())
        while self._system_files:
            path = self._system_files.pop()
            if (status := lstat(path)) and not status.st_mode & stat.S_IROTH:
                self._view.mask(path)

    def _follow(self, change: Change) -> None:
        """Mask, or note for later, whatever one change in a watched folder has brought."""
        path = os.path.join(change.folder, change.name)
        if change.folder == self._settings:
            self._show_settings()
        elif not change.name:
            self._places_changed |= change.folder in self._on_the_way or change.folder in self._rules.homes
            self._walk([change.folder], again=False)
        else:
            self._places_changed |= path in self._on_the_way or path in self._places or path in self._spec.protected
            self._places_changed |= change.folder in self._rules.homes and change.name in _FIRST_IN_HOME
            if (status := lstat(path)) and self._check(path, status) and self._is_in_a_tree(path):
                self._walk([path], again=True)

    def _mask_places(self) -> None:
        """Find the secrets that are known by their path, mask them, and watch the folders on the way to them."""
        self._places_changed = False
        index = SecretIndex(self._rules, self._spec.project, self._home)
        homes = [home for home in self._rules.homes if os.path.isdir(home)]
        in_homes = (path for home in homes for path in _secrets_in_home(home))
        self._places = {*index.places, *self._link_targets, *in_homes, "/proc/keys"}
        self._files |= {inode: path for (_, inode), path in index.files.items()}
        shown = set(filter(self._layout.shows, self._places))
        self._on_the_way = {folder for path in (*shown, *self._spec.protected) for folder in folders_above(path)}
        for folder in sorted(self._on_the_way):
            if self._layout.shows(folder) and os.path.isdir(folder):
                self.watch.add(folder)
        for root in (*self._layout.roots, *self._layout.write):
            if index.holds(root) or self._rules.match(root):
                self._view.mask(root)
            elif status := lstat(root):
                self._check(root, status)
        for path in sorted(shown):
            if status := lstat(path):
                self._hide(path, status)
        for path in self._spec.protected:
            self._make_read_only(path)
        shallow = (*homes, *self._layout.roots, known.HOST_KEYS_FOLDER)
        self._walk([path for path in shallow if self._layout.shows(path) and not self._is_in_a_tree(path)], again=False)

    def _walk(self, roots: Iterable[str], *, again: bool) -> None:
        """Check and watch folders, and those below them that are in a tree: all if `again`, or else the new ones."""
        folders, walked = deque(roots), 0
        while folders and (self._spec.isolated or walked < _WALL_FOLDERS):
            folder, walked = folders.popleft(), walked + 1
            if self._is_hidden(folder):
                continue
            if len(os.fsencode(folder)) > _DEEPEST_BYTES:
                self._view.mask(folder)
                continue
            self.watch.add(folder)
            descends = self._is_in_a_tree(folder)
            try:
                with os.scandir(folder) as listing:
                    found = [entry.path for entry in listing if self._check_entry(folder, entry)]
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                if self._spec.isolated:
                    self._view.mask(folder)  # a name in it could still be opened by one who knows it
                continue
            folders += [path for path in found if descends and (again or path not in self.watch)]

    def _check_entry(self, folder: str, entry: os.DirEntry[str]) -> bool:
        """As `_check`, but with no system call for the plain files and folders that most entries are."""
        is_folder = entry.is_dir(follow_symlinks=False)
        if (
            (is_folder or entry.is_file(follow_symlinks=False))
            and entry.inode() not in self._files
            and entry.name != ".git"
            and not folder.startswith("/etc")
            and not self._is_secret(folder, entry.name, entry.path)
        ):
            return is_folder
        status = lstat(entry.path)
        return status is not None and self._check(entry.path, status)

    def _check(self, path: str, status: os.stat_result) -> bool:
        """Mask a file or folder if it must be. Returns whether it is a folder to look into."""
        folder, name = os.path.split(path)
        if self._is_secret(folder, name, path):
            self._hide(path, status)
        elif self._is_hard_link(status) or (self._spec.isolated and self._leads_outside(path, status)):
            self._view.mask(path)
        else:
            if name == ".git" and self._layout.lets_write(path) and path not in self._layout.write:
                self._repositories.add(path)
            if not status.st_mode & stat.S_IROTH and self._is_system_file(path):
                self._system_files.add(path)  # root needs no capability to read what it owns
            return stat.S_ISDIR(status.st_mode)
        return False

    def _is_secret(self, folder: str, name: str, path: str) -> bool:
        return path in self._places or self._rules.is_secret_name(folder, name) or self._matches_glob(path)

    def _matches_glob(self, path: str) -> bool:
        return bool(self._rules.globs) and any(glob.covers(path) for glob in self._rules.globs)

    def _is_hidden(self, folder: str) -> bool:
        return folder in ("/proc", "/sys", "/dev") or self._is_secret(*os.path.split(folder), folder)

    def _is_hard_link(self, status: os.stat_result) -> bool:
        secret = lstat(self._files[status.st_ino]) if status.st_nlink > 1 and status.st_ino in self._files else None
        return secret is not None and os.path.samestat(secret, status)

    def _leads_outside(self, path: str, status: os.stat_result) -> bool:
        """Whether a file is a socket or a named pipe through which a command could reach a process outside."""
        return stat.S_ISSOCK(status.st_mode) or (stat.S_ISFIFO(status.st_mode) and not self._layout.lets_write(path))

    def _is_in_a_tree(self, path: str) -> bool:
        return any(within(path, tree) for tree in self._trees)

    def _is_system_file(self, path: str) -> bool:
        is_in_scope = any(within(path, root) for root in self._layout.scope)
        return self._spec.isolated and within(path, "/etc") and not is_in_scope

    def _hide(self, path: str, status: os.stat_result) -> None:
        """Mask a secret. For a link, its target becomes a secret instead."""
        if stat.S_ISLNK(status.st_mode):
            self._pin_links(path)
            real = os.path.realpath(path)  # if it is missing, it will be a secret once it is there
            target = link_target(path, (self._spec.project, self._home)) if os.path.lexists(real) else real
            if target and target not in self._link_targets:
                self._link_targets.add(target)
                self._places_changed = True
        elif path == self._settings:
            self.watch.add(path, writes=True)
            self._show_settings()
            self._view.mask(path, with_settings=True)
        else:
            self._view.mask(path)
        if stat.S_ISREG(status.st_mode) and self._files.get(status.st_ino) != path:
            self._needs_walk |= status.st_nlink > 1 and status.st_ino not in self._files
            self._files[status.st_ino] = path
        if path in self._places or self._matches_glob(path):
            self._pin_above(path)  # under another name, it would be no secret to the next sandbox

    def _show_settings(self) -> None:
        for name in known.PUBLIC_SETTINGS:
            self._view.show_setting(f"{self._settings}/{name}")

    def _make_read_only(self, path: str) -> None:
        self._pin_links(path)
        if self._layout.lets_write(real := os.path.realpath(path)):
            self._view.make_read_only(real)
            self._pin_above(real)

    def _pin_links(self, path: str) -> None:
        for link in resolve(path, "/").links:
            if self._layout.lets_write(link):
                self._view.pin(link)
                self._pin_above(link)

    def _pin_above(self, path: str) -> None:
        for folder in folders_above(path):
            if self._layout.lets_write(os.path.dirname(folder)):
                self._view.pin(folder)


def _secrets_in_home(home: str) -> list[str]:
    """The known places in a home folder, less those whose first folder it lacks, which for most users is all."""
    present = {entry.name for entry in scan_folder(home)}
    return [f"{home}/{path}" for path in known.IN_HOME if path.partition("/")[0] in present]
