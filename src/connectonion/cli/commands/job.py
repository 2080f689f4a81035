"""`co job`: list, attach to, kill and remove the jobs that `co call --detach` and `--job` start."""

import argparse
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from connectonion import address
from connectonion.cli.common import Parser, note, print_listing
from connectonion.cli.output.sinks import Streams, leave_on_signals, quit_when_stdout_closes, show_call
from connectonion.cli.reach import add_route_options, connector_for, route_words
from connectonion.cli.stdin import with_stdin
from connectonion.client import jobs
from connectonion.client.call import events_of
from connectonion.client.connection import Connector
from connectonion.core.errors import UsageError, UserError
from connectonion.core.result import exit_status
from connectonion.core.text import printable
from connectonion.protocol.messages import Request
from connectonion.state import remotes


@cache
def job_parser() -> Parser:
    parser = Parser(
        "co job",
        "See, follow and end the jobs that `co call --detach` and `co call --job NAME` start.",
        "co job list box\nco job attach box migrate-42\nco job kill box migrate-42",
    )
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, about in (
        ("list", "Show your jobs, running and finished. An admin sees everyone's."),
        ("attach", "Show all of a job's output so far, then the rest as it comes, and exit with its code."),
        ("kill", "End a job's processes, and any that it left in the background."),
        ("remove", "Delete a finished job with its output, which frees its name."),
    ):
        example = f"co job {name} box" if name == "list" else f"co job {name} box migrate-42"
        action = actions.add_parser(name, help=about, description=about, example=example)
        hosts = "an address, a name, @GROUP or a,b,c" if name == "list" else "an address, or a name"
        action.add_argument("address", metavar="ADDRESS", help=hosts)
        if name != "list":
            action.add_argument("id", metavar="ID", help="the job's name, or what --detach printed")
            action.add_argument("--caller", metavar="ADDRESS", help="for an admin: whose job, if several have the name")
        if name in ("list", "attach"):
            action.add_argument("--json", action="store_true", help="print JSON")
        add_route_options(action)
    return parser


def run_job(argv: list[str]) -> int:
    args = job_parser().parse_args(argv)
    if args.action == "list":
        return _list_jobs(args)
    if remotes.is_group(args.address):
        raise UsageError(f"`co job {args.action}` is for one host. `co job list GROUP` shows which host has the job.")
    connector = connector_for(args.address, args)
    caller = args.caller and address.parse(args.caller)
    if args.action == "attach":
        if os.isatty(0) and not args.json and (code := _attach_if_terminal(connector, args, caller)) is not None:
            return code
        with _advice_on_detaching(args.address, args.id, args, caller), quit_when_stdout_closes():
            call = jobs.JobCall(connector, args.id, caller=caller)
            return exit_status(show_call(call, None, Streams(), as_json=args.json))
    result = jobs.action_call(connector, args.action, args.id, caller).wait()
    if not result.ok:
        raise UserError(printable(str(result.error)), exit_status(result))
    return 0


def _list_jobs(args: argparse.Namespace) -> int:
    """One host's jobs, or a group's in one table. A host that cannot be asked hides no other's."""
    from connectonion.cli.commands.call_group import group_connectors
    from connectonion.client.group import PARALLEL, results_by_name

    is_group = remotes.is_group(args.address)
    connectors = group_connectors(args.address, args) if is_group else {"": connector_for(args.address, args)}
    calls = {jobs.list_call(connector): host for host, connector in connectors.items()}
    rows, status, has_others = [], 0, False
    for host, result in results_by_name(calls, events_of(calls, PARALLEL)).items():
        try:
            found = jobs.rows_in(result)
        except UserError as error:
            if not is_group:
                raise
            note(printable(f"{host}: {error}"))
            status = max(status, error.exit_code)
            continue
        rows += [{**row, "host": host} for row in found] if is_group else found
        has_others |= any(row["caller"] != connectors[host].destination.keys["address"] for row in found)
    columns = [*["host"] * is_group, "id", "state", "exit_code", "started", *["caller"] * has_others, "command"]
    empty = "No jobs on the hosts that answered." if status else "No jobs. Start one with: co call --detach"
    print_listing(rows, columns, as_json=args.json, empty=empty)
    return status


def call_as_job(host: str, request: Request, args: argparse.Namespace) -> int:
    """`co call --detach` and `co call --job NAME`, on one host or on a group."""
    name = jobs.new_name() if args.job is None else jobs.checked_name(args.job)
    is_group = remotes.is_group(host)
    own_stdin = with_stdin(request, args, Streams(), for_group=is_group)
    with own_stdin as (request, stdin), _advice_on_detaching(host, name, args):
        call_for = partial(jobs.start_call, request=request, name=name, attach=not args.detach, stdin=stdin)
        if is_group:
            from connectonion.cli.commands.call_group import show_group

            return show_group(host, call_for, args)
        with quit_when_stdout_closes():
            return exit_status(show_call(call_for(connector_for(host, args)), args.out, Streams(), as_json=args.json))


def _attach_if_terminal(connector: Connector, args: argparse.Namespace, caller: str | None) -> int | None:
    """Join this terminal to the job's, and return the exit code. None if the job has no terminal."""
    from connectonion.cli.terminal import attach_terminal, hold_resizes

    hold_resizes()
    question = jobs.JobCall(connector, args.id, caller=caller, offset=None)
    if not (answer := question.wait()).ok:
        raise UserError(printable(str(answer.error)), exit_status(answer))
    if question.terminal_seconds is None:
        return None
    leave_on_signals()
    return attach_terminal(connector, args.id, caller, _job_words(args.address, args.id, args, caller))


def _job_words(host: str, job_id: str, args: argparse.Namespace, caller: str | None) -> list[str]:
    """What follows `co job attach` to name this job again."""
    options = route_words(args) + ([f"--caller={caller}"] if caller else [])
    return [*options, "HOST" if remotes.is_group(host) else host, job_id]


@contextmanager
def _advice_on_detaching(host: str, job_id: str, args: argparse.Namespace, caller: str | None = None) -> Iterator[None]:
    """Say how to come back, when Ctrl-C leaves a job running."""
    try:
        yield
    except KeyboardInterrupt:
        where = printable(shlex.join(_job_words(host, job_id, args, caller)))
        note("\nco: detached. The job runs on, if it had started and needs no more stdin.")
        note(f"  co job attach {where}\n  co job kill {where}")
        raise
