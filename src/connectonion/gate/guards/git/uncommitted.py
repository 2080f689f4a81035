"""Keep what a secret holds in the working tree or the index out of git's output. What was committed is history."""

import os
import re
from dataclasses import replace
from functools import cache

from connectonion.core.text import printable
from connectonion.gate.guards.files import folders_compared
from connectonion.gate.guards.git.repository import git_folder, read_settings, tracked_files, work_tree
from connectonion.gate.guards.program import Arguments
from connectonion.gate.guards.request import FolderWalk, GuardRequest, unsafe
from connectonion.gate.secrets import SecretError, secret_error
from connectonion.gate.secrets.known import all_but
from connectonion.gate.secrets.resolve import within

_STAGED = re.compile(r"\^?:(?:[0-3]:)?([^/(].*)", re.DOTALL)
_OBJECT_ID = re.compile(r"(?:^|\^|\.\.|-g)([0-9a-f]{4,64})(?![\w/-])")  # alone, in a range, or as git describe ends
_NOT_LITERAL = re.compile(r"^:|[*?\[\\]")
_NAMES_ONLY = frozenset({"--name-only", "--name-status", "--quiet"})
_KEEP_TO_NAMES = _NAMES_ONLY | {"--cached", "--diff-filter", "--exit-code", "--no-renames", "--relative", "-z"}


def real_cwd(request: GuardRequest) -> str:
    return request.secrets.require_public(".", request.cwd).path


def at_top(request: GuardRequest) -> GuardRequest:
    """The request in the folder that git moves to."""
    cwd = real_cwd(request)
    return replace(request, cwd=work_tree(cwd) or cwd)


def _seen_from(request: GuardRequest, path: str) -> GuardRequest:
    """git keeps the meaning of a relative path when it moves, but /proc/self/cwd moves with it."""
    return at_top(request) if os.path.isabs(path) else request


def _exists(request: GuardRequest, path: str) -> bool:
    return os.path.lexists(_seen_from(request, path).path(path))


def check_staged(request: GuardRequest, words: list[str]) -> None:
    """`:PATH`, `:2:PATH` and an object id name a file's staged contents, alone or at either end of a range."""
    ids = tuple(found for word in words for found in _OBJECT_ID.findall(word.lower()))
    if ids and (top := work_tree(real_cwd(request))):
        for path, object_id in _tracked(request, top) or ():
            if object_id.startswith(ids) and request.secrets.covers(path, top):
                raise secret_error(path)
    for word in (word for word in words if ":" in word):
        ends = [end for dots in ("..", "...") for end in word.partition(dots)[::2]]
        for staged in filter(None, map(_STAGED.fullmatch, (word, *ends))):
            folder = real_cwd(request) if staged[1].startswith(("./", "../")) else at_top(request).cwd
            if request.secrets.covers(os.path.normpath(f"{folder}/{staged[1]}")):
                raise secret_error(word)


def _tracked(request: GuardRequest, top: str) -> tuple[tuple[str, str], ...] | None:
    formats = [s.value for s in read_settings(top, request.secrets.home) if s.name == "extensions.objectformat"]
    return tracked_files(git_folder(top), 32 if "sha256" in formats else 20)


def check_none_tracked(request: GuardRequest) -> None:
    """For `git status -v`, which prints the whole staged diff whatever the pathspecs say."""
    secrets, top = request.secrets, work_tree(real_cwd(request))
    if top is None:
        return
    files = _tracked(request, top)
    if files is None:
        raise unsafe("--verbose", "prints a diff that cannot be checked for secrets here; use git diff --cached")
    suspects = cache(lambda folder: (lambda _: True) if secrets.covers(folder) else secrets.suspects_in(folder))
    for path, _ in files:
        folder, name = os.path.split(f"{top}/{path}")
        if suspects(folder)(name) and secrets.covers(f"{folder}/{name}"):
            raise SecretError(f"git tracks the secret `{printable(path)}`, which -v could print; use git diff --cached")


def without_secrets(request: GuardRequest, arguments: Arguments) -> list[str]:
    """The caller's words, and pathspecs that leave out every secret."""
    if arguments.incomplete:
        raise unsafe(arguments.options[-1].spelling, "lacks its value")
    secrets, top = request.secrets, at_top(request).cwd
    globs = [f"**/{name}" for name in secrets.rules.names if name != ".co"]
    for glob in secrets.rules.globs:
        if within(glob.folder, top):
            globs.append(os.path.normpath("/".join([os.path.relpath(glob.folder, top), *glob.parts])))
        elif within(top, glob.folder):
            globs.append(f"**/{glob.parts[-1]}")
    globs += [f"{glob}/**" for glob in globs]
    globs += _all_but_host_yaml()
    places = sorted(os.path.relpath(place, top) for place in secrets.known_below(top))
    return [
        *arguments.words(),
        *(f":(top,exclude,glob){glob}" for glob in globs),
        *(f":(top,exclude,literal){place}" for place in places),
    ]


def _all_but_host_yaml() -> list[str]:
    return [f"**/.co/{glob}" for glob in (*all_but("host.yaml"), "*/**") if glob]


def diff_words(request: GuardRequest, arguments: Arguments) -> list[str]:
    operands = arguments.operands
    if arguments.has("--ignore-missing"):
        raise unsafe("--ignore-missing", "would also ignore the pathspecs that leave out secrets")
    if arguments.has("--no-index") or _names_files_outside(request, operands):
        _check_files(request, operands)
        return ["--no-index", *arguments.words(without="--no-index")]
    revisions, paths = _split_operands(request, arguments)
    if _compares_commits(revisions):
        if _are_two_files(request, operands):  # where git does not accept the repository, it compares those
            _check_files(request, operands)
        return _as_revisions(arguments, revisions, paths)
    if arguments.has(*_NAMES_ONLY) and all(given.option.name in _KEEP_TO_NAMES for given in arguments.options):
        return arguments.words()
    request.reads(*(path for path in paths if not os.path.islink(request.path(path))))
    if paths and all(_is_public_file(request, path) for path in paths):
        return arguments.words()
    return without_secrets(request, arguments)


def _compares_commits(revisions: list[str]) -> bool:
    if any(re.fullmatch(r"[^{:]*\.\.[^{:]*", revision) for revision in revisions):
        return True
    return sum(not revision.endswith("^@") for revision in revisions) > 1  # a commit may have no parents


def _as_revisions(arguments: Arguments, revisions: list[str], paths: list[str]) -> list[str]:
    """With `--` in place, git compares two commits or fails: it cannot fall back on the working tree."""
    return [*(word for given in arguments.options for word in given.words()), *revisions, "--", *paths]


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
        for path in walk.secrets(folder, follow=False):  # git has no option that would leave it out
            raise secret_error(f"{folder}/{path}")
