"""What the verbs share: argument parsing, listings and durations."""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from connectonion.display import printable
from connectonion.errors import UsageError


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
    """Seconds in `90`, `30s`, `10m`, `1h` or `7d`; an argparse type."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([smhd]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 30s, 10m, 1h or 7d")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
