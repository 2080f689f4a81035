"""The files that a caller's file tools and copies work on."""

from functools import partial

from connectonion.access.inside import InsideView
from connectonion.core.calls import Caller
from connectonion.gate.policy import Policy
from connectonion.gate.refusals import scope_advice
from connectonion.tools.bounds import Bounds
from connectonion.view.pool import Views


async def bounds_for(views: Views, caller: Caller, policy: Policy, *, writes: bool) -> Bounds:
    """The caller's scope, inside its view if it has one. Raises CallError."""
    scope, root = policy.scope(caller), await views.root_for(caller, policy, writes=writes)
    return scope if root.fd is None else InsideView(scope, root, partial(scope_advice, caller))
