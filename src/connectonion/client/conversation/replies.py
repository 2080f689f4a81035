"""What `input()` gives back, and the frames that answer the host's requests."""

from collections.abc import Mapping
from dataclasses import dataclass

from connectonion.core.errors import UsageError
from connectonion.protocol.frames import Frame

_SCOPES = ("once", "session", "always")


@dataclass(frozen=True)
class Response:
    """With `done` false, `text` is a question, and the next `input()` answers it."""

    text: str
    done: bool


def approval_frame(request: Frame, verdict: object) -> Frame:
    """Only True approves, so that a callback which returns "no" does not."""
    fields = verdict if isinstance(verdict, Mapping) else {"approved": verdict}
    approved, scope = fields.get("approved") is True, fields.get("scope", "once")
    if scope not in _SCOPES:
        raise UsageError(f"an approval's scope is one of {', '.join(_SCOPES)}, and not {scope!r}")
    frame: Frame = {"type": "APPROVAL_RESPONSE", "request_id": request.get("id"), "approved": approved, "scope": scope}
    if not approved:
        frame |= {"mode": fields.get("mode") or "reject_soft", "feedback": fields.get("feedback") or ""}
    return frame


def answer_frame(request: Frame, answer: object) -> Frame:
    text = ", ".join(map(str, answer)) if isinstance(answer, list | tuple) else "" if answer is None else str(answer)
    return {"type": "ASK_USER_RESPONSE", "request_id": request.get("id"), "answer": text}


def question_of(request: Frame) -> str:
    return str(request.get("question") or request.get("text") or "")
