"""`co mcp`: offer a remote's permitted tools to an MCP client."""

import signal
from importlib.util import find_spec

from connectonion.cli.commands.call import timeout_for
from connectonion.cli.common import Parser, note, timeout
from connectonion.cli.reach import add_route_options, connector_for
from connectonion.core.errors import CLOSED_PIPE, missing_extra
from connectonion.core.text import printable


def mcp_parser() -> Parser:
    parser = Parser(
        "co mcp",
        "Offer the tools that you may run on a host to an MCP client, which starts this command and talks over stdio.",
        "claude mcp add box -- co mcp box\nclaude mcp add box -- co mcp --ask box",
    )
    parser.add_argument("address", metavar="ADDRESS", help="an address, or a name")
    parser.add_argument(
        "--ask", action="store_true", help="let a call that is not listed wait for the owner's approval"
    )
    parser.add_argument("--timeout", type=timeout, metavar="SECONDS", help="for each call; default 60, 0 for none")
    add_route_options(parser)
    return parser


def run_mcp(argv: list[str]) -> int:
    args = mcp_parser().parse_args(argv)
    connector = connector_for(args.address, args)
    if not all(map(find_spec, ("mcp", "pyghostty"))):
        raise missing_extra("mcp", "co mcp")
    # The SDK's read of stdin cannot be interrupted, so Ctrl-C kills this process. The host then ends its calls.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    from concurrent.futures import ThreadPoolExecutor

    from connectonion.client.call import list_tools
    from connectonion.mcp import LISTING_SECONDS
    from connectonion.mcp.sdk import quick_imports

    listing = ThreadPoolExecutor(1).submit(list_tools, connector, LISTING_SECONDS)  # it connects while the SDK loads
    with quick_imports():
        import asyncio

        from connectonion.mcp.bridge import Bridge

    bridge = Bridge(connector, args.address.strip(), listing, timeout=timeout_for(args), ask=args.ask, log=_log)
    status = 0
    try:
        asyncio.run(bridge.serve())
    except* BrokenPipeError:
        status = CLOSED_PIPE
    return status


def _log(message: str) -> None:
    note(f"co mcp: {printable(message)}")
