"""Check a record from a stored file against its class's annotations."""

from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

from connectonion.core.errors import UserError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")


def checked(kind: type[T], stored: object, path: str, fix: str) -> T:
    """The record as an object of its class. Raises UserError, which names the file and the field, and ends in `fix`.

    The first use imports pydantic, which takes a tenth of a second and 9 MB. So this is not for the files that most
    commands read: the saved remotes and the known callers.
    """
    from pydantic import ValidationError

    try:
        record: T = _adapter(cast(Any, kind)).validate_python(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{path} is damaged ({': '.join(map(str, (*first['loc'], first['msg'])))}). {fix}") from None
    return record


@cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
