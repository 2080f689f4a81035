"""`draft.json`: all that is known of a draft beside its files. Trees, commits and blobs are ids in its store."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from typing import Literal

from connectonion.core import records, store
from connectonion.core.errors import UserError

_VERSION = 1
_ID = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_LATEST_TIME = 1e11  # in the year 5138


@dataclass(kw_only=True)
class Origin:
    """The commits that the draft's own repository was given."""

    start: str | None  # the one that is checked out; None in a project with no commit yet
    files: str  # the draft's tree at that time
    refs: str  # a blob that lists the branches and tags
    packs: list[str]  # those of the store that hold the commits
    # With no history: each commit that was made in its place, and the project's commit of that time.
    stands_for: dict[str, str | None] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # tracked paths that the draft lacks


@dataclass(kw_only=True)
class Checkpoint:
    """A state of the draft that can be restored."""

    id: int
    time: float
    reason: str
    files: str
    refs: str | None  # None if its repository could not be read
    base: str
    updated: int
    origin: int | None  # a key of `Record.origins`; None once that history may no longer be shown
    changed: int


@dataclass(kw_only=True)
class Applied:
    """What an `apply` did to the project's tree and to the base."""

    before: str
    after: str
    base_before: str
    base_after: str


@dataclass(kw_only=True)
class Journal:
    """A change of files that has begun. Until it `is_staged` the next command undoes it, and after that finishes it."""

    verb: Literal["apply", "revert", "update", "restore"]
    token: str  # in the names of its temporary files
    before: str
    after: str
    base: str  # the draft's base once it is done
    updated: int
    is_staged: bool = False


@dataclass(kw_only=True)
class Record:
    """A draft's changes are what differs between `base` and its files."""

    version: int = _VERSION
    hash_name: Literal["sha1", "sha256"]
    base: str  # the tree that the draft and the project last had in common
    updated: int = 0  # the id of the checkpoint before the last `update`
    origins: dict[int, Origin]
    origin: int = 0
    read: list[str]  # with `write`, the caller's bounds when it last had a draft. Paths are relative to the project.
    write: list[str]
    dependencies: list[str]  # ignored folders that were copied, and that no diff covers
    submodules: list[str]
    secrets: list[str]  # the project's, and the settings that name them, when the draft was last cleared of them
    rules: str
    checkpoints: list[Checkpoint] = field(default_factory=list)  # oldest first
    tidied: int = 0  # the newest one when the store was last tidied
    seen: dict[str, str] = field(default_factory=dict)  # the tree that each user's last `diff` was of
    unseen: dict[str, list[str]] = field(default_factory=dict)  # changes that a user's `diff PATH` passed over
    applied: Applied | None = None
    journal: Journal | None = None
    fetched: list[str] = field(default_factory=list)  # the draft's commits that were fetched, or whose work was applied
    branch: str | None = None  # the commit that `fetch` last put in the project


def read_record(folder: str) -> Record:
    path = os.path.join(folder, "draft.json")
    fix = f"Save what you need from {folder}/files, and then run: co draft discard --force NAME"
    record = records.checked(Record, store.read_json(path, _VERSION), path, fix)
    if name := _unusable_field(record):
        raise UserError(f"{path} is damaged ({name}). {fix}")
    return record


def _unusable_field(record: Record) -> str | None:
    """A field that has the right type, but a value that no draft has."""
    if record.origin not in record.origins:
        return "origin"
    if not all(0 <= each.time < _LATEST_TIME and each.reason.isprintable() for each in record.checkpoints):
        return "checkpoints"
    ids = [record.base, record.branch, *record.fetched]
    ids += (id for each in record.origins.values() for id in (each.start, each.files, each.refs))
    ids += (id for each in record.checkpoints for id in (each.files, each.refs, each.base))
    return None if all(id is None or _ID.fullmatch(id) for id in ids) else "an object's id"


def write_record(folder: str, record: Record) -> None:
    store.write_atomic(os.path.join(folder, "draft.json"), json.dumps(asdict(record)).encode())
