"""Run a program that prints command lines, and mask the passwords in them before a guest sees its output.

Whatever could give a password away is done here, after the masking: cutting a line to a width, laying out a column and
matching a pattern. The guards in `gate/guards/processes.py` take those jobs from the program. This runs as a process of
its own, so that it streams, pipes and ends as the program would.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from connectonion.core import modules
from connectonion.core.masking import MASK, mask, mask_logins, mask_words

# What programs print differently: they turn white space, controls and other alphabets into ` `, `?` or `.`.
_RESPELT = r"(?:[^!-~]|[?.])++"
_SHORTEST_CUT_LINE = 400  # `w` ends a line at 512 characters, and BusyBox's programs later
_CUT_LOGIN = re.compile(r"://(?![^\s/@:]*+(?::\d*+)?/)[^\s@]++\s*$")
_JOURNAL_FIELD = re.compile(r'(?<=CMDLINE)(" ?: ?"|=)((?:(?<==).*|(?:[^"\\]|\\.)*+))')
_UNIT_WORD = re.compile(r"""(?!\\$)(?:"(?:[^"\\]|\\.)*+"?|'[^']*+'?|[^\s"'])++""")


def command_for(masking: tuple[object, ...], program: str, arguments: Sequence[str]) -> list[str]:
    """The command that runs a program through this module. `masking` is a guard's, and holds only plain values."""
    return [*modules.command_anywhere("helper.masked", f"*{masking!a}"), program, *arguments]


def main(kind: str, *settings: object) -> None:
    """Run the command in `sys.argv`. `kind` names the function below that masks it, which takes `settings`."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_KINDS[kind](sys.argv[1:], *settings))


class CommandLines:
    """The command lines that hold a password, as the kernel has them.

    A program joins the words with spaces, and then only these still tell where a password with a space in it ends.
    """

    def __init__(self) -> None:
        self._masked: dict[re.Pattern[str], str] = {}

    def update(self) -> None:
        for pid in filter(str.isdigit, os.listdir("/proc")):
            words = _words_of(pid)
            if (masked := mask_words(words)) != words:
                self._masked[_at_end_of_row(words)] = _one_line(masked)

    def mask(self, row: str) -> str:
        """A row that ends in a command line, masked. A process that was never seen here is masked by its text alone."""
        matches = [match for pattern in self._masked if (match := pattern.search(row))]
        if matches:
            longest = min(matches, key=re.Match.start)
            return mask(row[: longest.start()] + self._masked[longest.re])
        return mask(_CUT_LOGIN.sub(f"://{MASK}", row) if len(row) >= _SHORTEST_CUT_LINE else row)


def _words_of(pid: str) -> list[str]:
    return _read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")


def _read(path: str) -> str:
    """A file under /proc, which is empty once its process has gone."""
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""


def _one_line(words: Sequence[str]) -> str:
    return "".join(char if char.isprintable() else "?" for char in " ".join(words).replace("\n", " "))


def _at_end_of_row(words: Sequence[str]) -> re.Pattern[str]:
    """A regex for this command line at the end of a row, however a program has respelt its odd characters."""
    line = " ".join(words)
    dots = line[: len(line) - len(line.lstrip("."))]
    pieces = filter(None, re.split(_RESPELT, line))
    return re.compile(f"{re.escape(dots)}{_RESPELT.join(map(re.escape, pieces))}(?:{_RESPELT})?$")


def _output(command: Sequence[str], stdin: str | None = None) -> tuple[int, list[str]]:
    data = None if stdin is None else os.fsencode(stdin)
    done = subprocess.run(command, input=data, stdout=subprocess.PIPE, check=False)
    return _exit_code(done.returncode), os.fsdecode(done.stdout).split("\n")[:-1]


def _masked_output(command: Sequence[str]) -> tuple[int, list[str]]:
    """The exit code and masked rows of a program whose rows end in command lines, less the row of this process."""
    known = CommandLines()
    known.update()
    code, rows = _output(command)
    known.update()
    own_line = _at_end_of_row(_words_of("self"))
    own_name = re.compile(rf"\b{os.getpid()} .*{re.escape(_read('/proc/self/comm').strip())}$")
    return code, [known.mask(row) for row in rows if not (own_line.search(row) or own_name.search(row))]


def _stream(command: Sequence[str], change: Callable[[Iterable[str]], Iterable[str]]) -> int:
    """Pass on a program's rows as they come, each after a change."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
        assert program.stdout
        for row in change(os.fsdecode(line).removesuffix("\n") for line in program.stdout):
            _print(f"{row}\n")
    return _exit_code(program.returncode)


def _print(text: str) -> None:
    try:
        sys.stdout.buffer.write(os.fsencode(text))
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os._exit(128 + signal.SIGPIPE)


def _exit_code(status: int) -> int:
    return status if status >= 0 else 128 - status


def _table(command: Sequence[str], width: int = 0, gap: int = 0, cells: Sequence[tuple[str, int]] = ()) -> int:
    """Mask rows that end in a whole command line, and then cut them to `width`, if there is one.

    `cells` has the heading and width of each place where the caller wanted the command line instead. Each such place,
    and one more before the real command line, holds a number in a column that is `gap` wide.
    """
    code, rows = _masked_output(command)
    if cells:
        rows = [_moved(row, gap, cells) for row in rows]
    _print("".join(f"{row[: width or None]}\n" for row in rows))
    return code


def _moved(row: str, gap: int, cells: Sequence[tuple[str, int]]) -> str:
    """A row with its last column put into the places that were kept for it."""
    places = list(re.finditer(rf"(?<! ) {{{gap * 3 // 4},}}(\d+|-)", row))[: len(cells) + 1]
    if len(places) <= len(cells):
        return row
    is_heading, line = places[-1][1] == "0", row[places[-1].end() + 1 :]
    texts = [(heading if is_heading else line)[: width or None].ljust(width) for heading, width in cells]
    moved, done = "", 0
    for place, text in zip(places, [*texts, ""], strict=True):
        start = max(place.end() - gap, place.start() + 1) if place.start() else 0
        moved, done = moved + row[done:start] + text, place.end()
    return moved.rstrip()


def _top(command: Sequence[str], width: int) -> int:
    """Put masked command lines in the place of the programs' names, which are all that top was asked for."""

    def with_command_lines(rows: Iterable[str]) -> Iterator[str]:
        column = 0
        for row in rows:
            pid = row.lstrip().partition(" ")[0]
            if pid == "PID":
                column = row.find("COMMAND")
            if column <= 0 or not pid.isdigit():
                yield row
            elif int(pid) != os.getpid():
                line = _one_line(mask_words(_words_of(pid))) or f"[{row[column:].strip()}]"
                yield (row[:column] + line)[:width]

    return _stream(command, with_command_lines)


def _pgrep(command: Sequence[str], selectors: list[str], pattern: str | None, flags: set[str], delimiter: str) -> int:
    """Answer as pgrep would if every command line were masked. `pattern` is for whole command lines.

    The real pgrep picks processes by `selectors`. `flags` are the long names of the caller's other options.
    """
    listing = [command[0], "-a", *(flags & {"--lightweight", "--ignore-ancestors"})]
    code, rows = _masked_output([*listing, *selectors])
    found = [row.partition(" ")[::2] for row in rows]
    if code <= 1 and pattern is not None:
        how = [short for name, short in (("--ignore-case", "-i"), ("--exact", "-x")) if name in flags]
        code, hits = _output(["grep", "-anE", *how, "-e", pattern], "".join(f"{line}\n" for _, line in found))
        found = [found[int(hit.partition(":")[0]) - 1] for hit in hits]
    if code > 1:
        return code
    if "--inverse" in flags:
        matched, everything = dict(found), (row.partition(" ")[::2] for row in _masked_output([*listing, "^"])[1])
        found = [(pid, line) for pid, line in everything if pid not in matched]
    found = [(pid, line) for pid, line in found if int(pid) != os.getpid() and _started(pid)]
    if found and flags & {"--newest", "--oldest"}:
        found = [(max if "--newest" in flags else min)(found, key=lambda each: (_started(each[0]), int(each[0])))]
    if "--count" in flags:
        _print(f"{len(found)}\n")
    elif found:
        _print(delimiter.join(_pgrep_entry(pid, line, flags) for pid, line in found) + "\n")
    return 0 if found else 1


def _started(pid: str) -> list[int]:
    """When a process started, as a list that is empty once it has gone."""
    return [int(ticks) for ticks in _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[19:20]]


def _pgrep_entry(pid: str, line: str, flags: set[str]) -> str:
    if "--list-full" in flags:
        return f"{pid} {line}"
    return f"{pid} {_one_line([_read(f'/proc/{pid}/comm').strip()])}" if "--list-name" in flags else pid


def _units(command: Sequence[str]) -> int:
    """Mask systemd's command lines, and all the values that a unit puts in its environment, which is a secret."""

    def masked(rows: Iterable[str]) -> Iterator[str]:
        known, continues = CommandLines(), False
        known.update()
        for row in rows:
            key = re.match(r"[\s#;]*(?:\w*Environment|SetCredential\w*)\s*=", row)
            if key or continues:
                start = key.end() if key else 0
                yield row[:start] + _UNIT_WORD.sub(_name_only, row[start:])
                continues = row.endswith("\\") or (continues and row.lstrip().startswith(("#", ";")))
            else:
                yield known.mask(row)

    return _stream(command, masked)


def _name_only(assignment: re.Match[str]) -> str:
    name = re.match(r"""["']?(\w+=)""", assignment[0])
    return (name[1] if name else "") + MASK


def _journal(command: Sequence[str]) -> int:
    """Mask the command line that the journal keeps with each message, as a field of text or of JSON."""
    return _stream(command, lambda rows: (_JOURNAL_FIELD.sub(lambda at: at[1] + mask(at[2]), row) for row in rows))


def _logins(command: Sequence[str]) -> int:
    """Mask the login in each URL, such as the one that a package was installed from."""
    return _stream(command, lambda rows: map(mask_logins, rows))


_KINDS: dict[str, Callable[..., int]] = {
    "table": _table,
    "top": _top,
    "pgrep": _pgrep,
    "units": _units,
    "journal": _journal,
    "logins": _logins,
}
