"""Programs that describe or compare files and folders. They may name a secret, but not read one."""

import os
import re

from connectonion.gate.guards.program import Arguments, Program, Syntax
from connectonion.gate.guards.request import FolderWalk, GuardRequest, unsafe
from connectonion.gate.secrets import secret_error


def _file(request: GuardRequest, arguments: Arguments) -> None:
    for magic in (path for paths in arguments.values("--magic-file") for path in paths.split(":")):
        request.reads(f"{magic}.mgc")
        if request.secrets.require_public(magic, request.cwd).is_folder:  # every file in it is read, and quoted
            for name in FolderWalk(request).secrets(magic, follow=True, enter=lambda _: False):
                raise secret_error(f"{magic}/{name}")
    names = list(arguments.operands)
    for source in arguments.values("--files-from"):
        listed = request.contents(source)
        if listed is None and arguments.has("--magic-file"):  # the caller's own magic can print any byte
            raise unsafe(source, "is a stream of file names, which cannot be checked for secrets")
        names += (listed or "").split("\n")
    follows = arguments.has("--dereference")
    request.reads_listed(name for name in names if follows or not _is_link(request, name))


def _is_link(request: GuardRequest, name: str) -> bool:
    """Without -L, `file` only says where a link points."""
    if request.secrets.covers(os.path.dirname(name), request.cwd):
        return False
    folder = request.secrets.require_public(os.path.dirname(name), request.cwd)
    return not folder.is_own and os.path.islink(os.path.join(folder.path, os.path.basename(name)))


def _tree(request: GuardRequest, arguments: Arguments) -> None:
    if arguments.has("--fromfile", "--fromtabfile"):
        request.reads(*arguments.operands)


_READS_UNPAIRED_FILES = ("--new-file", "--unidirectional-new-file", "--ignore-file-name-case")


def folders_compared(request: GuardRequest, left: str, right: str) -> bool:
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


def _diff(request: GuardRequest, arguments: Arguments) -> list[str] | None:
    """Comparing folders leaves out the secrets whose contents would be compared."""
    request.reads(*arguments.operands)
    walk = FolderWalk(request)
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
    "file": Program(
        Syntax(
            """-m|--magic-file=PATHS -b|--brief -c|--checking-printout -e|--exclude=TEST --exclude-quiet=TEST -E
            -f|--files-from=FILE -F|--separator=TEXT -i|--mime --apple --extension --mime-type --mime-encoding
            -k|--keep-going -l|--list -L|--dereference -h|--no-dereference -n|--no-buffer -N|--no-pad -0|--print0
            -P|--parameter=SETTING -r|--raw -s|--special-files -d|--debug --help -v|--version""",
            {
                "-C|--compile": "writes a file",
                "-p|--preserve-date": "sets the file's times",
                "-z|--uncompress -Z|--uncompress-noreport -S|--no-sandbox": "lets it start other programs",
            },
        ),
        _file,
        allows=["file -b --mime-type README.md", "file env-link", "file -m data/magic README.md", "file -f notes.txt"],
        refuses=[
            "file --comp -m data/magic",
            "file -L env-link",
            "file -bf env-link",
            "file -m data/magic:.env README.md",
            "file -m deploy/prod README.md",
            "file -m data/magic -f -",
        ],
    ),
    "tree": Program(
        Syntax(
            """-a -d -l -f -x -L=LEVEL -P=GLOB -I=GLOB --gitignore --gitfile=FILE --ignore-case --matchdirs --metafirst
            --prune --info --infofile=FILE --noreport --charset=NAME --filelimit=N -q -N -Q -p -u -g -s -h --si --du -D
            --timefmt=FORMAT -F --inodes --device -v -t -c -U -r --dirsfirst --filesfirst --sort=KEY -i -A -S -n -C -X
            -J -H=URL -T=TITLE --nolinks --hintro=FILE --houtro=FILE --fromfile --fromtabfile --fflinks --hyperlink
            --scheme=NAME --authority=NAME --opt-toggle --condense --acl --selinux --version --help""",
            {"-o": "writes a file", "-R": "writes a page into each folder"},
            abbreviations=False,
            flag_words=r"-[adfC]*L\d+",
            detached=True,
        ),
        _tree,
        allows=["tree -aL 2 deploy", "tree -LI 1 -o docs", "tree .co", "tree --fromfile notes.txt"],
        refuses=["tree -Lo 1 marker", "tree -R -L 1 -H .", "tree --fromfile .env", "tree -H . --hintro .env docs"],
    ),
    "du": Program(
        Syntax(
            """-0|--null -a|--all -A|--apparent-size -B|--block-size=SIZE -b|--bytes -c|--total -D|-H|--dereference-args
            -d|--max-depth=N --files0-from=FILE -h|--human-readable --inodes -k -L|--dereference -l|--count-links -m
            -P|--no-dereference -S|--separate-dirs --si -s|--summarize -t|--threshold=SIZE --time[=WHICH]
            --time-style=STYLE -X|--exclude-from=FILE --exclude=GLOB -x|--one-file-system --help --version"""
        ),
        allows=["du -sb .env .co/keys/fixture.key", "du -h --max-depth 1 docs", "du --files0-from=deploy/files0"],
        refuses=["du --files0=.env", "du -sX .env"],
    ),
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
    ),
}
