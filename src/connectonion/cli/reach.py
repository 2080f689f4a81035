"""The options by which every verb that talks to a host is told the way to it."""

from typing import TYPE_CHECKING

from connectonion.client.connection import Connector
from connectonion.client.discovery import Destination
from connectonion.core.errors import UsageError

if TYPE_CHECKING:  # a `co call` without options never loads argparse
    from argparse import Namespace

    from connectonion.cli.common import Parser


class Dialler:
    """Makes a verb's transports, each of which connects for itself."""

    def for_host(self, address: str, args: "Namespace", inside: str | None) -> Connector:
        return Connector(destination_for(address, args.url, args.relay, args.allow_unsealed), inside)

    def for_destination(self, destination: Destination) -> Connector:
        return Connector(destination)


dialler = Dialler()  # a worker puts one here that lends the connections which it keeps


def add_route_options(parser: "Parser") -> None:
    parser.add_argument("--url", metavar="URL", help="reach the host here, such as ws://box:8000")
    parser.add_argument("--relay", metavar="URL", help="reach the host through this relay")
    parser.add_argument("--allow-unsealed", action="store_true", help="talk in clear to a host too old to encrypt")


def add_inside_option(parser: "Parser") -> None:
    parser.add_argument(
        "--in", dest="inside", metavar="NAME", help="for an admin: work in that caller's sandbox and draft"
    )


def add_group_options(parser: "Parser", title: str, *, fold: bool = True) -> None:
    add = parser.add_argument_group(title).add_argument
    add("--parallel", type=int, metavar="N", help="how many hosts run at once; default 64")
    add("--fail-fast", action="store_true", help="start no further host after one has failed")
    if fold:
        add("--fold", action="store_true", help="print identical output once, under the names of its hosts")


def route_words(args: "Namespace") -> list[str]:
    """The route options that were given, as words for another `co` command."""
    words = [f"--{name}={value}" for name in ("url", "relay") if (value := getattr(args, name))]
    return [*words, "--allow-unsealed"] if args.allow_unsealed else words


def destination_for(address: str, url: str | None, relay: str | None, allow_unsealed: bool) -> Destination:
    return Destination(address, urls=[url] if url else [], relay_url=relay, allow_unsealed=allow_unsealed)


def connector_for(address: str, args: "Namespace") -> Connector:
    if (inside := getattr(args, "inside", None)) == "":
        raise UsageError("--in needs a caller's name or address")
    return dialler.for_host(address, args, inside)
