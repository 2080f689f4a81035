"""Programs that print or reshape the text of files."""

from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.guards.options import Arguments, Syntax
from connectonion.gate.guards.program import Program, reads_operands

_DIGITS = "-0 -1 -2 -3 -4 -5 -6 -7 -8 -9"
_ENDS = "-c|--bytes=N -n|--lines=N -q|--silent|--quiet -v|--verbose -z|--zero-terminated"


def _wc(request: Request, arguments: Arguments) -> None:
    request.reads(*arguments.operands)
    for name in arguments.values("--files0-from"):  # a list on stdin passes: only counts come out
        request.reads_listed((request.contents(name) or "").split("\0"))


def _sort(request: Request, arguments: Arguments) -> list[str] | None:
    request.reads(*arguments.operands)
    for name in arguments.values("--files0-from"):
        listed = request.contents(name)
        if listed is None:
            raise unsafe(f"--files0-from={name}", "takes file names from a stream, which cannot be checked for secrets")
        request.reads_listed(listed.split("\0"))
    if arguments.has("--temporary-directory") and not arguments.incomplete:
        return arguments.words(without="--temporary-directory")  # the output is the same with the private folder
    return None


def _uniq(request: Request, arguments: Arguments) -> None:
    for output in arguments.operands[1:]:
        if output != "-":
            raise unsafe(output, "is a second file, which uniq would write")
    request.reads(*arguments.operands)


PROGRAMS = {
    "cat": Program(
        Syntax(harmless=True),
        reads_operands,
        allows=["cat -nA README.md", "cat -- -o.txt", "cat .env.example", "cat /dev/stdin", "cat --no-such-option"],
        refuses=["cat .env", "cat -n -- second-link", "cat /proc/self/cwd/.env", "cat deploy/.env.example"],
    ),
    "head": Program(
        Syntax(_ENDS, whole=r"-\d\w*", harmless=True),
        reads_operands,
        allows=["head -2 README.md", "head -n -1 README.md", "head --li 1 README.md", "head -5c README.md"],
        refuses=["head -5c .env", "head -n1 .env", "head README.md --lines 1 env-link"],
    ),
    "tail": Program(
        Syntax(
            f"{_ENDS} -f -F --follow[=HOW] --max-unchanged-stats=N --pid=PID --retry -s|--sleep-interval=N --debug",
            whole=r"-\d\w*",
            harmless=True,
        ),
        reads_operands,
        allows=["tail -n +2 README.md", "tail +2 README.md", "tail -3c README.md"],
        refuses=["tail -30c .env", "tail --follow .env", "tail -f .env"],
    ),
    "nl": Program(
        Syntax(
            """-b|--body-numbering=STYLE -d|--section-delimiter=CC -f|--footer-numbering=STYLE -p|--no-renumber
            -h|--header-numbering=STYLE -i|--line-increment=N -l|--join-blank-lines=N -n|--number-format=FORMAT
            -s|--number-separator=TEXT -v|--starting-line-number=N -w|--number-width=N""",
            harmless=True,
        ),
        reads_operands,
        allows=["nl -ba -s .env README.md"],
        refuses=["nl -p .env"],
    ),
    "cut": Program(
        Syntax(
            """-b|--bytes=LIST -c|--characters=LIST -d|--delimiter=CHAR -f|--fields=LIST -n --complement
            -s|--only-delimited --output-delimiter=TEXT -z|--zero-terminated""",
            harmless=True,
        ),
        reads_operands,
        allows=["cut -d, -f1,2 --output-delimiter .env data/items.csv"],
        refuses=["cut -d= -f2 .env", "cut -c 1- -- .env"],
    ),
    "column": Program(
        Syntax(
            """-t|--table -n|--table-name=NAME -O|--table-order=COLUMNS -N|--table-columns=NAMES -C|--table-column=SPEC
            -l|--table-columns-limit=N -E|--table-noextreme=COLUMNS -d|--table-noheadings -e|--table-header-repeat
            -H|--table-hide=COLUMNS -R|--table-right=COLUMNS -T|--table-truncate=COLUMNS -W|--table-wrap=COLUMNS
            -m|--table-maxout -L|--table-empty-lines|--keep-empty-lines -J|--json -r|--tree=COLUMN -i|--tree-id=COLUMN
            -p|--tree-parent=COLUMN -c|--columns|--output-width=N -o|--output-separator=TEXT -s|--separator=TEXT
            -S|--use-spaces=N -x|--fillrows""",
            harmless=True,
        ),
        # BSD's -n is a flag, so there the word after it is a file.
        lambda request, arguments: request.reads(*arguments.operands, *arguments.values("--table-name")),
        allows=["column -s, -t -o ' | ' data/items.csv"],
        refuses=["column -t .env"],
    ),
    "wc": Program(
        Syntax(
            """-c|--bytes -m|--chars -l|--lines -L|--max-line-length -w|--words --files0-from=FILE --total=WHEN
            --debug --help --version"""
        ),
        _wc,
        allows=["wc -lw README.md notes.txt", "wc --files0-from=-"],
        refuses=["wc .env", "wc --files0-from=.env", "wc --f deploy/files0"],
    ),
    "sort": Program(
        Syntax(
            f"""-b|--ignore-leading-blanks -d|--dictionary-order -f|--ignore-case -g|--general-numeric-sort
            -i|--ignore-nonprinting -M|--month-sort -h|--human-numeric-sort -n|--numeric-sort -R|--random-sort
            --random-source=FILE -r|--reverse --sort=WORD -V|--version-sort --batch-size=N -c -C --check[=HOW] --debug
            --files0-from=FILE -k|--key=KEY -m|--merge -s|--stable -S|--buffer-size=SIZE -t|--field-separator=CHAR
            -T|--temporary-directory=DIR --parallel=N -u|--unique -z|--zero-terminated --help --version {_DIGITS}""",
            {"-o|--output": "writes a file", "--compress-program": "starts another program"},
        ),
        _sort,
        allows=["sort -to -k2 data/items.csv", "sort -- -o.txt", "sort notes.txt --rev", "sort -rT /tmp notes.txt"],
        refuses=[
            "sort -ruo marker notes.txt",
            "sort notes.txt --o=marker",
            "sort -T -- -o marker notes.txt",
            "sort --comp ./ls notes.txt",
            "sort --check -o marker",
            "sort --files0-from=deploy/files0",
            "sort --files0-from=-",
            "sort --files0-from=/dev/stdin",
            "sort --files0-from=/proc/self/cmdline",
            "sort -R --random-source .env notes.txt",
        ],
    ),
    "uniq": Program(
        Syntax(
            f"""-c|--count -d|--repeated -D --all-repeated[=HOW] -f|--skip-fields=N --group[=HOW] -i|--ignore-case
            -s|--skip-chars=N -u|--unique -z|--zero-terminated -w|--check-chars=N --help --version {_DIGITS}"""
        ),
        _uniq,
        allows=["uniq -f 1 -w 4 logs/app.log", "uniq --skip-f 1 logs/app.log", "uniq notes.txt -"],
        refuses=["uniq notes.txt marker", "uniq - marker", "uniq --group notes.txt marker", "uniq -- notes.txt -c"],
    ),
}
