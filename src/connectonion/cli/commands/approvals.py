"""`co approvals`, `co approve`, `co reject` and `co grants`: answer waiting calls, and take answers back."""

import json
from dataclasses import asdict

from connectonion import address
from connectonion.access.network import host_and_port, is_address, is_local
from connectonion.agent.terminal import exact_call
from connectonion.cli.commands.allow import describe_entry, expiry, read_pattern
from connectonion.cli.common import Parser, duration, note, print_listing, warn
from connectonion.cli.project import current_policy
from connectonion.config.edit import editing
from connectonion.config.settings import Entry
from connectonion.core import store
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UsageError
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate.cautions import WRITERS_CAUTION
from connectonion.gate.check import check
from connectonion.gate.edit import put_entry
from connectonion.gate.grants import Grant, grant, read_grants, revoke
from connectonion.gate.permit import LinePermit, Refusal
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
        print("\n\n".join(map(_describe, requests)))
        note("\nAnswer with: co approve ID [--always], or co reject ID")
    else:
        note("No request is waiting.")
    return 0


def _describe(request: approval_store.RequestRecord) -> str:
    who = " ".join(filter(None, (request["name"], request["caller"], f"({request['role']})")))
    through = {"input": ", through the model", "sandbox": ", from its sandbox"}.get(request["via"], "")
    heading = printable(f"{request['id']}  {who}{through}, expires {request['expires'][:19]}Z")
    host = host_and_port(request["args"]["host"])[0] if request["via"] == "sandbox" else ""
    caution = "\n  That is this machine itself, or its cloud's metadata." if is_address(host) and is_local(host) else ""
    return f"{heading}\n{exact_call(request['tool'], request['args'])}{caution}"


def approve_parser() -> Parser:
    parser = Parser(
        "co approve",
        "Let a request from `co approvals` run, exactly as it was shown.",
        "co approve 3f9a01bc\nco approve 3f9a01bc --always\nco approve 3f9a01bc --pattern 'ruff check *' --ttl 1h",
    )
    parser.add_argument("id", metavar="ID")
    lasting = parser.add_mutually_exclusive_group()
    lasting.add_argument("--always", action="store_true", help="and let that caller make this exact call from now on")
    lasting.add_argument("--pattern", help="and give that caller a sandboxed entry for this pattern")
    parser.add_argument("--ttl", type=duration, help="how long the entry of --pattern lasts: 10m, 1h, 7d")
    return parser


def run_approve(argv: list[str]) -> int:
    options = approve_parser().parse_args(argv)
    if options.ttl and options.pattern is None:
        raise UsageError("--ttl goes with --pattern. See: co approve --help")
    project = store.require_project()
    request = approval_store.to_answer(project, options.id)
    call = Call(request["tool"], request["args"], Caller(request["caller"], request["role"], request["name"]))
    if request["via"] == "sandbox" and options.pattern is None:
        # The grant is written here and not by the host, so that the caller's very next command has it.
        grant_id = grant(project, call, by="the owner, on the host")
        approval_store.answer(project, options.id, "always")
        note(f"Approved {_describe(request)}")
        note(f"That caller's sandbox now reaches it. Take it back with: co grants revoke {grant_id}")
        return 0
    if options.pattern is not None:
        _give_pattern(project, call, options.pattern, options.ttl)
    policy = current_policy(project)
    verdict = check(call, policy, approved=True)
    approval_store.answer(project, options.id, "always" if options.always else "once")
    note(f"Approved {_describe(request)}")
    if options.always:
        note("Take it back with: co grants list, then co grants revoke ID")
    if isinstance(verdict, Refusal):
        warn([f"the host will refuse it all the same: {verdict.message}"])
    elif isinstance(verdict, LinePermit) and "approved" in verdict.entry.split(", "):
        warn([f"this command {WRITERS_CAUTION}"] if any(each.in_place for each in policy.writers) else [])
    return 0


def _give_pattern(project: str, call: Call, typed: str, ttl: float | None) -> None:
    """Give the caller a sandboxed entry. It is written before the answer, so that the waiting call runs under it."""
    pattern = read_pattern(typed)
    if call.tool != SHELL_TOOL or pattern.tool != SHELL_TOOL:
        raise UsageError("--pattern is for commands, such as 'ruff check *', since a tool cannot be sandboxed.")
    entry = Entry(str(pattern), callers=(call.caller.address,), expires_at=expiry(ttl), sandbox=True)
    with editing(project) as edit:
        put_entry(edit, entry)
        verdict = check(call, current_policy(project, edit.settings), approved=True)
        if not isinstance(verdict, LinePermit) or all(entry.pattern not in each.entries for each in verdict.launches):
            raise UsageError(printable(f"`{pattern}` matches no command of this request. Nothing was changed."))
    note(printable(f"allowed: {describe_entry(entry)}"))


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
