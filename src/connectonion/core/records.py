"""Check a record from a stored file against its class's annotations.

This uses pydantic's validator without the rest of pydantic, which would take five times as long to import.
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Union, cast, get_args, get_origin

from connectonion.core.errors import UserError

if TYPE_CHECKING:
    from pydantic_core import CoreSchema, SchemaValidator

T = TypeVar("T")


def checked(kind: type[T], stored: object, path: str, fix: str) -> T:
    """The record as an object of its class. Raises UserError, which names the file and the field, and ends in `fix`.

    The first use takes some 30 ms to import the validator. So this is not for the files that most commands read: the
    saved remotes and the known callers.
    """
    from pydantic_core import ValidationError

    try:
        record: T = _validator(cast(Any, kind)).validate_python(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{path} is damaged ({': '.join(map(str, (*first['loc'], first['msg'])))}). {fix}") from None
    return record


@cache
def _validator(kind: Any) -> "SchemaValidator":
    from pydantic_core import SchemaValidator

    return SchemaValidator(_schema(kind))


def _schema(kind: Any) -> "CoreSchema":
    """The schema of a dataclass, or of one of the types that records use. Raises KeyError for any other type."""
    from pydantic_core import core_schema as schemas

    origin, args = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        members = {
            each.name: schemas.typed_dict_field(
                _schema(each.type), required=each.default is MISSING and each.default_factory is MISSING
            )
            for each in fields(kind)
        }
        return schemas.no_info_after_validator_function(lambda found: kind(**found), schemas.typed_dict_schema(members))
    if hasattr(kind, "_field_defaults"):  # a NamedTuple, which may be stored as a list or as a mapping
        parameters = []
        for name, each in kind.__annotations__.items():
            schema = _schema(each)
            if name in kind._field_defaults:
                schema = schemas.with_default_schema(schema, default=kind._field_defaults[name])
            parameters.append(schemas.arguments_parameter(name, schema))
        return schemas.call_schema(schemas.arguments_schema(parameters), kind)
    if origin is Literal:
        return schemas.literal_schema(list(args))
    if origin in (Union, UnionType) and args[1:] == (NoneType,):
        return schemas.nullable_schema(_schema(args[0]))
    if origin is list:
        return schemas.list_schema(_schema(args[0]))
    if origin in (dict, Mapping):
        return schemas.dict_schema(*map(_schema, args))
    return {"type": {str: "str", int: "int", float: "float", bool: "bool", Any: "any"}[kind]}
