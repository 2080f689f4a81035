"""A function's parameters as JSON Schema, and the check of a call's arguments against it."""

import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Schema = dict[str, Any]

_JSON_TYPES: dict[type, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def parameters_schema(function: Callable[..., object], parameters: Sequence[inspect.Parameter]) -> Schema:
    documented = _documented_arguments(inspect.getdoc(function) or "")
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    properties = {}
    for parameter in named:
        schema = _schema_of(_resolve(parameter.annotation, function))
        if parameter.default is None and schema and not fits(None, schema):
            schema = {"anyOf": [schema, {"type": "null"}]}
        if type(parameter.default) in (bool, int, float, str):
            schema["default"] = parameter.default
        if parameter.name in documented:
            schema["description"] = documented[parameter.name]
        properties[parameter.name] = schema
    return {
        "type": "object",
        "properties": properties,
        "required": [p.name for p in named if p.default is p.empty],
        "additionalProperties": any(p.kind is p.VAR_KEYWORD for p in parameters),
    }


def problem_with(args: Mapping[str, object], schema: Schema) -> str | None:
    properties = schema["properties"]
    for name, value in args.items():
        if name not in properties:
            if not schema["additionalProperties"]:
                return f"unexpected argument {name[:80]!r}"
        elif not fits(value, properties[name]):
            return f"argument {name!r} must be {describe(properties[name])}, not {repr(value)[:80]}"
    return next((f"missing argument {name!r}" for name in schema["required"] if name not in args), None)


def fits(value: object, schema: Schema) -> bool:
    if "anyOf" in schema:
        return any(fits(value, option) for option in schema["anyOf"])
    if "enum" in schema:
        return any(type(value) is type(choice) and value == choice for choice in schema["enum"])
    found = _JSON_TYPES.get(type(value))
    if schema.get("type", found) != found and (schema["type"], found) != ("number", "integer"):
        return False
    return not isinstance(value, list) or all(fits(item, schema.get("items", {})) for item in value)


def describe(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(map(describe, schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(map(repr, schema["enum"]))
    return f"array of {describe(schema['items'])}" if schema.get("items") else str(schema.get("type", "any"))


def usage(name: str, schema: Schema) -> str:
    """`add(a: integer, b?: integer)`."""
    required = schema.get("required", ())
    arguments = (
        f"{argument}{'' if argument in required else '?'}: {describe(inner)}"
        for argument, inner in schema.get("properties", {}).items()
    )
    return f"{name}({', '.join(arguments)})"


def _resolve(annotation: object, function: Callable[..., object]) -> object:
    """One at a time, so that a name known only to type checkers costs just that parameter its check."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["it"]
    except (NameError, SyntaxError, TypeError, AttributeError):
        return Any


def _schema_of(annotation: object) -> Schema:
    origin, inner = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        options = [_schema_of(option) for option in inner]
        return {"anyOf": options} if all(options) else {}
    if origin is typing.Literal:
        return {"enum": list(inner)} if all(type(choice) in _JSON_TYPES for choice in inner) else {}
    if origin in (list, Sequence):
        return {"type": "array", "items": _schema_of(inner[0]) if inner else {}}
    if origin is Mapping or typing.is_typeddict(origin):
        return {"type": "object"}
    return {"type": _JSON_TYPES[origin]} if isinstance(origin, type) and origin in _JSON_TYPES else {}


def _documented_arguments(doc: str) -> dict[str, str]:
    """The `name: text` lines under a docstring's `Args:`."""
    section = re.search(r"^(?:Args|Arguments|Parameters):\n((?:[ \t]+.*\n?)+)", doc, re.MULTILINE)
    return dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: *(.+)", section[1], re.MULTILINE)) if section else {}
