"""`Agent`. The loop and the model SDKs load at the first prompt, so a host that only serves calls never has them."""

import asyncio
import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from connectonion.agent.chat import Chat, current_chat, user_message
from connectonion.agent.config import AgentConfig, Hook, by_event
from connectonion.core.errors import UsageError
from connectonion.core.store import StrPath
from connectonion.tools.builtin import collect


class Agent(AgentConfig):
    """Tools, and optionally the model that uses them. With no `llm` or `model`, it is `model:` in host.yaml."""

    def __init__(
        self,
        name: str,
        llm: Any = None,
        tools: object = None,
        system_prompt: StrPath | None = None,
        api_key: str | None = None,
        model: str | None = None,
        max_iterations: int = 100,
        log: object = None,
        quiet: bool = False,
        plugins: Iterable[Iterable[Hook] | Hook] | None = None,
        on_events: Iterable[Hook] | None = None,
        co_dir: object = None,
        **upstream_options: object,
    ) -> None:
        ignored = {"log": log or None, "co_dir": co_dir, **upstream_options}
        for option in (option for option, value in ignored.items() if value is not None):
            warnings.warn(f"Agent({option}=...) has no meaning in connectonion-exec, and is ignored", stacklevel=2)
        if llm is not None and not callable(getattr(llm, "complete", None)):
            raise UsageError("llm must have complete(messages, tools=). Pass tools as tools=, and a name as model=")
        if not isinstance(max_iterations, int) or max_iterations < 1:
            raise UsageError(f"max_iterations must be a whole number above 0, and not {max_iterations!r}")
        hooks = by_event([*(plugins or ()), *(on_events or ())])
        own_tools, prompt = collect(_as_iterable(tools), self), _read_prompt(system_prompt)
        super().__init__(name, llm, model, api_key, own_tools, prompt, max_iterations, quiet, hooks)
        self._chat: Chat | None = None
        self._turn_lock = threading.Lock()

    @property
    def current_session(self) -> dict[str, Any] | None:
        """In a hook or a tool, the conversation whose turn it is. Elsewhere, that of `input()`."""
        chat = current_chat.get() or self._chat
        return chat.view if chat else None

    def add_tool(self, tool: object) -> None:
        """Add a function, or the public methods of an object. A host serves the tools that there are at its start."""
        self.tools = collect([tool], self, beside=self.tools)

    def remove_tool(self, tool_name: str) -> bool:
        """Returns whether the agent had it."""
        return self.tools.pop(tool_name, None) is not None

    def list_tools(self) -> list[str]:
        """The names of the agent's tools."""
        return list(self.tools)

    def input(
        self,
        prompt: str,
        max_iterations: int | None = None,
        *,
        images: Sequence[str] | None = None,
        files: Sequence[Mapping[str, str]] | None = None,
    ) -> str:
        """Work on a task here, behind the whitelist of the project that holds the working directory."""
        from connectonion.agent.local import run_to_end

        return run_to_end(self.input_async(prompt, max_iterations, images=images, files=files))

    async def input_async(
        self,
        prompt: str,
        max_iterations: int | None = None,
        *,
        images: Sequence[str] | None = None,
        files: Sequence[Mapping[str, str]] | None = None,
    ) -> str:
        """As `input`."""
        from connectonion.agent.local import local_turn

        message = user_message(prompt, images, files)
        if not self._turn_lock.acquire(blocking=False):
            raise UsageError("this agent is in the middle of an input(). Make an Agent for each conversation.")
        try:
            self._chat = self._chat or Chat(os.urandom(16).hex())
            # A task has a context of its own, so what the turn's hooks bind ends with it.
            return await asyncio.create_task(local_turn(self, self._chat, message, max_iterations))
        finally:
            self._turn_lock.release()

    def reset_conversation(self) -> None:
        """The next `input()` starts afresh."""
        self._chat = None


def _as_iterable(tools: object) -> Iterable[object]:
    """`tools=` may be None, one tool, or several."""
    if isinstance(tools, Iterable) and not isinstance(tools, str | bytes | dict):
        return tools
    return () if tools is None else [tools]


def _read_prompt(prompt: StrPath | None) -> str | None:
    """The text itself, or the name of a file that holds it."""
    if prompt is None or (isinstance(prompt, str) and not os.path.isfile(prompt)):
        return prompt
    try:
        with open(prompt, encoding="utf-8") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read the system prompt: {error}") from None
