"""The files of trust as a running host follows them, through slow saves and damage."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from connectonion.core.errors import ConnectOnionError, UserError
from connectonion.core.store import Watched
from connectonion.trust import lists, store
from connectonion.trust.lists import AddressList, ListFile
from connectonion.trust.store import TrustStore

T = TypeVar("T")

_SAVE_SECONDS = 3  # a file that has only just vanished may be one that an editor is saving


class TrustSnapshot(NamedTuple):
    """The trust store and the lists at one moment. A file that is damaged or being saved has its last good content."""

    known: TrustStore
    lists: Sequence[AddressList]
    problem: UserError | None = None  # why one of the files could not be read
    if_deleted: "TrustSnapshot | None" = None  # what holds if the files that have just vanished stay away

    @property
    def is_settled(self) -> bool:
        return self.problem is None and self.if_deleted is None

    def blocks(self, address: str) -> bool:
        record = self.known.callers.get(address)
        if record and record.role == "blocked":
            return True
        return bool(self.lists) and any(listed.kind == "blocked" and listed.holds(address) for listed in self.lists)

    def expired_at(self, address: str) -> float | None:
        record = self.known.callers.get(address)
        return record.expires if record and record.has_expired else None


class _Unsettled(ConnectOnionError):
    """Raised with a snapshot so that `Watched` does not cache it. Its problem may pass with no file changing."""

    def __init__(self, snapshot: TrustSnapshot) -> None:
        super().__init__("trust could not be read")
        self.snapshot = snapshot


class LiveTrust:
    """Gives the current snapshot. While no file changes, that costs a few `stat` calls."""

    def __init__(
        self, project: str, named: list[ListFile], given: list[AddressList], warn: Callable[[str], None]
    ) -> None:
        self._project, self._given, self._warn = project, given, warn
        # Most of the usual lists never exist, so watch their two folders, and then only the files that do.
        self._files = Watched(lists.folders(project), lambda: lists.present(project) + named)
        self._watching: tuple[list[ListFile], Watched[TrustSnapshot]] | None = None
        self._known = TrustStore(project, {})  # with `_listed`, the last good content of each file
        self._listed: dict[ListFile, AddressList] = {}

    def get(self) -> TrustSnapshot:
        files, watching = self._files.get(), self._watching
        if watching is None or watching[0] != files:
            paths = [store.path(self._project), *(file.path for file in files)]
            watching = self._watching = (files, Watched(paths, partial(self._load, files)))
        try:
            return watching[1].get()
        except _Unsettled as unsettled:
            return unsettled.snapshot

    def _load(self, files: list[ListFile]) -> TrustSnapshot:
        problems: list[UserError] = []

        def read(reader: Callable[[], T], last_good: T) -> T:
            try:
                return reader()
            except UserError as error:
                problems.append(error)
                return last_good

        found = {file: read(file.read, self._listed.get(file)) for file in files}
        listed = {file: content for file, content in found.items() if content}
        for warning in (warning for content in listed.values() for warning in content.warnings):
            self._warn(warning)
        known = read(partial(TrustStore.read, self._project), self._known)
        snapshot = TrustSnapshot(known, [*listed.values(), *self._given], next(iter(problems), None))

        vanished = {file: old for file, old in self._listed.items() if file not in listed and _just_went(file.path)}
        if not known.exists and self._known.exists and _just_went(store.path(self._project)):
            known = self._known
        self._known, self._listed = known, listed | vanished
        if vanished or known is not snapshot.known:
            snapshot = TrustSnapshot(known, [*snapshot.lists, *vanished.values()], snapshot.problem, snapshot)
        if not snapshot.is_settled:
            raise _Unsettled(snapshot)
        return snapshot


def _just_went(path: str) -> bool:
    """Whether a missing file may have gone only a moment ago, which is when its folder last changed."""
    try:
        return abs(time.time() - os.stat(os.path.dirname(path)).st_ctime) < _SAVE_SECONDS
    except OSError:
        return False
