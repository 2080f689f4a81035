"""`co browser`. Its grammar is the gate's too, so argparse only describes it, for completion."""

import json
import os
import sys

from connectonion.browser import client, protocol
from connectonion.browser_grammar.parser import BrowserCommand, parse, show_help
from connectonion.browser_grammar.verbs import ALIASES, VERBS
from connectonion.core.command import CommandResult

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from connectonion.cli.common import Parser


def browser_parser() -> "Parser":
    from connectonion.cli.common import Parser

    described = Parser("co browser", "Drive one Chromium that a daemon keeps alive.", "co browser go_to example.com")
    described.add_argument("--headless", action="store_true", help="open no window")
    described.add_argument("-t", "--tab", help="the tab to use, instead of main")
    described.add_argument("--who", help="the name to claim the tab under")
    described.add_argument("--json", action="store_true", help="print the result as JSON")
    described.add_argument("--timeout", metavar="SECONDS", help="how long to wait")
    described.add_argument("verb", choices=sorted({name.split()[0] for name in (*VERBS, *ALIASES)}))
    described.add_argument("args", nargs="*")
    return described


def run_browser(argv: list[str]) -> int:
    command = parse(argv)
    if command.verb.name == "help":
        print(show_help(command))
        return 0
    request: dict[str, Any] = {
        "cwd": os.getcwd(),
        "who": os.environ.get("CO_WHO", "").strip(),
        "display": protocol.display(),
        "at_terminal": os.isatty(0),
    }
    if command.wants_stdin:
        stdin = sys.stdin.buffer.read(protocol.MAX_STDIN_BYTES + 1) if sys.stdin else b""
        command = parse(argv, protocol.check_stdin(stdin))
    if command.verb.name == "do":
        reply = _run_task(command, request)
    else:
        daemon = client.DaemonClient(command, request)
        reply = daemon.end_daemon() if client.ends_daemon(command) else daemon.send()
    if command.verb.name == "wait_for_manual_login" and reply.code == 0:
        prompt = json.loads(reply.stdout)["message"] if command.json else reply.stdout.decode().strip()
        reply = client.announce(command, client.wait_for_enter(prompt, command.timeout))
    sys.stdout.buffer.write(reply.stdout)
    sys.stdout.flush()
    sys.stderr.buffer.write(reply.stderr)
    return reply.code


def _run_task(command: BrowserCommand, request: "dict[str, Any]") -> CommandResult:
    import asyncio

    from connectonion.agent.browser_task import configured_runner
    from connectonion.browser import remote

    return asyncio.run(remote.run(command, request, None, configured_runner()))
