"""`co host`: serve this project's built-in tools, with no Python file."""

import os

from connectonion.agent import Agent
from connectonion.cli.common import Parser
from connectonion.cli.host_service import host_unit
from connectonion.config.load import load_settings
from connectonion.server.lifecycle import serve
from connectonion.server.options import HostOptions, project_for


def parser() -> Parser:
    parser = Parser(
        "co host",
        "Serve this project; does `co init` first if there is none. Options override .co/host.yaml.",
        "co host --port 8000\nco host --relay wss://relay.example.com --relay-only",
    )
    parser.add_argument("--port", type=int, metavar="N", help="default 8000; 0 picks a free one")
    parser.add_argument("--bind", metavar="IP", help="default: every interface, or loopback when trust is open")
    parser.add_argument("--relay", metavar="URL", help="dial out to this relay")
    parser.add_argument("--relay-only", action="store_true", help="listen on loopback, and give out no direct route")
    parser.add_argument("--trust", metavar="LEVEL", help="open, careful (the default) or strict")
    parser.add_argument("--allow-unsealed", action="store_true", help="let in old clients that cannot encrypt")
    parser.add_argument("--print-service", action="store_true", help="print a systemd unit for this command, and exit")
    return parser


def main(argv: list[str]) -> int:
    args = parser().parse_args(argv)
    project = project_for(None)
    options = HostOptions(args.port, args.bind, args.trust, args.relay, args.relay_only, args.allow_unsealed)
    if args.print_service:
        print(host_unit(project, options, argv), end="")
        return 0
    serve(Agent(load_settings(project).name or os.path.basename(project) or "host"), project, options)
    return 0
