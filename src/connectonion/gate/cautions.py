"""What the owner is warned of on adding an entry or giving a role. Unlike `lint.py`, it looks at the whole policy."""

from connectonion.config.pattern import SHELL
from connectonion.config.settings import Entry
from connectonion.core.calls import Caller
from connectonion.gate.lint import entry_warning
from connectonion.gate.policy import Policy
from connectonion.gate.roles import resolve_role
from connectonion.gate.rules import to_rule

WRITERS_CAUTION = (
    "runs outside the sandbox while a caller can write files. "
    "If it reads any of them, such as a Makefile or a script's imports, that caller's code runs as you"
)


def cautions(policy: Policy, entry: Entry, role: str | None = None) -> list[str]:
    """Warnings about an entry that was just added: where it gives more, or less, than it seems to."""
    rule = to_rule(entry)
    pattern = rule.pattern
    found = [f"`{pattern}` {reason}"] if (reason := entry_warning(rule)) else []
    if not entry.allowed:
        if pattern.is_command and not entry.callers and (roles := policy.roles_with_a_shell(role)):
            found.append(f"`{pattern}` cannot bind what runs inside a real bash, which these have: {', '.join(roles)}")
        return found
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


def role_cautions(policy: Policy, role: str) -> list[str]:
    """Warnings about a role that a caller is being given."""
    found, resolved = policy.scope_warnings(role), resolve_role(policy.settings, role)
    needs_sandbox = resolved and any(entry.allowed and entry.sandbox for entry in resolved.permissions)
    if needs_sandbox and policy.support.problem:
        found.append(f"the role `{role}`: sandboxed entries are refused, since {policy.support.problem}")
    return found
