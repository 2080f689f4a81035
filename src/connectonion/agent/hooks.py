"""Hooks around a turn and its tools. Each takes the agent; a plugin is a list of them. None fires for a direct call."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from connectonion.core.errors import UsageError

Handler = Callable[[Any], object]


class Hook(NamedTuple):
    event: str
    handlers: tuple[Handler, ...]


def _event(name: str, when: str) -> Callable[..., Hook]:
    def hook(*handlers: Handler) -> Hook:
        return Hook(name, handlers)

    hook.__name__, hook.__doc__ = name, f"Call `handler(agent)` {when}. It may be async."
    return hook


after_user_input = _event("after_user_input", "when a turn starts")
before_each_tool = _event("before_each_tool", "before each tool call, which it refuses by raising")
after_each_tool = _event("after_each_tool", "after each tool call, whether or not it succeeded")
on_complete = _event("on_complete", "when a turn has its answer")


def by_event(hooks: Iterable[object]) -> dict[str, list[Handler]]:
    table: dict[str, list[Handler]] = {}
    for entry in hooks:
        for hook in entry if isinstance(entry, list | tuple) and not isinstance(entry, Hook) else [entry]:
            if not isinstance(hook, Hook):
                raise UsageError(f"{hook!r} is not a hook. Wrap it in its event, as in: on_complete(my_function)")
            table.setdefault(hook.event, []).extend(hook.handlers)
    return table
