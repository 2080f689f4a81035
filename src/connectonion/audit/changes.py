"""Log each change to a project's trust or policy, whether a command made it or somebody's editor.

`.co/audit/seen.json` holds each file's lines as they were last logged, so a change is found by comparing, even one
that was made while no host ran. Whoever changes a file on purpose does so inside `recording`, and is named for it.
"""

import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from connectonion.audit.files import make_folder
from connectonion.config.load import load_settings, settings_path
from connectonion.core import store
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.gate.grants import grants_path
from connectonion.trust import lists
from connectonion.trust import store as trust_store

_LOCK_SECONDS = 10
_log = logging.getLogger("connectonion")


@contextmanager
def recording(project: str, author: Caller | str = "", **details: object) -> Iterator[None]:
    """Log what changes inside the block as the work of `author`, and what had changed before it as nobody's.

    A log that cannot be written never stops a change, which may be urgent. The change is then logged later.
    """

    def log_authors_changes() -> None:
        with _tolerating_failure():
            _log_changes(project, author, details)

    with ExitStack() as stack:
        with _tolerating_failure():
            if not _is_sudo(project):
                stack.enter_context(_locked(project, _LOCK_SECONDS))
                _log_changes(project, "", {})
                stack.callback(log_authors_changes)
        yield


class Watcher:
    """Finds the edits that were made by hand. While there are none, a look costs a few `stat` calls."""

    def __init__(self, project: str) -> None:
        self._project = project
        self._files = store.Watched([settings_path(project)], self._watch_files)

    def look(self) -> None:
        """Log any change since the last look."""
        with suppress(UserError, OSError):  # a command is at work, or the log is unwritable: the next look tries again
            files = self._files.get()
            files.get()  # calls `_record` if one of them has changed

    def _watch_files(self) -> store.Watched[None]:
        """A watch on every file of trust and policy. It is made again when host.yaml, which may name lists, changes."""
        usual = [path for folder in lists.folders(self._project) for path in lists.paths_in(folder)]
        return store.Watched({*_files(self._project), *usual}, self._record)

    def _record(self) -> None:
        with _locked(self._project, 0):
            _log_changes(self._project, "", {})


def _is_sudo(project: str) -> bool:
    """Whether this is root in another user's project, whose host could not open the files that root would leave."""
    folder = os.path.dirname(_seen_path(project))
    return os.geteuid() == 0 and os.stat(folder if os.path.exists(folder) else os.path.dirname(folder)).st_uid != 0


def _locked(project: str, timeout: float) -> AbstractContextManager[None]:
    make_folder(project)
    return store.locked(_seen_path(project), timeout)


@contextmanager
def _tolerating_failure() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        _log.warning("changes of trust and policy are not being logged: %s", error)


def _log_changes(project: str, author: Caller | str, details: dict[str, object]) -> None:
    """Log each file that differs from its copy in seen.json. With no copy yet, make one and log nothing."""
    seen = _read_seen(project)
    paths = [*_files(project), *(os.path.join(project, name) for name in seen or ())]
    # The names are relative, so that moving the project is no change.
    now = {path.removeprefix(project + os.sep): _lines(path) for path in dict.fromkeys(paths)}
    before = now if seen is None else seen
    changed = [name for name in now if now[name] != before.get(name, [])]
    if seen is not None and not changed:
        return
    from connectonion.audit.writer import AuditLog  # slow to import, and most looks find no change

    policy_files = (settings_path(project), grants_path(project))
    # The log is opened first and written last, so that a fault neither loses an event nor repeats one.
    with closing(AuditLog(project, file_bytes=math.inf)) as log:  # only the host's own writer rotates the log
        store.write_atomic(_seen_path(project), json.dumps({"version": 1, "files": now}).encode())
        for name in changed:
            kind = "policy_changed" if os.path.join(project, name) in policy_files else "trust_changed"
            log.event(kind, author, file=name, **details, **_difference(before.get(name, []), now[name]))


def _read_seen(project: str) -> dict[str, list[str]] | None:
    """Each file's lines as they were last logged. None if the copy is missing or damaged."""
    try:
        files = store.read_json(_seen_path(project)).get("files")
    except UserError:
        return None
    if not isinstance(files, dict) or not all(isinstance(lines, list) for lines in files.values()):
        return None
    return files if all(isinstance(line, str) for lines in files.values() for line in lines) else None


def _difference(old: list[str], new: list[str]) -> dict[str, list[str]]:
    import difflib  # an idle host has no use for it

    lines = list(difflib.unified_diff(old, new, n=0))[2:]
    return {
        "added": [line[1:] for line in lines if line[0] == "+"],
        "removed": [line[1:] for line in lines if line[0] == "-"],
    }


def _files(project: str) -> list[str]:
    paths = [settings_path(project), grants_path(project), trust_store.path(project)]
    try:
        listed = lists.configured(project, load_settings(project))
    except UserError:
        listed = lists.present(project)
    return paths + [file.path for file in listed]


def _lines(path: str) -> list[str]:
    """A file's lines. Those of a JSON file are its records, so that a change shows whom it is about."""
    if not os.path.lexists(path):
        return []
    try:
        text = lists.read_text(path)
    except UserError as error:
        return [str(error)]
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"grants": list(grants)}:
                return [json.dumps(grant) for grant in grants]
            case {"callers": dict(callers), "invites": dict(invites)}:
                records = {**callers, **{f"invite {key[:8]}": invite for key, invite in invites.items()}}
                return [f"{who} {json.dumps(record)}" for who, record in records.items()]
    return text.splitlines()


def _seen_path(project: str) -> str:
    return os.path.join(project, ".co", "audit", "seen.json")
