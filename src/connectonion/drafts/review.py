"""What a draft has changed that may reach the project, and merging that in and out again.

`diff` and `apply` both start from one `Review`, a tree in the store, so the caller's later edits change neither.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from connectonion.access.paths import prefixes
from connectonion.core import store as files
from connectonion.core.errors import UserError
from connectonion.drafts.draft import Draft, refusal
from connectonion.drafts.git import LINK, SUBMODULE, Change, Entry
from connectonion.drafts.names import is_reserved
from connectonion.drafts.project import is_below

_FIRST_BYTES = 1 << 20


class Review(NamedTuple):
    """A draft at one moment."""

    files: str  # its snapshot
    whole: str  # the base, with every change that may be applied
    tree: str  # the base, with those at the paths that were asked for
    changes: list[Change]  # from the base to `tree`
    withheld: dict[str, str]  # the other changes at those paths, each with the reason


def review(draft: Draft, paths: Collection[str] = ()) -> Review:
    store, base, snapshot = draft.store, draft.record.base, draft.snapshot()
    changes = store.changes(base, snapshot.tree)
    reasons = withheld(draft, changes)
    whole = store.edited(snapshot.tree, {path: old for path, old, _ in changes if path in reasons})
    changes, tree = store.changes(base, whole) if reasons else changes, whole
    reasons |= dict.fromkeys(snapshot.unread, "could not be read")
    if paths:
        tree = store.edited(base, {path: new for path, _, new in changes if is_below(path, paths)})
        changes, reasons = store.changes(base, tree), {p: why for p, why in reasons.items() if is_below(p, paths)}
    return Review(snapshot.tree, whole, tree, changes, reasons)


def withheld(draft: Draft, changes: Sequence[Change]) -> dict[str, str]:
    """The changes that may not reach the project, each with a reason that follows its path in a sentence."""
    project, found = draft.project, {}
    own = project.git_folders | set(project.relative([os.path.realpath(f"{project.path}/.co/host.yaml")]))
    left_out, secrets = set(draft.origin.left_out), set(draft.record.secrets)
    for change in changes:
        if is_reserved(change.path) or is_below(change.path, own):
            found[change.path] = "is git's own, or a host's"
        elif not secrets.isdisjoint(prefixes(change.path)) or is_secret(draft, change):
            found[change.path] = "is a secret, or would be one"
        elif why := project.scope.why_unwritable(project.real(change.path), is_public=True):
            found[change.path] = why
        elif change.path in left_out:
            found[change.path] = "is one of the project's files that the draft was not given"
    rest = [change.path for change in changes if change.path not in found]
    return found | dict.fromkeys(
        project.ignored(rest, draft.store, draft.record.submodules), "is ignored by the project"
    )


def is_secret(draft: Draft, change: Change) -> bool:
    """Whether the project's file at a path is a secret, or would be with the new contents."""
    secrets, real, new = draft.project.secrets, draft.project.real(change.path), change.new
    if draft.project.files.status(change.path) and secrets.covers(real):
        return True
    if new and new.mode == LINK:
        return secrets.would_cover(real, bytes) or secrets.covers(link_target(draft, new), os.path.dirname(real))
    return secrets.would_cover(real, partial(_start_of, draft, new))


def shown(draft: Draft, changes: Sequence[Change]) -> list[Change]:
    """Some changes, less those at paths that the caller is not given. A file of its own there is left alone."""
    return [change for change in changes if draft.project.may_read(change.path) and not is_secret(draft, change)]


def link_target(draft: Draft, link: Entry) -> str:
    return os.fsdecode(_start_of(draft, link)).partition("\0")[0]


def _start_of(draft: Draft, entry: Entry | None) -> bytes:
    if entry is None or entry.mode == SUBMODULE:
        return b""
    with draft.store.running("cat-file", "blob", entry.id, ok=(0, -13, 141)) as (_, output):  # it may lose its reader
        return output.read(_FIRST_BYTES)


def note_seen(draft: Draft, user: str, found: Review, paths: Collection[str]) -> None:
    """Record a user's `diff`. One of some paths does not vouch for what has changed elsewhere since the one before."""
    record, store = draft.record, draft.store
    last, earlier = record.seen.get(user), record.unseen.get(user, [])
    unseen = []
    if paths and last is not None:
        changes = store.changes(last_seen(draft, user) or record.base, found.whole)
        unseen = sorted(path for path in {*earlier, *(each.path for each in changes)} if not is_below(path, paths))
    if (last, earlier) != (found.whole, unseen):
        record.seen[user], record.unseen[user] = found.whole, unseen
        draft.save()


def last_seen(draft: Draft, user: str) -> str | None:
    """The tree of a user's last `diff`, unless the base has moved since or the store has let it go."""
    tree = draft.record.seen.get(user)
    return draft.store.resolve(f"{tree}^{{tree}}") if tree else None


class Outcome(NamedTuple):
    """The files that a step wrote, and those that it left since somebody changed them in the last moment."""

    changes: list[Change]
    left: list[str]


def apply(draft: Draft, found: Review, user: str) -> Outcome:
    """Merge a review's changes into the project's files."""
    record, store = draft.record, draft.store
    if record.seen.get(user, found.whole) != found.whole:
        raise UserError(
            "the draft has changed since your last diff, so nothing was written. "
            f"See it again with: co draft diff {draft.name}"
        )
    if unseen := {change.path for change in found.changes}.intersection(record.unseen.get(user, ())):
        fix = f"See them with: co draft diff {draft.name}"
        raise refusal("these have changed since your last diff of them", unseen, fix)
    if not found.changes:
        return Outcome([], [])
    draft.checkpoint("before apply", found.files)
    with _only_writer(draft):
        before = draft.project_tree()
        after, conflicts = store.merge(record.base, before, found.tree)
        if conflicts:
            fix = f"Make the two sides agree there, or apply the other paths: co draft apply {draft.name} PATH..."
            raise refusal("the project and the draft have changes that conflict", conflicts, fix)
        changes = store.changes(before, after)
        if moved := withheld(draft, changes):  # a merge follows the owner's renames
            paths = [f"{path} {why}" for path, why in moved.items()]
            raise refusal("the merge would write other paths", paths, f"First run: co draft update {draft.name}")
        return Outcome(changes, draft.write("apply", before, after, found.tree, record.updated))


def revert(draft: Draft) -> Outcome:
    """Take the last `apply` out of the project's files. The draft's diff shows those changes again."""
    record, store, applied = draft.record, draft.store, draft.record.applied
    if applied is None:
        raise UserError(f"there is no apply of {draft.name}'s to take back")
    with _only_writer(draft):
        before = draft.project_tree(also=[change.path for change in store.changes(applied.before, applied.after)])
        after, conflicts = store.merge(applied.after, before, applied.before)
        if conflicts:
            fix = "Undo those later edits first, or take the change out by hand."
            raise refusal("later edits conflict with taking the apply back", conflicts, fix)
        changes = store.changes(before, after)
        # Where an update has since put the project's version in the base, the base follows the project.
        updated = {change.path for change in store.changes(applied.base_after, record.base)}
        entries = {path: old for path, old, _ in store.changes(applied.base_before, applied.base_after)}
        entries = {path: entry for path, entry in entries.items() if path not in updated}
        base = store.edited(record.base, entries | {path: new for path, _, new in changes if path in updated})
        return Outcome(changes, draft.write("revert", before, after, base, record.updated))


@contextmanager
def _only_writer(draft: Draft) -> Iterator[None]:
    """Keep other drafts from being merged into the project meanwhile."""
    with files.locked(os.path.join(draft.folder, os.pardir, os.pardir, "project")):
        yield
