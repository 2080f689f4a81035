"""A Python function as a tool: its JSON Schema, and the check of a call's arguments against it."""

import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from connectonion.core.errors import UsageError, UserError

Schema = dict[str, Any]

_SCALARS = (bool, int, float, str)
_JSON_TYPES: dict[object, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    types.NoneType: "null",
}


class PlainParameter:
    """A parameter whose type is a JSON type or a union of them, and so needs no pydantic."""

    make_default = definitions = None

    def __init__(self, parameter: inspect.Parameter) -> None:
        schemas = [
            {"type": "array", "items": {"type": "string"}} if option == list[str] else {"type": _JSON_TYPES[option]}
            for option in _options(parameter)
        ]
        self.schema: Schema = {"anyOf": schemas} if len(schemas) > 1 else schemas[0]
        self.required = parameter.default is parameter.empty

    def convert(self, value: object) -> object:
        if not _admits(self.schema, value):
            raise ValueError
        return value


def _options(parameter: inspect.Parameter) -> tuple[object, ...]:
    """The members of the parameter's union, or its one type."""
    annotation = parameter.annotation
    return typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)


def _own_parameter(parameter: inspect.Parameter, function: Callable[..., object]) -> object:
    """A parameter of an owner's tool. pydantic is imported only for one whose type or default needs it."""
    options, default = _options(parameter), parameter.default
    has_plain_default = default is parameter.empty or type(default) in options or type(default) in _SCALARS
    if has_plain_default and all(option in (*_SCALARS, types.NoneType) for option in options):
        return PlainParameter(parameter)
    from connectonion.tools.conversion import TypedParameter

    return TypedParameter(parameter, function)


class Tool:
    """A function that callers may run.

    The host fills one parameter, if the function has it: `scope` for a built-in tool, and `agent` for an owner's.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, *, agent: object = None, is_built_in: bool = False
    ) -> None:
        self.function, self.name, self.is_built_in, self._agent = function, name, is_built_in, agent
        self.description = inspect.getdoc(function) or ""
        self.is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        declared = inspect.signature(function).parameters.values()
        self._declared = {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._takes_any_name = any(p.kind is p.VAR_KEYWORD for p in declared)
        self._filled = "scope" if is_built_in else "agent"
        self.takes_files = is_built_in and self._filled in self._declared
        from_caller = [p for p in self._declared.values() if p.name != self._filled]
        self._parameters: dict[str, Any] = {
            p.name: PlainParameter(p) if is_built_in else _own_parameter(p, function) for p in from_caller
        }
        self.parameters = self._schema()

    def listing(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def with_text(self, args: dict[str, object], as_typed: Mapping[str, object]) -> dict[str, object]:
        """Arguments from a command line, with the typed text in place of a JSON value where a parameter takes text."""
        return args | {name: text for name, text in as_typed.items() if self._takes_text(name, text)}

    def _takes_text(self, argument: str, text: object) -> bool:
        schema = self.parameters["properties"].get(argument, {})
        return isinstance(text, str) and _describe(schema) != "any" and _admits(schema, text)

    def bind(self, args: Mapping[str, object], scope: object = None) -> Callable[[], Any]:
        """The call, ready to be made with the checked and converted arguments. Raises UserError."""
        keywords = {name: self._converted(name, value) for name, value in args.items()}
        if self._filled in self._declared:
            keywords[self._filled] = scope if self.is_built_in else self._agent
        for name, parameter in self._parameters.items():
            if name not in args and parameter.required:
                raise self._wrong(f"missing argument {name!r}")
            if name not in args and parameter.make_default:
                keywords[name] = parameter.make_default()
        positional = [keywords.pop(p.name, p.default) for p in self._declared.values() if p.kind is p.POSITIONAL_ONLY]
        return partial(self.function, *positional, **keywords)

    def _converted(self, name: str, value: object) -> object:
        parameter = self._parameters.get(name)
        if parameter is None:
            if not self._takes_any_name:
                raise self._wrong(f"unexpected argument {name[:80]!r}")
            return value
        try:
            return parameter.convert(value)
        except ValueError as error:
            if _admits(parameter.schema, value):
                raise self._wrong(f"argument {name!r} is not valid: {str(error)[:1000]}") from None
            wanted = _describe(parameter.schema)
            raise self._wrong(f"argument {name!r} must be {wanted}, not {repr(value)[:80]}") from None

    def _wrong(self, problem: str) -> UserError:
        return UserError(f"TypeError: {problem}. Expected: {usage(self.name, self.parameters)}")

    def _schema(self) -> Schema:
        documented = _documented_arguments(self.description)
        properties: Schema = {}
        definitions: Schema = {}
        for name, parameter in self._parameters.items():
            properties[name] = dict(parameter.schema)
            default = self._declared[name].default
            if isinstance(default, int | str) or (isinstance(default, float) and math.isfinite(default)):
                properties[name]["default"] = default
            if name in documented:
                properties[name]["description"] = documented[name]
            definitions.update(parameter.definitions or {})
        return {
            "type": "object",
            "properties": properties,
            "required": [name for name, parameter in self._parameters.items() if parameter.required],
            "additionalProperties": self._takes_any_name,
            **({"$defs": definitions} if definitions else {}),
        }


def functions_of(source: object) -> dict[str, Callable[..., Any]]:
    """A function, or the public methods of an object, by name."""
    if inspect.isclass(source):
        raise UsageError(f"{source.__name__} is a class. Pass an object of it as the tool: {source.__name__}()")
    if callable(source) and hasattr(source, "__name__"):
        return {source.__name__: source}
    # Members are looked up without running them, since a property is not a tool.
    names = [name for name, member in inspect.getmembers_static(source) if _is_method(member) and name[0] != "_"]
    if not names or isinstance(source, str | bytes | list | tuple | dict):
        raise UsageError(f"{source!r} is not a tool: pass a named function, or an object with public methods")
    return {name: getattr(source, name) for name in names}


def _is_method(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)


def _documented_arguments(doc: str) -> dict[str, str]:
    """The `name: text` lines under a docstring's `Args:`."""
    section = re.search(r"^(?:Args|Arguments|Parameters):\n((?:[ \t]+.*\n?)+)", doc, re.MULTILINE)
    return dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: *(.+)", section[1], re.MULTILINE)) if section else {}


def _choices(schema: Schema) -> list[object] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _admits(schema: Schema, value: object) -> bool:
    """Whether the value has the schema's type, or is one of its choices. What a list or an object holds is not seen."""
    if "anyOf" in schema:
        return any(_admits(option, value) for option in schema["anyOf"])
    if choices := _choices(schema):
        return any(type(value) is type(choice) and value == choice for choice in choices)
    found = _JSON_TYPES.get(type(value))
    return schema.get("type", found) == found or (schema["type"], found) == ("number", "integer")


def _describe(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_describe, schema["anyOf"]))
    if choices := _choices(schema):
        return " or ".join(map(repr, choices))
    if schema.get("items"):
        return f"array of {_describe(schema['items'])}"
    return str(schema.get("format") or schema.get("title") or schema.get("type", "any"))


def usage(name: str, schema: Schema) -> str:
    """A tool's signature in one line: `add(a: integer, b?: integer)`."""
    required = schema.get("required", ())
    arguments = (
        f"{argument}{'' if argument in required else '?'}: {_describe(inner)}"
        for argument, inner in schema.get("properties", {}).items()
    )
    return f"{name}({', '.join(arguments)})"
