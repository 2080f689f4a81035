"""Programs that describe files. They may name a secret, but not read one."""

import os

from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.guards.options import Arguments, Syntax
from connectonion.gate.guards.program import Program
from connectonion.gate.guards.walk import Walk
from connectonion.gate.secrets import secret_error


def _file(request: Request, arguments: Arguments) -> None:
    for magic in (path for paths in arguments.values("--magic-file") for path in paths.split(":")):
        request.reads(f"{magic}.mgc")
        if request.secrets.require_public(magic, request.cwd).is_folder:  # every file in it is read, and quoted
            for name in Walk(request).secrets(magic, follow=True, enter=lambda _: False):
                raise secret_error(f"{magic}/{name}")
    names = list(arguments.operands)
    for source in arguments.values("--files-from"):
        listed = request.contents(source)
        if listed is None and arguments.has("--magic-file"):  # the caller's own magic can print any byte
            raise unsafe(source, "is a stream of file names, which cannot be checked for secrets")
        names += (listed or "").split("\n")
    follows = arguments.has("--dereference")
    request.reads_listed(name for name in names if follows or not _is_link(request, name))


def _is_link(request: Request, name: str) -> bool:
    """Without -L, `file` only says where a link points."""
    if request.secrets.covers(os.path.dirname(name), request.cwd):
        return False
    folder = request.secrets.require_public(os.path.dirname(name), request.cwd)
    return not folder.is_own and os.path.islink(os.path.join(folder.path, os.path.basename(name)))


def _tree(request: Request, arguments: Arguments) -> None:
    if arguments.has("--fromfile", "--fromtabfile"):
        request.reads(*arguments.operands)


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
            whole=r"-[adfC]*L\d+",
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
}
