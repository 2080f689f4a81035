"""`co draft`: review what a caller has done in its own copy of the project, and take what is good."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from connectonion.cli.common import Parser, note, print_listing
from connectonion.core import store
from connectonion.core.about import only_as_a_call
from connectonion.core.calls import ADMIN_VARIABLE, DRAFT_VARIABLE, FORCE_VARIABLE, Caller
from connectonion.core.errors import BLOCKED, UsageError, UserError
from connectonion.core.modules import ROOT_IN_SANDBOX
from connectonion.core.text import printable, utc_time

if TYPE_CHECKING:
    from connectonion.drafts.draft import Draft
    from connectonion.drafts.review import Outcome, Review
    from connectonion.gate.policy import Policy

_OWN_ACTIONS = ("diff", "log", "restore", "update")
_LISTED = 50
_PATCH_BYTES = 1 << 30  # of the files in one patch, which is made in memory


def draft_parser(*, is_own: bool = False) -> Parser:
    """`is_own` is for a caller on its own draft, who gives no NAME."""
    who = "" if is_own else " agent"
    parser = Parser(
        "co draft",
        "A coder works in a draft, its own copy of the project. Nothing reaches your files until you apply it.",
        f"co draft diff{who}\nco draft {'update' if is_own else 'apply agent'}\nco draft restore{who} 3",
    )
    parser.set_defaults(action="diff" if is_own else "list", json=False, stat=False, paths=[])
    actions = parser.add_subparsers(metavar="ACTION", dest="action")

    def action(name: str, about: str, example: str = "") -> Parser:
        example = f"co draft {name}{'' if name == 'list' else who} {example}".strip()
        made = actions.add_parser(name, help=about, description=about, example=example)
        if name != "list" and not is_own:
            made.add_argument("name", metavar="NAME", help="the caller's name or address")
        return made

    action("list", "List the drafts", "--json").add_argument("--json", action="store_true", help="print a JSON array")
    diff = action("diff", "Show what the caller changed", "--stat src")
    diff.add_argument("--stat", action="store_true", help="only name the files, and count their lines")
    apply = action("apply", "Merge those changes into the project's files", "src/app.py")
    for each in (diff, apply):
        each.add_argument("paths", nargs="*", default=[], metavar="PATH", help="only these files or folders")
    action("revert", "Take back the last apply, and keep what you did since")
    action("fetch", "Bring the caller's commits in as the branch draft/NAME")
    action("update", "Merge the project's later changes into the draft")
    action("log", "List the checkpoints, newest first").add_argument(
        "--json", action="store_true", help="print a JSON array"
    )
    action("restore", "Put the draft back to a checkpoint", "3").add_argument("id", metavar="ID", help="from the log")
    action("discard", "Delete the draft").add_argument(
        "--force", action="store_true", help="even with work that was neither applied nor fetched"
    )
    return parser


def run_draft(argv: list[str]) -> int:
    own = os.environ.get(DRAFT_VARIABLE)
    if own and argv and argv[0] not in (*_OWN_ACTIONS, "-h", "--help"):
        raise UserError(
            f"on your own draft you may run only: {', '.join(_OWN_ACTIONS)}. The rest is the owner's.", BLOCKED
        )
    parser = draft_parser(is_own=bool(own))
    try:
        options, rest = parser.parse_known_args(argv or ["diff" if own else "list"])
    except UsageError:
        if os.path.isdir(ROOT_IN_SANDBOX):  # a caller typed it in its shell, where the host does not see it
            raise UsageError(only_as_a_call(f"draft {printable(' '.join(argv))}")) from None
        raise
    # argparse takes no PATH after an option that follows NAME.
    flags, paths = (rest[: rest.index("--")], rest[rest.index("--") + 1 :]) if "--" in rest else (rest, [])
    if rest and (options.action not in ("diff", "apply") or any(word.startswith("-") for word in flags)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    project = store.require_project()
    options.paths = [_in_project(project, path) for path in (*options.paths, *flags, *paths)]
    options.user = None if own else os.environ.get(ADMIN_VARIABLE, "shell")
    if options.action == "list":
        return _list(project, as_json=options.json)
    caller = _find(project, own or options.name)
    if options.action == "discard":
        return _discard(project, caller, force=options.force or FORCE_VARIABLE in os.environ)
    if options.action == "diff":
        return _diff(project, caller, options)
    with _opened(project, caller, quickly=options.action == "log") as draft:
        return _ACTIONS[options.action](draft, options)


def _in_project(project: str, path: str) -> str:
    relative = os.path.relpath(os.path.abspath(path), project)
    if not path or relative.partition("/")[0] == os.pardir:
        raise UsageError(f"{path[:200]!r} is not in the project, {printable(project)}")
    return "" if relative == os.curdir else relative


def _find(project: str, who: str) -> Caller:
    """The caller whose draft is meant. It may have been removed."""
    from connectonion.drafts import kept
    from connectonion.trust.store import TrustStore

    known, found = TrustStore.read(project), kept.find(project, who)
    if found is None or "draft" not in found.parts:
        name = known.name_of(who) or who
        raise UserError(f"{printable(name[:80])} has no draft. A coder gets one on its first call. See: co draft list")
    role = known.caller(found.address).role
    return Caller(found.address, "trusted" if role == "blocked" else role, found.name)


@contextmanager
def _opened(
    project: str, caller: Caller, policy: "Policy | None" = None, *, quickly: bool = False
) -> Iterator["Draft"]:
    from connectonion.cli.project import current_policy
    from connectonion.drafts.opening import opened

    policy = policy or current_policy(project)
    with opened(caller, policy.scope(caller), policy.settings.limits, quickly=quickly) as draft:
        try:
            yield draft
        finally:
            for message in draft.notes:
                note(message)


def _list(project: str, *, as_json: bool) -> int:
    from connectonion.cli.project import current_policy
    from connectonion.drafts import kept
    from connectonion.drafts.opening import Summary, summary
    from connectonion.drafts.room import spell_size

    rows, code, policy = [], 0, None
    for found in (found for found in kept.all_kept(project) if "draft" in found.parts):
        row = {"name": found.name, "address": found.address, **dict.fromkeys(Summary._fields)}
        try:
            policy = policy or current_policy(project)  # one for all, which searches the project for secrets once
            with _opened(project, _find(project, found.address), policy) as draft:
                row |= (facts := summary(draft))._asdict()
            if not as_json:
                row |= {"bytes": spell_size(facts.bytes), "behind": "yes" if facts.behind else "no"}
        except UserError as error:
            note(f"co: the draft of {found.name or found.address}: {error}")
            code = error.exit_code
        rows.append(row)
    empty = "No drafts yet. Invite a caller that works in one with: co trust invite --name agent --role coder"
    print_listing(rows, ("name", "address", *Summary._fields), as_json=as_json, empty=empty)
    return code


def _diff(project: str, caller: Caller, options: argparse.Namespace) -> int:
    from connectonion.cli.output.patches import show_patch
    from connectonion.drafts import patch, review

    with _opened(project, caller, quickly=bool(options.user)) as draft:
        found, text = review.review(draft, options.paths), b""
        if found.changes and options.stat:
            print("\n".join(patch.stat_lines(draft, found)))
        elif found.changes and options.user:  # below a repository's top, `git apply` wants paths from the top
            text = patch.patch(draft, found, draft.project.prefix, _PATCH_BYTES)
        elif found.changes:
            text = patch.patch(draft, found, "", draft.limits.output_bytes)
        if options.user:
            review.note_seen(draft, options.user, found, options.paths)
    show_patch(text)  # with the lock given up, since a pager may stay open
    sys.stdout.flush()
    _note_withheld(found)
    return 0


def _note_withheld(found: "Review") -> None:
    for path, why in sorted(found.withheld.items())[:_LISTED]:
        note(f"Left out: {printable(path)} {printable(why)}.")
    if len(found.withheld) > _LISTED:
        note(f"Left out: {len(found.withheld) - _LISTED} more. Name a PATH to see those in it.")


def _apply(draft: "Draft", options: argparse.Namespace) -> int:
    from connectonion.drafts import review
    from connectonion.drafts.opening import note_applied
    from connectonion.drafts.project import is_below

    found = review.review(draft, options.paths)
    _note_withheld(found)
    for path in options.paths:
        if path and not any(is_below(change.path, [path]) for change in found.changes):
            raise UserError(f"the draft has no change at {printable(path)}, so nothing was written")
    outcome = review.apply(draft, found, options.user)
    if found.tree == found.whole and not outcome.left:
        note_applied(draft)
    if not outcome.changes:
        note("The project has those changes already." if found.changes else "The draft has no changes to apply.")
        return 0
    return _report(outcome, "Applied", f" Take that back with: co draft revert {draft.name}")


def _revert(draft: "Draft", _: argparse.Namespace) -> int:
    from connectonion.drafts.review import revert

    return _report(revert(draft), "Took back")


def _update(draft: "Draft", _: argparse.Namespace) -> int:
    from connectonion.drafts.refreshing import update

    return _report(update(draft), "Updated the draft with")


def _restore(draft: "Draft", options: argparse.Namespace) -> int:
    from connectonion.drafts.refreshing import restore

    outcome = restore(draft, options.id)
    return _report(outcome, "Restored", f" Checkpoint {draft.record.checkpoints[-1].id} has the draft as it was.")


def _report(outcome: "Outcome", done: str, then: str = "") -> int:
    from connectonion.drafts.draft import listed

    written = [change for change in outcome.changes if change.path not in outcome.left]
    for path, old, new in written:
        print(f"{'deleted' if new is None else 'changed' if old else 'added':<8}{printable(path)}")
    sys.stdout.flush()
    note(f"{done} changes to {len(written)} file{'s' * (len(written) != 1)}.{then}")
    if outcome.left:
        raise UserError(f"these changed meanwhile or cannot be written, and are as they were:{listed(outcome.left)}")
    return 0


def _fetch(draft: "Draft", options: argparse.Namespace) -> int:
    from connectonion.drafts.commits import fetch

    branch, count = fetch(draft, options.user)
    note(f"The branch {branch} has {count} commit{'s' * (count != 1)} of {draft.name}'s. See: git log -p ..{branch}")
    return 0


def _log(draft: "Draft", options: argparse.Namespace) -> int:
    rows = [
        {"id": str(each.id), "time": utc_time(each.time), "changed": each.changed, "when": each.reason}
        for each in reversed(draft.record.checkpoints)
    ]
    print_listing(rows, ("id", "time", "changed", "when"), as_json=options.json, empty="No checkpoints.")
    return 0


def _discard(project: str, caller: Caller, *, force: bool) -> int:
    from connectonion.drafts import kept
    from connectonion.drafts.opening import draft_folder, unsaved_work

    name, folder = caller.name or caller.address, draft_folder(project, caller.address)
    if force:
        finish_writes(project, caller.address)
        with store.locked(folder):
            kept.remove(folder)
    else:
        with _opened(project, caller) as draft:
            if work := unsaved_work(draft):
                raise UserError(
                    f"the draft has work that was neither applied nor fetched: {work}. "
                    f"See it with `co draft diff {name}`, or delete it with: co draft discard --force {name}"
                )
            kept.remove(folder)
    note(f"Deleted the draft of {name}. Its next call starts a new one from the project.")
    return 0


def finish_writes(project: str, address: str) -> None:
    """Before a draft is deleted, finish an apply that was cut short. A damaged draft can still be deleted."""
    with suppress(UserError), _opened(project, _find(project, address)):
        pass


_ACTIONS = {"apply": _apply, "revert": _revert, "fetch": _fetch, "update": _update, "log": _log, "restore": _restore}
