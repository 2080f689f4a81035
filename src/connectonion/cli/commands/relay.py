"""`co relay`: join clients to hosts that cannot be dialled."""

import argparse
import asyncio
import os
import re
import signal
import ssl
from collections.abc import Coroutine
from contextlib import suppress

import uvloop

from connectonion import address
from connectonion.cli.common import Parser, duration, note
from connectonion.core.errors import UsageError, UserError
from connectonion.core.text import parse_size
from connectonion.core.url import Url
from connectonion.net.listen import listen
from connectonion.protocol.relay import WINDOW
from connectonion.protocol.websocket import MAX_MESSAGE
from connectonion.relay.admission import AllowList
from connectonion.relay.app import Relay
from connectonion.relay.limits import RelayLimits
from connectonion.relay.state import RelayState

DEFAULT_PORT = 8800
_EXAMPLE = """\
co relay --port 8800                      # on a machine that both sides can reach
co host --relay ws://relay.example:8800   # on the host"""


def relay_parser() -> Parser:
    parser = Parser("co relay", "Run a relay. Hosts dial out to it, and it sees only sealed frames.", _EXAMPLE)
    add = parser.add_argument
    add("--port", type=int, default=DEFAULT_PORT, metavar="N", help="default: %(default)s; 0 picks a free one")
    add("--bind", metavar="IP", help="listen on this address only (default: all interfaces)")
    add("--nats", action="append", default=[], metavar="URL", help="act as one with the other relays on this NATS")
    add("--allow", action="append", default=[], metavar="ADDRESS", help="serve only the hosts so listed")
    add("--allow-file", metavar="FILE", help="the same, one address a line; an edit applies without a restart")
    add("--public-url", action="append", default=[], metavar="URL", help="what hosts dial, if not this IP and port")
    add("--origin", action="append", default=[], metavar="ORIGIN", help="let web pages of this origin connect")
    add("--tls-cert", metavar="FILE", help="serve wss:// with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="its key, if that is in a file of its own")
    add("--print-service", action="store_true", help="print a systemd unit that runs this command, and exit")
    limit, default = parser.add_argument_group("limits").add_argument, RelayLimits()
    for flag, kind, metavar, value, meaning in (
        ("--max-message", _size, "SIZE", f"{default.message_bytes >> 20}M", "the largest message"),
        ("--max-buffer", _size, "SIZE", f"{default.buffer_bytes >> 20}M", "held for a reader that is behind"),
        ("--max-total-buffer", _size, "SIZE", f"{default.total_buffer_bytes >> 30}G", "held for all connections"),
        ("--max-hosts", _count, "N", default.hosts, "hosts at this process"),
        ("--max-clients", _count, "N", default.clients, "clients at this process"),
        ("--max-waiting", _count, "N", default.waiting, "sockets yet to announce, or to name a host"),
        ("--handshake-timeout", duration, "TIME", f"{default.handshake_seconds:g}s", "how long those may take"),
    ):
        limit(flag, type=kind, metavar=metavar, default=value, help=f"{meaning} (default: %(default)s)")
    return parser


def run_relay(argv: list[str]) -> int:
    args = relay_parser().parse_args(argv)
    limits = _limits(args)
    allowed = AllowList([address.parse(text) for text in args.allow], args.allow_file, note)
    public_urls = [Url.parse(text) for text in args.public_url]
    tls = _tls_context(args.tls_cert, args.tls_key)
    if args.print_service:
        if any("@" in url for url in args.nats):
            raise UsageError(
                "anyone can read a unit, so it takes no --nats URL with a login. Leave that out, and put "
                "CO_NATS=URL in a file of mode 0600 that the unit names with EnvironmentFile="
            )
        from connectonion.cli.service import RELAY_HARDENING, unit_text

        words = ["relay", *(word for word in argv if word != "--print-service")]
        directory = os.getcwd() if args.allow_file or args.tls_cert else None  # their paths may be relative
        print(unit_text("ConnectOnion relay", words, directory=directory, settings=RELAY_HARDENING), end="")
        return 0

    with listen(args.bind, args.port) as listener:
        url = Url(bool(tls), (args.bind or "0.0.0.0").strip("[]"), listener.getsockname()[1], "")
        relay = Relay(RelayState(limits, allowed, public_urls), args.origin)
        nats_urls = args.nats or os.environ.get("CO_NATS", "").split()
        serving = relay.serve(
            listener, tls=tls, nats_urls=nats_urls, ready=lambda: note(f"relay listening on {url}"), log=note
        )
        uvloop.run(_until_signalled(serving))
    return 0


async def _until_signalled(serving: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(serving)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


def _limits(args: argparse.Namespace) -> RelayLimits:
    # One chunk of output must fit in a message, and a window of them in the buffer.
    out_of_range = f"--max-message must be from 1M to {MAX_MESSAGE >> 21}M"
    if args.max_message > MAX_MESSAGE // 2:
        raise UsageError(out_of_range)
    message = _at_least(1 << 20, args.max_message, out_of_range)
    buffer = _at_least(2 * WINDOW, args.max_buffer, f"--max-buffer must be at least {2 * WINDOW >> 20}M")
    total = _at_least(2 * message, args.max_total_buffer, "--max-total-buffer must be at least twice --max-message")
    return RelayLimits(
        message, buffer, total, args.max_hosts, args.max_clients, args.max_waiting, args.handshake_timeout
    )


def _at_least(least: int, size: int, problem: str) -> int:
    """The size, which must reach `least`. One that falls short only by its decimal unit (1MB for 1M) is raised."""
    if size < least * 1000**2 // 1024**2:
        raise UsageError(problem)
    return max(size, least)


def _tls_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise UsageError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # a service cannot be asked for a passphrase
    except OSError as error:
        cause = "expected a PEM chain and its unencrypted key" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot load --tls-cert {certificate} with the key in {key or certificate}: {cause}") from None
    return context


def _size(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096K or 32M")
    return size


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,8}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
