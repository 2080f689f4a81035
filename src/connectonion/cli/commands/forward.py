"""`co forward`: reach a host's ports from here, and this machine's from there."""

import asyncio
import threading
import time
from argparse import Namespace
from concurrent.futures import wait
from contextlib import AsyncExitStack, closing, suppress

from connectonion import address
from connectonion.cli.common import Parser
from connectonion.cli.output.sinks import Streams, leave_on_signals
from connectonion.cli.reach import add_inside_option, add_route_options, connector_for
from connectonion.client.call import SLICE_SECONDS, Transport
from connectonion.client.forward import forward_for
from connectonion.client.forward_spec import Spec, parse_spec
from connectonion.client.tunnel import in_background
from connectonion.core.errors import UsageError
from connectonion.core.tuning import keep_chunks_on_the_heap, raise_descriptor_limit
from connectonion.state import remotes

_CLOSING_SECONDS = 3


def forward_parser() -> Parser:
    parser = Parser(
        "co forward",
        "Forward ports, as ssh does, until it is ended. It listens on loopback alone, and reconnects by itself.\n"
        "To listen on any free port, give 0 as the first PORT.\n\n"
        "Exits with 126 (a port is not permitted), 1 (a port is in use), or 255 (not reached, or access has ended).",
        "co forward box 5173\nco forward box -L 15432:db.internal:5432 -R 7000:localhost:3000 -D 1080\n"
        "co forward --in agent box 5173",
        usage="co forward [options] ADDRESS [PORT...]",
    )
    add = parser.add_argument
    add("host", metavar="ADDRESS", help="an address, or a name")
    add("ports", metavar="PORT", nargs="*", help="localhost:PORT here is localhost:PORT there")
    add("-L", action="append", default=[], metavar="PORT:HOST:PORT", help="listen here, and connect from the host")
    add("-R", action="append", default=[], metavar="PORT:HOST:PORT", help="listen on the host, and connect from here")
    add("-D", action="append", default=[], metavar="PORT", help="be a SOCKS proxy here, which connects from the host")
    add_inside_option(parser)
    add_route_options(parser)
    return parser


def run_forward(argv: list[str]) -> int:
    args = forward_parser().parse_intermixed_args(argv)
    specs = specs_in(args)
    raise_descriptor_limit()
    keep_chunks_on_the_heap()
    leave_on_signals()
    with closing(connector_for(args.host, args)) as connector:
        forward_ports(connector, specs, args.host, Streams())
    return 0


def specs_in(args: Namespace) -> list[Spec]:
    typed = {"": args.ports, "-L": args.L, "-R": args.R, "-D": args.D}
    specs = [parse_spec(option, text) for option, texts in typed.items() for text in texts]
    if not specs or remotes.is_group(args.host):
        raise UsageError("name one host and a port, as in: co forward box 5173")
    return specs


def forward_ports(transport: Transport, specs: list[Spec], host: str, streams: Streams) -> None:
    """Forward until interrupted, or raise why a forward was refused or lost. All I/O goes through `streams`."""
    has_closed = threading.Event()

    async def forward() -> None:
        try:
            await _forward(transport, specs, address.short(host) if address.is_address(host) else host, streams)
        finally:
            has_closed.set()

    running = in_background(forward())
    try:
        while not wait([running], SLICE_SECONDS).done:
            pass
        running.result()
    finally:
        running.cancel()
        has_closed.wait(_CLOSING_SECONDS)  # so that data on its way arrives, and the host logs no lost link


async def _forward(transport: Transport, specs: list[Spec], name: str, streams: Streams) -> None:
    said = ("", 0.0)

    def report(line: str) -> None:
        nonlocal said
        if line != said[0] or time.monotonic() - said[1] > 1:  # each forward reports the same lost link
            said = line, time.monotonic()
            with suppress(OSError):
                streams.note(f"co: {line}")

    forwards = [forward_for(transport, spec, report) for spec in specs]
    async with AsyncExitStack() as cleanup:
        for forward in forwards:
            cleanup.push_async_callback(forward.close)
        ports = await asyncio.gather(*(forward.start() for forward in forwards), return_exceptions=True)
        lines = []
        for spec, port in zip(specs, ports, strict=True):
            if isinstance(port, BaseException):
                raise port
            lines.append(f"{spec.describe(port, name)}\n")
        streams.write(1, "".join(lines).encode())
        await asyncio.gather(*(forward.wait() for forward in forwards))
