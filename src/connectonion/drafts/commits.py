"""A caller's commits: which they are, making them again on another commit, and `co draft fetch`."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from io import BufferedReader
from typing import NamedTuple, cast

from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.drafts.draft import Draft, listed, refusal
from connectonion.drafts.folder import Folder, join
from connectonion.drafts.git import LINK, SUBMODULE, Change, Entry, Git, GitError, Store, lines
from connectonion.drafts.history import Refs, excluding, head_of
from connectonion.drafts.project import is_below
from connectonion.drafts.repository import LFS_POINTER, large_files
from connectonion.drafts.review import last_seen, review, withheld
from connectonion.drafts.room import Room

_MOST_COMMITS = 10_000
_LARGEST_TEXT_BYTES = 16 << 20


class Commit(NamedTuple):
    id: str
    parents: list[str]


def work_tips(refs: Refs | None) -> dict[str, str]:
    """Where a caller keeps its work: what is checked out, then its branches and its stash."""
    head = head_of(refs) if refs else None
    others = {name: id for name, id in (refs or {}).items() if name.startswith("refs/heads/") or name == "refs/stash"}
    return ({"HEAD": head} if head else {}) | others


def own_commits(store: Store, tips: Iterable[str], others: Iterable[str]) -> list[Commit]:
    """The commits that the tips reach and the others do not. A parent comes before its children."""
    args = ("rev-list", "--topo-order", "--reverse", "--parents", "--stdin")
    found = store.text(*args, stdin=lines([*tips, *excluding(others)]))
    return [Commit(id, parents) for id, *parents in map(str.split, found.splitlines())]


def forks(commits: Sequence[Commit]) -> list[str]:
    """The other commits that these were made on top of."""
    ids = {commit.id for commit in commits}
    return list(dict.fromkeys(parent for commit in commits for parent in commit.parents if parent not in ids))


def replay(
    store: Store,
    target: Git,
    commits: Sequence[Commit],
    onto: dict[str, str | None],
    convert: Callable[[list[Change]], dict[str, Entry | None]],
) -> dict[str, str | None]:
    """Make commits again in `target`, with their authors, times and messages. Returns the new id of each.

    `onto` has the new id of each fork, and `convert` says what a commit's changes come to there.
    """
    made, nothing, nothing_there = dict(onto), store.add("tree", b""), target.add("tree", b"")
    for commit, text in zip(commits, list(store.contents(commit.id for commit in commits)), strict=True):
        parents = list(dict.fromkeys(filter(None, (made[parent] for parent in commit.parents))))
        start = (target.resolve(f"{parents[0]}^{{tree}}") if parents else None) or nothing_there
        tree = target.edited(start, convert(store.changes([*commit.parents, nothing][0], commit.id)))
        header, _, message = text.partition(b"\n\n")
        people = b"".join(re.findall(rb"(?m)^(?:author|committer|encoding) .*\n", header + b"\n"))
        links = lines([f"tree {tree}", *(f"parent {parent}" for parent in parents)]).encode()
        made[commit.id] = target.add("commit", b"%b%b\n%b" % (links, people, message))
    return made


def fetch(draft: Draft, user: str) -> tuple[str, int]:
    """Put the caller's commits in the project as a branch. Returns its name, and how many they are."""
    record, instead = draft.record, f"Take its files with: co draft apply {draft.name}"
    if draft.project.checkout is None:
        raise UserError(f"the project has no git repository to put commits in. {instead}")
    commits = _commits_to_fetch(draft)
    if len(commits) > _MOST_COMMITS:
        raise UserError(f"the draft has {len(commits)} commits, and a fetch takes up to {_MOST_COMMITS}. {instead}")
    if draft.origin.start and not all(commit.parents for commit in commits):
        raise UserError(f"the draft's commits are not on top of one of the project's. {instead}")
    together, tip = _changes_together(draft.store, commits), commits[-1].id
    changes = list(dict.fromkeys([*_changes_of_each(draft.store, commits), *together]))
    if refused := withheld(draft, changes) | _in_submodules(draft, changes):
        problem = "the draft's commits touch paths that `apply` would not write"
        fix = f"Have the caller take them out of its commits. Or: co draft apply {draft.name}"
        raise refusal(problem, [f"{path} {why}" for path, why in refused.items()], fix)
    git, branch = Git(draft.project.path), f"draft/{draft.name}"
    if f"branch refs/heads/{branch}" in git.words("worktree", "list", "--porcelain", "-z"):
        raise UserError(f"the branch {branch} is checked out, and a fetch changes no working file. Switch to another.")
    new = _replayed(draft, git, commits) if draft.origin.stands_for else _copied(draft, git, commits, changes)
    old = git.resolve(f"refs/heads/{branch}")
    if old and old != record.branch and git.text("rev-list", "-1", old, f"^{new}"):
        raise UserError(f"the branch {branch} has commits of its own. Keep them with: git branch -m {branch} NEW-NAME")
    _note_unseen(draft, user, tip, together, changes)
    _note_uncommitted(draft, git, together)
    git.run("update-ref", "-m", "co draft fetch", f"refs/heads/{branch}", new, old or "")
    record.branch, record.fetched = new, [*(id for id in record.fetched if id != tip), tip]
    draft.save()
    return branch, len(commits)


def _commits_to_fetch(draft: Draft) -> list[Commit]:
    """Those of the branch that is checked out, or if it has none, of the branch with the newest commit."""
    tips, given = work_tips(draft.refs()), draft.given()
    if not tips:
        raise UserError(f"the draft has no commits. For those that it had, see: co draft log {draft.name}")
    branches = {name: id for name, id in tips.items() if name.startswith("refs/heads/")}
    commits = own_commits(draft.store, [tips["HEAD"]], given) if "HEAD" in tips else []
    if not commits:
        args = ("rev-list", "-1", "--date-order", "--stdin")
        newest = draft.store.text(*args, stdin=lines([*branches.values(), *excluding(given)]))
        commits = own_commits(draft.store, newest.split(), given)
    if not commits:
        raise UserError(f"{draft.name} has made no commit. Take its files with: co draft apply {draft.name}")
    others = {commit.id for commit in own_commits(draft.store, branches.values(), [*given, commits[-1].id])}
    for name in (name.removeprefix("refs/heads/") for name, id in branches.items() if id in others):
        draft.notes.append(f"The draft's branch {printable(name)} has other commits, which were not fetched.")
    return commits


def _changes_of_each(store: Store, commits: Sequence[Commit]) -> list[Change]:
    """Each change that some commit makes. A merge makes what no parent has."""
    nothing, found = store.add("tree", b""), list[Change]()
    for commit in commits:
        first, *others = (store.changes(parent, commit.id) for parent in commit.parents or [nothing])
        paths = [{change.path for change in changes} for changes in others]
        found += (change for change in first if all(change.path in each for each in paths))
    return found


def _changes_together(store: Store, commits: Sequence[Commit]) -> list[Change]:
    """What the commits come to, which is what a merge of them brings."""
    newest = store.text("rev-list", "-1", "--topo-order", "--stdin", stdin=lines(forks(commits)))
    return store.changes(newest or store.add("tree", b""), commits[-1].id)


def _note_unseen(draft: Draft, user: str, tip: str, together: Sequence[Change], changes: Sequence[Change]) -> None:
    """Name what a merge would bring unreviewed. A diff is of the draft's files, and its commits may hold others."""
    store, merged = draft.store, {change.path for change in together}
    differing = [
        each for each in store.changes(last_seen(draft, user) or review(draft).whole, tip) if each.path in merged
    ]
    unseen = {each.path for each in differing} - only_converted(store, differing)
    unseen |= merged.intersection(draft.record.unseen.get(user, ()))
    unseen |= {change.path for change in changes} - merged  # undone by a later commit, but in the history
    if unseen:
        draft.notes.append(
            f"`co draft diff` did not show these as the commits have them. Read them before you merge:{listed(unseen)}"
        )


def only_converted(store: Store, changes: Sequence[Change]) -> set[str]:
    """Of some changes from files to a commit, those that are only git's way to store them: with LF, or in Git LFS."""
    pairs = {path: (old.id, new.id) for path, old, new in changes if old and new and old.mode == new.mode != SUBMODULE}
    if not pairs:
        return set()
    sizes = store.sizes(stored for _, stored in pairs.values())
    small = [path for path, size in zip(pairs, sizes, strict=True) if size <= _LARGEST_TEXT_BYTES]
    texts = zip(small, store.contents(pairs[path][1] for path in small), strict=True)
    return {path for path, text in texts if _is_stored_as(store, pairs[path][0], text)}


def _is_stored_as(store: Store, blob: str, stored: bytes) -> bool:
    with store.running("cat-file", "blob", blob, ok=(0, -13, 141)) as (_, file):  # it may lose its reader
        if pointer := LFS_POINTER.match(stored):
            return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest() == pointer[1].decode()
        return file.read(2 * len(stored) + 1).replace(b"\r\n", b"\n") == stored


def _note_uncommitted(draft: Draft, git: Git, together: Sequence[Change]) -> None:
    """Name the files that will stop a merge. A draft starts with the owner's edits, so its commits often hold them."""
    status = git.words("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules")
    edited = {line[3:] for line in status}
    if both := [change.path for change in together if join(draft.project.prefix, change.path) in edited]:
        draft.notes.append(
            "The commits change files that have uncommitted changes in the project, and may hold those changes. "
            f"Commit or stash these before you merge:{listed(both)}"
        )


def _in_submodules(draft: Draft, changes: Sequence[Change]) -> dict[str, str]:
    return {
        path: "is a submodule, or in one"
        for path, *sides in changes
        if is_below(path, draft.record.submodules) or any(side and side.mode == SUBMODULE for side in sides)
    }


def _copied(draft: Draft, git: Git, commits: Sequence[Commit], changes: Sequence[Change]) -> str:
    store, tip = draft.store, commits[-1].id
    with store.scratch() as scratch:
        name = store.pack([tip, *excluding(fork for fork in forks(commits) if git.resolve(f"{fork}^0"))], scratch)
        with open(f"{scratch}/{name}.pack", "rb") as pack:
            git.take_pack(pack)
    assert draft.project.checkout
    ours = Folder(draft.project.checkout.repository.common_dir)
    objects = store.text("cat-file", "--batch-check", stdin=lines(each.new.id for each in changes if each.new))
    for path in large_files(store, objects):
        if not ours.status(path):
            _copy_large_file(draft, path, ours)
    return tip


def _copy_large_file(draft: Draft, path: str, ours: Folder) -> None:
    """Bring in a file of Git LFS, if the draft's copy has the checksum that it is named for."""
    with suppress(OSError), draft.files.open(f".git/{path}") as file:
        Room(ours.path, draft.limits).take(os.fstat(file.fileno()).st_size, "a file of Git LFS")
        ours.write(f"{path}.new", file)
        with ours.open(f"{path}.new") as copy:
            is_right = hashlib.file_digest(copy, "sha256").hexdigest() == os.path.basename(path)
        if is_right:
            os.rename(f"{ours.path}/{path}.new", f"{ours.path}/{path}")
            return
    ours.delete(f"{path}.new")
    raise GitError(f"the draft lacks the file of Git LFS that one of its commits points to ({os.path.basename(path)})")


def _replayed(draft: Draft, git: Git, commits: Sequence[Commit]) -> str:
    """Make the commits of a draft with no history again in the project, as its `git add` would. Returns the last."""

    def convert(changes: list[Change]) -> dict[str, Entry | None]:
        return {join(draft.project.prefix, path): new and stored(path, new) for path, _, new in changes}

    def stored(path: str, entry: Entry) -> Entry:
        args = ("hash-object", "-w", "--stdin", "--no-filters" if entry.mode == LINK else f"--path={path}")
        return entry._replace(id=git.run(*args, stdin=draft.store.blob(entry.id)).decode().strip())

    for began in filter(None, map(draft.origin.stands_for.get, forks(commits))):
        if not git.resolve(f"{began}^0"):
            raise UserError(f"the project no longer has the commit {began}, from which the draft began. Use `apply`.")
    return str(replay(draft.store, git, commits, draft.origin.stands_for, convert)[commits[-1].id])
