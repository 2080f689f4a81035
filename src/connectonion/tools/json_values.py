"""Turn what an owner's tool returns into JSON. pydantic is imported only for a type that is not handled here."""

import dataclasses
import enum
import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any


def jsonable(value: Any) -> Any:
    """The value as `json.dumps` takes it, with NaN and infinity as None. Raises TypeError, which names the type."""
    if isinstance(value, enum.Enum):
        return jsonable(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {_key(jsonable(key)): jsonable(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return jsonable(value.tolist())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple | set | frozenset):
        return [jsonable(item) for item in value]
    from pydantic_core import to_jsonable_python

    try:
        return jsonable(to_jsonable_python(value, by_alias=False, fallback=_unknown_to_pydantic))
    except UnicodeError:
        raise TypeError("bytes that are not UTF-8 have no JSON form") from None


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key, ensure_ascii=False)


def _unknown_to_pydantic(value: object) -> object:
    if type(value).__str__ is not object.__str__:  # its class gave it a text of its own, which is no repr
        return str(value)
    if isinstance(value, Collection | Iterator) and not hasattr(value, "keys"):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")
