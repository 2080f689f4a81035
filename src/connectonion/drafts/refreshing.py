"""Changing a draft from outside: `update`, `restore`, and taking out what its caller may no longer have."""

import os
from collections.abc import Sequence
from contextlib import suppress

from connectonion.access.paths import prefixes
from connectonion.core.errors import UsageError, UserError
from connectonion.drafts.commits import forks, own_commits, replay, work_tips
from connectonion.drafts.draft import Draft, refusal, rules_of
from connectonion.drafts.git import SUBMODULE, Change, Entry, GitError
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
from connectonion.drafts.project import is_below
from connectonion.drafts.review import Outcome, is_secret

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
    for _ in range(_UNLOCKS):
        if not (unread := draft.scan().locked):
            break
        for path in unread:
            draft.files.unlock(path)
    now = draft.checkpoint(f"before restoring {id}")
    changes = _shown(draft, store.changes(now.files, wanted.files))
    for folder in sorted({above for change in changes for above in prefixes(os.path.dirname(change.path))}):
        draft.files.unlock(folder)
    # The base goes back too if there was an update since. Otherwise the diff would undo what that brought.
    to_base = _shown(draft, store.changes(record.base, wanted.base)) if wanted.updated != record.updated else []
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


def _shown(draft: Draft, changes: Sequence[Change]) -> list[Change]:
    """Some changes, less those at paths that the caller is not given. A file of its own there is left alone."""
    return [change for change in changes if draft.project.may_read(change.path) and not is_secret(draft, change)]


def take_out_hidden(draft: Draft) -> None:
    """Remove the files that have become secrets, or that the caller may no longer read, and the commits with them."""
    project, record, store = draft.project, draft.record, draft.store
    secrets, rules = project.secret_paths(), rules_of(project)
    if set(secrets) <= set(record.secrets) and rules == record.rules:
        if secrets != record.secrets:
            record.secrets = secrets
            draft.save()
        return
    hidden, origin = _hidden_in(draft, record.base, are_rules_new=rules != record.rules), draft.origin
    if origin.stands_for:
        loses_history = any(_hidden_in(draft, start, are_rules_new=True) for start in origin.stands_for)
    else:
        loses_history = not project.shows_history()
    if hidden or loses_history:
        with suppress(UserError):  # a full disk keeps no secret in the draft
            draft.checkpoint("before secrets were taken out")
    for path in {*hidden, *_hidden_dependencies(draft, secrets)}:
        for folder in reversed(list(prefixes(os.path.dirname(path)))):
            draft.files.unlock(folder)
        draft.files.delete(path)
    for path in record.submodules:
        if loses_history or any(is_below(each, [path]) for each in hidden):
            draft.files.delete(f"{path}/.git")
    record.base = store.edited(record.base, dict.fromkeys(hidden))
    if loses_history or (hidden and origin.stands_for):
        _start_again(draft)
    record.secrets, record.rules = secrets, rules
    draft.save()


def _hidden_in(draft: Draft, tree: str, *, are_rules_new: bool) -> set[str]:
    """The paths of a tree that the caller would not be given now."""
    project, paths = draft.project, draft.store.paths(tree)
    hidden = set(paths).difference(project.givable(paths))
    if are_rules_new:  # they may name a file that the owner has deleted, and that the draft still has
        gone = set(paths).difference(path for path, _ in project.files.statuses(paths))
        hidden.update(path for path in gone if project.secrets.would_cover(project.real(path), bytes))
    return hidden


def _hidden_dependencies(draft: Draft, secrets: Sequence[str]) -> list[str]:
    record, project = draft.record, draft.project
    new = [path for path in set(secrets).difference(record.secrets) if is_below(path, record.dependencies)]
    given = {*record.dependencies, ".co/host.yaml"}
    return [*new, *given.difference(project.givable(given))]


def _start_again(draft: Draft) -> None:
    """Replace the draft's repository by one with no history. The caller's own commits are made again on top of it."""
    store, record, old = draft.store, draft.record, draft.origin
    last = next((each.refs for each in reversed(record.checkpoints) if each.refs and each.origin is not None), old.refs)
    refs = stored_refs(store, last)
    tips = work_tips(refs)
    commits = own_commits(store, tips.values(), draft.given())
    files = store.edited(old.files, dict.fromkeys(_hidden_in(draft, old.files, are_rules_new=True)))
    new = without_history(store, draft.project, files)
    new.stands_for = {str(new.start): old.stands_for.get(old.start or "", old.start)}

    def convert(changes: list[Change]) -> dict[str, Entry | None]:
        return {path: new for path, _, new in _shown(draft, changes) if not new or new.mode != SUBMODULE}

    made = replay(store, store, commits, dict.fromkeys(forks(commits), new.start), convert)
    kept = {name: str(made[id]) for name, id in tips.items() if id in made}
    start = kept.pop("HEAD", str(new.start))
    is_on_branch = refs["HEAD"].startswith("ref: ")
    kept |= {"HEAD": refs["HEAD"], refs["HEAD"].removeprefix("ref: "): start} if is_on_branch else {"HEAD": start}
    for checkpoint in record.checkpoints:
        checkpoint.origin = None
    draft.new_origin(new)
    draft.repository.delete()
    give_repository(draft, kept)
