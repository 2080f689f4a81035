"""The gate's answer as plain data, for those who only ask and run nothing."""

from typing import NamedTuple

from connectonion.core.calls import Call
from connectonion.gate.check import check
from connectonion.gate.policy import Policy
from connectonion.gate.verdict import Refusal


class Decision(NamedTuple):
    allowed: bool
    entry: str | None  # what matched
    reason: str | None  # the refusal, as the caller would get it
    error_kind: str | None


def decide(call: Call, policy: Policy) -> Decision:
    verdict = check(call, policy)
    if isinstance(verdict, Refusal):
        return Decision(False, None, verdict.message, verdict.kind)
    return Decision(True, verdict.entry, None, None)
