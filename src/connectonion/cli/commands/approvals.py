"""`co approvals`, `co approve`, `co reject` and `co grants`: answer waiting calls, and take answers back."""

import json
from dataclasses import asdict

from connectonion import address
from connectonion.agent.terminal import exact_call
from connectonion.cli.common import Parser, note, print_listing
from connectonion.core.calls import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate.grants import Grant, read_grants, revoke
from connectonion.state import approval_store, store


def approvals_parser() -> Parser:
    parser = Parser(
        "co approvals",
        "List the requests that wait for you: calls made with --ask, and unlisted calls of the host's model.",
        "co approvals\nco approve 3f9a01bc\nco reject 3f9a01bc",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON array")
    return parser


def run_approvals(argv: list[str]) -> int:
    args = approvals_parser().parse_args(argv)
    requests = approval_store.waiting(store.require_project())
    if args.json:
        print(json.dumps([{key: request[key] for key in request if key != "version"} for request in requests]))
    elif requests:
        print("\n\n".join(map(describe, requests)))
        note("\nAnswer with: co approve ID [--always], or co reject ID")
    else:
        note("No request is waiting.")
    return 0


def describe(request: approval_store.Request) -> str:
    who = " ".join(filter(None, (request["name"], request["caller"], f"({request['role']})")))
    through = ", through the model" if request["via"] == "input" else ""
    heading = printable(f"{request['id']}  {who}{through}, expires {request['expires'][:19]}Z")
    return f"{heading}\n{exact_call(request['tool'], request['args'])}"


def approve_parser() -> Parser:
    parser = Parser(
        "co approve",
        "Let a request from `co approvals` run, exactly as it was shown.",
        "co approve 3f9a01bc\nco approve 3f9a01bc --always",
    )
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--always", action="store_true", help="and let that caller make this exact call from now on")
    return parser


def run_approve(argv: list[str]) -> int:
    args = approve_parser().parse_args(argv)
    request = approval_store.answer(store.require_project(), args.id, "always" if args.always else "once")
    note(
        f"Approved {describe(request)}" + "\nTake it back with: co grants list, then co grants revoke ID" * args.always
    )
    return 0


def reject_parser() -> Parser:
    parser = Parser("co reject", "Refuse a request from `co approvals`.", "co reject 3f9a01bc")
    parser.add_argument("id", metavar="ID")
    return parser


def run_reject(argv: list[str]) -> int:
    args = reject_parser().parse_args(argv)
    note(f"Rejected {approval_store.answer(store.require_project(), args.id, 'rejected')['id']}.")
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
        rows = [asdict(grant) if options.json else _row(grant) for grant in read_grants(project)]
        print_listing(rows, ("id", "caller", "time", "tool", "args"), as_json=options.json, empty="No grants.")
    return 0


def _row(grant: Grant) -> dict[str, str]:
    args = (
        grant.args["command"]
        if grant.tool == SHELL_TOOL and list(grant.args) == ["command"]
        else json.dumps(grant.args)
    )
    return {**asdict(grant), "caller": grant.name or address.short(grant.caller), "args": args}
