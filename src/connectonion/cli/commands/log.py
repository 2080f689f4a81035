"""`co log`: who ran what, refusals included."""

import argparse
import json
import sys
import time
from collections import deque
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import datetime

from connectonion import address
from connectonion.audit.reader import Joiner, LogReader, Record
from connectonion.cli.common import Parser, note
from connectonion.core.calls import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.state import store

_POLL_SECONDS = 0.1


def log_parser() -> Parser:
    parser = Parser(
        "co log",
        "Show each call to this project's host, oldest first: who made it, the decision, and how it ended.",
        "co log -n 20 --follow\nco log --json | jq 'select(.decision == \"blocked\")'",
    )
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    parser.add_argument("-f", "--follow", action="store_true", help="go on showing calls as they end")
    parser.add_argument("-n", type=_count, metavar="N", dest="last", help="only the last N")
    parser.add_argument("--events", action="store_true", help="also show onboarding, approvals and gaps in the log")
    return parser


def run_log(argv: list[str]) -> int:
    options = log_parser().parse_args(argv)
    joiner = Joiner(events=options.events)
    with closing(LogReader(store.require_project())) as reader:
        if options.last is not None:
            reader.skip_to_last(options.last)
        rows = joiner.rows(reader.read(), unfinished=True)
        shown = _show(rows if options.last is None else deque(rows, options.last), as_json=options.json)
        if reader.damaged_lines:
            note(f"co: skipped {reader.damaged_lines} damaged line(s), as a crash or a full disk leaves")
        while options.follow:
            time.sleep(_POLL_SECONDS)
            _show(joiner.rows(reader.read(), unfinished=False), as_json=options.json)
    if not shown and not options.json and options.last != 0:
        note("No calls yet.")
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 20")
    return int(text)


def _show(rows: Iterable[Record], *, as_json: bool) -> int:
    count = 0
    for row in rows:
        print(json.dumps(row) if as_json else printable(_line(row)))
        count += 1
    sys.stdout.flush()
    return count


def _line(row: Record) -> str:
    """A row of the table. The caller's own text comes last, so that it cannot pass for another column."""
    who = row["name"] or (address.short(row["caller"]) if row["caller"] else "-")
    if "event" in row:
        verdict, what = "event", f"{row['event']} {_arguments(row['args'])}".rstrip()
    else:
        verdict, what = f"{row['decision']}  {_ending(row)}", _call(row["tool"], row["args"])
    cut = "[truncated] " if row["truncated"] else ""
    return f"{_local(row['time'])}  {who!s:<13}  {verdict:<27}  {cut}{what}"


def _ending(row: Record) -> str:
    if row["decision"] != "allowed":
        return ""
    if row["duration_ms"] is None:
        return "unfinished"
    how = (row["error_kind"] or "ok") if row["exit_code"] is None else f"exit {row['exit_code']}"
    return f"{how!s:<9} {row['duration_ms']!s:>5} ms"


def _call(tool: str, args: Record) -> str:
    if tool == SHELL_TOOL and isinstance(args.get("command"), str):
        others = _arguments({name: value for name, value in args.items() if name != "command"})
        return f"({others}) $ {args['command']}" if others else f"$ {args['command']}"
    return f"{_word(tool)}({_arguments(args)})"


def _arguments(args: Record) -> str:
    return ", ".join(f"{_word(name)}={json.dumps(value, ensure_ascii=False)}" for name, value in args.items())


def _word(name: str) -> str:
    return name if name.isidentifier() else json.dumps(name, ensure_ascii=False)


def _local(utc: str) -> str:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(utc).astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return utc
