"""Show a model's or a caller's tool call to a person, and take the answer. Control characters are escaped."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

from connectonion.core.calls import exact_call
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import printable, printable_lines

T = TypeVar("T")
ReadAnswer = Callable[[], T]  # reads the answer to a question that is already on the screen

Verdict = Literal["once", "session", "always", "rejected"]
_VERDICTS: dict[str, Verdict] = {"y": "once", "s": "session", "a": "always"}
_VERDICTS |= {"yes": "once", "session": "session", "always": "always"}
_PROGRESS_CHARS = 200


def is_attended() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def show_progress(event: Mapping[str, Any]) -> None:
    """Print a turn's tool calls, their failures, and what the model says between them."""
    if event["type"] == "tool_call":
        args = event.get("args")
        command = args.get("command") if isinstance(args, Mapping) and event.get("name") == SHELL_TOOL else None
        say(_brief(f"$ {command}" if command else f"> {event.get('name')} {json.dumps(args, ensure_ascii=False)}"))
    elif event["type"] == "tool_result" and event.get("status") not in ("success", "completed"):
        say(printable_lines("\n".join(f"  {line}" for line in str(event.get("result")).splitlines()[-8:])))
    elif event["type"] == "assistant":
        say(printable_lines(str(event.get("content"))))


def approval_prompt(tool: object, args: object, reason: object, *, lasting: bool = True) -> ReadAnswer[Verdict]:
    """Ask whether a call may run. "Always" is offered only with `lasting`, when a project can store it."""
    say(f"{printable_lines(str(reason))}\nThe model wants to run:\n{exact_call(tool, args)}")
    always = "this call [a]lways, " if lasting else ""
    say(f"Allow it? [y]es, this call for the [s]ession, {always}or [N]o: ", end="")

    def read() -> Verdict:
        verdict = _VERDICTS.get(sys.stdin.readline().strip().lower(), "rejected")
        return "session" if verdict == "always" and not lasting else verdict

    return read


def question_prompt(question: str, options: Sequence[object]) -> ReadAnswer[str]:
    """Ask the model's question. The answer may be an option's number."""
    numbered = {str(number): str(option) for number, option in enumerate(options, 1)}
    say("\n".join([printable_lines(question), *(f"  {n}. {printable(text)}" for n, text in numbered.items())]))
    say("> ", end="")

    def read() -> str:
        answer = sys.stdin.readline().strip()
        return answer if answer in numbered.values() else numbered.get(answer, answer)

    return read


def say(text: str, end: str = "\n") -> None:
    with suppress(OSError):
        print(text, end=end, file=sys.stderr, flush=True)


def _brief(line: str) -> str:
    return printable(line if len(line) <= _PROGRESS_CHARS else f"{line[:_PROGRESS_CHARS]}...")
