"""host.yaml under a running host: an edit applies to the next call, and half an edit applies to none."""

from connectonion.config.document import encoding_of
from connectonion.config.load import parse_settings, settings_path
from connectonion.config.settings import Settings
from connectonion.config.snapshot import Unreadable, read_whole
from connectonion.core.errors import UserError
from connectonion.state import store

# These two waits stall the host's loop, so they are short, and happen only just after the file has changed.
_SAVE_SECONDS = 0.1
_CUT_SECONDS = 0.3


class LiveSettings:
    def __init__(self, project: str) -> None:
        self._path = settings_path(project)
        self._data = read_whole(self._path, patience=1)
        self._settings = parse_settings(self._data or b"", self._path)
        self._patience = _SAVE_SECONDS
        self._watched = store.Watched([self._path], self._reload)

    def get(self) -> Settings:
        """The same object until the file's content changes. Raises UserError while it is broken."""
        settings = self._watched.get()
        if isinstance(settings, str):
            raise UserError(settings)
        return settings

    def _reload(self) -> Settings | str:
        """A fault comes back as its message, so that it is cached and a broken file is not parsed for every call."""
        patience, self._patience = self._patience, 0  # a writer that never finishes is waited for only once
        try:
            data = read_whole(self._path, patience=patience)
            if data and self._is_cut(data):
                # The last lines were deleted, or are yet to be appended: only time tells which.
                data = read_whole(self._path, patience=_CUT_SECONDS + patience, quiet=_CUT_SECONDS)
            self._patience = _SAVE_SECONDS
            if data != self._data:
                self._check_whole(data)
                self._settings, self._data = parse_settings(data or b"", self._path), data
        except Unreadable:
            raise
        except UserError as error:
            return str(error)
        return self._settings

    def _is_cut(self, data: bytes) -> bool:
        return self._data is not None and self._data != data and self._data.startswith(data)

    def _check_whole(self, data: bytes | None) -> None:
        if data is None:
            raise UserError(f"{self._path} has vanished. Put it back, or make a new one with `co init`.")
        text, before = _text(data), _text(self._data or b"")
        if not text.strip() and before.strip():
            raise UserError(f"{self._path} has turned empty. Save it again; for the defaults, write `permissions:`.")
        if not self._is_cut(data) or not text.strip():
            return
        lost_text = before[len(text) :].partition("\n")[0].partition(" #")[0].strip()
        if (lost_text and not text.endswith("\n")) or (_has_settings(before) and not _has_settings(text)):
            line = text.count("\n") + 1
            raise UserError(
                f"{self._path}, line {line}: the file stops short, as if half-written. "
                "Save it again; if it is whole, add a line with a comment at its end."
            )


def _text(data: bytes) -> str:
    return data.decode(encoding_of(data), "replace").lstrip("\ufeff")


def _has_settings(text: str) -> bool:
    return any(line.strip()[:1] not in ("", "#") for line in text.split("\n"))
