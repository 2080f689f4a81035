"""`co check`: ask the gate, and run nothing."""

import argparse
import json

from connectonion import address, store
from connectonion.calls import Call, Caller
from connectonion.cli.common import Parser, note
from connectonion.cli.entries import caller_reference
from connectonion.display import printable
from connectonion.errors import BLOCKED, UsageError, UserError
from connectonion.gate.decision import decide
from connectonion.gate.policy import Gate
from connectonion.shell.quote import join
from connectonion.trust import ledger


def parser() -> Parser:
    parser = Parser(
        "co check",
        "Say whether this project's whitelist would allow a command, and by which entry. Exits 0 or 126.\n"
        "One word is a whole command line; several are exactly those arguments.",
        "co check 'git log | head'\nco check --for alice kubectl get pods\nco check --tool read path=README.md",
    )
    parser.add_argument("--for", dest="caller", metavar="CALLER", help="ask as this name or address (default: you)")
    parser.add_argument("--tool", metavar="NAME", help="check a tool; its arguments follow as key=value")
    parser.add_argument("--json", action="store_true", help="print the decision as a JSON object")
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="options go before it")
    return parser


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    words = options.command[options.command[:1] == ["--"] :]
    if not words and not options.tool:
        raise UsageError("give a command to check. See: co check --help")
    args = _tool_arguments(words) if options.tool else {"command": words[0] if len(words) == 1 else join(words)}
    project = store.require_project()
    policy = Gate(project).policy()
    for warning in policy.warnings:
        note(f"warning: {warning}")
    decision = decide(Call(options.tool or "bash", args, _caller(project, options.caller)), policy)
    if options.json:
        print(json.dumps(decision._asdict()))
    else:
        print(decision.reason or printable(f"allowed by {decision.entry or 'default: the line runs nothing'}"))
    return 0 if decision.allowed else BLOCKED


def _tool_arguments(words: list[str]) -> dict[str, str]:
    for word in words:
        if "=" not in word:
            raise UsageError(f"{word[:80]!r} is not key=value, which is how --tool takes arguments")
    return dict(word.split("=", 1) for word in words)


def _caller(project: str, typed: str | None) -> Caller:
    """Only the whitelist is asked: whether this caller would be let in at all is trust's question."""
    known = ledger.read(project)
    if typed is None:
        keys = address.load(store.user_dir())
        own = keys["address"] if keys else ""
        return Caller(own, "owner", known.callers[own].name if own in known.callers else None)
    reference = caller_reference(typed)
    found = reference if address.is_address(reference) else known.named(reference)
    if found is None:
        return Caller("", name=reference)
    member = known.callers.get(found)
    if member and member.role == "blocked":
        raise UserError(f"{printable(reference)} is blocked, and may run nothing. See: co trust list", BLOCKED)
    return Caller(found, "paid" if member and member.role == "paid" else "trusted", member.name if member else None)
