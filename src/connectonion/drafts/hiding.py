"""Take out of a draft what its caller may no longer have: new secrets, and any history that holds them."""

import os
from collections.abc import Sequence
from contextlib import suppress

from connectonion.access.paths import prefixes
from connectonion.core.errors import UserError
from connectonion.drafts.commits import forks, own_commits, replay, work_tips
from connectonion.drafts.draft import Draft, rules_of
from connectonion.drafts.git import SUBMODULE, Change, Entry
from connectonion.drafts.history import (
    stored_refs,
    without_history,
)
from connectonion.drafts.making import give_repository
from connectonion.drafts.project import is_below
from connectonion.drafts.review import shown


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
        with suppress(UserError):  # the secret must go even if the disk is too full for a checkpoint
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
        return {path: new for path, _, new in shown(draft, changes) if not new or new.mode != SUBMODULE}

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
