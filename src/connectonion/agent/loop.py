"""`Agent`."""

from collections.abc import Iterable

from connectonion.tools.registry import collect


class Agent:
    def __init__(self, name: str, tools: Iterable[object] | None = None) -> None:
        self.name = name
        self.tools = collect(tools or (), self)
