"""The one question that every call is asked. The answer is the thing that runs, or a refusal."""

import os
from collections.abc import Mapping

from connectonion.core.calls import Call
from connectonion.gate import refusals
from connectonion.gate.judge import CommandChecker
from connectonion.gate.permit import LinePermit, Refusal, ToolPermit
from connectonion.gate.policy import Policy
from connectonion.gate.walk import Walk
from connectonion.shell.builtins import change_dir
from connectonion.shell.parse import check_text, parse
from connectonion.shell.tree import Command, Line, Step, TooBig, Unsupported

# Upstream's tool also takes `timeout`. Here the call's own deadline does that job.
_BASH_ARGUMENTS = frozenset({"command", "cwd", "description", "timeout"})
_WHOLE_LINE = Line((Step(";", (Command(("bash",)),)),))


def check(call: Call, policy: Policy, *, approved: bool = False) -> ToolPermit | LinePermit | Refusal:
    """With `approved`, whatever a human may approve runs as an owner's entry would. The rest is still refused."""
    grant = policy.grant_for(call)
    approval = f"grant {grant.id}" if grant else "approved" if approved else None
    rules = [rule for rule in policy.rules.for_tool(call.tool) if rule.covers(call)]
    for rule in rules:
        if not rule.entry.allowed and not grant:
            return refusals.denied("Every command" if call.tool == "bash" else f"The tool `{call.tool}`", rule)
    entry = next((rule.entry.pattern for rule in rules if rule.entry.allowed and rule.is_for(call.caller)), None)
    if call.tool == "bash":
        try:
            return _check_line(CommandChecker(call, policy, approval, granted=grant is not None), shell_entry=entry)
        except Unsupported as syntax:
            return refusals.unsupported(str(syntax))
        except TooBig as limit:
            return refusals.over_limit(str(limit))
    if entry := entry or approval:
        return ToolPermit(call, entry, policy.secrets, policy.scope(call.caller))
    return refusals.unlisted_tool(call.tool, refusals.NOT_BOUGHT if rules else "matches no entry")


def _check_line(judge: CommandChecker, shell_entry: str | None) -> LinePermit | Refusal:
    call, policy = judge.call, judge.policy
    if wrong := _wrong_arguments(call.args):
        return refusals.failed(f"wrong arguments for bash(command, cwd=None, description=None): {wrong}")
    command, limits = call.args["command"], policy.settings.limits
    for text in (command, call.args.get("cwd") or ""):
        if len(text) > limits.command_bytes or len(text.encode(errors="replace")) > limits.command_bytes:
            raise TooBig(f"the command line is longer than {limits.command_bytes} bytes (limits: command_bytes)")
        check_text(text)
    cwd = _starting_folder(judge, unbound=shell_entry is not None)
    if isinstance(cwd, Refusal):
        return cwd
    if shell_entry:
        sandboxed = any(rule.entry.sandbox and rule.covers(call) for rule in policy.rules.for_tool(call.tool))
        return LinePermit(call, shell_entry, _WHOLE_LINE, cwd, policy.secrets, judge, True, sandboxed)
    line = parse(command, limits.subcommands)
    entries = Walk(judge).line(line, cwd)
    return entries if isinstance(entries, Refusal) else LinePermit(call, entries, line, cwd, policy.secrets, judge)


def _wrong_arguments(args: Mapping[str, object]) -> str | None:
    if unknown := args.keys() - _BASH_ARGUMENTS:
        return f"there is no argument {min(unknown)[:80]!r}"
    if not isinstance(args.get("command"), str):
        return "`command` must be a string" if "command" in args else "`command` is missing"
    return None if isinstance(args.get("cwd"), str | None) else "`cwd` must be a string"


def _starting_folder(judge: CommandChecker, *, unbound: bool) -> str | Refusal:
    """The `cwd` argument acts as a leading `cd`."""
    project, home = judge.policy.project, judge.policy.environment.home
    folder = judge.call.args.get("cwd")
    if not folder:
        return project
    path = home + folder[1:] if folder.partition(os.sep)[0] == "~" else folder
    if not unbound and isinstance(verdict := judge.argv(("cd", path), project), Refusal):
        return verdict
    try:
        return change_dir(["--", path], project, home)
    except OSError as error:
        return refusals.failed(f"cannot start in cwd {folder[:300]!r}: {error.strerror}")
