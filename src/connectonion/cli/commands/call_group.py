"""`co call @GROUP`: one call on every host of a group."""

import argparse
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import takewhile

from connectonion.cli import reach
from connectonion.cli.output.group_console import Console
from connectonion.cli.output.group_views import FoldedView, JsonView, LineView, View
from connectonion.cli.output.sinks import Streams, quit_when_stdout_closes
from connectonion.cli.stdin import with_stdin
from connectonion.client.call import CallHandle, Transport, events_of
from connectonion.client.connection import Connector
from connectonion.client.group import checked_parallel, connectors_for
from connectonion.core.errors import UsageError
from connectonion.core.result import ExecResult, exit_status
from connectonion.core.tuning import raise_descriptor_limit
from connectonion.protocol.messages import Request


def call_group(
    group: str, request: Request, args: argparse.Namespace, stdin: bytes | None = None, lines: type[View] = LineView
) -> int:
    """Make one call on every host."""
    with with_stdin(request, args, Streams(), for_group=True) as (request, own_stdin):
        stdin_for_all = stdin if own_stdin is None else own_stdin
        return show_group(group, partial(CallHandle, request=request, stdin=stdin_for_all, streamed=True), args, lines)


def show_group(
    group: str, call_for: Callable[[Transport], CallHandle], args: argparse.Namespace, lines: type[View] = LineView
) -> int:
    """Run each host's call, and return the highest exit code, so 0 only if every one succeeded.

    `lines` shows the output, unless an option asks for another view.
    """
    if args.fold and (args.json or args.out is not None):
        raise UsageError("--fold is a way to print the output, so it cannot go with --json or --out")
    parallel = checked_parallel(args.parallel)
    connectors = group_connectors(group, args)
    console = Console(list(connectors))
    view_class = FoldedView if args.fold else JsonView if args.json else lines
    view = view_class(console, {name: each.destination.address for name, each in connectors.items()}, args.out)
    names = {call_for(connector): name for name, connector in connectors.items()}
    status = 0
    events = events_of(takewhile(lambda _: not (args.fail_fast and status), names), parallel)
    # One descriptor is kept for the exit: glibc opens a library to end a thread, and aborts if it cannot.
    with open(os.devnull), console, closing(view), quit_when_stdout_closes(), closing(events):
        for call, event in events:
            name = names[call]
            if isinstance(event, ExecResult):
                connectors[name].close()
                status = max(status, exit_status(event) or int(not event.ok))
                view.finish(name, event, was_sent=call.channel.was_sent)
                console.count(name, event)
            else:
                view.write(name, event)
        console.skip_the_rest()
    return status


def group_connectors(group: str, args: argparse.Namespace) -> dict[str, Connector]:
    """A transport for each host, by the route options, and enough descriptors for them all."""
    if args.url:
        raise UsageError("--url is one host's. Save each host's own with: co remote add NAME ADDRESS --url URL")
    raise_descriptor_limit()
    return connectors_for(
        group, keys=None, relay_url=args.relay, allow_unsealed=args.allow_unsealed, make=reach.dialler.for_destination
    )
