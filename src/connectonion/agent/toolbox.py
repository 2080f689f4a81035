"""The tools that a model is offered, and how its calls run through the dispatcher."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

from connectonion.agent.chat import RESULT_CHARS, split_images
from connectonion.core.calls import Call, Caller
from connectonion.core.output import HeldOutput
from connectonion.core.result import SHELL_TOOL, Outcome
from connectonion.core.text import shortened
from connectonion.dispatch.execute import Approve, Dispatcher
from connectonion.gate.listing import describe_access
from connectonion.protocol.frames import IMAGE, STDERR, STDOUT
from connectonion.tools.shell_description import describe_shell

_TOOL_SECONDS = 600  # a model sets no deadline, and `tail -f` must not hold its turn for a day


class ToolResult(NamedTuple):
    """What the model is shown of one call."""

    text: str
    failed: bool = False
    images: tuple[str, ...] = ()


class Toolbox(Protocol):
    """The tools of one turn."""

    def offered(self) -> list[dict[str, Any]]:
        """Each tool's `name`, `description` and `parameters`."""

    async def run(self, name: str, args: Mapping[str, Any], call_id: str) -> ToolResult: ...


class GatedTools:
    """A `Toolbox` whose calls pass the dispatcher. It has the host's tools, or just those in `only`.

    `caller` is asked at each call, since a role can change during a turn.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        caller: Callable[[], Caller],
        approve: Approve,
        only: Collection[str] | None = None,
    ) -> None:
        self._dispatcher, self._caller, self._approve, self._only = dispatcher, caller, approve, only

    def offered(self) -> list[dict[str, Any]]:
        policy, caller = self._dispatcher.refresh(), self._caller()
        listings = [
            tool.listing()
            for name, tool in self._dispatcher.tools.items()
            if (self._only is None or name in self._only) and (caller.may_approve or policy.permits_tool(name, caller))
        ]
        for listing in listings:
            if listing["name"] == SHELL_TOOL:
                unlisted = "Any other needs the user's approval." if caller.may_approve else "Any other is refused."
                listing["description"] = describe_shell(describe_access(policy, caller), unlisted)
        return listings

    async def run(self, name: str, args: Mapping[str, Any], call_id: str) -> ToolResult:
        if self._only is not None and name not in self._only:
            return ToolResult(f"unknown tool {name[:80]!r} (available: {list(self._only)})", failed=True)
        limits, caller = self._dispatcher.last_policy.settings.limits, self._caller()
        output = HeldOutput(limits.output_bytes)
        outcome = await self._dispatcher.execute(
            Call(name, args, caller, call_id, "input"),
            output,
            timeout=min(limits.call_seconds, _TOOL_SECONDS + limits.approval_seconds),
            approve=self._approve if caller.may_approve else None,
        )
        return _result(output, outcome)


def _result(output: HeldOutput, outcome: Outcome) -> ToolResult:
    """A call's output as one text, followed by its error if it failed."""
    text, images = output.text(STDOUT, IMAGE, STDERR), list[str]()
    if output.text(IMAGE):
        text, images = split_images(text)
    if outcome.error_kind and outcome.exit_code is not None:
        # The error is `exit code N: ` and the end of stderr, which need not be shown twice.
        stderr_start = output.text(STDERR).strip().removesuffix((outcome.error or "").partition(": ")[2])
        text = "\n".join(filter(None, (output.text(STDOUT), stderr_start, outcome.error)))
    elif outcome.error_kind:
        text = "\n".join(filter(None, (text, outcome.error)))
    return ToolResult(shortened(text, RESULT_CHARS) or "(no output)", bool(outcome.error_kind), tuple(images))
