"""git's reading commands. They run with every program that git's settings could name switched off."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from connectonion.gate.guards.git import tables
from connectonion.gate.guards.git.repository import masking_logins, overrides, read_settings
from connectonion.gate.guards.git.uncommitted import (
    at_top,
    check_none_tracked,
    check_staged,
    diff_words,
    real_cwd,
    without_secrets,
)
from connectonion.gate.guards.program import Arguments, Program
from connectonion.gate.guards.request import Guarded, GuardRequest, unsafe
from connectonion.gate.secrets import SecretError

_ENV = {
    "GIT_PAGER": "cat",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",  # for versions that do not know the variable above
}
_NO_HELPERS = ("--no-ext-diff", "--no-textconv")
_LISTS_BRANCHES = ("--list", "--contains", "--no-contains", "--merged", "--no-merged", "--points-at")


@dataclass(frozen=True)
class _Git(Program):
    def check_files(self, request: GuardRequest, names: Sequence[str]) -> None:
        """git moves to the top of the working tree, and opens some options' files from there."""
        if names:
            request.reads(*names)
            at_top(request).reads(*names)

    def guard(self, request: GuardRequest, name_length: int) -> Guarded:
        settings = read_settings(real_cwd(request), request.secrets.home)
        git, *words = super().guard(request, name_length).argv
        masks = masking_logins(settings) if words[0] == "remote" else {}
        return Guarded((git, *overrides(settings, words[0]), *words), _ENV | masks)


def _check_history(request: GuardRequest, arguments: Arguments) -> None:
    if "diff" in arguments.values("--submodule"):
        raise unsafe("--submodule=diff", "runs a diff that cannot be checked; run git diff in the submodule")
    if {"r", "remerge"} & set(arguments.values("--diff-merges")):
        raise unsafe("--diff-merges=remerge", "writes objects and starts merge drivers")
    check_staged(request, arguments.operands[: arguments.separator] + arguments.values("--find-object"))


def _log(request: GuardRequest, arguments: Arguments) -> list[str]:
    _check_history(request, arguments)
    return [*_NO_HELPERS, *arguments.words()]


def _diff(request: GuardRequest, arguments: Arguments) -> list[str]:
    _check_history(request, arguments)
    return [*_NO_HELPERS, *diff_words(request, arguments)]


def _blame(request: GuardRequest, arguments: Arguments) -> list[str]:
    top = at_top(request)
    for operand in arguments.operands:
        request.reads(operand)
        top.reads(os.path.normpath(os.path.join(real_cwd(request), operand)))
    return ["--no-textconv", *arguments.words()]


def _names_objects(request: GuardRequest, arguments: Arguments) -> list[str]:
    check_staged(request, arguments.operands)
    return arguments.words()


def _rev_parse(request: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands[:1] == ["--help"]:
        raise unsafe("--help", "starts a manual viewer; use -h")
    check_staged(request, arguments.operands)


def _status(request: GuardRequest, arguments: Arguments) -> None:
    if arguments.has("--verbose"):
        check_none_tracked(request)


def _ls_files(request: GuardRequest, arguments: Arguments) -> list[str] | None:
    shows_ids = arguments.has("--stage", "--unmerged", "--resolve-undo")  # with an id, `git show` prints the contents
    if shows_ids or any("objectname" in text for text in arguments.values("--format")):
        return without_secrets(request, arguments)
    return None


def _branch(_: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands and not arguments.has(*_LISTS_BRANCHES):
        raise unsafe(arguments.operands[0], "would be made a branch; to list by pattern, add --list")


def _remote(_: GuardRequest, arguments: Arguments) -> None:
    action, *names = arguments.operands or ["get-url"]
    if action not in ("get-url", "show"):
        raise unsafe(action, "changes remotes or goes to the network; only `show -n` and `get-url` are read-only")
    if action == "show" and names and not arguments.has("-n"):
        raise unsafe("show", "goes to the network; add -n")


def _stash(request: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands != ["list"]:
        raise unsafe(" ".join(request.argv), "is not read-only; only `git stash list` is")


def _config(request: GuardRequest, arguments: Arguments) -> list[str] | None:
    if request.argv[2:3] not in (("--get",), ("--list",)):
        raise unsafe("git config", "changes settings unless --get or --list comes first")
    check_staged(request, arguments.values("--blob"))
    if not arguments.has("--name-only"):
        _check_logins(request, arguments)
    if not arguments.has("--file"):
        return None
    if arguments.has("--includes"):
        raise unsafe("--includes", "would follow that file to others, which cannot be checked for secrets")
    return [request.argv[2], "--no-includes", *request.argv[3:]]  # the default for any file but stdin


def _check_logins(request: GuardRequest, arguments: Arguments) -> None:
    wanted = [key.lower() for key in arguments.operands[:1]]
    for setting in read_settings(real_cwd(request), request.secrets.home):
        if setting.holds_login and (arguments.has("--list") or setting.name.lower() in wanted):
            raise SecretError(f"a `{setting.section}` setting holds a login, and secrets stay on the host")


PROGRAMS = {
    "git --version": Program(),
    "git status": _Git(
        tables.STATUS,
        _status,
        allows=["git status", "git status -sb -uno", "git status --porc src", "git status -vv"],
        refuses=["git status --help"],
    ),
    "git diff": _Git(
        tables.DIFF,
        _diff,
        allows=[
            "git diff",
            "git diff --cached --stat",
            "git diff HEAD~2 HEAD -U1 data",
            "git diff main...feature/login",
            "git diff HEAD -- src docs",
            "git diff HEAD src",
            "git diff HEAD:notes.txt HEAD:README.md",
            "git diff HEAD:notes.txt README.md",
            "git diff --no-index data/v1 data/v2",
            "git diff /dev/null notes.txt",
            "git diff -S --output",
        ],
        refuses=[
            "git diff --output=marker",
            "git diff --ext-diff",
            "git diff --no-index .env.example .env",
            "git diff --no-index empty deploy",
            "git diff /dev/null .env",
            "git diff -- /dev/null deploy",
            "git diff HEAD:notes.txt .env",
            "git diff :.env..HEAD:notes.txt",
            "git diff -O .env",
            "git diff --submodule=diff",
        ],
    ),
    "git log": _Git(
        tables.LOG,
        _log,
        allows=[
            "git log -3 --oneline --graph --all",
            "git log -n 1 -p -- src/app.py",
            "git log --oneline --grep --output",
            "git log --author dev-two --format=%s --date short",
            "git log -L 1,2:src/app.py",
            "git log --follow -M90% -- README.md",
            "git log -- .env",
        ],
        refuses=["git log -1 --output marker", "git log --pretty --output=marker", "git log --show-signature"],
    ),
    "git show": _Git(
        tables.LOG,
        _log,
        allows=["git show --stat v1.0", "git show HEAD:.env.example", "git show :docs/guide.md", "git show -s :/Start"],
        refuses=["git show HEAD --output=marker", "git show :.env", "git show :0:./.env", "git show --stdin"],
    ),
    "git shortlog": _Git(
        tables.SHORTLOG, _names_objects, allows=["git shortlog -sne HEAD"], refuses=["git shortlog --output=marker"]
    ),
    "git blame": _Git(
        tables.BLAME,
        _blame,
        allows=[
            "git blame -L 1,2 -sw README.md",
            "git blame -l HEAD -- src/app.py",
            "git blame --date short notes.txt",
        ],
        refuses=[
            "git blame .env",
            "git blame -l .env",
            "git blame --contents .env README.md",
            "git blame -S .env README.md",
            "git blame --ignore-revs-file=.env README.md",
            "git blame --output=marker README.md",
        ],
    ),
    "git branch": _Git(
        tables.BRANCH,
        _branch,
        allows=[
            "git branch -avv",
            "git branch --list 'feat*'",
            "git branch --merged",
            "git branch --contains HEAD 'm*'",
        ],
        refuses=[
            "git branch marker",
            "git branch -v marker",
            "git branch --color marker",
            "git branch --format --list marker",
            "git branch --list --no-list marker",
            "git branch --points-at HEAD --no-points-at marker",
            "git branch --del merged",
            "git branch -rd origin/main",
            "git branch --unset",
        ],
    ),
    "git remote": _Git(
        tables.REMOTE,
        _remote,
        allows=["git remote -v", "git remote show", "git remote show -n origin", "git remote get-url --push origin"],
        refuses=[
            "git remote show origin",
            "git remote -v update",
            "git remote add a b",
            "git remote show -- -n origin",
        ],
    ),
    "git ls-files": _Git(
        tables.LS_FILES,
        _ls_files,
        allows=["git ls-files -oi --exclude-standard", "git ls-files -s", "git ls-files -s --error-unmatch src"],
        refuses=["git ls-files -o -X .env"],
    ),
    "git describe": _Git(tables.DESCRIBE, _names_objects, allows=["git describe --tags --always --abbrev=4"]),
    "git rev-parse": _Git(
        check=_rev_parse,
        allows=["git rev-parse --abbrev-ref HEAD", "git rev-parse --show-toplevel --short HEAD"],
        refuses=["git rev-parse :.env", "git rev-parse --help"],
    ),
    "git stash": _Git(check=_stash, allows=["git stash list"], refuses=["git stash"]),
    "git config": _Git(
        tables.CONFIG,
        _config,
        allows=["git config --get user.name", "git config --get --default none no.such", "git config --list"],
        refuses=[
            "git config user.name marker",
            "git config --get --no-get user.name marker",
            "git config --get -f .home/.aws/fixture_profile default.token",
            "git config --get --blob :.env a.b",
            "git config --get --includes -f /dev/stdin a.b",
        ],
    ),
}
