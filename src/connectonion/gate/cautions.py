"""What the owner is warned of on adding an entry or giving a role. Unlike `lint.py`, it looks at the whole policy."""

from collections.abc import Iterator

from connectonion.config.pattern import SHELL
from connectonion.config.settings import Entry
from connectonion.core.calls import Call, Caller
from connectonion.core.result import SHELL_TOOL
from connectonion.gate.check import CallChecker
from connectonion.gate.grants import Grant, read_grants
from connectonion.gate.lint import entry_warning
from connectonion.gate.permit import Refusal
from connectonion.gate.policy import Policy
from connectonion.gate.roles import resolve_role
from connectonion.gate.rules import to_rule
from connectonion.trust.store import TrustStore

WRITERS_CAUTION = (
    "runs outside the sandbox while a caller can write files. "
    "If it reads any of them, such as a Makefile or a script's imports, that caller's code runs as you"
)
_GRANT_CAUTION = (
    "a grant still lets one caller make one call that `{0}` denies. Take it back with: co grants revoke {1}"
)


def cautions(policy: Policy, entry: Entry, role: str | None = None) -> list[str]:
    """Warnings about an entry that was just added: where it gives more, or less, than it seems to."""
    rule = to_rule(entry)
    pattern = rule.pattern
    found = [f"`{pattern}` {reason}"] if (reason := entry_warning(rule)) else []
    if not entry.allowed:
        if pattern.is_command and not entry.callers and (roles := policy.roles_with_a_shell(role)):
            found.append(f"`{pattern}` cannot bind what runs inside a real bash, which these have: {', '.join(roles)}")
        return found + [_GRANT_CAUTION.format(pattern, each.id) for each in _grants_against(policy, entry)]
    whitelist, scope = policy.access(Caller("", role or "trusted"))
    if rule.guarded and pattern.is_command:
        found.append(f"`{pattern}` keeps its guard, and covers read-only uses. --sandbox or --any-args lifts that")
    if entry.sandbox and policy.support.problem:
        found.append(f"sandboxed entries are refused, since {policy.support.problem}")
    if rule.is_unconfined and pattern.is_command:
        if any(each.in_place for each in (scope, *policy.writers)):
            found.append(f"`{pattern}` {WRITERS_CAUTION}")
        if named := [word for word in pattern.words[1:] if policy.secrets.covers(word, policy.project)]:
            found.append(f"`{named[0]}` is a secret, and callers get whatever this command prints of it")
    if entry.tty and not entry.sandbox and pattern != SHELL:
        found.append("with a terminal, a pager or an editor that it starts is a shell")
    for other in [*whitelist.for_argv(pattern.words), *whitelist.for_tool(pattern.tool)]:
        binds = pattern.is_command or (pattern != SHELL and other.pattern == pattern)
        if binds and not other.entry.allowed and other.entry.expires_at is None:
            found.append(f"`{other.entry.pattern}` is denied on line {other.entry.line}, and wins where both match")
    return found


def _grants_against(policy: Policy, denial: Entry) -> Iterator[Grant]:
    """The grants for calls that a deny entry would otherwise refuse."""
    known = TrustStore.read(policy.project)
    for grant in read_grants(policy.project):
        checker = CallChecker(Call(grant.tool, dict(grant.args), known.caller(grant.caller)), policy, "approved")
        verdict = checker.line() if grant.tool == SHELL_TOOL else checker.tool()
        if isinstance(verdict, Refusal) and f"switched off by `{denial.pattern}`" in verdict.message:
            yield grant


def role_cautions(policy: Policy, role: str) -> list[str]:
    """Warnings about a role that a caller is being given."""
    found, resolved = policy.scope_warnings(role), resolve_role(policy.settings, role)
    needs_sandbox = resolved and any(entry.allowed and entry.sandbox for entry in resolved.permissions)
    if needs_sandbox and policy.support.problem:
        found.append(f"the role `{role}`: sandboxed entries are refused, since {policy.support.problem}")
    return found
