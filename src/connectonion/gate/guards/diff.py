"""diff. Comparing folders leaves out the secrets whose contents would be compared."""

import os
import re

from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.guards.options import Arguments, Syntax
from connectonion.gate.guards.program import Program
from connectonion.gate.guards.walk import Walk

_READS_UNPAIRED_FILES = ("--new-file", "--unidirectional-new-file", "--ignore-file-name-case")


def folders_compared(request: Request, left: str, right: str) -> bool:
    """Check one pair of operands, and say whether both may be folders, whose contents are yet to be checked."""
    sides = [None if name == "-" else request.secrets.require_public(name, request.cwd) for name in (left, right)]
    folders = [side is not None and side.is_folder for side in sides]
    for is_folder, folder, file in ((folders[0], left, right), (folders[1], right, left)):
        if is_folder and not all(folders):
            request.reads(os.path.join(folder, os.path.basename(file.rstrip("/"))))  # `diff DIR FILE` reads DIR/FILE
    missing = [side is not None and side.status is None for side in sides]  # -N takes it for an empty folder
    return all(folders) or (any(folders) and any(missing))


def _pairs(arguments: Arguments) -> list[tuple[str, str]]:
    fixed = arguments.values("--from-file", "--to-file")
    if fixed:
        return [(name, operand) for name in fixed for operand in arguments.operands]
    return [(arguments.operands[0], arguments.operands[1])] if len(arguments.operands) == 2 else []


def _diff(request: Request, arguments: Arguments) -> list[str] | None:
    request.reads(*arguments.operands)
    walk = Walk(request)
    reads_unpaired, recursive = arguments.has(*_READS_UNPAIRED_FILES), arguments.has("--recursive")
    excluded = {glob for glob in arguments.values("--exclude") if not re.search(r"[*?\[\\]", glob)}
    secret_names: set[str] = set()
    public: dict[str, set[str]] = {}
    for pair in _pairs(arguments):
        if not folders_compared(request, *pair):
            continue
        for root, other in (pair, pair[::-1]):
            folder = request.path(f"{other}/")

            def is_compared(path: str, folder: str = folder) -> bool:
                if os.path.basename(path) in excluded:
                    return False
                return reads_unpaired or os.path.lexists(os.path.join(folder, path))

            follow = not arguments.has("--no-dereference")
            for path, secret in walk.entries(root, follow=follow, enter=lambda p: recursive and is_compared(p)):
                if secret and is_compared(path):
                    secret_names.add(path)
                elif not secret:
                    public.setdefault(os.path.basename(path), set()).add(path)
    if not secret_names:
        return None
    names = sorted({os.path.basename(path) for path in secret_names})
    for name in names:
        if hidden_too := public.get(name, set()) - secret_names:
            raise unsafe(min(hidden_too), "shares its name with a secret, and diff can leave out only both or neither")
    return [*("--exclude=" + re.sub(r"[\\*?\[]", r"\\\g<0>", name) for name in names), *request.argv[1:]]


PROGRAMS = {
    "diff": Program(
        Syntax(
            """--normal -q|--brief -s|--report-identical-files -c -C=N --context[=N] -u -U=N --unified[=N] -e|--ed
            -f|--forward-ed -n|--rcs -y|--side-by-side -W|--width=N --left-column --suppress-common-lines
            -p|--show-c-function -F|--show-function-line=REGEX -L|--label=TEXT -t|--expand-tabs -T|--initial-tab
            --tabsize=N --suppress-blank-empty -r|--recursive --no-dereference -N|--new-file
            -P|--unidirectional-new-file --ignore-file-name-case --no-ignore-file-name-case -x|--exclude=GLOB
            -X|--exclude-from=FILE -S|--starting-file=NAME --from-file=FILE --to-file=FILE -i|--ignore-case
            -E|--ignore-tab-expansion -Z|--ignore-trailing-space -b|--ignore-space-change -w|--ignore-all-space
            -B|--ignore-blank-lines -I|--ignore-matching-lines=REGEX -a|--text --strip-trailing-cr --binary
            -D|--ifdef=NAME --old-group-format=FORMAT --new-group-format=FORMAT --changed-group-format=FORMAT
            --unchanged-group-format=FORMAT --line-format=FORMAT --old-line-format=FORMAT --new-line-format=FORMAT
            --unchanged-line-format=FORMAT -d|--minimal --horizon-lines=N -H|--speed-large-files -h --color[=WHEN]
            --palette=COLOURS --help -v|--version -0 -1 -2 -3 -4 -5 -6 -7 -8 -9""",
            {"-l|--paginate": "starts another program"},
        ),
        _diff,
        allows=[
            "diff -ru data/v1 data/v2",
            "diff data/v1 data/v2/settings.txt",
            "diff -r deploy/prod empty",
            "diff -u --label .env notes.txt README.md",
        ],
        refuses=[
            "diff .env.example .env",
            "diff --rec --new-f empty .co",
            "diff --from-file=.env README.md",
            "diff deploy .env.example",
            "diff --to-file deploy .env.example",
            "diff -ul notes.txt README.md",
        ],
    )
}
