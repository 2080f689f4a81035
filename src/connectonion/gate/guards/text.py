"""Programs that print, reshape or checksum the text of files."""

import os
import re
from collections.abc import Iterator

from connectonion.gate.guards.program import Program, reads_operands
from connectonion.gate.guards.request import GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments, Syntax, separated

_GZIP_SUFFIXES = (".gz", ".z", ".Z", "-z", "-gz", "_z")
_OLD_KEY = re.compile(r"([-+])([0-9]{1,9})(?:\.([0-9]{1,9}))?([bdfgiMhnrV]*)")
_ENDS = "-c|--bytes=N -n|--lines=N -q|--silent|--quiet -v|--verbose -z|--zero-terminated"


def _list_of_names(request: GuardRequest, name: str) -> str:
    """The text of a file that lists other files. A guest's may not be a stream, which cannot be checked first."""
    return request.contents(name) or "" if request.scope.read is None else request.checkable_contents(name)


def _wc(request: GuardRequest, arguments: Arguments) -> None:
    request.reads(*arguments.operands)
    for name in arguments.values("--files0-from"):
        request.reads_listed(_list_of_names(request, name).split("\0"))


def _sort(request: GuardRequest, arguments: Arguments) -> list[str]:
    """The words for sort, with old-style keys such as `+1 -2` as `-k`. Those count from 0, and exclude their end."""
    options: list[str] = []
    names: list[str] = []
    has_start = is_separated = False
    for item in arguments.in_order:
        old = _OLD_KEY.fullmatch(item) if isinstance(item, str) and not is_separated else None
        if old:
            sign, field, character, flags = old[1], int(old[2]), int(old[3] or 0), old[4]
            if sign == "+":
                options.append(f"-k{field + 1}.{character + 1}{flags}")
            elif has_start:
                options[-1] += f",{field + 1}.{character}{flags}" if character or not field else f",{field}{flags}"
            else:
                raise unsafe(old[0], "ends a key, and must follow its start, as in `+1 -2`")
        elif not isinstance(item, str):
            if item.option.name != "--temporary-directory":  # the output is the same with the private folder
                options += item.words()
        elif item == "--" and not is_separated:
            is_separated = True
        else:
            names.append(item)
        has_start = bool(old and old[1] == "+")
    request.reads(*names)
    for name in arguments.values("--files0-from"):
        request.reads_listed(request.checkable_contents(name).split("\0"))
    return separated(options, names)


def _zcat(request: GuardRequest, arguments: Arguments) -> None:
    """Check each operand, and also with each of gzip's suffixes, which gzip tries where a name does not exist."""
    request.reads(*arguments.operands)
    for name in arguments.operands:
        request.reads(*(name + suffix for suffix in _GZIP_SUFFIXES if os.path.lexists(request.path(name + suffix))))


def _uniq(request: GuardRequest, arguments: Arguments) -> None:
    for output in arguments.operands[1:]:
        if output != "-":
            raise unsafe(output, "is a second file, which uniq would write")
    request.reads(*arguments.operands)


_SUMS = "-b|--binary -c|--check --tag -t|--text --ignore-missing --strict -w|--warn"
_GNU_SUMS = f"{_SUMS} -z|--zero --quiet -s|--status"
_ESCAPES = {"n": "\n", "r": "\r"}


def _named_in(listing: str) -> Iterator[str]:
    """The file that each line names, as `SUM  NAME`, `SUM *NAME`, `SUM NAME` or `ALGORITHM (NAME) = SUM`."""
    for line in listing.split("\n"):
        line = line.removesuffix("\r").lstrip(" \t")
        if line.startswith("\\"):
            line = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), line[1:])
        if tagged := re.match(r"[\w/-]+ ?\((.*)\)", line, re.DOTALL):
            yield tagged[1]
        elif plain := re.match(r"\S+[ \t][ *?^U]?(.+)", line, re.DOTALL):
            yield plain[1]


def _checksum(request: GuardRequest, arguments: Arguments) -> None:
    """Check the files to sum. A secret is refused, since a short one can be guessed from its checksum."""
    request.reads(*arguments.operands)
    if arguments.has("--check"):
        for name in arguments.operands or ["-"]:
            request.reads_listed(_named_in(_list_of_names(request, name)))


# Versions of jq disagree on where a comment ends: at a carriage return, or not even at an escaped newline.
_JQ_COMMENTS = (r"#[^\n]*", r"#[^\r\n]*", r"#(?:\\\\|\\\r?\n|[^\n])*")
_JQ_STRING_PART = re.compile(r'(?:[^"\\]|\\[^(])*+("|\\\(|\\?\Z)')
# A keyword, unless it is part of a name, a field or a variable. In `1.modulemeta` the dot belongs to the number.
_JQ_LOADS = re.compile(r"""(?<![\w$])(?<!(?<![\d.])\.)(?:(?:import|include)(?=\s*["@])|modulemeta\b)""")


def _jq(request: GuardRequest, arguments: Arguments) -> None:
    """Check jq's filter and inputs. A filter that loads a module is refused, since it can read any file that way."""
    if not arguments.operands:
        return
    first = arguments.operands[0]
    text = request.checkable_contents(first) if arguments.has("--from-file") else first
    if re.search("import|include|modulemeta", text):
        for comment in _JQ_COMMENTS:
            if loads := _JQ_LOADS.search(_jq_code(text, comment)):
                raise unsafe(loads[0], "loads a file that cannot be checked for secrets; use --slurpfile or --rawfile")
    request.reads(*_jq_inputs(arguments))


def _jq_code(text: str, comment: str) -> str:
    """A filter without its comments and the text of its strings. The code in a string's `\\(...)` is kept."""
    tokens = re.compile(rf'{comment}|["()]|[^#"()]+')
    code = []
    interpolating: list[bool] = []  # for each open parenthesis, whether a string goes on after it
    position = 0
    while token := tokens.match(text, position):
        position = token.end()
        code.append(" " if token[0].startswith("#") else token[0])
        if token[0] == "(":
            interpolating.append(False)
        elif token[0] == '"' or (token[0] == ")" and interpolating and interpolating.pop()):
            part = _JQ_STRING_PART.match(text, position)
            assert part
            position = part.end()
            if part[1] == "\\(":
                interpolating.append(True)
    return "".join(code)


def _jq_inputs(arguments: Arguments) -> list[str]:
    """The operands after the filter, but for those that --args makes strings."""
    operands: list[tuple[str, bool]] = []
    are_files, is_separated = True, False
    for item in arguments.in_order:
        if not isinstance(item, str):
            are_files = are_files and item.option.name not in ("--args", "--jsonargs")
        elif item == "--" and not is_separated:
            are_files = is_separated = True  # in some versions
        else:
            operands.append((item, are_files))
    return [name for name, is_file in operands[1:] if is_file]


PROGRAMS = {
    "cat": Program(
        Syntax(
            """-A|--show-all -b|--number-nonblank -e -E|--show-ends -n|--number -s|--squeeze-blank -t -T|--show-tabs -u
            -v|--show-nonprinting"""
        ),
        reads_operands,
        allows=["cat -nA README.md", "cat -- -o.txt", "cat .env.example", "cat /dev/stdin"],
        refuses=[
            "cat --no-such-option",
            "cat .env",
            "cat -n -- second-link",
            "cat /proc/self/cwd/.env",
            "cat deploy/.env.example",
        ],
    ),
    "head": Program(
        Syntax(_ENDS, flag_words=r"-\d+[bcklmqvz]*"),
        reads_operands,
        allows=["head -2 README.md", "head -n -1 README.md", "head --li 1 README.md", "head -5c README.md"],
        refuses=["head -5c .env", "head -n1 .env", "head README.md --lines 1 env-link"],
    ),
    "tail": Program(
        Syntax(
            f"{_ENDS} -f -F --follow[=HOW] --max-unchanged-stats=N --pid=PID --retry -s|--sleep-interval=N -r --debug",
            flag_words=r"-\d+[bcl]?f?",
            aliases={r"\+(\d+)l?": r"-n+\1", r"\+(\d+)c": r"-c+\1", r"-(\d+)": r"-n\1"},
        ),
        reads_operands,
        allows=["tail -n +2 README.md", "tail +2 README.md", "tail -3c README.md"],
        refuses=["tail -30c .env", "tail --follow .env", "tail -f .env"],
    ),
    "nl": Program(
        Syntax(
            """-b|--body-numbering=STYLE -d|--section-delimiter=CC -f|--footer-numbering=STYLE -p|--no-renumber
            -h|--header-numbering=STYLE -i|--line-increment=N -l|--join-blank-lines=N -n|--number-format=FORMAT
            -s|--number-separator=TEXT -v|--starting-line-number=N -w|--number-width=N"""
        ),
        reads_operands,
        allows=["nl -ba -s .env README.md"],
        refuses=["nl -p .env"],
    ),
    "cut": Program(
        Syntax(
            """-b|--bytes=LIST -c|--characters=LIST -d|--delimiter=CHAR -f|--fields=LIST -F=LIST --complement
            -n|--no-partial -s|--only-delimited -O|--output-delimiter=TEXT -w --whitespace-delimited[=HOW]
            -z|--zero-terminated"""
        ),
        reads_operands,
        allows=["cut -d, -f1,2 --output-delimiter .env data/items.csv"],
        refuses=[
            "cut -d= -f2 .env",
            "cut -c 1- -- .env",
            "cut -f1 -Od deploy/prod/.env",
            "cut -f1 -Yd deploy/prod/.env",
        ],
    ),
    "column": Program(
        Syntax(
            """-t|--table -n|--table-name=NAME -O|--table-order=COLUMNS -N|--table-columns=NAMES -C|--table-column=SPEC
            -l|--table-columns-limit=N -E|--table-noextreme=COLUMNS -d|--table-noheadings -e|--table-header-repeat
            -H|--table-hide=COLUMNS -R|--table-right=COLUMNS -T|--table-truncate=COLUMNS -W|--table-wrap=COLUMNS
            -m|--table-maxout -L|--table-empty-lines|--keep-empty-lines -J|--json -r|--tree=COLUMN -i|--tree-id=COLUMN
            -p|--tree-parent=COLUMN -c|--columns|--output-width=N -o|--output-separator=TEXT -s|--separator=TEXT
            -S|--use-spaces=N -x|--fillrows"""
        ),
        reads_operands,
        allows=["column -s, -t -o ' | ' data/items.csv"],
        refuses=["column -t .env"],
    ),
    "zcat": Program(
        Syntax(
            "-c|--stdout -d|--decompress -f|--force -l|--list -q|--quiet -t|--test -v|--verbose",
            {"-r|--recursive -S|--suffix": "reads files that are not named, and cannot be checked for secrets"},
        ),
        _zcat,
        allows=["zcat -f README.md", "zcat README.md --force -q", "zcat missing.gz"],
        refuses=["zcat -f .env", "zcat -fr deploy", "zcat -f -S v .en"],
    ),
    "tr": Program(
        Syntax("-c|-C|--complement -d|--delete -s|--squeeze-repeats -t|--truncate-set1", permutes=False),
        shows_contents=False,
        allows=["tr -d -- -x", "tr a-z -A"],
    ),
    "wc": Program(
        Syntax(
            """-c|--bytes -m|--chars -l|--lines -L|--max-line-length -w|--words --files0-from=FILE --total=WHEN
            --debug"""
        ),
        _wc,
        allows=["wc -lw README.md notes.txt", "wc --files0-from=-"],
        refuses=["wc .env", "wc --files0-from=.env", "wc --f deploy/files0"],
    ),
    "sort": Program(
        Syntax(
            """-b|--ignore-leading-blanks -d|--dictionary-order -f|--ignore-case -g|--general-numeric-sort
            -i|--ignore-nonprinting -M|--month-sort -h|--human-numeric-sort -n|--numeric-sort -R|--random-sort
            --random-source=FILE -r|--reverse --sort=WORD -V|--version-sort --batch-size=N -c -C --check[=HOW] --debug
            --files0-from=FILE -k|--key=KEY -m|--merge -s|--stable -S|--buffer-size=SIZE -t|--field-separator=CHAR
            -T|--temporary-directory=DIR --parallel=N -u|--unique -z|--zero-terminated""",
            {"-o|--output": "writes a file", "--compress-program": "starts another program"},
            operand_words=_OLD_KEY.pattern,
        ),
        _sort,
        allows=[
            "sort +1 -2 logs/app.log",
            "sort -t, +2nr -3 +0.1 -0.3 data/items.csv",
            "sort -s +0.2 -1r logs/app.log",
            "sort -to -k2 data/items.csv",
            "sort -- -o.txt",
            "sort notes.txt --rev",
            "sort -rT /tmp notes.txt",
        ],
        refuses=[
            "sort -ruo marker notes.txt",
            "sort notes.txt --o=marker",
            "sort -T -- -o marker notes.txt",
            "sort --comp ./ls notes.txt",
            "sort --check -o marker",
            "sort --files0-from=deploy/files0",
            "sort +1 -2 .env",
            "sort -2 notes.txt",
            "sort --files0-from=-",
            "sort --files0-from=/dev/stdin",
            "sort --files0-from=/proc/self/cmdline",
            "sort -R --random-source .env notes.txt",
        ],
    ),
    "uniq": Program(
        Syntax(
            """-c|--count -d|--repeated -D --all-repeated[=HOW] -f|--skip-fields=N --group[=HOW] -i|--ignore-case
            -s|--skip-chars=N -u|--unique -z|--zero-terminated -w|--check-chars=N""",
            aliases={r"\+(\d+)": r"-s\1", r"-(\d+)": r"-f\1"},
        ),
        _uniq,
        allows=[
            "uniq -f 1 -w 4 logs/app.log",
            "uniq --skip-f 1 logs/app.log",
            "uniq notes.txt -",
            "uniq +1 notes.txt",
            "uniq -1 logs/app.log",
            "uniq - -c",
        ],
        refuses=[
            "uniq notes.txt marker",
            "uniq - marker",
            "uniq -- +1 marker",
            "uniq --group notes.txt marker",
            "uniq -- notes.txt -c",
        ],
    ),
    "md5sum": Program(Syntax(_GNU_SUMS), _checksum, allows=["md5sum --tag README.md"], refuses=["md5sum -b .env"]),
    "sha256sum": Program(
        Syntax(_GNU_SUMS),
        _checksum,
        allows=["sha256sum -c SHA256SUMS", "sha256sum --quiet --check SHA256SUMS"],
        refuses=["sha256sum env-link", "sha256sum -cw .env"],
    ),
    "shasum": Program(
        Syntax(f"{_SUMS} -a|--algorithm=BITS -U|--UNIVERSAL -0|--01 -q|--quiet -s|--status -h|--help -v|--version"),
        _checksum,
        allows=["shasum -a 256 README.md", "shasum -a256 -c SHA256SUMS"],
        refuses=["shasum -a 1 .env"],
    ),
    "cksum": Program(
        Syntax(f"{_GNU_SUMS} -a|--algorithm=TYPE -l|--length=BITS --untagged --base64 --raw --debug"),
        _checksum,
        allows=["cksum README.md"],
        refuses=["cksum .env"],
    ),
    "jq": Program(
        Syntax(
            """-n|--null-input -R|--raw-input -s|--slurp -c|--compact-output -r|--raw-output --raw-output0 -0
            -j|--join-output -a|--ascii-output -S|--sort-keys -C|--color-output -M|--monochrome-output --tab --indent=N
            --unbuffered --stream --stream-errors --seq -f|--from-file -L|--library-path=DIR -e|--exit-status
            --arg=NAME,VALUE --argjson=NAME,JSON --slurpfile=NAME,FILE --rawfile=NAME,FILE --argfile=NAME,FILE --args
            --jsonargs -b|--binary -V|--version --build-configuration -h|--help --debug-dump-disasm --debug-trace""",
            {"--run-tests": "runs filters that cannot be checked", "--in-place": "writes a file"},
            abbreviations=False,
            spelling="as typed",
            operand_words=r"-[^-A-Za-z0].*",
        ),
        _jq,
        allows=[
            "jq .env data/config.json",
            "jq -n --arg f .env $f",
            "jq -nc '$ARGS' --args .env",
            "jq -n --rawfile text README.md '$text | length'",
            'jq -n \'{include: 1, text: "import \\"x\\""} | .include\'',
            "jq -n '-1'",
            "jq -n '# include \"x\";\n1'",
            'jq -n \'# note\n"import \\"x\\" modulemeta \\("include ")"\'',
        ],
        refuses=[
            "jq -r .token .env.json",
            "jq -nf .env.local",
            "jq .env.local -n -f",
            "jq -n --rawfile s .env $s",
            "jq -n --slurpfile s .env.json $s",
            "jq . .env.json --args",
            'jq -n \'import ".env" as $e {search: "./"}; $e\'',
            "jq -n -L . '# note\nimport \".env\" as $e; $e'",
            "jq -n -f /dev/stdin",
            'jq -n \'"\\(".env" | modulemeta)"\'',
            'jq -n \'# a\\\n"\ninclude "x"; 1\'',
            "jq --run-tests .env",
            "jq -nL .env.json -R . .env",
        ],
    ),
}
