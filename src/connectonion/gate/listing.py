"""What a caller is told about its own access, for `co tools` and for a model."""

import platform
from typing import Any

from connectonion.core.calls import Caller
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import utc_time
from connectonion.gate.policy import Policy


def describe_access(policy: Policy, caller: Caller) -> dict[str, Any]:
    """What a caller is told about itself, as JSON."""
    scope, shell, ports = policy.scope(caller), policy.shell(caller), policy.ports(caller)
    sandboxed_shell = bool(shell and shell.entry.allowed and shell.entry.sandbox)
    if sandboxed_shell:
        scope = scope.for_sandbox()
    write = tuple(root for root in scope.write if not scope.why_unwritable(root))
    patterns = dict.fromkeys(policy.patterns(caller))
    return {
        "patterns": [each for each in patterns if f"{each} *" not in patterns],  # `id *` covers `id`
        "role": caller.role,
        "expires": caller.expires and utc_time(caller.expires),
        "scope": {"read": scope.read, "write": write, "network": scope.network is True or scope.hosts or False},
        "draft": scope.draft,
        "forward": ports.forward,
        "listen": ports.listen,
        "no_history": policy.secrets.why_no_history() if sandboxed_shell else None,
        "sandboxed_shell": sandboxed_shell,
        "effects": _effects(policy, caller),
        "project": policy.project,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }


def _effects(policy: Policy, caller: Caller) -> str:
    """How far the effects of this caller's commands can reach: `none`, its `scope`, or `any`where."""
    scope, shell = policy.scope(caller), policy.shell(caller)
    rules = [*policy.commands(caller), *([shell] if shell and shell.entry.allowed else [])]
    # Shipped entries only look, but for the browser, which a role lacks, and the test runners outside a sandbox.
    acting = [("co", "browser"), *([] if caller.has_named_role else [("co",)])]
    acting += [] if scope.is_guest else [("pytest",), ("npm", "test")]
    is_granted = any(grant.tool == SHELL_TOOL for grant in policy.granted(caller))
    if (
        is_granted
        or scope.network
        or scope.credentials
        or any(rule.is_unconfined or rule.pattern.words[:2] in acting for rule in rules)
    ):
        return "any"
    return "scope" if scope.write else "none"
