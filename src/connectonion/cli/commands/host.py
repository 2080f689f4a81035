"""`co init`, `co host` and `co status`: make a project, serve it, and see whether it runs."""

import os
import sys
from functools import partial

from connectonion import address
from connectonion.cli.common import Parser, note
from connectonion.cli.project import current_policy
from connectonion.config.load import init_project, load_settings
from connectonion.core import store
from connectonion.core.about import render_status
from connectonion.core.errors import UsageError, UserError
from connectonion.core.text import printable
from connectonion.dispatch.status import project_status
from connectonion.state import remotes
from connectonion.state.gitignore import keep_out_of_git


def host_parser() -> Parser:
    parser = Parser(
        "co host",
        "Serve this project; does `co init` first if there is none. Options override .co/host.yaml.",
        "co host --port 8000\nco host --relay wss://relay.example.com --relay-only",
    )
    parser.add_argument("--name", help="what callers who join will call it; default: the folder's name")
    parser.add_argument("--port", type=int, metavar="N", help="default 8000; 0 picks a free one")
    parser.add_argument("--bind", metavar="IP", help="default: every interface, or loopback when trust is open")
    parser.add_argument("--relay", metavar="URL", help="dial out to this relay")
    parser.add_argument("--relay-only", action="store_true", help="listen on loopback, and give out no direct route")
    parser.add_argument("--trust", metavar="LEVEL", help="open, careful (the default) or strict")
    parser.add_argument("--allow-unsealed", action="store_true", help="let in old clients that cannot encrypt")
    parser.add_argument("--print-service", action="store_true", help="print a systemd unit for this command, and exit")
    parser.add_argument("--allow-sudo", action="store_true", help="with that: no hardening, so that sudo can work")
    return parser


def run_host(argv: list[str]) -> int:
    from connectonion.server.options import HostOptions, project_for

    args = host_parser().parse_args(argv)
    project = project_for(None)
    if args.name is not None:
        remotes.parse_name(args.name)
    options = HostOptions(args.port, args.bind, args.trust, args.relay, args.relay_only, args.allow_unsealed)
    if args.print_service:
        from connectonion.cli.service import host_unit

        print(host_unit(project, options, argv, allow_sudo=args.allow_sudo), end="")
        return 0
    if args.allow_sudo:
        raise UsageError("--allow-sudo goes with --print-service. Outside systemd, a whitelisted sudo just works")
    # Imported here, so that `co init` and `co status` do not load the server.
    from connectonion.agent import Agent
    from connectonion.server.lifecycle import serve

    serve(Agent(args.name or load_settings(project).name or os.path.basename(project) or "host"), project, options)
    return 0


def init_parser() -> Parser:
    parser = Parser("co init", "Make .co/ here: a key and a commented host.yaml. Never overwrites.", "co init\nco host")
    parser.add_argument("folder", nargs="?", default=".", help="the project's folder (default: this one)")
    return parser


def run_init(argv: list[str]) -> int:
    folder = os.path.realpath(init_parser().parse_args(argv).folder)
    co_dir = os.path.join(folder, ".co")
    if not os.path.isdir(folder):
        raise UserError(f"{printable(folder)} is not a folder. Make it first.")
    made = init_project(folder)
    keep_out_of_git(folder)
    keys = address.load_or_create(co_dir)
    path = printable(os.path.join(co_dir, "host.yaml"))
    note(f"Made {path}. Serve it with: co host" if made else f"Kept {path} as it is.")
    print(keys["address"])
    return 0


def status_parser() -> Parser:
    parser = Parser(
        "co status",
        "Show this project's address, its trust level and whether its host runs; outside a project, your address.",
        "co status --json",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def run_status(argv: list[str]) -> int:
    args = status_parser().parse_args(argv)
    project = store.find_project()
    if project:
        status = project_status(project, partial(current_policy, project), note)
    else:
        status = {"address": remotes.keys_for()["address"]}
    sys.stdout.write(render_status(status, as_json=args.json))
    return 0
