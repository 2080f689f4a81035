"""`co approve`: let a waiting call run. It asks the gate, which the verbs in approvals.py need not load."""

from connectonion.cli.commands.allow import describe_entry, expiry, read_pattern
from connectonion.cli.commands.approvals import describe_request
from connectonion.cli.common import Parser, duration, note, warn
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
from connectonion.gate.grants import grant
from connectonion.gate.permit import LinePermit, Refusal
from connectonion.state import approval_store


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
        note(f"Approved {describe_request(request)}")
        note(f"That caller's sandbox now reaches it. Take it back with: co grants revoke {grant_id}")
        return 0
    if options.pattern is not None:
        _give_pattern(project, call, options.pattern, options.ttl)
    policy = current_policy(project)
    verdict = check(call, policy, approved=True)
    approval_store.answer(project, options.id, "always" if options.always else "once")
    note(f"Approved {describe_request(request)}")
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
