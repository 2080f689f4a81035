"""`co approvals`, `co reject` and `co grants`: list and refuse waiting calls, and take answers back."""

import json
from dataclasses import asdict

from connectonion import address
from connectonion.access.network import host_and_port, is_address, is_local
from connectonion.cli.common import Parser, note, print_listing
from connectonion.core import store
from connectonion.core.calls import exact_call
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate.grants import Grant, read_grants, revoke
from connectonion.state import approval_store


def approvals_parser() -> Parser:
    parser = Parser(
        "co approvals",
        "List the requests that wait for you: calls made with --ask, unlisted calls of the host's model, and hosts "
        "that a sandbox was refused.",
        "co approvals\nco approve 3f9a01bc\nco reject 3f9a01bc",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON array")
    return parser


def run_approvals(argv: list[str]) -> int:
    options = approvals_parser().parse_args(argv)
    requests = approval_store.waiting(store.require_project())
    if options.json:
        print(json.dumps([{key: request[key] for key in request if key != "version"} for request in requests]))
    elif requests:
        print("\n\n".join(map(describe_request, requests)))
        note("\nAnswer with: co approve ID [--always], or co reject ID")
    else:
        note("No request is waiting.")
    return 0


def describe_request(request: approval_store.RequestRecord) -> str:
    who = " ".join(filter(None, (request["name"], request["caller"], f"({request['role']})")))
    through = {"input": ", through the model", "sandbox": ", from its sandbox"}.get(request["via"], "")
    heading = printable(f"{request['id']}  {who}{through}, expires {request['expires'][:19]}Z")
    host = host_and_port(request["args"]["host"])[0] if request["via"] == "sandbox" else ""
    caution = "\n  That is this machine itself, or its cloud's metadata." if is_address(host) and is_local(host) else ""
    return f"{heading}\n{exact_call(request['tool'], request['args'])}{caution}"


def reject_parser() -> Parser:
    parser = Parser("co reject", "Refuse a request from `co approvals`.", "co reject 3f9a01bc")
    parser.add_argument("id", metavar="ID")
    return parser


def run_reject(argv: list[str]) -> int:
    options = reject_parser().parse_args(argv)
    note(f"Rejected {approval_store.answer(store.require_project(), options.id, 'rejected')['id']}.")
    return 0


def grants_parser() -> Parser:
    parser = Parser(
        "co grants",
        'The calls that someone answered "always" to. Entries in host.yaml never override them.',
        "co grants list\nco grants revoke 3fa9c1d2",
    )
    parser.set_defaults(json=False)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    listing = actions.add_parser("list", help="show the grants", example="co grants list --json")
    listing.add_argument("--json", action="store_true", help="print a JSON array")
    revoking = actions.add_parser("revoke", help="take one back, at once", example="co grants revoke 3fa9c1d2")
    revoking.add_argument("id", metavar="ID", help="as `co grants list` shows it")
    return parser


def run_grants(argv: list[str]) -> int:
    options = grants_parser().parse_args(argv)
    project = store.require_project()
    if options.action == "revoke":
        revoke(project, options.id.strip())
        note(f"Revoked {options.id.strip()}.")
    else:
        rows = [asdict(each) if options.json else _row(each) for each in read_grants(project)]
        print_listing(rows, ("id", "caller", "time", "tool", "args"), as_json=options.json, empty="No grants.")
    return 0


def _row(grant: Grant) -> dict[str, str]:
    is_plain_command = grant.tool == SHELL_TOOL and list(grant.args) == ["command"]
    args = grant.args["command"] if is_plain_command else json.dumps(grant.args)
    return {**asdict(grant), "caller": grant.name or address.short(grant.caller), "args": args}
