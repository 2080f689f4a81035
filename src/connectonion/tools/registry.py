"""Turn functions, and the public methods of objects, into tools."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from connectonion.core.errors import UsageError
from connectonion.tools import schema


class Tool:
    def __init__(self, function: Callable[..., Any], name: str | None = None, agent: object = None) -> None:
        self.function = function
        self.name: str = name or function.__name__
        self.description = inspect.getdoc(function) or ""
        self.is_async = inspect.iscoroutinefunction(function)
        parameters = inspect.signature(function).parameters
        self._positional = [p for p in parameters.values() if p.kind is p.POSITIONAL_ONLY]
        # As upstream has it, a parameter called `agent` is the host's to fill, and never the caller's.
        self._supplied = {"agent": agent} if "agent" in parameters else {}
        self.parameters = schema.parameters_schema(function, [p for p in parameters.values() if p.name != "agent"])

    def problem_with(self, args: Mapping[str, object]) -> str | None:
        problem = schema.problem_with(args, self.parameters)
        return problem and f"TypeError: {problem}. Expected: {schema.usage(self.name, self.parameters)}"

    def takes_text(self, argument: str, text: object) -> bool:
        """Whether `argument=text` on a command line means the text itself, even if it looks like JSON."""
        wanted = self.parameters["properties"].get(argument, {})
        return isinstance(text, str) and schema.describe(wanted) != "any" and schema.fits(text, wanted)

    def __call__(self, args: Mapping[str, object]) -> Any:
        keywords = {**args, **self._supplied}
        return self.function(*[keywords.pop(p.name, p.default) for p in self._positional], **keywords)

    def listing(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


def collect(sources: Iterable[object], agent: object = None) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for source in sources:
        for name, function in _functions_of(source).items():
            if name in tools:
                raise UsageError(f"two tools are named {name!r}. Rename one.")
            tools[name] = Tool(function, name, agent)
    return tools


def _functions_of(source: object) -> dict[str, Callable[..., Any]]:
    if inspect.isclass(source):
        raise UsageError(f"{source.__name__} is a class. Pass an object of it as the tool: {source.__name__}()")
    if callable(source) and hasattr(source, "__name__"):
        return {source.__name__: source}
    # Looked up without running them, since a property is not a tool.
    names = [name for name, member in inspect.getmembers_static(source) if _is_method(member) and name[0] != "_"]
    if not names or isinstance(source, str | bytes | list | tuple | dict):
        raise UsageError(f"{source!r} is not a tool: pass a named function, or an object with public methods")
    return {name: getattr(source, name) for name in names}


def _is_method(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)


def render(value: object) -> bytes:
    """Text and bytes as they are; anything else as JSON."""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_json)
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def _as_json(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, set | frozenset):
        return list(value)
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
