"""Keep what a secret holds in the working tree or the index out of git's output. What was committed is history."""

import os
import re
from functools import cache

from connectonion.display import printable
from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.guards.diff import folders_compared
from connectonion.gate.guards.git.index import tracked_paths
from connectonion.gate.guards.git.settings import git_folder, read_settings, work_tree
from connectonion.gate.guards.options import Arguments
from connectonion.gate.guards.walk import Walk
from connectonion.gate.secrets import SecretError, secret_error
from connectonion.gate.secrets.known import all_but
from connectonion.gate.secrets.resolve import within

_STAGED = re.compile(r"\^?:(?:[0-3]:)?([^/(].*)", re.DOTALL)
_NOT_LITERAL = re.compile(r"^:|[*?\[\\]")
_NAMES_ONLY = frozenset({"--name-only", "--name-status", "--quiet"})
_KEEP_TO_NAMES = _NAMES_ONLY | {"--cached", "--diff-filter", "--exit-code", "--no-renames", "--relative", "-z"}


def real_cwd(request: Request) -> str:
    return request.secrets.require_public(".", request.cwd).path


def check_staged(request: Request, words: list[str]) -> None:
    """`:PATH` and `:2:PATH` name a file's staged contents, alone or at either end of a range."""
    for word in (word for word in words if ":" in word):
        ends = [end for dots in ("..", "...") for end in word.partition(dots)[::2]]
        for staged in filter(None, map(_STAGED.fullmatch, (word, *ends))):
            cwd = real_cwd(request)
            folder = cwd if staged[1].startswith(("./", "../")) else work_tree(cwd) or cwd
            if request.secrets.covers(os.path.normpath(f"{folder}/{staged[1]}")):
                raise secret_error(word)


def check_none_tracked(request: Request) -> None:
    """For `git status -v`, which prints the whole staged diff whatever the pathspecs say."""
    secrets, cwd = request.secrets, real_cwd(request)
    top = work_tree(cwd)
    if top is None:
        return
    formats = [s.value for s in read_settings(cwd, secrets.home) if s.name == "extensions.objectformat"]
    paths = tracked_paths(git_folder(top), 32 if "sha256" in formats else 20)
    if paths is None:
        raise unsafe("--verbose", "prints a diff that cannot be checked for secrets here; use git diff --cached")
    suspects = cache(lambda folder: (lambda _: True) if secrets.covers(folder) else secrets.suspects_in(folder))
    for path in paths:
        folder, name = os.path.split(f"{top}/{path}")
        if suspects(folder)(name) and secrets.covers(f"{folder}/{name}"):
            raise SecretError(f"git tracks the secret `{printable(path)}`, which -v could print; use git diff --cached")


def without_secrets(request: Request, arguments: Arguments) -> list[str]:
    """The caller's words, and pathspecs that leave out every secret."""
    if arguments.incomplete:
        raise unsafe(arguments.options[-1].spelling, "lacks its value")
    secrets, cwd = request.secrets, real_cwd(request)
    top = work_tree(cwd) or cwd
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


def diff_words(request: Request, arguments: Arguments) -> list[str]:
    operands = arguments.operands
    if arguments.has("--ignore-missing"):
        raise unsafe("--ignore-missing", "would also ignore the pathspecs that leave out secrets")
    if arguments.has("--no-index") or _names_files_outside(request, operands):
        _check_files(request, operands)
        return ["--no-index", *arguments.words(without="--no-index")]
    revisions, paths = _split_operands(request, arguments)
    if _compares_commits(revisions):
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


def _is_public_file(request: Request, path: str) -> bool:
    if _NOT_LITERAL.search(path) or ".." in path.split("/"):  # git drops `..` before it follows links
        return False
    return os.path.isfile(request.path(path)) and not request.secrets.covers(path, request.cwd)


def _split_operands(request: Request, arguments: Arguments) -> tuple[list[str], list[str]]:
    """Revisions and paths. Without `--`, git wants each path to exist or to be a pattern."""
    operands, count = arguments.operands, arguments.separator
    if count is None:
        is_path = [bool(re.search(r"^:[(/!^]|[*?\[]", w)) or os.path.lexists(request.path(w)) for w in operands]
        count = is_path.index(True) if any(is_path) else len(operands)
    return operands[:count], operands[count:]


def _names_files_outside(request: Request, operands: list[str]) -> bool:
    """git takes two paths as `--no-index` does if either lies outside the working tree."""
    if len(operands) != 2 or not all(name == "-" or os.path.lexists(request.path(name)) for name in operands):
        return False
    cwd = real_cwd(request)
    top = work_tree(cwd)
    if top is None:
        return True
    paths = [os.path.normpath(os.path.join(cwd, name)) for name in operands]
    return not all(within(path, top) or within(os.path.realpath(path), top) for path in paths)


def _check_files(request: Request, operands: list[str]) -> None:
    request.reads(*operands)
    if len(operands) < 2:
        return
    folders_compared(request, operands[0], operands[1])
    walk = Walk(request)
    for folder in operands[:2]:
        for path in walk.secrets(folder, follow=False):  # git has no option that would leave it out
            raise secret_error(f"{folder}/{path}")
