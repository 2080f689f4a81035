"""Changing a draft from outside: `co draft update` and `co draft restore`."""

import os

from connectonion.access.paths import prefixes
from connectonion.core.errors import UsageError
from connectonion.drafts.commits import own_commits, work_tips
from connectonion.drafts.draft import Draft, refusal
from connectonion.drafts.git import GitError
from connectonion.drafts.history import (
    Refs,
    copy_history,
    head_of,
    store_refs,
    stored_refs,
    tips_of,
    with_history,
    without_history,
)
from connectonion.drafts.making import give_repository, resupply
from connectonion.drafts.review import Outcome, shown

_UNLOCKS = 100  # each finds the locked folders one level further down


def update(draft: Draft) -> Outcome:
    """Merge the project's later changes into the draft's files, and give it the project's later commits."""
    record, store = draft.record, draft.store
    checkpoint, theirs = draft.checkpoint("before update"), draft.project_tree()
    after, conflicts = store.merge(record.base, checkpoint.files, theirs)
    if conflicts:
        fix = "Undo the draft's changes to those, update, and make them again."
        raise refusal("the project and the draft have changes that conflict", conflicts, fix)
    left = draft.write("update", checkpoint.files, after, theirs, checkpoint.id) if theirs != record.base else []
    try:
        if checkpoint.refs:
            _update_commits(draft, stored_refs(store, checkpoint.refs), theirs)
    except GitError as error:
        draft.notes.append(f"The draft has the project's files, but its branches are as they were: {error}")
    resupply(draft)
    return Outcome(store.changes(checkpoint.files, after), left)


def _update_commits(draft: Draft, refs: Refs, files: str) -> None:
    """Move each branch on which the caller has not committed. All of the project's are also there as `project/NAME`."""
    store, project, old = draft.store, draft.project, draft.origin
    given = stored_refs(store, old.refs)
    history_of = project.checkout if project.shows_history() else None
    if history_of and old.stands_for and not own_commits(store, work_tips(refs).values(), tips_of(given)):
        draft.new_origin(with_history(store, copy_history(store, history_of), files, project.listing().left_out))
        draft.save()
        draft.repository.delete()
        give_repository(draft)
        return
    if old.stands_for and files != old.files:
        new = without_history(store, project, files, old.start)
    elif history_of and not old.stands_for:
        new = with_history(store, copy_history(store, history_of, tips_of(given)), files, project.listing().left_out)
    else:
        return
    theirs = stored_refs(store, new.refs)
    shared = {name: id for name, id in theirs.items() if name.startswith("refs/")}
    if new.start == old.start and shared.items() <= given.items():
        return
    moves = {name: (refs.get(name, ""), id) for name, id in shared.items() if refs.get(name) == given.get(name)}
    moves |= {
        f"refs/remotes/project/{name[11:]}": ("", id) for name, id in shared.items() if name[:11] == "refs/heads/"
    }
    moves.pop(checked_out := refs["HEAD"].removeprefix("ref: "), None)
    if follows := checked_out.startswith("refs/") and head_of(refs) == old.start and new.start is not None:
        moves[checked_out] = (old.start or "", str(new.start))
    else:
        draft.notes.append("The project's branches are in the draft as project/NAME, to rebase on or to merge.")
    new.refs = store_refs(store, theirs | {f"earlier/{id}": id for id in tips_of(given) - tips_of(theirs)})
    new.packs, new.stands_for = [*old.packs, *new.packs], old.stands_for | new.stands_for
    draft.new_origin(new)
    draft.save()
    draft.repository.add_packs(new)
    if history_of and not old.stands_for:
        draft.repository.add_large_files(history_of, draft.room())
    draft.repository.move_refs(moves)
    if follows and new.start != old.start:
        draft.repository.write_index(new, new.start)


def restore(draft: Draft, id: str) -> Outcome:
    """Put the draft's files, branches and commits back as a checkpoint has them. Its other files stay."""
    record, store = draft.record, draft.store
    wanted = next((each for each in record.checkpoints if str(each.id) == id), None)
    if wanted is None:
        raise UsageError(f"the draft has no checkpoint {id[:80]!r}. `co draft log` lists them.")
    scan = draft.scan()
    for _ in range(_UNLOCKS):
        if not (unread := scan.locked):
            break
        for path in unread:
            draft.files.unlock(path)
        scan = draft.scan()
    now = draft.checkpoint(f"before restoring {id}", scan.snapshot(draft.room()).tree)
    changes = shown(draft, store.changes(now.files, wanted.files))
    for folder in sorted({above for change in changes for above in prefixes(os.path.dirname(change.path))}):
        draft.files.unlock(folder)
    # The base goes back too if there was an update since. Otherwise the diff would undo what that brought.
    to_base = shown(draft, store.changes(record.base, wanted.base)) if wanted.updated != record.updated else []
    after = store.edited(now.files, {path: new for path, _, new in changes})
    base = store.edited(record.base, {path: new for path, _, new in to_base})
    left = draft.write("restore", now.files, after, base, wanted.updated)
    if wanted.origin is not None and wanted.refs:
        record.origin = wanted.origin
        draft.save()
        give_repository(draft, stored_refs(store, wanted.refs))
    else:
        draft.notes.append("That checkpoint has no commits that the caller may see, so only its files are back.")
        if now.refs is None:
            give_repository(draft)
    resupply(draft)
    return Outcome(changes, left)
