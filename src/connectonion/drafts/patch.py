"""A review as text: a patch that `git apply` takes, and that cannot drive the terminal on which it is shown."""

import os
import re
from collections.abc import Iterator

from connectonion.access.paths import within
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.drafts.draft import Draft
from connectonion.drafts.git import LINK, Change, Entry
from connectonion.drafts.names import why_self_starting
from connectonion.drafts.review import Review, link_target
from connectonion.drafts.room import spell_size

_DIFF = ("diff-tree", "-r", "--find-renames", "--no-ext-diff", "--no-textconv")
_SECTION = re.compile(rb"(?m)^(?=diff --git )")
# What a terminal obeys: control characters other than a tab or a line's end, and those of the second range in UTF-8.
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0e-\x1f]|\r(?!\n)|\xc2[\x80-\x9f]")
_BAR = 40


def patch(draft: Draft, found: Review, prefix: str, most_bytes: int) -> bytes:
    """The changes as a unified diff, after a comment for each that needs a closer look. Paths start with `prefix`.

    A file with control characters comes as a binary patch, below a comment that spells its lines out.
    """
    if sum(draft.store.sizes(side.id for _, *sides in found.changes for side in sides if side)) > most_bytes:
        fix = "List them with --stat, and name the ones to show."
        raise UserError(f"the changed files come to more than {spell_size(most_bytes)}, too much for one patch. {fix}")
    trees = [draft.record.base, found.tree]
    if prefix:
        trees = [draft.store.edited(draft.store.add("tree", b""), {prefix: Entry("040000", tree)}) for tree in trees]
    text = draft.store.run("-c", "core.quotePath=false", *_DIFF, "--binary", *trees)
    if _CONTROL.search(text):
        with draft.store.scratch() as scratch:
            with open(attributes := f"{scratch}/attributes", "w") as file:
                file.write("* -diff\n")
            encoded = draft.store.run("-c", f"core.attributesFile={attributes}", *_DIFF, "--binary", *trees)
        sections = zip(_SECTION.split(text), _SECTION.split(encoded), strict=True)
        text = b"".join(_spelt_out(plain) + safe if _CONTROL.search(plain) else plain for plain, safe in sections)
    marks = "".join(f"# {printable(path)} {mark}\n" for path, mark in _marks(draft, found).items())
    return marks.encode() + text


def _spelt_out(section: bytes) -> bytes:
    return "".join(f"# {printable(line)}\n" for line in os.fsdecode(section).split("\n")[:-1]).encode()


def stat_lines(draft: Draft, found: Review) -> Iterator[str]:
    """A line for each changed file, with the number of lines that it gains and loses, and then the totals."""
    words = iter(draft.store.words(*_DIFF, "--numstat", "-z", draft.record.base, found.tree))
    marks, rows = _marks(draft, found), []
    for word in words:
        gained, lost, path = word.split("\t", 2)
        old, path = (path, path) if path else (next(words), next(words))
        counts = None if gained == "-" else (int(gained), int(lost))
        rows.append((printable(path if old == path else f"{old} => {path}"), counts, marks.get(path) or marks.get(old)))
    all_counts = [counts for _, counts, _ in rows if counts]
    width, most = max(len(row[0]) for row in rows), max([_BAR, *map(sum, all_counts)])
    for name, counts, mark in rows:
        bar = "".join(sign * -(-count * _BAR // most) for sign, count in zip("+-", counts or (), strict=False))
        yield f" {name:<{min(width, 60)}} | {sum(counts) if counts else 'Bin':>4} {bar}".rstrip() + (
            f"  # {mark}" if mark else ""
        )
    gains, losses = (sum(counts[side] for counts in all_counts) for side in (0, 1))
    yield f" {len(rows)} file{'s' * (len(rows) != 1)} changed, {gains} insertion(s), {losses} deletion(s)"


def _marks(draft: Draft, found: Review) -> dict[str, str]:
    return {change.path: mark for change in found.changes if (mark := _mark(draft, change))}


def _mark(draft: Draft, change: Change) -> str | None:
    project, path = draft.project, change.path
    hooks = project.checkout.settings.get("core.hookspath") if project.checkout else None
    if project.checkout and hooks and within(project.real(path), os.path.realpath(project.checkout.at(hooks))):
        return "starts code by itself: it is a hook of git's"
    if why := why_self_starting(path):
        return f"starts code by itself: {why}"
    if change.new and change.new.mode == LINK:
        target = os.path.join(os.path.dirname(project.real(path)), link_target(draft, change.new))
        return None if within(os.path.normpath(target), project.path) else "is a link that leads out of the project"
    return None
