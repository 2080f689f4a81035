"""Making a draft, and giving one back what it has lost of the project's dependencies and repositories."""

import os
from concurrent.futures import ThreadPoolExecutor

from connectonion.access.git import repository_at
from connectonion.access.history import secrets_in_history
from connectonion.config.settings import Limits
from connectonion.core.store import make_private_dir
from connectonion.drafts.copying import copy, measure
from connectonion.drafts.draft import Draft, rules_of
from connectonion.drafts.folder import delete_tree
from connectonion.drafts.git import Store, git_program
from connectonion.drafts.history import Refs, copy_history, history_bytes, stored_refs, with_history, without_history
from connectonion.drafts.names import is_reserved
from connectonion.drafts.project import Checkout, Listing, Project, is_below
from connectonion.drafts.record import Record
from connectonion.drafts.repository import OwnRepository
from connectonion.drafts.room import Room
from connectonion.drafts.snapshot import remember_project


def make(folder: str, name: str, project: Project, limits: Limits) -> None:
    """Make a draft beside its place, where nobody can reach it, and move it there once it is whole."""
    git_program()
    unfinished = f"{folder}.new"
    delete_tree(unfinished)
    make_private_dir(unfinished)
    try:
        _fill(unfinished, name, project, limits)
        os.rename(unfinished, folder)
    finally:
        delete_tree(unfinished)


def _fill(folder: str, name: str, project: Project, limits: Limits) -> None:
    room, secrets = Room(folder, limits), project.secret_paths()
    room.take(0, "a draft")
    listing, checkout = project.listing(with_dependencies=True), project.checkout
    history_of = checkout if project.shows_history() else None
    history_size = history_bytes(history_of) if history_of else 0
    found = measure(project, [*listing.files, *listing.folders], listing.dependencies, room, history_size)
    room.need(2 * history_size, "the project's history")
    record = Record(
        hash_name="sha256" if checkout and checkout.hash_name == "sha256" else "sha1",
        base="",
        origins={},
        read=list(project.read),
        write=list(project.write),
        secrets=list(secrets),
        rules=rules_of(project),
        dependencies=list(listing.dependencies),
        submodules=list(listing.submodules),
    )
    store, draft = Store.make(f"{folder}/store", record.hash_name), Draft(folder, name, project, limits, record)
    os.mkdir(draft.files.path)
    with ThreadPoolExecutor(1) as beside:
        history = beside.submit(copy_history, store, history_of) if history_of else None
        stamps = copy(project, found, draft.files, room)
        if history:
            draft.new_origin(with_history(store, history.result(), "", listing.left_out))
            give_repository(draft)
        changed = beside.submit(draft.repository.refresh_index) if history and draft.origin.start else None
        stamps = {path: stamps[path] for path in listing.files if path in stamps and not is_reserved(path)}
        scan = draft.scan(stamps)
        if changed:
            scan.start_from(str(store.resolve(f"{draft.origin.start}^{{tree}}")), changed.result())
    record.base = scan.snapshot(draft.room()).tree
    remember_project(store, record.base, stamps)
    if history:
        draft.origin.files = record.base
    else:
        draft.new_origin(without_history(store, project, record.base))
        give_repository(draft)
        draft.repository.refresh_index()
    _give_submodules(draft)
    draft.checkpoint("the draft was made", record.base)


def give_repository(draft: Draft, refs: Refs | None = None) -> None:
    """Write the draft's `.git`, with the refs that it was given or with these. Settings that work are kept."""
    origin, project = draft.origin, draft.project
    has_settings = draft.repository.has_settings()
    draft.repository.install(origin, refs or stored_refs(draft.store, origin.refs))
    if not has_settings:
        history_of, excludes = None if origin.stands_for else project.checkout, project.excludes_for_draft()
        draft.repository.configure(draft.record.hash_name, draft.name, excludes, history_of, draft.room())


def resupply(draft: Draft) -> None:
    """Copy the dependency folders that the draft lacks, and the repositories of its submodules."""
    listing: Listing = draft.project.listing(with_dependencies=True)
    record, room = draft.record, draft.room()
    record.dependencies = sorted({*record.dependencies, *listing.dependencies})
    record.submodules = listing.submodules
    draft.save()
    missing = [path for path in listing.dependencies if not draft.files.status(path)]
    reserved = [path for path in listing.files if is_reserved(path) and not draft.files.status(path)]
    try:
        copy(draft.project, measure(draft.project, [*reserved, *listing.folders], missing, room), draft.files, room)
    except BaseException:
        for path in missing:  # or half a folder would pass for a whole one
            draft.files.delete(path)
        raise
    _give_submodules(draft)


def _give_submodules(draft: Draft) -> None:
    """Give each submodule its history, if it holds no secret. Without that, git takes the folder for unchanged."""
    project, withheld = draft.project, [""] if draft.origin.stands_for else []
    for path in draft.record.submodules:
        repository = repository_at(project.real(path))
        if is_below(path, withheld) or not draft.files.is_folder(path) or draft.files.status(f"{path}/.git"):
            continue
        if repository is None or secrets_in_history(project.secrets, repository):
            withheld.append(path)
            continue
        checkout = Checkout(repository)
        draft.room().need(2 * history_bytes(checkout), "a submodule's history")
        with draft.store.scratch() as scratch:
            store = Store.make(f"{scratch}/store", checkout.hash_name)
            refs, _ = copied = copy_history(store, checkout)
            own = OwnRepository(store, draft.files, path)
            own.install(with_history(store, copied, "", []), refs)
            own.configure(checkout.hash_name, draft.name, checkout.excludes(), checkout, draft.room())
