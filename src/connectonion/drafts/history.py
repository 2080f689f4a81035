"""The commits that a draft is given: the project's history, or one new commit in its place. They go into the store."""

import os
import re
import time
from collections.abc import Iterable

from connectonion.drafts.git import Store, lines
from connectonion.drafts.project import Checkout, Project
from connectonion.drafts.record import Origin

# Each ref's id, by its full name. HEAD holds an id, or `ref: ` and a branch's full name.
Refs = dict[str, str]
_SHARED = ("refs/heads", "refs/tags", "refs/remotes")
_FIRST_BRANCH = "ref: refs/heads/main"


def store_refs(store: Store, refs: Refs) -> str:
    return store.add("blob", os.fsencode(lines(f"{name} {value}" for name, value in sorted(refs.items()))))


def stored_refs(store: Store, blob: str) -> Refs:
    return {name: value for name, value in re.findall(r"([^ \n]+) (.+)\n", os.fsdecode(store.blob(blob)))}  # noqa: C416


def head_of(refs: Refs) -> str | None:
    """The commit that is checked out. None on a branch that has none yet."""
    head = refs["HEAD"]
    return refs.get(head.removeprefix("ref: ")) if head.startswith("ref: ") else head


def tips_of(refs: Refs) -> set[str]:
    return {value for value in refs.values() if not value.startswith("ref: ")}


def excluding(ids: Iterable[str]) -> list[str]:
    """Revisions that leave out these commits, and all that they reach."""
    return [f"^{id}" for id in ids]


def history_bytes(checkout: Checkout) -> int:
    counts = dict(line.split(": ", 1) for line in checkout.git.text("count-objects", "-v").split("\n"))
    return (int(counts["size"]) + int(counts["size-pack"])) << 10


def copy_history(store: Store, checkout: Checkout, given: Iterable[str] = ()) -> tuple[Refs, str]:
    """Pack all that a repository's branches and tags reach, less what was given. Returns its refs, and the pack's name.

    A stash, a reflog and whatever else lies among its objects stay behind.
    """
    listed = checkout.git.text("for-each-ref", "--format=%(refname) %(objectname)", *_SHARED)
    refs = {name: id for name, id in re.findall(r"([^ \n]+) (.+)", listed) if not name.endswith("/HEAD")}
    refs["HEAD"] = _head(checkout) or checkout.git.resolve("HEAD") or _FIRST_BRANCH
    if shallow := checkout.own_file("shallow"):
        with open(os.path.join(store.folder, "shallow"), "wb") as file:
            file.write(shallow)
    objects = f"{checkout.repository.common_dir}/objects"
    return refs, _kept(store, store.pack([*tips_of(refs), *excluding(given)], store.packs, objects))


def with_history(store: Store, copied: tuple[Refs, str], files: str, left_out: list[str]) -> Origin:
    refs, pack = copied
    return Origin(start=head_of(refs), files=files, refs=store_refs(store, refs), packs=[pack], left_out=left_out)


def without_history(store: Store, project: Project, files: str, parent: str | None = None) -> Origin:
    """One new commit that holds these files."""
    checkout, parents = project.checkout, [parent] if parent else []
    start = store.commit(files, *parents, message="The project's files", time=int(time.time()))
    head = (checkout and _head(checkout)) or _FIRST_BRANCH
    refs = store_refs(store, {"HEAD": head, head.removeprefix("ref: "): start})
    pack = _kept(store, store.pack([start, *excluding(parents)], store.packs))
    stands_for = {start: checkout.git.resolve("HEAD") if checkout else None}
    return Origin(start=start, files=files, refs=refs, packs=[pack], stands_for=stands_for)


def _head(checkout: Checkout) -> str | None:
    branch = checkout.git.text("symbolic-ref", "--quiet", "HEAD", ok=(0, 1))
    return f"ref: {branch}" if branch else None


def _kept(store: Store, pack: str) -> str:
    """Keep a pack as it is, so that it can be copied into the draft at any time."""
    with open(f"{store.packs}/{pack}.keep", "wb"):
        return pack
