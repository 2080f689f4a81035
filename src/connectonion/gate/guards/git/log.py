"""`git log`, `git show` and `git blame`, which print what files held at any revision."""

import os
import re

from connectonion.access.git import GitError
from connectonion.access.paths import within
from connectonion.access.secrets import secret_error
from connectonion.gate.guards.git import tables
from connectonion.gate.guards.git.checkout import Checkout, at_top
from connectonion.gate.guards.git.logins import check_reflogs
from connectonion.gate.guards.git.pathspecs import (
    ALL_REFS,
    Operands,
    before_paths,
    bounding,
    changed_among,
    excluding,
    hidden_in_history,
    split_operands,
    with_bound,
    within_reach,
    without_renames,
)
from connectonion.gate.guards.program import Incomplete, skip_notice
from connectonion.gate.guards.request import GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments

_NAME_OF_A_NOTE = re.compile(r"[0-9a-f/]{40,}")
_SHOWS_MERGES = ("-m", "-c", "--cc", "--dd", "--diff-merges", "--first-parent", "--merges")
_PICK_THEIR_OWN_FILES = ("--full-diff", "--merge", "--ignore-missing")


def log_words(request: GuardRequest, arguments: Arguments) -> Incomplete:
    """The words for `git log` or `git show`. Where it would read files' contents, secrets are left out."""
    checkout, verb = Checkout(request), request.argv[1]
    check_reflogs(checkout, arguments)
    named = arguments.operands[: arguments.separator]
    reads_files = _reads_files(verb, arguments)
    if verb == "show" or reads_files:
        checkout.check_objects(named + arguments.values("--find-object"))
    if verb == "show" and arguments.has(*ALL_REFS):
        checkout.check_refs()
    without_notes = ["--no-notes"] if _has_a_secret_note(checkout) else []
    if not (reads_files and checkout.hides_any) and not without_notes:
        return Incomplete(arguments.words(), "")
    operands = split_operands(checkout, arguments.operands, arguments.separator)
    if reads_files:
        answer = _without_secrets(checkout, verb, arguments, operands)
    else:
        answer = Incomplete([*before_paths(arguments, operands), "--", *operands.paths], "")
    if not without_notes:
        return answer
    end = answer.words.index("--")
    notice = answer.notice or f"co: git {verb} skipped the notes, since one is a copy of a secret"
    return Incomplete([*answer.words[:end], *without_notes, *answer.words[end:]], notice)


def _reads_files(verb: str, arguments: Arguments) -> bool:
    """Whether what is printed could depend on more of a file than its name and its size."""
    names = {use.option.name for use in arguments.options if not re.fullmatch(r"-\d+", use.option.name)}
    return not names <= tables.WITHOUT_CONTENTS or (verb == "show" and names.isdisjoint(tables.IN_PLACE_OF_A_PATCH))


def _has_a_secret_note(checkout: Checkout) -> bool:
    if not (checkout.repository and os.path.isdir(f"{checkout.repository.common_dir}/refs/notes")):
        return False
    return checkout.is_searched and any(map(_NAME_OF_A_NOTE.fullmatch, checkout.in_history.paths))


def _without_secrets(checkout: Checkout, verb: str, arguments: Arguments, operands: Operands) -> Incomplete:
    revisions, paths = operands
    for option in _PICK_THEIR_OWN_FILES:
        if arguments.has(option):
            raise unsafe(option, "overrides the pathspecs that leave out what this caller may not see")
    if arguments.has("-L"):
        return _line_history(checkout, verb, arguments, operands)
    if verb == "show" and revisions and not arguments.has(*ALL_REFS):
        revisions = [
            word for word in revisions if any(found.kind == "commit" for found in checkout.objects(word) or ())
        ]
        if not revisions and all(map(checkout.objects, operands.revisions)):  # only blobs, and the names in trees
            return Incomplete([*before_paths(arguments, operands), "--", *paths], "")
    bound = bounding(checkout, paths)
    hidden, first, cut = hidden_in_history(checkout, paths), [], set[str]()
    if len(paths) == 1 and _follows(checkout, verb, arguments):
        paths, cut = _earlier_names(checkout, operands, hidden)
        first = ["--full-history", "-M", *([] if arguments.has(*_SHOWS_MERGES) else ["--no-merges"])]
    elif not paths and not arguments.has("--simplify-by-decoration"):
        first = ["--full-history", "--sparse"]  # or the pathspecs would drop merges, and commits that change no file
    paths = [*paths, *bound]
    skipped = reached = within_reach(checkout, hidden, paths)
    if verb == "show" and all(use.option.name in tables.FOR_ONE_COMMIT for use in arguments.options):
        skipped = changed_among(checkout, reached, ["show", "--format=", "-m", *revisions], paths)
    words = [*first, *before_paths(arguments, operands, "--follow"), "--no-follow", "--", *paths, *excluding(reached)]
    notice = skip_notice(f"git {verb}", skipped | cut)
    return Incomplete(words, with_bound(notice, verb, checkout) if bound else notice)


def _follows(checkout: Checkout, verb: str, arguments: Arguments) -> bool:
    chosen = [use.option.name for use in arguments.options if use.option.name in ("--follow", "--no-follow")]
    if chosen:
        return chosen[-1] == "--follow"
    values = [setting.value.lower() for setting in checkout.own_settings if setting.name == "log.follow"]
    return verb == "log" and bool(values) and values[-1] in ("", "true", "yes", "on", "1")


def _earlier_names(checkout: Checkout, operands: Operands, hidden: frozenset[str]) -> tuple[list[str], set[str]]:
    """Pathspecs for a file under each name that it has had, and the secret at which its history has to stop.

    They take the place of `--follow`, which allows no other pathspec, and would go on into a secret.
    """
    revisions, paths = operands
    options = ("--follow", "--format=", "--name-status", "-z", "--diff-filter=RC")
    try:
        fields = checkout.ask("log", *options, *revisions, "--", *paths).split("\0")
    except GitError:
        raise unsafe("--follow", "cannot be checked for secrets here; use --no-follow") from None
    names = list(paths)
    for status, source in zip(fields[0::3], fields[1::3], strict=False):
        if source in hidden or checkout.is_secret_path(source):
            return names, {source}
        # Stop at a copy: its source still exists, and a pathspec for it would show its later changes too.
        if not status.startswith("R") or (checkout.bound and not within(source, checkout.bound)):
            break
        names.append(f":(top,literal){source}")
    return names, set()


def _line_history(checkout: Checkout, verb: str, arguments: Arguments, operands: Operands) -> Incomplete:
    """The words for `git log -L`. It takes no pathspec, so it must name a public file, and follow no rename."""
    for value in arguments.values("-L"):
        _check_paths(checkout, [value[colon.end() :] for colon in re.finditer(":", value)])
    words = [*without_renames(arguments, operands), "--", *operands.paths]
    return Incomplete(
        words, f"co: git {verb} -L did not follow renames, which could lead to a secret in this repository"
    )


def _check_paths(checkout: Checkout, paths: list[str]) -> None:
    """Refuse a path at which some revision holds a secret."""
    for path in filter(None, paths):
        as_typed = checkout.from_top(path)
        behind_links = checkout.from_top(at_top(checkout.request).path(os.path.join(checkout.folder, path)))
        for name in {as_typed, behind_links}:
            checkout.check_in_bound(path, name)
            if checkout.is_secret_path(name) or (checkout.is_searched and name in checkout.in_history.paths):
                raise secret_error(path)


def blame_words(request: GuardRequest, arguments: Arguments) -> list[str]:
    """The words for `git blame`, which prints one file's lines, and only the names of those that they came from."""
    checkout, top = Checkout(request), at_top(request)
    for operand in arguments.operands:
        request.reads(operand)
        top.reads(os.path.normpath(os.path.join(checkout.cwd, operand)))
    takes_a_revision = len(arguments.operands) > 1 or arguments.has("--reverse", "--contents", *ALL_REFS)
    if takes_a_revision or not checkout.is_in_work_tree:
        _check_paths(checkout, arguments.operands)
    if arguments.has("--contents") and arguments.has("--find-copies") and checkout.hides_any:
        raise unsafe("-C", "would tell which lines of --contents are in a file that this caller may not see")
    return ["--no-textconv", *arguments.words()]
