"""Convert a tool's JSON arguments to their annotated types, with pydantic.

pydantic takes 8 MB, so this module is loaded only for a parameter that is more than text, a number or a boolean.
"""

import enum
import inspect
import json
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

# Strict, because the gate has judged the arguments as they were sent: "no" must not turn into False afterwards.
# A pydantic model keeps its own settings.
_CONFIG = pydantic.ConfigDict(strict=True, extra="forbid", validate_by_name=True)


class TypedParameter:
    """One parameter of an owner's tool: its JSON Schema, and the conversion of an argument to the annotated type."""

    def __init__(self, parameter: inspect.Parameter, function: Callable[..., object]) -> None:
        annotation: Any = _evaluated(parameter.annotation, function)
        if typing.get_origin(annotation) is typing.Literal:  # pydantic does not make an Enum's member from JSON here
            members = [choice for choice in typing.get_args(annotation) if isinstance(choice, enum.Enum)]
            to_member = pydantic.BeforeValidator(lambda sent: next((m for m in members if m.value == sent), sent))
            annotation = typing.Annotated[annotation, to_member]
        field = parameter.default if isinstance(parameter.default, FieldInfo) else ...
        container = dict if typing.is_typeddict(annotation) else typing.get_origin(annotation)
        # Of a type that pydantic cannot make from JSON, only a list or a dict around it is checked.
        for wanted in (annotation, container if container in (list, dict) else Any):
            with suppress(pydantic.PydanticUserError, TypeError):
                if parameter.default is None and wanted is not Any:
                    wanted = wanted | None
                self._model = pydantic.create_model("Argument", value=(wanted, field), __config__=_CONFIG)
                schema = self._model.model_json_schema(schema_generator=_Untitled)
                break
        self._field = self._model.model_fields["value"]
        self.required = self._field.is_required() and (field is not ... or parameter.default is parameter.empty)
        # A `Field(...)` is not itself the default, so the tool must be handed the value that it stands for.
        make_default = partial(self._field.get_default, call_default_factory=True, validated_data={})
        self.make_default = None if self._field.is_required() else make_default
        self.definitions: dict[str, Any] = {}  # of the types that contain themselves
        [own] = schema["properties"].values()
        self.schema: dict[str, Any] = self._inlined(own, schema.get("$defs", {}), ())

    def convert(self, value: object) -> object:
        """Raises ValueError, which says what is wrong and where."""
        # This is quicker, and keeps text that pydantic refuses, such as a file's name that is not UTF-8.
        if self._field.annotation in (Any, type(value), type(value) | types.NoneType) and not self._field.metadata:
            return value
        try:
            return _as_sent(value, vars(self._model.model_validate_json(json.dumps({"value": value})))["value"])
        except pydantic.ValidationError as error:
            faults = (": ".join([*map(str, fault["loc"][1:]), fault["msg"]]) for fault in error.errors()[:5])
            raise ValueError("; ".join(faults)) from None

    def _inlined(self, node: Any, definitions: dict[str, Any], within: tuple[str, ...]) -> Any:
        """The schema with each `$ref` written out, since many models and MCP clients do not follow them."""
        if isinstance(node, list):
            return [self._inlined(item, definitions, within) for item in node]
        if not isinstance(node, dict):
            return node
        name = str(node.get("$ref")).removeprefix("#/$defs/")
        if name in within:
            self.definitions = definitions
        elif name in definitions:
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return self._inlined(definitions[name] | beside, definitions, (*within, name))
        return {key: self._inlined(value, definitions, within) for key, value in node.items()}


class _Untitled(GenerateJsonSchema):
    """Leaves out the titles that only repeat a field's name."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _evaluated(annotation: object, function: Callable[..., object]) -> object:
    """The type that an annotation names, or Any if there is none or only type checkers know it."""
    holder = types.SimpleNamespace(__annotations__={"it": Any if annotation is inspect.Parameter.empty else annotation})
    try:
        names = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, SyntaxError, TypeError, AttributeError):
        return Any


def _as_sent(sent: Any, converted: Any) -> Any:
    """Undo the two conversions that a plain call would not make: 2 to 2.0, and a list to a one-shot iterator."""
    if type(sent) is int and type(converted) is float and sent == converted:
        return sent
    if isinstance(converted, Iterator):
        converted = list(converted)
    if type(sent) is type(converted) is list and len(sent) == len(converted):
        return list(map(_as_sent, sent, converted))
    if type(sent) is type(converted) is dict:
        return {key: _as_sent(sent.get(key), value) for key, value in converted.items()}
    return converted
