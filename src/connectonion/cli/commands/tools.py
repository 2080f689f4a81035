"""`co tools`: what this caller may run on a host."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from connectonion.cli.common import Parser
from connectonion.cli.reach import add_route_options, connector_for
from connectonion.client.call import list_tools
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.tools.tool import usage


@cache
def tools_parser() -> Parser:
    parser = Parser("co tools", "List what you may run on a host, with each tool's arguments.", "co tools box")
    parser.add_argument("address", metavar="ADDRESS", help="an address, or a name")
    parser.add_argument(
        "--json", action="store_true", help="print the tools' JSON Schemas, the patterns, and your role"
    )
    add_route_options(parser)
    return parser


def run_tools(argv: list[str]) -> int:
    args = tools_parser().parse_args(argv)
    listing = list_tools(connector_for(args.address, args))
    if args.json:
        print(json.dumps(listing))
        return 0
    try:
        lines = [printable(line) for line in (*_about(listing), *_entries(listing))]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError("the host's list of tools is malformed") from None
    print("\n".join(lines))
    return 0


def _entries(listing: dict[str, Any]) -> Iterator[str]:
    yield "Tools:" if listing["tools"] else "You may run nothing on this host."
    for tool in listing["tools"]:
        yield f"  {usage(tool['name'], tool['parameters'])}"
        if summary := tool["description"].partition("\n")[0]:
            yield f"      {summary}"
    if listing["patterns"]:
        yield "Commands:"
        yield from (f"  {pattern}" for pattern in listing["patterns"])


def _about(listing: dict[str, Any]) -> Iterator[str]:
    """The caller's role, expiry and scope."""
    scope = listing["scope"]
    yield f"Role: {listing.get('role')}" + (f", until {listing['expires']}" if listing.get("expires") else "")
    for label, value, unbounded in (
        ("Reads", scope.get("read"), "anything but secrets"),
        ("Writes", scope.get("write"), "nothing"),
        ("Network, in the sandbox", scope.get("network"), "the host's"),
    ):
        if isinstance(value, list):
            yield f"{label}: {', '.join(map(str, value)) or 'nothing'}"
        elif value is not False:
            yield f"{label}: {unbounded}"
    for label, key in (("Forwards to", "forward"), ("Listens on", "listen")):
        if ports := listing.get(key):
            yield f"{label}: {', '.join(map(str, ports))}"
    if listing.get("sandboxed_shell"):
        yield "Shell: a real bash, in a sandbox"
    if listing.get("draft"):
        yield "Draft: you work on your own copy of the project, until its owner applies it"
    if why := listing.get("no_history"):
        yield f"Note: {why}"
