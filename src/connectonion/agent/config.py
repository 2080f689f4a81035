"""What an agent is made of: its model, tools, prompt and hooks. `Agent` adds the ways to run it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from connectonion.core.errors import UsageError
from connectonion.tools.tool import Tool

HookFunction = Callable[[Any], object]


@dataclass(eq=False, repr=False)  # a repr would show the key
class AgentConfig:
    """The part of an `Agent` that a turn reads."""

    name: str
    llm: Any  # an object with `complete(messages, tools=)`, which comes before `model`
    model: str | None
    api_key: str | None
    tools: dict[str, Tool]
    system_prompt: str | None
    max_iterations: int
    quiet: bool
    hooks: dict[str, list[HookFunction]]  # by event

    @property
    def model_name(self) -> str | None:
        return self.model if self.llm is None else str(getattr(self.llm, "model", None) or type(self.llm).__name__)


class Hook(NamedTuple):
    """The handlers for one event of a turn. A plugin is a list of hooks. No hook fires for a direct call."""

    event: str
    handlers: tuple[HookFunction, ...]


def _event(name: str, when: str) -> Callable[..., Hook]:
    def hook(*handlers: HookFunction) -> Hook:
        return Hook(name, handlers)

    hook.__name__, hook.__doc__ = name, f"Call `handler(agent)` {when}. It may be async."
    return hook


after_user_input = _event("after_user_input", "when a turn starts")
before_each_tool = _event("before_each_tool", "before each tool call, which it refuses by raising")
after_each_tool = _event("after_each_tool", "after each tool call, whether or not it succeeded")
on_complete = _event("on_complete", "when a turn has its answer")


def by_event(hooks: Iterable[object]) -> dict[str, list[HookFunction]]:
    """Sort the handlers of some hooks and plugins by their event."""
    table: dict[str, list[HookFunction]] = {}
    for entry in hooks:
        for hook in entry if isinstance(entry, list | tuple) and not isinstance(entry, Hook) else [entry]:
            if not isinstance(hook, Hook):
                raise UsageError(f"{hook!r} is not a hook. Wrap it in its event, as in: on_complete(my_function)")
            table.setdefault(hook.event, []).extend(hook.handlers)
    return table
