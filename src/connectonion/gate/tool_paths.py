"""Check the path that a file tool is given, so that a refusal comes from the gate and names its fix."""

from connectonion.access.paths import within
from connectonion.access.scope import LONGEST_PATH, real_paths
from connectonion.core.calls import Call
from connectonion.gate import refusals
from connectonion.gate.guards.shipped import SHIPPED_TOOLS
from connectonion.gate.permit import Refusal
from connectonion.gate.policy import Policy
from connectonion.gate.rules import WRITING_TOOLS

_LISTING_TOOLS = ("list_files", "glob")


def path_refusal(call: Call, policy: Policy) -> Refusal | None:
    """The refusal for a path outside the scope, or None.

    The file tools check again, on the file that they really open.
    """
    scope, advisor = policy.scope(call.caller), refusals.Advisor(call.caller, policy)
    name, typed = call.tool, call.args.get("path")
    writes = name in WRITING_TOOLS
    if name in policy.own_tools or not (writes or (name in SHIPPED_TOOLS and scope.read is not None)):
        return None
    if writes and not scope.write:
        return advisor.out_of_scope(f"The tool `{name}` needs a `write` scope, and this caller has none", "write")
    if not isinstance(typed, str) or "\0" in typed or len(typed) > LONGEST_PATH:
        return None
    why_not = scope.why_unwritable if writes else scope.why_unlisted if name in _LISTING_TOOLS else scope.why_unreadable
    for found in real_paths([typed], policy.project).values():
        is_in_place = writes and not typed.startswith("~") and any(within(found.path, r) for r in scope.in_place)
        if policy.works_in_sandbox(call.caller) and not is_in_place:
            return None  # only its sandbox can tell what is at the path
        if why := why_not(found.path):
            reason = f"{refusals.shown([typed])} {why}"
            if writes and any(within(found.path, root) for root in scope.write):
                return refusals.blocked(f"{reason}.")
            return advisor.out_of_scope(reason, "write" if writes else "read")
    return None
