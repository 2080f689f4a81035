"""`co check`: ask the whitelist about a call, without running anything."""

import argparse
import json
import time
from dataclasses import replace
from typing import Any

from connectonion import address
from connectonion.cli.common import Parser, warn
from connectonion.cli.project import caller_reference, check_role, current_policy
from connectonion.cli.words import command_line, tool_arguments
from connectonion.core import store
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import BLOCKED, UsageError, UserError
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate.check import check
from connectonion.gate.permit import LinePermit, Refusal, ToolPermit
from connectonion.state import running
from connectonion.trust.store import TrustStore
from connectonion.view.probe import begin_probe


def check_parser() -> Parser:
    parser = Parser(
        "co check",
        "Say whether this project's whitelist would allow a command, and by which entry. Exits 0 or 126.\n"
        "One word is a whole command line; several are exactly those arguments.",
        "co check 'git log | head'\nco check --for alice kubectl get pods\nco check --role operator ss -ltn\n"
        "co check --tool read path=README.md",
    )
    parser.add_argument("--for", dest="caller", metavar="CALLER", help="ask as this name or address (default: you)")
    parser.add_argument("--role", metavar="ROLE", help="ask as a caller with this role")
    parser.add_argument("--tool", metavar="NAME", help="check a tool; its arguments follow as key=value")
    parser.add_argument("--json", action="store_true", help="print the decision as a JSON object")
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="options go before it")
    return parser


def run_check(argv: list[str]) -> int:
    options = check_parser().parse_args(argv)
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words and not options.tool:
        raise UsageError("give a command to check. See: co check --help")
    args = _arguments_for(options.tool, words) if options.tool else {"command": command_line(words)}
    project = store.require_project()
    if not running.serving(project):
        begin_probe(project)
    policy = current_policy(project)
    check_role(policy.settings, options.role)
    warn(policy.warnings)
    verdict = check(
        Call(options.tool or SHELL_TOOL, args, _caller_to_check(project, options.caller, options.role)), policy
    )
    decision: dict[str, Any]
    if isinstance(verdict, Refusal):
        decision = {"allowed": False, "entry": None, "reason": verdict.message, "error_kind": verdict.kind}
        said = verdict.message
    else:
        decision = {"allowed": True, "entry": verdict.entry, "reason": None, "error_kind": None}
        where = ", in the sandbox" if verdict_name(verdict) == "sandboxed" else ""
        said = printable(f"allowed by {verdict.entry or 'default: the line runs nothing'}{where}")
    print(json.dumps(decision) if options.json else said)
    return 0 if decision["allowed"] else BLOCKED


def _arguments_for(tool: str, words: list[str]) -> dict[str, object]:
    """What `co call --tool` would bring to the gate. Only a running host knows which of its own tools take text."""
    from connectonion.tools.builtin import BUILT_IN

    values, typed = tool_arguments(words)
    return BUILT_IN[tool].with_text(values, typed) if tool in BUILT_IN else values


def _caller_to_check(project: str, typed: str | None, role: str | None) -> Caller:
    """The caller that `co check` asks as. Only a block or an expiry is checked, and not whether trust lets it in."""
    known = TrustStore.read(project)
    if typed is None:
        keys = None if role else address.load(store.user_dir())
        own = keys["address"] if keys else ""
        return Caller(own, role or "owner", known.name_of(own))
    reference = caller_reference(typed)
    found = reference if address.is_address(reference) else known.named(reference)
    caller = known.caller(found) if found else Caller("", name=reference)
    if caller.role == "blocked" or (caller.expires and caller.expires <= time.time()):
        state = "is blocked" if caller.role == "blocked" else "has expired"
        raise UserError(f"{printable(reference)} {state}, and may run nothing. See: co trust list", BLOCKED)
    return replace(caller, role=role or caller.role)


def verdict_name(verdict: ToolPermit | LinePermit | Refusal) -> str:
    """`refused`, `sandboxed` or `allowed`."""
    if isinstance(verdict, Refusal):
        return "refused"
    launches = verdict.launches if isinstance(verdict, LinePermit) else ()
    confinements = {launch.confinement for launch in launches if launch.kind == "program"}
    return "sandboxed" if confinements == {"sandbox"} else "allowed"
