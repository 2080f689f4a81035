"""git's reading commands. They run with every program that git's settings could name switched off."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from connectonion.access.git import unlockable
from connectonion.access.secrets import secret_error
from connectonion.gate.guards.git import tables
from connectonion.gate.guards.git.checkout import Checkout, at_top, real_folder
from connectonion.gate.guards.git.diff import NAMES_ONLY, check_verbose_status, diff_words, shows_only_names
from connectonion.gate.guards.git.listing import grep_words, ls_files_words
from connectonion.gate.guards.git.log import blame_words, log_words
from connectonion.gate.guards.git.logins import check_config, check_remote_files, masking_logins
from connectonion.gate.guards.git.repository import ceiling, git_folder, overrides, work_tree
from connectonion.gate.guards.program import Check, Incomplete, Program
from connectonion.gate.guards.request import Guarded, GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments

_ENV = {
    "GIT_PAGER": "cat",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",  # for versions that do not know the variable above
}
_NO_HELPERS = ("--no-ext-diff", "--no-textconv")
_LISTS_REFS = ("--list", "--contains", "--no-contains", "--merged", "--no-merged", "--points-at")


@dataclass(frozen=True)
class _Git(Program):
    """One of git's commands. It runs in the repository that was checked, with no helper program and no write."""

    def check_files(self, request: GuardRequest, names: Sequence[str]) -> None:
        """Check each file from the working folder and from the top of the working tree, to which git moves."""
        if names:
            request.reads(*names)
            at_top(request).reads(*names)

    def guard(self, request: GuardRequest, name_length: int) -> Guarded:
        request, moves = _after_own_options(request)
        checkout = Checkout(request)
        settings = checkout.settings
        guarded = super().guard(request, name_length)
        git, verb, *words = guarded.argv
        return guarded._replace(
            argv=(git, *moves, *overrides(settings, verb), verb, *words),
            env=_environment(checkout, verb, words),
        )


class _GitDiff(_Git):
    """`git diff`. When it prints only names, it runs with no masks, since a masked secret would count as changed."""

    def guard(self, request: GuardRequest, name_length: int) -> Guarded:
        guarded = super().guard(request, name_length)
        typed = _after_own_options(request)[0].argv[name_length:] if NAMES_ONLY.intersection(guarded.argv) else ()
        if "--no-index" not in guarded.argv and shows_only_names(tables.DIFF.read(typed)):
            return guarded._replace(shows_contents=False)
        return guarded


def _after_own_options(request: GuardRequest) -> tuple[GuardRequest, list[str]]:
    """The request without the options before its verb, in the folder that `-C` leads to, and the words to go there."""
    git, *words = request.argv
    moves: list[str] = []
    while words[0].startswith("-"):
        option = words.pop(0)
        if option == "-C":
            request = request._replace(cwd=real_folder(request, words.pop(0)))
            moves = ["-C", request.cwd]
        elif option not in ("--no-pager", "-P", "--no-optional-locks"):
            raise unsafe(option, "may not come before git's command; only -C DIR and --no-pager may")
    return request._replace(argv=(git, *words)), moves


def _environment(checkout: Checkout, verb: str, words: Sequence[str]) -> dict[str, str]:
    env = _ENV | masking_logins(checkout.settings, verb, words)
    if config_home := os.environ.get("XDG_CONFIG_HOME"):
        env["XDG_CONFIG_HOME"] = config_home
    top = work_tree(checkout.cwd)
    if any(setting.name == "core.worktree" for setting in checkout.settings):  # it could name any folder, a secret too
        env["GIT_WORK_TREE"] = top or checkout.cwd
    if above := ceiling(checkout.cwd):
        env["GIT_CEILING_DIRECTORIES"] = above
    if verb in ("diff", "describe", "grep") and (checkout.repository or top):
        folder = checkout.repository.git_dir if checkout.repository else git_folder(str(top))
        env["GIT_INDEX_FILE"] = unlockable(f"{folder}/index")
    return env


def _without_helpers(words: Callable[[GuardRequest, Arguments], Incomplete]) -> Check:
    """The check of a command that prints diffs."""

    def check(request: GuardRequest, arguments: Arguments) -> Incomplete:
        if "diff" in arguments.values("--submodule"):
            raise unsafe("--submodule=diff", "runs a diff that cannot be checked; run git diff in the submodule")
        if {"r", "remerge"} & set(arguments.values("--diff-merges")):
            raise unsafe("--diff-merges=remerge", "writes objects and starts merge drivers")
        answer = words(request, arguments)
        return answer._replace(words=[*_NO_HELPERS, *answer.words])

    return check


def _names_objects(request: GuardRequest, arguments: Arguments) -> None:
    """Refuse to print a secret's object id, which is a checksum of its contents."""
    Checkout(request).check_objects([word for word in arguments.operands if ":" in word and word[0] != "-"])


def _rev_parse(request: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands[:1] == ["--help"]:
        raise unsafe("--help", "starts a manual viewer; use -h")
    _names_objects(request, arguments)


def _status(request: GuardRequest, arguments: Arguments) -> None:
    if arguments.has("--verbose"):
        check_verbose_status(request)


def _branch(_: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands and not arguments.has(*_LISTS_REFS):
        raise unsafe(arguments.operands[0], "would be made a branch; to list by pattern, add --list")


def _tag(request: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands and not arguments.has("-n", *_LISTS_REFS):
        raise unsafe(arguments.operands[0], "would be made a tag; to list by pattern, add --list")
    if any("raw" in text for text in arguments.values("--format", "--sort")):  # a tag may lead straight to a file
        Checkout(request).check_refs()


def _check_ignore(request: GuardRequest, arguments: Arguments) -> None:
    """Refuse `-v` if `core.excludesFile` names a secret, since that option prints lines of the file."""
    checkout = Checkout(request)
    for setting in checkout.settings if arguments.has("--verbose") else ():
        if setting.name == "core.excludesfile":
            path = re.sub("^~(?=/)", lambda _: request.secrets.home, setting.value)
            if request.secrets.covers(os.path.expanduser(path), checkout.top):
                raise secret_error(setting.value)


def _remote(request: GuardRequest, arguments: Arguments) -> None:
    check_remote_files(Checkout(request))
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
    checkout = Checkout(request)
    checkout.check_objects(arguments.values("--blob"))
    check_config(checkout, arguments)
    if not arguments.has("--file"):
        return None
    if arguments.has("--includes"):
        raise unsafe("--includes", "would follow that file to others, which cannot be checked for secrets")
    return [request.argv[2], "--no-includes", *arguments.words()[1:]]  # the default for any file but stdin


PROGRAMS = {
    "git --version": Program(),
    "git status": _Git(
        tables.STATUS,
        _status,
        shows_contents=["--verbose"],
        allows=["git status", "git status -sb -uno", "git status --porc src", "git status -vv"],
        refuses=["git status --help"],
    ),
    "git diff": _GitDiff(
        tables.DIFF,
        _without_helpers(diff_words),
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
            "git -C deploy diff --no-index prod/.env ../notes.txt",
            "git diff --submodule=diff",
        ],
    ),
    "git log": _Git(
        tables.LOG,
        _without_helpers(log_words),
        allows=[
            "git log -3 --oneline --graph --all",
            "git log -n 1 -p -- src/app.py",
            "git log --oneline --grep --output",
            "git log --author dev-two --format=%s --date short",
            "git log -L 1,2:src/app.py",
            "git log --follow -M90% -- README.md",
            "git log -- .env",
            "git --no-pager -C src -C ../docs log --oneline .",
        ],
        refuses=[
            "git log -1 --output marker",
            "git log --pretty --output=marker",
            "git log --show-signature",
            "git -C .co log",
            "git -c core.pager=./ls log",
            "git -p log",
            "git --git-dir .git log",
        ],
    ),
    "git show": _Git(
        tables.LOG,
        _without_helpers(log_words),
        allows=["git show --stat v1.0", "git show HEAD:.env.example", "git show :docs/guide.md", "git show -s :/Start"],
        refuses=["git show HEAD --output=marker", "git show :.env", "git show :0:./.env", "git show --stdin"],
    ),
    "git grep": _Git(
        tables.GREP,
        grep_words,
        allows=[
            "git grep -n def",
            "git grep -e add --and --not ( -e test -e assert ) -- src",
            "git grep -ic1 step HEAD docs",
            "git grep --cached -l -- Step",
            "git -C docs grep --untracked -h one",
            "git grep -f notes.txt",
        ],
        refuses=[
            "git grep -O./ls def",
            "git grep --open=./ls def",
            "git grep def -O./ls",
            "git grep --no-index API",
            "git grep --textconv def",
            "git grep -f .env",
            "git grep -v -f /dev/null",
            "git grep API :.env",
        ],
    ),
    "git shortlog": _Git(
        tables.SHORTLOG, _names_objects, allows=["git shortlog -sne HEAD"], refuses=["git shortlog --output=marker"]
    ),
    "git blame": _Git(
        tables.BLAME,
        blame_words,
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
        shows_contents=False,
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
    "git tag": _Git(
        tables.TAG,
        _tag,
        shows_contents=False,
        allows=[
            "git tag --list",
            "git tag -l 'v1*' --sort=-v:refname",
            "git tag -n3 v1.0",
            "git tag --contains HEAD~1",
            "git tag --points-at HEAD~1 'v*'",
            "git tag --format '%(refname) %(raw:size)'",
        ],
        refuses=[
            "git tag marker",
            "git tag -- marker",
            "git tag --sort=refname marker",
            "git tag --format --list marker",
            "git tag --column marker",
            "git tag -ld v1.0",
            "git tag -am note marker",
            "git tag --verify v1.0",
        ],
    ),
    "git check-ignore": _Git(
        tables.CHECK_IGNORE,
        _check_ignore,
        shows_contents=False,
        allows=["git check-ignore -v .env deploy/prod/.env", "git check-ignore -nv --no-index README.md"],
        refuses=["git check-ignore --help"],
    ),
    "git remote": _Git(
        tables.REMOTE,
        _remote,
        shows_contents=False,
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
        ls_files_words,
        shows_contents=False,
        allows=["git ls-files -oi --exclude-standard", "git ls-files -s", "git ls-files -s --error-unmatch src"],
        refuses=["git ls-files -o -X .env"],
    ),
    "git describe": _Git(
        tables.DESCRIBE, _names_objects, shows_contents=False, allows=["git describe --tags --always --abbrev=4"]
    ),
    "git rev-parse": _Git(
        check=_rev_parse,
        shows_contents=False,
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
