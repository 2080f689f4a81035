"""`co approvals`: the calls that wait for the owner, each shown whole."""

import json

from connectonion import store
from connectonion.agent.terminal import exact_call
from connectonion.cli.common import Parser, note
from connectonion.display import printable
from connectonion.server.approvals import tray


def parser() -> Parser:
    parser = Parser(
        "co approvals",
        "List the requests that wait for you: calls made with --ask, and unlisted calls of the host's model.",
        "co approvals\nco approve 3f9a01bc\nco reject 3f9a01bc",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON array")
    return parser


def main(argv: list[str]) -> int:
    args = parser().parse_args(argv)
    requests = tray.waiting(store.require_project())
    if args.json:
        print(json.dumps([{key: request[key] for key in request if key != "version"} for request in requests]))
    elif requests:
        print("\n\n".join(map(describe, requests)))
        note("\nAnswer with: co approve ID [--always], or co reject ID")
    else:
        note("No request is waiting.")
    return 0


def describe(request: tray.Request) -> str:
    who = " ".join(filter(None, (request["name"], request["caller"], f"({request['role']})")))
    through = ", through the model" if request["via"] == "input" else ""
    heading = printable(f"{request['id']}  {who}{through}, expires {request['expires'][:19]}Z")
    return f"{heading}\n{exact_call(request['tool'], request['args'])}"
