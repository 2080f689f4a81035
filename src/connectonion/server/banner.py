"""What a host says when it starts."""

from connectonion.core.text import printable
from connectonion.server.state import HostState
from connectonion.state.running import RunningHost

_WHO_GETS_IN = {
    "open": "anyone who can reach this host gets in",
    "careful": "you, and the callers you add or invite (co trust invite)",
    "strict": "you, and the callers you add by address (co trust add)",
}


def banner(host: HostState, record: RunningHost) -> str:
    policy = host.dispatcher.last_policy
    facts = {
        "address": host.address,
        "url": "  ".join(record.endpoints) or f"{record.url} (this machine only)",
        "relay": record.relay,
        "trust": f"{record.trust}: {_WHO_GETS_IN[record.trust]}",
        "sandbox": record.sandbox,
    }
    warnings = [*policy.warnings, *host.trust.warnings]
    if host.allow_unsealed or policy.settings.allow_unsealed:
        warnings.append("allow_unsealed is on: old clients' calls travel in clear, and can be altered on the way")
    lines = [
        f"{printable(host.name)} is serving {printable(host.project)}",
        *(f"  {name:<8} {value}" for name, value in facts.items() if value),
        *(f"warning: {printable(warning)}" for warning in dict.fromkeys(warnings)),
        "A trusted caller gets the whole whitelist, which by default reads files and drives your logged-in browser.",
        "Try it:",
        f"  co call {host.address} uname -a",
    ]
    return "\n".join(lines)
