"""`git diff`, which compares commits, the index, the working tree or any two files, and `git status -v`."""

import os
import re

from connectonion.access.git import GitError
from connectonion.access.paths import within
from connectonion.access.secrets import SecretError, secret_error
from connectonion.core.text import printable
from connectonion.gate.guards.files import folders_compared
from connectonion.gate.guards.git.checkout import Checkout, at_top, real_cwd
from connectonion.gate.guards.git.pathspecs import (
    ALL_REFS,
    Operands,
    are_public_files,
    before_paths,
    bounding,
    changed_among,
    excluding,
    exists,
    hidden_in_history,
    split_operands,
    with_bound,
    within_reach,
    without_renames,
)
from connectonion.gate.guards.git.repository import work_tree
from connectonion.gate.guards.program import Incomplete, skip_notice
from connectonion.gate.guards.request import GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments
from connectonion.gate.guards.walk import FolderWalk

# Pathspecs that match nothing. `git diff` may take two words for files to compare, even where one is a pathspec, and
# outside a repository it may take more. With three of these it does neither.
_NEVER_TRACKED = (".git/1", ".git/2", ".git/3")
NAMES_ONLY = frozenset({"--name-only", "--name-status", "--quiet"})
_KEEP_TO_NAMES = NAMES_ONLY | {"--cached", "--diff-filter", "--exit-code", "--no-renames", "--relative", "-z"}
_CHOOSE_SIDES = ("--cached", "--merge-base", "--not", *ALL_REFS)


def shows_only_names(arguments: Arguments) -> bool:
    return arguments.has(*NAMES_ONLY) and all(use.option.name in _KEEP_TO_NAMES for use in arguments.options)


def diff_words(request: GuardRequest, arguments: Arguments) -> Incomplete:
    """The words for `git diff`, with pathspecs that leave out secrets."""
    if arguments.has("--ignore-missing"):
        raise unsafe("--ignore-missing", "would also ignore the pathspecs that leave out secrets")
    if arguments.has("--no-index") or _names_files_outside(request, arguments.operands):
        _check_files(request, arguments.operands)
        return Incomplete(["--no-index", *arguments.words("--no-index")], "")
    checkout = Checkout(request)
    revisions, paths = operands = split_operands(checkout, arguments.operands, arguments.separator)
    compares_commits = _compares_commits(revisions)
    if revisions and _are_two_files(request, arguments.operands[:2]):
        _check_files(request, arguments.operands[:2])  # where git does not accept the repository, it compares those
    if shows_only_names(arguments):
        checkout.check_objects([word for word in revisions if ":" in word])
        return Incomplete(arguments.words(), "")
    checkout.check_objects(revisions, enters_trees=True)
    if arguments.has(*ALL_REFS):
        checkout.check_refs(enters_trees=True)
    if not compares_commits:
        request.reads(*(path for path in paths if not os.path.islink(request.path(path))))
    if not paths and _compares_blobs(checkout, revisions):  # both have been checked, and git takes no pathspec
        return Incomplete([*before_paths(arguments, operands), "--"], "")
    return _without_secrets(checkout, arguments, operands)


def _compares_blobs(checkout: Checkout, revisions: list[str]) -> bool:
    if not _compares_commits(revisions) or not checkout.hides_any:
        return False
    return [found.kind for word in revisions for found in checkout.objects(word) or ()] == ["blob", "blob"]


def _without_secrets(checkout: Checkout, arguments: Arguments, operands: Operands) -> Incomplete:
    bound = bounding(checkout, operands.paths)
    paths = [*operands.paths, *bound]
    hidden = _to_leave_out(checkout, arguments, operands._replace(paths=paths))
    # With several parents git keeps to the pathspecs only for the first, and finds renames from any file in the rest.
    is_open_to_renames = _may_have_several_parents(arguments, operands.revisions) and checkout.hides_any
    first = (without_renames if is_open_to_renames else before_paths)(arguments, operands)
    words = [*first, "--", *paths, *excluding(hidden)]
    if hidden or (paths and not _compares_commits(operands.revisions) and not are_public_files(checkout, paths)):
        words += excluding(_NEVER_TRACKED)
    sides = before_paths(arguments, operands, *({use.option.name for use in arguments.options} - {*_CHOOSE_SIDES}))
    notice = skip_notice("git diff", changed_among(checkout, hidden, ["diff", *sides], operands.paths))
    if bound and _differs_outside(checkout, sides, operands.paths):
        notice = with_bound(notice, "diff", checkout)
    return Incomplete(words, notice, int(bool(notice) and arguments.has("--exit-code", "--quiet", "--check")))


def _may_have_several_parents(arguments: Arguments, revisions: list[str]) -> bool:
    """Whether this could be a combined diff, of one commit against two or more."""
    names = sum(1 + (".." in word) for word in revisions)
    return names > 2 or arguments.has(*ALL_REFS) or any(re.search(r"\^[!@-]", word) for word in revisions)


def _differs_outside(checkout: Checkout, sides: list[str], paths: list[str]) -> bool:
    outside = (*paths, ":/", *excluding([str(checkout.bound)]))
    try:
        return bool(checkout.ask("diff", "--name-only", "--no-renames", "--ignore-submodules", *sides, "--", *outside))
    except GitError:
        return True


def _to_leave_out(checkout: Checkout, arguments: Arguments, operands: Operands) -> set[str]:
    revisions, paths = operands
    if revisions or arguments.has("--merge", "--follow", *_CHOOSE_SIDES):
        hidden = hidden_in_history(checkout, paths)
    else:
        hidden = checkout.in_index.paths
    for option in ("--merge", "--follow"):
        if arguments.has(option) and (hidden or checkout.bound or not checkout.is_searched):
            raise unsafe(option, "picks files by itself, and could pick one that this caller may not see")
    return within_reach(checkout, hidden, paths)


def check_verbose_status(request: GuardRequest) -> None:
    """Refuse `git status -v` if it could print a secret: it prints the whole diff whatever the pathspecs say."""
    checkout = Checkout(request)
    if checkout.bound:
        raise checkout.outside_bound("--verbose")
    shown = checkout.in_index.paths or changed_among(checkout, set(checkout.in_history.paths), ["diff", "--cached"], [])
    if shown:
        raise SecretError(
            f"git tracks the secret `{printable(min(shown))}`, which -v could print; use git diff --cached"
        )


def _compares_commits(revisions: list[str]) -> bool:
    if any(re.fullmatch(r"[^{:]*\.\.[^{:]*", revision) for revision in revisions):
        return True
    return sum(not revision.endswith("^@") for revision in revisions) > 1  # a commit may have no parents


def _are_two_files(request: GuardRequest, operands: list[str]) -> bool:
    return len(operands) == 2 and all(name == "-" or exists(request, name) for name in operands)


def _names_files_outside(request: GuardRequest, operands: list[str]) -> bool:
    """Whether a path lies outside the working tree. git then compares two files, as under `--no-index`."""
    if not _are_two_files(request, operands):
        return False
    cwd = real_cwd(request)
    top = work_tree(cwd)
    if top is None:
        return True
    paths = [os.path.normpath(os.path.join(cwd, name)) for name in operands]
    return not all(within(path, top) or within(os.path.realpath(at_top(request).path(path)), top) for path in paths)


def _check_files(request: GuardRequest, operands: list[str]) -> None:
    _check_pair(request, operands)
    cwd, top = real_cwd(request), at_top(request)
    if top.cwd != cwd:  # git moves there first, unless it does not accept the repository
        _check_pair(top, [name if name == "-" else os.path.join(cwd, name) for name in operands])


def _check_pair(request: GuardRequest, operands: list[str]) -> None:
    request.reads(*operands)
    if len(operands) < 2:
        return
    folders_compared(request, operands[0], operands[1])
    walk = FolderWalk(request)
    for folder in operands[:2]:
        if secrets := walk.hidden(folder, follow=False):  # git has no option that would leave them out
            raise secret_error(f"{folder}/{min(secrets)}")
