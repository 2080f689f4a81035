"""Programs that list processes. None may show an environment, and a guest sees command lines only masked.

`helper/masked.py` does the masking, on whole command lines. A guest's program must not cut, sort or match one before
that, since each of those could reveal a part of a password.
"""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from connectonion.gate.guards.program import Program, takes_no_operand
from connectonion.gate.guards.request import Guarded, GuardRequest, Unsafe, unsafe
from connectonion.gate.guards.syntax import Arguments, Syntax, not_listed

# ps has three kinds of option: Unix letters after a dash, BSD letters without one, and long names.
_UNIX_VALUED = "CGgOopqstUu"
_BSD_VALUED = "kOopqtU"
_BSD_FLAGS = "acfgHhjLlMmnrSsTuVvwXxZ"
_UNIX_FLAGS = "AadeFfHjLlMmNPcTVwyZ" + _BSD_FLAGS + "k"
_LONG_VALUED = "cols columns width rows lines format sort pid ppid quick-pid sid tty user User group Group date-format"
_LONG_FLAGS = """context cumulative deselect forest header headers heading headings no-header no-headers no-heading
    no-headings noheader noheaders noheading noheadings signames info version help"""
_HELP_TOPICS = "simple list output threads misc all s l o t m a"
# Columns that the kernel fills only for a process that may inspect the other. Under confinement they would be blank.
_PRIVATE_COLUMN = re.compile(
    r"exe|[pu]ss|wchan|[rw](?:bytes|chars|ops)|wcbytes|(?:cgroup|ipc|mnt|net|pid|time|user|uts)ns"
)


def _shows_environments(word: str) -> Unsafe:
    return unsafe(word, "shows the environments of other processes")


def _ps(_: GuardRequest, arguments: Arguments) -> list[str] | None:
    """Keep out ps's BSD option `e`, which prints the environments of other processes, the host's among them.

    When a line fails as Unix options, ps reads it again as BSD ones, so that `-e` can turn into `e`. The words are
    therefore respelt so that no reading finds an `e`: `-e` becomes its synonym `-A`, and a value gets its own word.
    """
    words = arguments.operands
    if len(words) == 2 and words[0] == "--help" and words[1] in _HELP_TOPICS.split():
        return None
    respelt = []
    rest = iter(words)
    for word in rest:
        if word.startswith("--"):
            respelt += _ps_long_option(word, rest)
        elif re.fullmatch(r"[-+]?\d[\d, ]*", word):
            respelt.append(word)
        else:
            respelt += _ps_unix_options(word, rest) if word.startswith("-") else _ps_bsd_options(word, rest)
    for word in respelt:
        if "environ" in word.lower():  # a column of newer versions
            raise _shows_environments(word)
    return respelt


def _next_word(rest: Iterator[str]) -> list[str]:
    """The next word as a list, which is empty at the end."""
    value = next(rest, None)
    return [] if value is None else [value]


def _ps_long_option(word: str, rest: Iterator[str]) -> list[str]:
    name, equals, value = word[2:].partition("=")
    if name in _LONG_VALUED.split():
        given = [] if value else _next_word(rest)
        return [f"--{name}={given[0]}"] if given else [word]
    if name in _LONG_FLAGS.split() and not equals:
        return [word]
    raise not_listed(word)


def _ps_bsd_options(word: str, rest: Iterator[str]) -> list[str]:
    for end, letter in enumerate(word, 1):
        if letter in _BSD_VALUED:
            return [word] if word[end:] else [word, *_next_word(rest)]
        if letter == "e":
            raise _shows_environments(word)
        if letter not in _BSD_FLAGS and not letter.isdigit():
            raise not_listed(word)
    return [word]


def _ps_unix_options(word: str, rest: Iterator[str]) -> list[str]:
    for end, letter in enumerate(word[1:], 2):
        if letter in _UNIX_VALUED:
            return _ps_unix_value(word[:end].replace("e", "A"), word[end:], rest)
        if letter not in _UNIX_FLAGS:
            raise not_listed(f"-{letter}")
    return [word.replace("e", "A")]


def _ps_unix_value(options: str, attached: str, rest: Iterator[str]) -> list[str]:
    """The words for Unix options that end in one that takes a value, which is `attached` or the next word."""
    valued_either_way = options[-1] in _BSD_VALUED
    if attached and (valued_either_way or "e" not in attached.lower()):
        # `-aux` and `-auxo pid` work through the second reading, in which the value's letters are options.
        takes_next = not valued_either_way and re.fullmatch(f"x[{_BSD_FLAGS}]*[{_BSD_VALUED}]", attached)
        return [options + attached, *(_without_hidden_e(_next_word(rest)) if takes_next else [])]
    return [options, *_without_hidden_e([attached] if attached else _next_word(rest))]


def _without_hidden_e(values: list[str]) -> list[str]:
    """The values, unless one could be read as options that include `e`."""
    for value in values:
        if value.startswith("-") and "e" in value.lower():
            raise _shows_environments(value)
    return values


_COMMAND_COLUMN = re.compile(r"(?:args|cmd|command)(?::(?P<width>\d+))?(?:=(?P<heading>.*))?")
# A sort by the command line. BSD's `O` takes its keys as letters, of which that one is `c`.
_SORTS_BY_COMMAND = re.compile(r"\b(?:args|cmd|command)\b")
_SORT_LETTERS = re.compile(r"(?=.*c)[-+CGJKMNPRSTUcfgjkmnoprstuvy]+")
_PLAIN_COLUMN = re.compile(r"(?:%(?:cpu|mem)|[a-z_][a-z0-9_]*)(?:[:=].*)?")  # any other stands for a list of them
_LONG_NAME = {"u": "--user", "s": "--sid", "g": "--group"}
_USUAL_WIDTH = 27  # of a command line that is not the last column
_GAP = 120  # wider than any column that people ask for, and within the padding that ps can print


def _ps_for_guest(request: GuardRequest, _: Arguments, guarded: Guarded) -> Guarded:
    """Have ps print each command line whole and last, for the masker to cut and to put where it was wanted."""
    options, width = [], 0
    for option, value in _ps_options(guarded.argv[1:]):
        if option in ("--cols=", "--columns=", "--width="):
            if not re.fullmatch("[1-9][0-9]{0,8}", value):
                raise unsafe(option + value, "is not a width")
            width = int(value)
            continue
        is_sort = option == "--sort=" or (option[-1] == "k" and option[:2] != "--")
        if (is_sort and _SORTS_BY_COMMAND.search(value)) or (option[-1] == "O" and _SORT_LETTERS.fullmatch(value)):
            raise unsafe(value, "would sort by command lines, which hold passwords; use `--sort comm`")
        options.append((option, value))
    columns = [column for option, value in options if _is_format(option) for column in _columns(option, value)]
    commands = [found for column in columns if (found := _COMMAND_COLUMN.fullmatch(column))]
    if not commands and any(_is_format(option) and option[-1] != "O" for option, _ in options):
        return guarded
    cells, last = [], []
    if commands and (len(commands) > 1 or commands[0].string != columns[-1]):
        if request.flavour != "gnu":
            raise unsafe(commands[0].string, "can be masked only as the last column")
        cells = [(_heading(command), int((command["width"] or "")[:4] or _USUAL_WIDTH)) for command in commands]
        if commands[-1].string == columns[-1]:
            cells[-1] = (cells[-1][0], 0)  # the last column is never cut
        has_headings = not all(column.endswith("=") for column in columns)
        place = f"pid:{_GAP}={'0' if has_headings else ''}"
        options = [(option, _with_places(value, place) if _is_format(option) else value) for option, value in options]
        last = [f"--format={place},args="]
    words = [word for option, value in options for word in _ps_words(option, value)]
    return guarded._replace(argv=("ps", *words, *last), masking=("table", width, _GAP, cells))


def _ps_options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each option and its value, spelt so that ps splits them the same way as Unix options and as BSD ones."""
    rest = deque(words)
    while rest:
        word = rest.popleft()
        if word.startswith("--"):
            name, _, value = word.partition("=")
            is_valued = name[2:] in _LONG_VALUED.split()
            yield (f"{name}=", value or (rest.popleft() if rest else "")) if is_valued else (word, "")
            if name == "--help":
                yield from ((topic, "") for topic in rest)
                return
            continue
        valued = re.search(f"[{_UNIX_VALUED}k]" if word.startswith("-") else f"[{_BSD_VALUED}]", word)
        if not valued:
            yield word, ""
            continue
        option, attached, letter = word[: valued.end()], word[valued.end() :], valued[0]
        is_bsd = re.fullmatch(f"x[{_BSD_FLAGS}]*(?:[{_BSD_VALUED}].*)?", attached)
        lacks_value = not attached and (not rest or rest[0].startswith("-"))
        if letter in _LONG_NAME and (is_bsd or lacks_value):  # `ps -aux` and `ps -u` work only as BSD options
            rest.appendleft(word[1:])
            continue
        value = attached or (rest.popleft() if rest else "")
        if letter in _LONG_NAME:
            yield from [(option[:-1], "")] if len(option) > 2 else []
            option = "--sid=" if letter == "g" and re.fullmatch(r"[\d, ]+", value) else f"{_LONG_NAME[letter]}="
        elif value.startswith("-") and letter not in "kO":
            raise unsafe(option, "lacks its value")
        yield option, value


def _ps_words(option: str, value: str) -> list[str]:
    return [option + value] if option.startswith("--") or not value else [option, value]


def _is_format(option: str) -> bool:
    return option == "--format=" or (option[-1] in "oO" and option[:2] != "--")


def _columns(option: str, text: str) -> list[str]:
    """The columns that a format names. `-O` puts them before others, so there a command line would be cut."""
    columns = text.replace(",", " ").split()
    if option[-1] == "O" and re.fullmatch("[-+].*|[A-Z]", text):  # an order, and no format
        columns = [column.lstrip("+-").lower() for column in columns if not re.search("[_,:=]|[A-Z]{4}", column)]
    for column in columns:
        names_command = _SORTS_BY_COMMAND.match(column)
        is_movable = _COMMAND_COLUMN.fullmatch(column) and option[-1] != "O"
        if not _PLAIN_COLUMN.fullmatch(column) or (names_command and not is_movable):
            raise unsafe(column, "may hold a command line that cannot be masked; name each column, as in `-o pid,args`")
    return columns


def _heading(command: re.Match[str]) -> str:
    usual = "CMD" if command.string.startswith("cmd") else "COMMAND"
    return usual if command["heading"] is None else command["heading"]


def _with_places(text: str, place: str) -> str:
    return ",".join(place if _COMMAND_COLUMN.fullmatch(name) else name for name in text.replace(",", " ").split())


def _top_for_guest(request: GuardRequest, arguments: Arguments, guarded: Guarded) -> Guarded:
    """Have top list only programs' names, and the masker add command lines. top would cut those before masking."""
    if request.flavour != "gnu":
        raise unsafe("top", "is BusyBox's, whose command lines cannot be masked; use ps")
    # Under a terminal, top would take the key `c`, and then show command lines itself. So it prints one table instead.
    batch = [] if arguments.has("--batch-mode") else ["-b"] if arguments.has("--iterations") else ["-b", "-n", "1"]
    argv = ("top", *batch, *arguments.portable("--cmdline-toggle"))
    if sum(use.option.name == "--cmdline-toggle" for use in arguments.options) % 2 == 0:
        return guarded._replace(argv=argv)
    given = [value for value in arguments.values("--width") if re.fullmatch("[0-9]{1,3}", value)]
    width = int(given[-1]) if given else _TOP_WIDEST if arguments.has("--width") else _TOP_WIDTH
    return guarded._replace(argv=argv, masking=("top", width))


_TOP_WIDTH, _TOP_WIDEST = 80, 512
# The options that the masker applies itself, since they come after the match.
_PGREP_OUTPUT = ("--delimiter", "--list-name", "--list-full", "--inverse", "--count", "--newest", "--oldest", "--full")


def _pgrep_for_guest(_: GuardRequest, arguments: Arguments, guarded: Guarded) -> Guarded:
    """Have the masker match `pgrep -f` against masked command lines, or a pattern could test guesses at a password."""
    matches_lines = arguments.has("--full") and bool(arguments.operands)
    if not (matches_lines or arguments.has("--list-full")):
        return guarded
    if arguments.operands[1:]:
        raise unsafe(arguments.operands[1], "is a second pattern, and pgrep takes one")
    patterns = ["^"] if matches_lines else arguments.operands
    selectors = [*arguments.option_words(*_PGREP_OUTPUT, *(["--exact"] if matches_lines else [])), "--", *patterns]
    flags = {use.option.name for use in arguments.options}
    delimiter = ["\n", *arguments.values("--delimiter")][-1]
    pattern = arguments.operands[0] if matches_lines else None
    return guarded._replace(masking=("pgrep", selectors, pattern, flags, delimiter))


def _pidof_for_guest(_: GuardRequest, arguments: Arguments, guarded: Guarded) -> Guarded:
    """Allow only plain names. A program may have its command line for a name, so others could guess a password."""
    for name in arguments.operands:
        if not re.fullmatch(r"[\w.+/-]+", name):
            raise unsafe(name, "is not a program's name; use `pgrep -f` to match command lines")
    return guarded


# lsof takes its options after `-` or `+`. Where a value is optional, it reads what does not fit as more options.
_LSOF_OPTION = re.compile(
    r"[-+][abhlnNOPRtUvVwXQE]*(?:[cdgpu].*|i[46]?(?i:tcp|udp)?(?:[@:].*)?|s(?:\w+:.*)?|F[a-zA-Z0-9]*|[Lr]\d*|K|T[fqsw]*)?"
    r"|\+D.*|--"
)


def _lsof(_: GuardRequest, arguments: Arguments) -> None:
    for word in arguments.operands:
        if word.startswith(("-", "+")) and not _LSOF_OPTION.fullmatch(word):
            raise not_listed(word)


_PROGRAMS = {
    "ps": Program(
        check=_ps,
        for_guest=_ps_for_guest,
        needs_full_rights=lambda arguments: any(map(_PRIVATE_COLUMN.search, arguments.operands)),
        allows=["ps -p 1 -o pid,comm", "ps -o user= -p1", "ps p 1 o user", "ps --pid 1 --format user --sort -etime"],
        refuses=[
            "ps e",
            "ps auxe",
            "ps axeww",
            "ps -p 1 e",
            "ps -eo pid,environ",
            "ps -C -e",
            "ps -E",
            "ps --sort pid e",
        ],
    ),
    "top": Program(
        Syntax(
            """-A|--apply-defaults -b|--batch-mode -c|--cmdline-toggle -d|--delay=SECONDS -E|--scale-summary-mem=UNIT
            -e|--scale-task-mem=UNIT -H|--threads-show -i|--idle-toggle -n|--iterations=N -O|--list-fields -p|--pid=PIDS
            -o|--sort-override=FIELD -S|--accum-time-toggle -s|--secure-mode -U|--filter-any-user=USER -h -v -V
            -u|--filter-only-euser=USER -w|--width[=N] -1|--single-cpu-toggle""",
            next_word={"--width": r"\d+"},
        ),
        takes_no_operand,
        # Its commands that kill or save need a terminal, which only an entry with `tty` gives. The user's saved layout
        # is not read, since it may show environments, and top would make its folder.
        env={"XDG_CONFIG_HOME": os.devnull, "HOME": os.devnull},
        for_guest=_top_for_guest,
        allows=["top -V"],
        refuses=["top -Y", "top b"],
    ),
    "pgrep": Program(
        Syntax(
            """-d|--delimiter=TEXT -l|--list-name -a|--list-full -v|--inverse -w|--lightweight -c|--count -f|--full
            -g|--pgroup=IDS -G|--group=IDS -i|--ignore-case -n|--newest -o|--oldest -O|--older=SECONDS -P|--parent=IDS
            -s|--session=IDS -t|--terminal=TTYS -u|--euid=IDS -U|--uid=IDS -x|--exact -F|--pidfile=FILE -L|--logpidfile
            -r|--runstates=STATES -A|--ignore-ancestors --cgroup=NAMES --ns=PID --nslist=NAMES -h -V""",
            {"--env": "tells what the environments of other processes hold", "--signal": "is for sending signals"},
        ),
        for_guest=_pgrep_for_guest,
        allows=["pgrep no-such-name -cx", "pgrep -P 0 -o"],
        refuses=["pgrep --env API_TOKEN=guess", "pgrep -F .env", "pgrep -9 no-such-name"],
    ),
    "pidof": Program(
        Syntax("-s|--single-shot -q -w|--with-workers -x -z -o|--omit-pid=PIDS -S|--separator=TEXT -h"),
        needs_full_rights=True,
        for_guest=_pidof_for_guest,
        allows=["pidof -s no-such-name"],
        refuses=["pidof -c init"],
    ),
    "pstree": Program(
        Syntax(
            """-A|--ascii -c|--compact-not -g|--show-pgids -h|--highlight-all -l|--long -n|--numeric-sort -p|--show-pids
            -s|--show-parents -t|--thread-names -T|--hide-threads -u|--uid-changes -U|--unicode -V""",
            {"-a|--arguments": "cuts command lines, so that they cannot be masked; use `ps axf`"},
        ),
        allows=["pstree -Aps 999999999"],
        refuses=["pstree -pa"],
    ),
    "lsof": Program(
        check=_lsof,
        needs_full_rights=True,
        allows=["lsof -nP -i :1", "lsof -nPiTCP:1 -sTCP:LISTEN", "lsof -t +D empty", "lsof -a -p 999999999 +L1"],
        refuses=["lsof -Db", "lsof +m .env", "lsof -nk .env", "lsof -i -Dbmarker", "lsof -iDb", "lsof -A .env"],
    ),
    "w": Program(
        Syntax("-h|--no-header -u|--no-current -s|--short -f|--from -i|--ip-addr -o|--old-style -p|--pids -V"),
        for_guest=lambda _, __, guarded: guarded._replace(masking=("table",)),
        allows=["w -hs no-such-user"],
    ),
}

PROGRAMS = {name: replace(program, shows_contents=False) for name, program in _PROGRAMS.items()}
