"""`git grep` and `git ls-files`, which go through the index, the working tree or the trees that they are given."""

import os

from connectonion.gate.guards.git.checkout import Checkout, at_top
from connectonion.gate.guards.git.pathspecs import (
    Operands,
    bounding,
    excluding,
    hidden_in_history,
    split_operands,
    within_reach,
)
from connectonion.gate.guards.program import Incomplete, skip_notice
from connectonion.gate.guards.request import GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments


def grep_words(request: GuardRequest, arguments: Arguments) -> Incomplete | None:
    """The words for `git grep`. Its operands are a pattern, unless an option gave one, then revisions, then paths."""
    for name in arguments.values("-f"):  # with no pattern in it, git would take the first pathspec for one
        for seen_from in (request, at_top(request)):
            if seen_from.resolve(name).status and not seen_from.checkable_contents(name).strip("\r\n"):
                raise unsafe(name, "holds no pattern")
        request.checkable_contents(name)
    options, rest, separator = arguments.option_words(), arguments.operands, arguments.separator
    if not arguments.has("-e", "-f"):
        if not rest:
            return None  # git will ask for one
        options, rest, separator = [*options, "-e", rest[0]], rest[1:], None
    if separator is None:
        if "--" in rest:
            separator = rest.index("--")
            rest = [*rest[:separator], *rest[separator + 1 :]]
        for operand in rest[:separator]:
            if operand.startswith("-"):
                raise unsafe(operand, "must come before the pattern")
    checkout = Checkout(request)
    revisions, paths = operands = split_operands(checkout, rest, separator)
    checkout.check_objects(revisions, enters_trees=True)
    bounding(checkout, paths)  # with no path it keeps to the working folder
    hidden = within_reach(checkout, _searched_secrets(checkout, arguments, operands), paths, default=".")
    words = ["--no-recurse-submodules", *options, *revisions, "--", *paths, *excluding(hidden)]
    return Incomplete(words, skip_notice("git grep", hidden))


def _searched_secrets(checkout: Checkout, arguments: Arguments, operands: Operands) -> set[str]:
    revisions, paths = operands
    hidden = set(hidden_in_history(checkout, paths) if revisions else checkout.in_index.paths)
    if arguments.has("--untracked"):
        searched = os.path.join(checkout.top, checkout.bound) if checkout.bound else checkout.top
        hidden.update(os.path.relpath(path, checkout.top) for path in checkout.request.secrets.files_below(searched))
    if arguments.has("--recurse-submodules"):
        if revisions and checkout.in_submodules(history=True):
            raise unsafe("--recurse-submodules", "would search a submodule's history, which holds a secret; use -C")
        hidden |= checkout.in_submodules(history=False)
    return hidden


def ls_files_words(request: GuardRequest, arguments: Arguments) -> Incomplete | None:
    """The words for `git ls-files`. Names are open, but an object's id is a checksum of its contents."""
    shows_ids = arguments.has("--stage", "--unmerged", "--resolve-undo")
    if not shows_ids and not any("objectname" in text for text in arguments.values("--format")):
        return None
    checkout = Checkout(request)
    bounding(checkout, arguments.operands)
    held = checkout.in_history if arguments.has("--resolve-undo", "--with-tree") else checkout.in_index
    inner = checkout.in_submodules(history=False) if arguments.has("--recurse-submodules") else set()
    hidden = within_reach(checkout, held.paths | inner, arguments.operands, default=".")
    words = [*arguments.option_words(), "--", *arguments.operands, *excluding(hidden)]
    return Incomplete(words, skip_notice("git ls-files", hidden))
