"""Open a caller's draft under its lock, sum it up, and tell what discarding it would lose."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from connectonion.access.scope import Scope
from connectonion.access.secrets import Secrets
from connectonion.config.settings import Limits
from connectonion.core import store
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.drafts import kept
from connectonion.drafts.commits import forks, only_converted, own_commits, work_tips
from connectonion.drafts.draft import Draft, rules_of
from connectonion.drafts.folder import Folder
from connectonion.drafts.git import GitError
from connectonion.drafts.hiding import take_out_hidden
from connectonion.drafts.making import make
from connectonion.drafts.parallel import beside
from connectonion.drafts.project import Project
from connectonion.drafts.record import read_record
from connectonion.drafts.review import review


class Summary(NamedTuple):
    """What `co draft list` says of a draft."""

    changed: int
    commits: int
    bytes: int
    behind: bool


def draft_folder(project: str, address: str) -> str:
    return os.path.join(kept.kept_folder(project, address), "draft")


@contextmanager
def opened(
    caller: Caller, scope: Scope, limits: Limits, *, making: bool = False, quickly: bool = False
) -> Iterator[Draft]:
    """A caller's draft, with no unfinished write and no secret in it. Raises UserError.

    If `scope` gives it no draft, as after a removal, it keeps the bounds that it last had. `quickly` is for a log
    or the owner's diff: while the settings are the same, the project is not searched for secrets again.
    """
    if making:
        with store.locked(folder := os.path.join(kept.remember(scope.project, caller), "draft")):
            if not os.path.isdir(folder):
                make(folder, caller.name or caller.address, Project(scope), limits)
    with locked(draft_folder(scope.project, caller.address), caller, scope, limits) as draft:
        record, project = draft.record, draft.project
        if not scope.draft:
            read, write = (tuple(map(project.real, paths)) for paths in (record.read, record.write))
            draft.project = Project(replace(scope, read=read, write=write, draft=True))
        elif (record.read, record.write) != (project.read, project.write):
            record.read, record.write = project.read, project.write
            draft.save()
        if quickly and record.rules == rules_of(draft.project):
            unsearched = Secrets(scope.project, scope.secrets.home, scope.secrets.settings, trees=())
            draft.project = Project(replace(draft.project.scope, secrets=unsearched))
        else:
            take_out_hidden(draft)
        yield draft


@contextmanager
def locked(folder: str, caller: Caller, scope: Scope, limits: Limits) -> Iterator[Draft]:
    """A draft with no unfinished write. Unlike `opened` it removes nothing, so `scope` may be out of date."""
    name = caller.name or caller.address
    if os.path.isdir(folder):
        with store.locked(folder):
            if os.path.isdir(folder):  # it may have been discarded during the wait
                draft = Draft(folder, name, Project(scope), limits, read_record(folder))
                draft.recover()
                yield draft
                return
    raise UserError(f"{name} has no draft")


def summary(draft: Draft) -> Summary:
    commits = 0
    with suppress(GitError):
        branches = (id for name, id in work_tips(draft.refs()).items() if name != "refs/stash")
        commits = len(own_commits(draft.store, branches, draft.given()))
    with beside(lambda: sum(status.st_blocks * 512 for _, status in Folder(draft.folder).walk(""))) as size:
        is_behind = draft.project_tree() != draft.record.base
        return Summary(len(review(draft).changes), commits, size(), is_behind)


def unsaved_work(draft: Draft) -> str | None:
    """The draft's work that was neither applied nor fetched, in words."""
    store, record, found = draft.store, draft.record, review(draft)
    paths = {change.path for change in found.changes}
    if record.fetched:
        differing = [change for change in store.changes(found.whole, record.fetched[-1]) if change.path in paths]
        paths = {change.path for change in differing} - only_converted(store, differing)
    if paths:
        return f"{len(paths)} changed file(s)"
    if found.withheld:
        return f"{len(found.withheld)} file(s) that `apply` leaves out"
    tips, given = work_tips(draft.refs()), draft.given()
    if "refs/stash" in tips:
        return "a stash"
    for tip in tips.values():
        if own_commits(store, [tip], [*given, *record.fetched]):
            start = [*forks(own_commits(store, [tip], given)), store.add("tree", b"")][-2:][0]
            touched = {change.path for change in store.changes(start, tip)}
            if not touched.isdisjoint(change.path for change in store.changes(record.base, tip)):
                return "commits"
    return None


def note_applied(draft: Draft) -> None:
    """Count the commits that are checked out as saved, once all of the draft's changes have been applied."""
    with suppress(GitError):
        if (head := work_tips(draft.refs()).get("HEAD")) and head not in draft.record.fetched:
            draft.record.fetched.insert(0, head)
            draft.save()
