"""`co log`: who ran what, refusals included."""

import argparse
import json
import select
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

from connectonion import address
from connectonion.audit.reader import Joiner, LogReader, Record
from connectonion.cli.common import Parser, note
from connectonion.core import store
from connectonion.core.errors import UserError
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import parse_duration, printable

_POLL_MILLISECONDS = 100
_REFUSED = "connection_refused"


def log_parser() -> Parser:
    parser = Parser(
        "co log",
        "Show each call to this project's host, oldest first: who made it, the decision, and how it ended.",
        "co log -n 20 --follow\nco log --caller agent --since 2h --blocked",
    )
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    parser.add_argument("-f", "--follow", action="store_true", help="go on showing calls as they end")
    parser.add_argument("-n", type=_count, metavar="N", dest="last", help="only the last N")
    parser.add_argument("--events", action="store_true", help="also show approvals, changes and refused connections")
    parser.add_argument("--caller", action="append", help="only this name or address; may be repeated")
    parser.add_argument("--since", type=_moment, metavar="TIME", help="only the last 90s, 5m or 2h, or from a date on")
    parser.add_argument("--blocked", action="store_true", help="only refused calls")
    return parser


def run_log(argv: list[str]) -> int:
    options = log_parser().parse_args(argv)
    project, joiner = store.require_project(), Joiner(events=options.events)
    filters = _filters(project, options)

    def matching(*, unfinished: bool) -> Iterator[Record]:
        rows = joiner.rows(reader.read(), unfinished=unfinished)
        return (row for row in rows if all(accepts(row) for accepts in filters))

    with closing(LogReader(project)) as reader:
        if options.last is not None and not filters:
            reader.skip_to_last(options.last)
        rows = matching(unfinished=True)
        shown = _show(rows if options.last is None else deque(rows, options.last), as_json=options.json)
        if reader.damaged_lines:
            note(f"co: skipped {reader.damaged_lines} damaged line(s), as a crash or a full disk leaves")
        while options.follow:
            _pause()
            _show(matching(unfinished=False), as_json=options.json)
    if not shown and not options.json and options.last != 0:
        note("No call matches." if filters else "No calls yet.")
    return 0


def _pause() -> None:
    """Wait a moment for more of the log. Raises BrokenPipeError if the reader of our output has gone."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLHUP)
    if poll.poll(_POLL_MILLISECONDS):
        raise BrokenPipeError


def _filters(project: str, options: argparse.Namespace) -> list[Callable[[Record], bool]]:
    filters: list[Callable[[Record], bool]] = []
    if options.caller:
        from connectonion.trust.store import TrustStore

        # A name stands for whoever had it at the time, and for the key that has it now.
        wanted = {address.parse(who) if who.lower().startswith("0x") else who for who in options.caller}
        with suppress(UserError):
            wanted |= {key for key, record in TrustStore.read(project).callers.items() if record.name in wanted}
        filters.append(lambda row: row["caller"] in wanted or row["name"] in wanted)
    if options.since:
        filters.append(lambda row: row["time"] >= options.since)
    if options.blocked:
        filters.append(lambda row: "blocked" in (row["decision"], row["error_kind"]) or row.get("event") == _REFUSED)
    return filters


def _moment(text: str) -> str:
    """The value of `--since`, spelt as the log spells times. A date is local unless it has a zone."""
    try:
        ago = None if len(text) == 8 and text.isdecimal() else parse_duration(text)  # 20260302 is a date
        moment = datetime.fromisoformat(text) if ago is None else datetime.now(UTC) - timedelta(seconds=ago)
        return moment.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="milliseconds")
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2h, 2026-03-02 or 2026-03-02T09:14") from None


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 20")
    return int(text)


def _show(rows: Iterable[Record], *, as_json: bool) -> int:
    """Print rows, and return how many there were."""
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
        if row["event"] == _REFUSED:
            what += f", from {row['source']}"
    else:
        verdict, what = f"{row['decision']}  {_ending(row)}", _call(row["tool"], row["args"])
    cut = (f"[in {row['in']}] " if row.get("in") else "") + ("[truncated] " if row["truncated"] else "")
    return f"{_local_time(row['time'])}  {who!s:<13}  {verdict:<27}  {cut}{what}"


def _ending(row: Record) -> str:
    if row["decision"] != "allowed":
        return ""
    if row["duration_ms"] is None:
        return "unfinished"
    how = (row["error_kind"] or "ok") if row["exit_code"] is None else f"exit {row['exit_code']}"
    return f"{row['ended_by'] or how!s:<9} {row['duration_ms']!s:>5} ms"


def _call(tool: str, args: Record) -> str:
    if tool == SHELL_TOOL and isinstance(args.get("command"), str):
        others = _arguments({name: value for name, value in args.items() if name != "command"})
        return f"({others}) $ {args['command']}" if others else f"$ {args['command']}"
    return f"{_quoted_name(tool)}({_arguments(args)})"


def _arguments(args: Record) -> str:
    return ", ".join(f"{_quoted_name(name)}={json.dumps(value, ensure_ascii=False)}" for name, value in args.items())


def _quoted_name(name: str) -> str:
    return name if name.isidentifier() else json.dumps(name, ensure_ascii=False)


def _local_time(utc: str) -> str:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(utc).astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return utc
