"""Everything on disk that says who is known, kept current for the price of a few `stat` calls."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from connectonion.core.errors import UserError
from connectonion.state import store
from connectonion.trust import ledger, lists
from connectonion.trust.ledger import TrustStore
from connectonion.trust.lists import AddressList, ListFile


class TrustSnapshot(NamedTuple):
    ledger: TrustStore
    lists: Sequence[AddressList]

    def blocks(self, address: str) -> bool:
        member = self.ledger.callers.get(address)
        if member and member.role == "blocked":
            return True
        return any(listed.kind == "blocked" and listed.holds(address) for listed in self.lists)


class LiveRoster:
    """Most of upstream's eight lists never exist, so it watches their two folders, and only the files that do."""

    def __init__(self, project: str, extra: Sequence[ListFile | AddressList]) -> None:
        self._project = project
        self._given = [source for source in extra if isinstance(source, AddressList)]
        named = [source for source in extra if isinstance(source, ListFile)]
        self._files = store.Watched(lists.folders(project), lambda: lists.present(project) + named)
        self._watching: tuple[list[ListFile], store.Watched[TrustSnapshot]] | None = None

    def get(self) -> TrustSnapshot | UserError:
        """The roster, or what is wrong with its files."""
        files, watching = self._files.get(), self._watching
        if watching is None or watching[0] != files:
            paths = [ledger.path(self._project), *(file.path for file in files)]
            watching = self._watching = (files, store.Watched(paths, partial(self._load, files)))
        try:
            return watching[1].get()
        except UserError as error:  # not kept, since the cause may pass with no file changing
            return error

    def _load(self, files: list[ListFile]) -> TrustSnapshot:
        return TrustSnapshot(ledger.read(self._project), [*(file.read() for file in files), *self._given])
