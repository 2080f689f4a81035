"""What the verbs share: argument parsing, listings and durations."""

import argparse
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from connectonion.core.errors import UsageError
from connectonion.core.text import parse_duration, printable


class _Layout(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=100)  # asking for the terminal's width would import shutil on every run


class Parser(argparse.ArgumentParser):
    """Shows an example in `--help`, and reports a mistake in one line."""

    def __init__(self, prog: str, description: str = "", example: str = "", **options: Any) -> None:
        epilog = "example:\n" + "".join(f"  {line}\n" for line in example.splitlines())
        super().__init__(
            prog, description=description, epilog=epilog, formatter_class=_Layout, allow_abbrev=False, **options
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")


def note(message: str) -> None:
    print(message, file=sys.stderr)


def print_listing(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], *, as_json: bool, empty: str) -> None:
    """A JSON array of the whole rows, or a table of some columns, safe to show whoever wrote the values."""
    if as_json:
        print(json.dumps(rows))
    elif not rows:
        note(empty)
    else:
        table = [[name.upper() for name in columns], *([_cell(row.get(name)) for name in columns] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return "-" if value in (None, "") else printable(str(value))


def duration(text: str) -> float:
    """A time above zero, in seconds; an argparse type."""
    if seconds := parse_duration(text):
        return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90, 30s, 10m, 1h or 7d")


def timeout(text: str) -> float:
    """As `duration`, where 0 means no limit."""
    return 0.0 if parse_duration(text) == 0 else duration(text)


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        note(printable(f"warning: {warning.removesuffix('.')}."))
