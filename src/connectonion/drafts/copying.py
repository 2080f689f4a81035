"""Copying the project's files for a draft. No hard link is made: an edit in place would reach the owner's file."""

import os
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from connectonion.access.paths import by_folder
from connectonion.core.text import printable
from connectonion.drafts.folder import Copier, Folder, create_file, if_present, join, open_file
from connectonion.drafts.project import Project
from connectonion.drafts.room import Room
from connectonion.drafts.snapshot import stamp

Found = dict[str, os.stat_result]


def measure(project: Project, files: Iterable[str], trees: Iterable[str], room: Room, other_bytes: int = 0) -> Found:
    """What there is to copy of some files and some whole folders. Raises LimitError if it is too much."""
    found, total = {}, other_bytes
    for listed in (
        project.files.statuses([*files, *trees]),
        *(project.files.walk(tree, skip=".git") for tree in trees),
    ):
        for path, status in listed:
            found[path] = status
            total += status.st_size if stat.S_ISREG(status.st_mode) else 0
            room.check_total(total, "the project comes to")
    return {path: found[path] for path in project.givable(found)}


def copy(project: Project, found: Mapping[str, os.stat_result], target: Folder, room: Room) -> dict[str, int]:
    """Copy files, links and folders, and return the stamp that each file and link had in the project."""
    stamps, now, copier = {}, time.time_ns(), Copier()
    for folder, names in by_folder(found).items():
        with if_present(), project.files.opened(folder) as source, target.opened(folder, make=True) as into:
            for name in names:
                status = found[path := join(folder, name)]
                if stat.S_ISDIR(status.st_mode):
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=into)
                elif stat.S_ISREG(status.st_mode):
                    room.take(status.st_size, printable(path))
                    if _copy_file(copier, source, into, name):
                        stamps[path] = stamp(status, now)
                elif stat.S_ISLNK(status.st_mode) and not project.secrets.covers(project.real(path)):
                    with if_present():
                        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=into)
                        stamps[path] = stamp(status, now)
    return stamps


def _copy_file(copier: Copier, source: int, into: int, name: str) -> bool:
    """False if the file has gone, or the host may not read it. Its time is kept, since build tools go by that."""
    try:
        file, status = open_file(source, name)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        new = create_file(into, name, status.st_mode & 0o777 | stat.S_IRUSR)
        try:
            copier.copy(file, new, status.st_size)
            os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
        finally:
            os.close(new)
    finally:
        os.close(file)
    return True
