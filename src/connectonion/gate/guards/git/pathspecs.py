"""Tell a git command's revisions from its paths, and add the pathspecs that leave secrets out."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from connectonion.access.git import GitError
from connectonion.access.paths import prefixes
from connectonion.core.text import printable
from connectonion.gate.guards.git.checkout import Checkout, at_top
from connectonion.gate.guards.request import GuardRequest, Unsafe
from connectonion.gate.guards.syntax import Arguments

_MOST_LEFT_OUT = 5_000  # git tries each pathspec on each file
_LOOKS_LIKE_A_PATTERN = re.compile(r"^:[(/!^]|[*?\[]")
_EXCLUDES = re.compile(r":/?[!^]|:\((?:[a-z]+,)*exclude[,)]")
_FROM_THE_TOP = re.compile(r"(?::/|:\(top(?:,literal)?\))(\w.*)", re.DOTALL)
# On macOS an accent has two spellings.
_NOT_LITERAL = re.compile(r"[*?\[\\]|[^\0-\x7f]" if sys.platform == "darwin" else r"[*?\[\\]")
# With these a command takes revisions from refs that none of its words names.
ALL_REFS = ("--all", "--branches", "--tags", "--remotes", "--glob", "--reflog", "--bisect")


class Operands(NamedTuple):
    revisions: list[str]
    paths: list[str]


def seen_from(request: GuardRequest, path: str) -> GuardRequest:
    """The request in which to resolve a path. git moves to the top, and an absolute /proc/self/cwd moves with it."""
    return at_top(request) if os.path.isabs(path) else request


def exists(request: GuardRequest, path: str) -> bool:
    return os.path.lexists(seen_from(request, path).path(path))


def split_operands(checkout: Checkout, operands: list[str], separator: int | None) -> Operands:
    """Revisions and paths. Without `--`, git wants each path to exist or to be a pattern."""

    def is_path(word: str) -> bool:
        if checkout.is_in_work_tree and exists(checkout.request, word):
            return True
        return bool(_LOOKS_LIKE_A_PATTERN.search(word)) and (
            word[:2] in (":(", ":!", ":^") or not checkout.objects(word)
        )

    if separator is None:
        separator = next((n for n, word in enumerate(operands) if is_path(word)), len(operands))
    return Operands(operands[:separator], operands[separator:])


def before_paths(arguments: Arguments, operands: Operands, *without: str) -> list[str]:
    """The options and the revisions in the caller's order, which matters to `--not`.

    `--` must follow them, so that git splits the operands as the guard did.
    """
    words, left = [], len(operands.revisions)
    for item in arguments.in_order:
        if not isinstance(item, str):
            words += item.words() if item.option.name not in (*without, "--end-of-options") else []
        elif left:
            words.append(item)
            left -= 1
    return words


def without_renames(arguments: Arguments, operands: Operands) -> list[str]:
    """As `before_paths`, for a command that would look for a file's source beyond its pathspecs."""
    finders = ("--follow", "--find-copies", "--find-copies-harder")  # these outrank --no-renames
    return [*before_paths(arguments, operands, *finders), "--no-renames"]


def are_public_files(checkout: Checkout, paths: Sequence[str]) -> bool:
    """Whether there are paths, and each can match only itself: a public file in the working tree."""

    def is_public_file(path: str) -> bool:
        if re.search(r"^:|[*?\[\\]", path) or ".." in path.split("/"):  # git drops `..` before it follows links
            return False
        request = seen_from(checkout.request, path)
        return os.path.isfile(request.path(path)) and not request.secrets.covers(path, request.cwd)

    return bool(paths) and all(map(is_public_file, paths))


def hidden_in_history(checkout: Checkout, paths: Sequence[str]) -> frozenset[str]:
    """The paths at which history could show a secret. Public files can be shown even where it cannot be searched."""
    if checkout.is_searched or not are_public_files(checkout, paths):
        return checkout.in_history.paths
    if not any(checkout.is_secret_path(checkout.from_top(path)) for path in paths):
        return frozenset()
    return checkout.in_history.paths


def _folder_of(checkout: Checkout, pathspec: str) -> str:
    """The path from the top in which all that a pathspec matches must lie. It is empty if that could be anywhere."""
    from_top = _FROM_THE_TOP.fullmatch(pathspec)
    if pathspec.startswith(":") and not from_top:
        return ""
    relative = os.path.normpath(from_top[1]) if from_top else checkout.from_top(pathspec or ".")
    if pattern := _NOT_LITERAL.search(relative):
        relative = os.path.dirname(relative[: pattern.start()])
    return "" if relative.partition("/")[0] in (".", "..") else relative


def within_reach(checkout: Checkout, hidden: Iterable[str], paths: Sequence[str], *, default: str = ":/") -> set[str]:
    """The hidden paths that these pathspecs could match. With no pathspec, the command covers `default`."""
    folders = {_folder_of(checkout, path) for path in _positive(paths) or [default]}
    return {path for path in hidden if "" in folders or not folders.isdisjoint(prefixes(path))}


def _positive(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not _EXCLUDES.match(path)]


def bounding(checkout: Checkout, paths: Sequence[str]) -> list[str]:
    """The pathspec that holds a command to what the caller may see, if it needs one. Raises OutOfScope."""
    if checkout.bound is None:
        return []
    for path in _positive(paths):
        checkout.check_in_bound(path, _folder_of(checkout, path))
    return [] if _positive(paths) else [f":(top,literal){checkout.bound}"]


def with_bound(notice: str, verb: str, checkout: Checkout) -> str:
    """A notice, and the line that says that a command was held to what the caller may see."""
    held = f"co: git {verb} showed only the files in {printable(str(checkout.bound))}, which this caller may read"
    return f"{notice}\n{held}" if notice else held


def excluding(hidden: Collection[str]) -> list[str]:
    if len(hidden) > _MOST_LEFT_OUT:
        raise Unsafe(f"git holds over {_MOST_LEFT_OUT:,} secrets here, too many to leave out; name a smaller folder")
    return [f":(top,exclude,literal){path}" for path in sorted(hidden)]


def changed_among(checkout: Checkout, hidden: set[str], command: Sequence[str], paths: Sequence[str]) -> set[str]:
    """The hidden paths that a `diff` or a `show` would have shown, or all of them if git cannot say."""
    if not hidden:
        return set()
    verb, *words = command
    pathspecs = paths or [f":(top,literal){path}" for path in hidden]
    options = ("--name-only", "-z", "--no-renames", "--ignore-submodules")
    try:
        return hidden.intersection(checkout.ask(verb, *options, *words, "--", *pathspecs).split("\0"))
    except GitError:
        return hidden
