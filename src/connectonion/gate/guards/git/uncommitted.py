"""Keep what a secret holds in the working tree or the index out of git's output. What was committed is history."""

import itertools
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from connectonion.access.paths import lstat, within
from connectonion.access.secrets import SecretError, Secrets, secret_error
from connectonion.core.text import printable
from connectonion.gate.guards.files import folders_compared
from connectonion.gate.guards.git.repository import (
    INDEX_ERRORS,
    Setting,
    git_folder,
    index_entries,
    read_settings,
    work_tree,
)
from connectonion.gate.guards.program import Arguments
from connectonion.gate.guards.request import FolderWalk, GuardRequest, unsafe
from connectonion.shell.expand import may_take_long

_MOST_NAMED = 60  # past this many secrets in the index, the globs are fewer
# Always left out: one that has just left the index would show as deleted. They also make sure of three pathspecs,
# since `git diff` may take any two words for files to compare.
_USUAL_SECRETS = (".env", ".env.local", ".env.production")
_STAGED = re.compile(r"\^?:(?:[0-3]:)?([^/(].*)", re.DOTALL)
_OBJECT_ID = re.compile(r"(?:^|\^|\.\.|-g)([0-9a-f]{4,64})(?![\w/-])")  # alone, in a range, or as git describe ends
_NOT_LITERAL = re.compile(r"^:|[*?\[\\]")
_NAMES_ONLY = frozenset({"--name-only", "--name-status", "--quiet"})
_KEEP_TO_NAMES = _NAMES_ONLY | {"--cached", "--diff-filter", "--exit-code", "--no-renames", "--relative", "-z"}


def real_cwd(request: GuardRequest) -> str:
    return request.resolve(".").path


def at_top(request: GuardRequest) -> GuardRequest:
    """The request in the folder that git moves to."""
    cwd = real_cwd(request)
    return request._replace(cwd=work_tree(cwd) or cwd)


def _seen_from(request: GuardRequest, path: str) -> GuardRequest:
    """The request in which to resolve a path. git moves to the top, and an absolute /proc/self/cwd moves with it."""
    return at_top(request) if os.path.isabs(path) else request


def _exists(request: GuardRequest, path: str) -> bool:
    return os.path.lexists(_seen_from(request, path).path(path))


def check_staged(request: GuardRequest, words: list[str]) -> None:
    """Refuse a word that names a secret's staged contents: `:PATH`, `:2:PATH` or an id, alone or in a range."""
    ids = tuple(found for word in words for found in _OBJECT_ID.findall(word.lower()))
    if ids:
        for path, staged_ids in (_tracked_secrets(request) or {}).items():
            if any(staged.startswith(ids) for staged in staged_ids):
                raise secret_error(path)
    for word in (word for word in words if ":" in word):
        ends = [end for dots in ("..", "...") for end in word.partition(dots)[::2]]
        for staged in filter(None, map(_STAGED.fullmatch, (word, *ends))):
            folder = real_cwd(request) if staged[1].startswith(("./", "../")) else at_top(request).cwd
            if request.secrets.covers(os.path.normpath(f"{folder}/{staged[1]}")):
                raise secret_error(word)


def settings_for(request: GuardRequest) -> list[Setting]:
    return read_settings(real_cwd(request), request.secrets.home, request.executable)


def _tracked_secrets(request: GuardRequest) -> dict[str, list[str]] | None:
    """The secrets in the index, each with the ids of its staged contents. None if the index cannot tell."""
    secrets, top = request.secrets, work_tree(real_cwd(request))
    if top is None:
        return {}
    status = lstat(f"{git_folder(top)}/index")
    if status is None:
        return {}
    if not stat.S_ISREG(status.st_mode):
        return None
    is_sha256 = any((s.name, s.value) == ("extensions.objectformat", "sha256") for s in settings_for(request))
    version = (status.st_ino, status.st_size, status.st_ctime_ns)
    return _suspects_in_index(top, version, 32 if is_sha256 else 20, secrets, frozenset(secrets.below(top)))


@lru_cache(maxsize=8)
def _suspects_in_index(
    top: str, version: object, id_bytes: int, secrets: Secrets, present: frozenset[str]
) -> dict[str, list[str]] | None:
    """The index's paths that are secrets, with their ids. It is slow, so it is kept for each `version`."""
    may_take_long()
    found = defaultdict(list)
    try:
        for path, object_id in index_entries(git_folder(top), id_bytes):
            if secrets.covers(path, top):
                found[path].append(object_id.hex())
    except (*INDEX_ERRORS, RecursionError):
        return None
    return found


def check_none_tracked(request: GuardRequest) -> None:
    """Refuse `git status -v` while a secret is tracked: it prints the whole staged diff whatever the pathspecs say."""
    tracked = _tracked_secrets(request)
    if tracked is None:
        raise unsafe("--verbose", "prints a diff that cannot be checked for secrets here; use git diff --cached")
    if tracked:
        path = printable(min(tracked))
        raise SecretError(f"git tracks the secret `{path}`, which -v could print; use git diff --cached")


def excluding_secrets(request: GuardRequest, *, beyond_index: bool = False) -> list[str]:
    """Pathspecs that leave out every secret that git could show.

    git tries each pathspec on each file, so a glob for every kind of secret makes a large diff much slower.
    Unless git will look at files `beyond_index`, the few secrets that the index holds are named instead.
    """
    secrets, top = request.secrets, at_top(request).cwd
    places = {os.path.relpath(place, top) for place in secrets.below(top) if not place.endswith("/.co")}
    tracked = None if beyond_index else _tracked_secrets(request)
    if tracked is not None and len(tracked) <= _MOST_NAMED:
        return _literals({*places, *tracked, *_USUAL_SECRETS})
    return _literals({*places, *(tracked or ()), *_USUAL_SECRETS})


def _literals(paths: Iterable[str]) -> list[str]:
    return [f":(top,exclude,literal){path}" for path in sorted(paths)]


def grep_words(request: GuardRequest, arguments: Arguments) -> list[str]:
    """The words for `git grep`. Its operands are a pattern, unless an option gave one, then revisions, then paths."""
    for name in arguments.values("-f"):  # with no pattern in it, git would take the first pathspec for one
        for seen_from in (request, at_top(request)):
            if seen_from.resolve(name).status and not seen_from.checkable_contents(name).strip("\r\n"):
                raise unsafe(name, "holds no pattern")
        request.checkable_contents(name)
    operands = arguments.operands[0 if arguments.has("-e", "-f") else 1 :]
    if not arguments.has("-e", "-f") and not arguments.operands:
        return arguments.words()  # git will ask for one
    for operand in itertools.takewhile(lambda word: word != "--", operands if arguments.separator is None else ()):
        if operand.startswith("-"):
            raise unsafe(operand, "must come before the pattern")
    check_staged(request, operands)
    top = at_top(request)
    hidden = FolderWalk(top).secrets_not_named(".", enter=lambda path: path != ".git")
    beyond_index = arguments.has("--untracked", "--recurse-submodules")
    pathspecs = dict.fromkeys([*excluding_secrets(request, beyond_index=beyond_index), *_literals(hidden)])
    return ["--no-recurse-submodules", *arguments.words(), *pathspecs]


def diff_words(request: GuardRequest, arguments: Arguments) -> list[str]:
    """The words for `git diff`, with pathspecs that leave out secrets wherever it could show uncommitted ones."""
    operands = arguments.operands
    if arguments.has("--ignore-missing"):
        raise unsafe("--ignore-missing", "would also ignore the pathspecs that leave out secrets")
    if arguments.has("--no-index") or _names_files_outside(request, operands):
        _check_files(request, operands)
        return ["--no-index", *arguments.words("--no-index")]
    revisions, paths = _split_operands(request, arguments)
    if _compares_commits(revisions):
        if _are_two_files(request, operands):  # where git does not accept the repository, it compares those
            _check_files(request, operands)
        return _as_revisions(arguments, revisions, paths)
    if arguments.has(*_NAMES_ONLY) and all(use.option.name in _KEEP_TO_NAMES for use in arguments.options):
        return arguments.words()
    request.reads(*(path for path in paths if not os.path.islink(request.path(path))))
    if paths and all(_is_public_file(request, path) for path in paths):
        return arguments.words()
    return [*arguments.words(), *excluding_secrets(request)]


def _compares_commits(revisions: list[str]) -> bool:
    if any(re.fullmatch(r"[^{:]*\.\.[^{:]*", revision) for revision in revisions):
        return True
    return sum(not revision.endswith("^@") for revision in revisions) > 1  # a commit may have no parents


def _as_revisions(arguments: Arguments, revisions: list[str], paths: list[str]) -> list[str]:
    """With `--` in place, git compares two commits or fails: it cannot fall back on the working tree."""
    return [*arguments.option_words(), *revisions, "--", *paths]


def _is_public_file(request: GuardRequest, path: str) -> bool:
    if _NOT_LITERAL.search(path) or ".." in path.split("/"):  # git drops `..` before it follows links
        return False
    seen_from = _seen_from(request, path)
    return os.path.isfile(seen_from.path(path)) and not request.secrets.covers(path, seen_from.cwd)


def _split_operands(request: GuardRequest, arguments: Arguments) -> tuple[list[str], list[str]]:
    """Revisions and paths. Without `--`, git wants each path to exist or to be a pattern."""
    operands, count = arguments.operands, arguments.separator
    if count is None:
        is_path = [bool(re.search(r"^:[(/!^]|[*?\[]", w)) or _exists(request, w) for w in operands]
        count = is_path.index(True) if any(is_path) else len(operands)
    return operands[:count], operands[count:]


def _are_two_files(request: GuardRequest, operands: list[str]) -> bool:
    return len(operands) == 2 and all(name == "-" or _exists(request, name) for name in operands)


def _names_files_outside(request: GuardRequest, operands: list[str]) -> bool:
    """git takes two paths as `--no-index` does if either lies outside the working tree."""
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
        if secrets := walk.secrets(folder, follow=False):  # git has no option that would leave them out
            raise secret_error(f"{folder}/{min(secrets)}")
