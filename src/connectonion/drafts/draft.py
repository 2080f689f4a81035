"""A draft that is open: its files, its store and its record, with the steps that every command is made of.

draft.json    the record
files/        what the caller sees at the project's path
store/        a bare repository of its checkpoints, which no caller can reach
"""

import hashlib
import json
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from typing import Literal

from connectonion.config.settings import Limits
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.drafts.folder import Folder
from connectonion.drafts.git import GitError, Store
from connectonion.drafts.history import Refs, store_refs, stored_refs, tips_of
from connectonion.drafts.ignoring import ignore_rules
from connectonion.drafts.project import Project, holds_packages, is_environment
from connectonion.drafts.record import Applied, Checkpoint, Journal, Origin, Record, write_record
from connectonion.drafts.repository import OwnRepository
from connectonion.drafts.room import Room
from connectonion.drafts.snapshot import Scan, Snapshot, remembered_trees, snapshot_of_project
from connectonion.drafts.writing import Writer

_TIDY_EVERY = 50  # checkpoints
_PATHS_NAMED = 50


class Draft:
    """One caller's draft. Get it from `opening.py`, which holds its lock meanwhile."""

    def __init__(self, folder: str, name: str, project: Project, limits: Limits, record: Record) -> None:
        self.folder, self.name, self.project, self.limits, self.record = folder, name, project, limits, record
        self.files, self.store = Folder(os.path.join(folder, "files")), Store(os.path.join(folder, "store"))
        self.repository = OwnRepository(self.store, self.files)
        self.notes: list[str] = []  # what the command's user should be told, beside its result

    @property
    def origin(self) -> Origin:
        return self.record.origins[self.record.origin]

    def new_origin(self, origin: Origin) -> None:
        self.record.origin = max(self.record.origins, default=-1) + 1
        self.record.origins[self.record.origin] = origin

    def given(self) -> set[str]:
        """The commits that the caller was given, which with their ancestors are not its own work."""
        return tips_of(stored_refs(self.store, self.origin.refs))

    def room(self) -> Room:
        return Room(self.folder, self.limits)

    def save(self) -> None:
        write_record(self.folder, self.record)

    def scan(self, copied: Collection[str] | None = None) -> Scan:
        project, record = self.project, self.record

        def rules_in(folder: str) -> bytes:
            return project.rules_in(folder, record.submodules, self.files)

        # In a repository, a `node_modules` that no rule ignores may be meant to be committed. A virtualenv never is.
        is_installed = is_environment if project.checkout else holds_packages

        def is_skipped(path: str, is_folder: bool) -> bool:
            if path in record.dependencies or (is_folder and is_installed(self.files, path)):
                return True
            return rules.match(path, is_folder=is_folder)

        self.files.unlock("")
        with ignore_rules(self.store, project.prefix, rules_in) as rules:
            return Scan(self.store, self.files, record.base if copied is None else copied, is_skipped)

    def snapshot(self) -> Snapshot:
        return self.scan().snapshot(self.room())

    def project_tree(self, also: Collection[str] = ()) -> str:
        """The tree that a draft made now would start from, with any of the files `also` that exist."""
        project = self.project
        paths = [*project.listing().files, *project.givable(also)]
        return snapshot_of_project(
            self.store, project.files, paths, lambda link: project.secrets.covers(project.real(link)), self.room()
        )

    def refs(self) -> Refs | None:
        """The refs of the caller's repository, once all that they reach is in the store. Raises GitError."""
        if (refs := self.repository.refs()) is None:
            return None
        last = next((each.refs for each in reversed(self.record.checkpoints) if each.refs), None)
        known = self.given() | (tips_of(stored_refs(self.store, last)) if last else set())
        return self.repository.collect(refs, known, self.room())

    def checkpoint(self, reason: str, files: str | None = None) -> Checkpoint:
        """Keep the draft's present state, unless the newest checkpoint has it already."""
        record, files, refs = self.record, files or self.snapshot().tree, None
        try:
            refs = store_refs(self.store, found) if (found := self.refs()) else None
        except GitError as error:
            self.notes.append(f"The checkpoint has the draft's files, but not its commits: {error}")
        last = record.checkpoints[-1] if record.checkpoints else None
        if last and (last.files, last.refs, last.updated, last.origin) == (files, refs, record.updated, record.origin):
            return last
        self.room().take(0, "a checkpoint")
        new = Checkpoint(
            id=last.id + 1 if last else 1,
            time=time.time(),
            reason=reason,
            files=files,
            refs=refs,
            base=record.base,
            updated=record.updated,
            origin=record.origin,
            changed=len(self.store.changes(record.base, files)),
        )
        record.checkpoints = [*record.checkpoints, new][-max(1, self.limits.draft_checkpoints) :]
        self.save()
        return new

    def tidy(self) -> None:
        """Every so many checkpoints, free the room of those that have gone."""
        record = self.record
        if record.checkpoints[-1].id < record.tidied + min(_TIDY_EVERY, self.limits.draft_checkpoints):
            return
        used = {record.origin, *(each.origin for each in record.checkpoints)}
        record.origins = {key: origin for key, origin in record.origins.items() if key in used}
        record.tidied = record.checkpoints[-1].id
        self.save()
        keeps = {f"{pack}.keep" for origin in record.origins.values() for pack in origin.packs}
        for name in os.listdir(self.store.packs):
            if name.endswith(".keep") and name not in keeps:
                os.unlink(os.path.join(self.store.packs, name))
        lists = {each.refs for each in record.checkpoints if each.refs} | {o.refs for o in record.origins.values()}
        ids = {record.base, *record.fetched, *lists, *remembered_trees(self.store)}
        ids.update(*(tips_of(stored_refs(self.store, blob)) for blob in lists))
        ids.update(*((each.files, each.base) for each in record.checkpoints))
        ids.update(origin.files for origin in record.origins.values())
        ids.update(astuple(record.applied) if record.applied else ())
        with suppress(GitError):  # as for a partial clone's history, which lacks objects
            self.store.keep_only(ids)

    def write(
        self, verb: Literal["apply", "revert", "update", "restore"], before: str, after: str, base: str, updated: int
    ) -> list[str]:
        """Change the project's files, or the draft's, from one tree to another, and then set the base.

        It writes all or nothing, but for the paths that it returns: somebody changed those in the last moment.
        """
        journal = Journal(verb=verb, token=os.urandom(6).hex(), before=before, after=after, base=base, updated=updated)
        writer = self._writer(journal)
        if (obstacles := writer.obstacles()) and verb != "restore":
            raise refusal("these are in the way of new files, and git does not track them", obstacles)
        for path in obstacles:
            self.files.delete(path)
        self.record.journal = journal
        self.save()
        with self._undoing(writer):
            writer.stage()
            if verb != "restore" and (outdated := writer.outdated()):
                raise refusal("these changed just now", outdated, "Try again.")
            journal.is_staged = True
            self.save()
        return self._finish(journal, writer)

    @contextmanager
    def _undoing(self, writer: Writer) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            writer.unstage()
            self.record.journal = None
            with suppress(UserError):  # the next command finds nothing to undo
                self.save()
            if isinstance(error, OSError):
                problem = f"cannot write {printable(error.filename or '')}: {error.strerror}"
                raise UserError(f"{problem}. Nothing was changed.") from None
            raise

    def recover(self) -> None:
        """Finish or undo a change of files that was cut short."""
        if journal := self.record.journal:
            writer = self._writer(journal)
            if journal.is_staged:
                left = self._finish(journal, writer)
                self.notes.append(f"Finished a `co draft {journal.verb}` that was cut short.")
                if left:
                    self.notes.append(f"It left these as they are, since they have changed since:{listed(left)}")
            else:
                writer.unstage()
                self.record.journal = None
                self.save()

    def _writer(self, journal: Journal) -> Writer:
        files = self.project.files if journal.verb in ("apply", "revert") else self.files
        return Writer(self.store, files, self.store.changes(journal.before, journal.after), journal.token)

    def _finish(self, journal: Journal, writer: Writer) -> list[str]:
        record = self.record
        try:
            left = writer.finish()
            base = self._except(left, record.base, journal.base)
            if journal.verb == "apply":
                after = self._except(left, journal.before, journal.after)
                applied = Applied(before=journal.before, after=after, base_before=record.base, base_after=base)
                record.applied = applied if after != journal.before else record.applied  # it wrote nothing to take back
            elif journal.verb == "revert":
                record.applied = None
            elif base != record.base:  # the same files now make another diff
                record.seen = dict.fromkeys(record.seen, "")
            record.base, record.updated, record.journal = base, journal.updated, None
            self.save()
        except (UserError, OSError) as error:
            cause = str(error).removesuffix(". Nothing was changed.")
            raise UserError(
                f"{journal.verb} has begun, and the next `co draft` command will finish it: {cause}"
            ) from None
        return left

    def _except(self, paths: Collection[str], old: str, new: str) -> str:
        """The tree `new`, with some paths as `old` has them."""
        changes = self.store.changes(old, new) if paths else []
        return self.store.edited(new, {change.path: change.old for change in changes if change.path in paths})


def rules_of(project: Project) -> str:
    """A digest of the settings that decide which files a caller is given."""
    settings = project.secrets.settings
    return hashlib.sha256(json.dumps([settings.secrets, settings.public, project.read]).encode()).hexdigest()


def listed(paths: Collection[str]) -> str:
    """Paths for a message, each on a line of its own."""
    more = [f"and {len(paths) - _PATHS_NAMED} more"] if len(paths) > _PATHS_NAMED else []
    return "".join(f"\n  {printable(path)}" for path in [*sorted(paths)[:_PATHS_NAMED], *more])


def refusal(problem: str, paths: Collection[str], fix: str = "Move them away, and try again.") -> UserError:
    return UserError(f"nothing was changed, because {problem}:{listed(paths)}\n{fix}")
