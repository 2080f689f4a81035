"""Programs that describe or compare files and folders. They may name a secret, but not read one."""

import itertools
import os
import re
from functools import partial

from connectonion.access.secrets import secret_error
from connectonion.gate.guards.program import Incomplete, Program, skip_notice
from connectonion.gate.guards.request import GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments, Syntax
from connectonion.gate.guards.walk import FolderWalk, Hidden, literal_glob, matches, notice_of

_COMPARES_FILES = ("-nt", "-ot", "-ef")
_DIFF_TROUBLE = 2  # its exit code when it cannot say whether the files differ
_LS = """-a|--all -A|--almost-all -b|--escape -B|--ignore-backups -c -C -d|--directory -f -F -g -G|--no-group
    -h|--human-readable -H|--dereference-command-line -i|--inode -k|--kibibytes -l -L|--dereference -m
    -n|--numeric-uid-gid -o -p -q|--hide-control-chars -r|--reverse -R|--recursive -s|--size -S -t -u -U -v -x -X -1
    --color[=WHEN]"""


def _file(request: GuardRequest, arguments: Arguments) -> list[str]:
    for magic in (path for paths in arguments.values("--magic-file") for path in paths.split(":")):
        request.reads(f"{magic}.mgc")
        if not request.resolve(magic).is_folder:
            continue
        # `file` reads every file in a folder of magic patterns, and its errors quote them.
        if secrets := FolderWalk(request).hidden(magic, follow=True, enter=lambda _: False):
            raise secret_error(f"{magic}/{min(secrets)}")
    names = list(arguments.operands)
    for source in arguments.values("--files-from"):  # a description can quote the file, as -d and -m do at length
        names += request.checkable_contents(source).split("\n")
    follows = arguments.has("--dereference")
    request.describes(*filter(None, names), follow=False)
    request.reads_listed(name for name in names if follows or not _is_link(request, name))
    return ["-h", *arguments.portable()]  # macOS's follows links unless it is told not to


def _is_link(request: GuardRequest, name: str) -> bool:
    """Whether a name is a link. Without -L, `file` only says where one points, and does not read its target."""
    if request.hides(os.path.dirname(name)):
        return False
    folder = request.resolve(os.path.dirname(name))
    return not folder.is_own and os.path.islink(os.path.join(folder.path, os.path.basename(name)))


def _tree(request: GuardRequest, arguments: Arguments) -> None:
    if arguments.has("--fromfile", "--fromtabfile"):
        request.reads(*arguments.operands)
    if arguments.has("--info"):  # it prints the comments in each folder's `.info`
        request.reads(*arguments.operands or ["."])
        if arguments.has("-l") and request.scope.read is not None:
            raise unsafe("-l", "could lead `--info` outside what this caller may read")
    request.lists_below(*arguments.operands or ["."], follow="-l" if arguments.has("-l") else None)


def _du(request: GuardRequest, arguments: Arguments) -> None:
    names = list(arguments.operands)
    if not request.scope.lists_everything:
        for source in arguments.values("--files0-from"):
            names += filter(None, request.checkable_contents(source).split("\0"))
    request.lists_below(*names or ["."], follow="-L" if arguments.has("--dereference") else None)


def _ls(request: GuardRequest, arguments: Arguments) -> None:
    names, follows = arguments.operands or ["."], arguments.has("--dereference")
    if arguments.has("--recursive"):
        request.lists_below(*names, follow="-L" if follows else None)
    elif not request.scope.lists_everything:
        for name in names:  # a link to a folder is listed as that folder
            request.describes(name, follow=follows or os.path.isdir(request.path(name)))


def _stat(request: GuardRequest, arguments: Arguments) -> None:
    request.describes(*arguments.operands, follow=arguments.has("--dereference"))


def _readlink(request: GuardRequest, arguments: Arguments) -> None:
    follows = arguments.has("--canonicalize", "--canonicalize-existing", "--canonicalize-missing")
    request.describes(*arguments.operands, follow=follows)


def _test(request: GuardRequest, arguments: Arguments) -> None:
    """Keep the files that `test` looks at inside the scope. No expression reads or changes one."""
    for before, word in itertools.pairwise(arguments.operands):
        if re.fullmatch("-[bcdefgGhkLNOprsSuwx]", before):
            request.describes(word, follow=before not in ("-h", "-L"))
        elif before in _COMPARES_FILES:
            request.describes(word)
        if word in _COMPARES_FILES:
            request.describes(before)


_READS_UNPAIRED_FILES = ("--new-file", "--unidirectional-new-file", "--ignore-file-name-case")


def folders_compared(request: GuardRequest, left: str, right: str) -> bool:
    """Check one pair of operands, and say whether both may be folders, whose contents are yet to be checked."""
    sides = [None if name == "-" else request.resolve(name) for name in (left, right)]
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


def _diff(request: GuardRequest, arguments: Arguments) -> Incomplete | list[str]:
    """The words for diff. Where it compares folders, `--exclude` leaves out the secrets that it would read.

    That takes only a name, so public files of the same name are left out too. The notice lists both.
    """
    request.reads(*arguments.operands)
    excluded = arguments.values("--exclude")
    for name in arguments.values("--exclude-from"):
        excluded += request.checkable_contents(name).split("\n")
    hidden, others = _paths_compared(request, arguments)
    # diff repeats its options in the heading of each file in a folder, so words that are in order stay as they are.
    in_order = request.flavour == "gnu" and arguments.in_order == [*arguments.options, *arguments.operands]
    words = list(arguments.typed) if in_order else arguments.portable()
    if not hidden:
        return words
    if request.flavour != "gnu":
        raise unsafe(min(hidden), "is a secret, and only GNU diff can be trusted to leave it out")
    names = {os.path.basename(path) for path in hidden}
    namesakes = {path: "namesake" for path in others if os.path.basename(path) in names}
    skipped = {
        path: reason
        for path, reason in {**namesakes, **hidden}.items()
        if not any(matches(name, excluded) for name in path.split("/"))
    }
    own = [skip_notice("diff", [path], "own folder") for path in skipped if skipped[path] == "own folder"]
    notice, words = notice_of("diff", skipped), [*(f"--exclude={literal_glob(name)}" for name in sorted(names)), *words]
    return Incomplete(words, notice, _DIFF_TROUBLE) if notice else Incomplete(words, "".join(own[:1]))


def _paths_compared(request: GuardRequest, arguments: Arguments) -> tuple[Hidden, set[str]]:
    """What diff would read in its folders and must not, and all the other paths there, each relative to its folder."""
    walk, follow = FolderWalk(request), not arguments.has("--no-dereference")
    reads_unpaired, recursive = arguments.has(*_READS_UNPAIRED_FILES), arguments.has("--recursive")
    excluded = {glob for glob in arguments.values("--exclude") if not re.search(r"[*?\[\\]", glob)}

    def is_compared(other_folder: str, path: str) -> bool:
        if os.path.basename(path) in excluded:
            return False
        return reads_unpaired or os.path.lexists(os.path.join(other_folder, path))

    def enters(other_folder: str, path: str) -> bool:
        return recursive and is_compared(other_folder, path)

    hidden: Hidden = {}
    others = set()
    for pair in _pairs(arguments):
        if not folders_compared(request, *pair):
            continue
        for root, other in (pair, pair[::-1]):
            other_folder = request.path(f"{other}/")
            for path, reason in walk.entries(root, follow=follow, enter=partial(enters, other_folder)):
                if not (reason and is_compared(other_folder, path)):
                    others.add(path)
                elif hidden.get(path) != "own folder":  # the other side may have a copy of `.co/` too
                    hidden[path] = reason
    return hidden, others


_TEST = Program(
    check=_test, shows_contents=False, allows=["test -f .env", "test -d src -a README.md -nt x", "[ -e x ]", "[ a = a"]
)

PROGRAMS = {
    "ls": Program(
        Syntax(
            f"""{_LS} --author --block-size=SIZE -D|--dired --classify[=WHEN] --file-type --format=WORD --full-time
            --group-directories-first --si --dereference-command-line-symlink-to-dir --hide=GLOB --hyperlink[=WHEN]
            --indicator-style=WORD -I|--ignore=GLOB -N|--literal --show-control-chars -Q|--quote-name --sort=WORD
            --quoting-style=WORD --time=WORD --time-style=STYLE -T|--tabsize=N -w|--width=N -Z|--context --zero"""
        ),
        _ls,
        bsd=Syntax(f"{_LS} -@ -e -O -P -W -% -, -I -T -w -y -D=FORMAT"),
        shows_contents=False,
        allows=["ls docs -1R", "ls -d .env .co", "ls -I '*.md' --sort size", "ls -- -o.txt"],
        refuses=["ls --no-such-option", "ls -j"],
    ),
    "stat": Program(
        Syntax("-L|--dereference -f|--file-system --cached=MODE -c|--format=FORMAT --printf=FORMAT -t|--terse"),
        _stat,
        bsd=Syntax("-L|--dereference -f=FORMAT -t=FORMAT -F -l -n -q -r -s -x"),
        shows_contents=False,
        allows=["stat .env -c '%n %s'"],
    ),
    "readlink": Program(
        Syntax(
            """-f|--canonicalize -e|--canonicalize-existing -m|--canonicalize-missing -n|--no-newline -q|--quiet
            -s|--silent -v|--verbose -z|--zero"""
        ),
        _readlink,
        shows_contents=False,
        allows=["readlink second-link -f"],
    ),
    "realpath": Program(
        Syntax(
            """-E|--canonicalize -e|--canonicalize-existing -m|--canonicalize-missing -L|--logical -P|--physical
            -q|--quiet --relative-to=DIR --relative-base=DIR -s|--strip|--no-symlinks -z|--zero"""
        ),
        lambda request, arguments: request.describes(
            *arguments.operands, *arguments.values("--relative-to", "--relative-base")
        ),
        shows_contents=False,
        allows=["realpath guide.md --relative-to src"],
    ),
    "basename": Program(
        Syntax("-a|--multiple -s|--suffix=TEXT -z|--zero", permutes=False),
        shows_contents=False,
        allows=["basename a/b-c -c", "basename -s .py src/app.py"],
    ),
    "dirname": Program(Syntax("-z|--zero"), shows_contents=False, allows=["dirname src/app.py"]),
    "test": _TEST,
    "[": _TEST,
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
            "file -d -f -",
            "file --files-from /dev/stdin",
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
            spelling="as typed",
        ),
        _tree,
        shows_contents=["--fromfile", "--fromtabfile", "--info", "--gitignore"],
        allows=["tree -aL 2 deploy", "tree -LI 1 -o docs", "tree .co", "tree --fromfile notes.txt"],
        refuses=["tree -Lo 1 marker", "tree -R -L 1 -H .", "tree --fromfile .env", "tree -H . --hintro .env docs"],
    ),
    "du": Program(
        Syntax(
            """-0|--null -a|--all -A|--apparent-size -B|--block-size=SIZE -b|--bytes -c|--total -D|-H|--dereference-args
            -d|--max-depth=N --files0-from=FILE -h|--human-readable --inodes -k -L|--dereference -l|--count-links -m
            -P|--no-dereference -S|--separate-dirs --si -s|--summarize -t|--threshold=SIZE --time[=WHICH]
            --time-style=STYLE -X|--exclude-from=FILE --exclude=GLOB -x|--one-file-system"""
        ),
        _du,
        shows_contents=False,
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
