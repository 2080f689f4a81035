"""Run a tool on another machine: `connect(address).call(tool, **args)`.

Public names load on first use, because imports are most of the time that a cold `co call` takes.
"""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` for this would slow every `co` command
if TYPE_CHECKING:
    from connectonion import address as address
    from connectonion.result import ExecResult as ExecResult

__version__ = "0.1.0"

_HOMES = {
    "ExecResult": "result",
}
__all__ = ["ExecResult", "address"]


def __getattr__(name: str) -> object:
    if name == "address":
        return import_module("connectonion.address")
    if name not in _HOMES:
        raise AttributeError(f"module 'connectonion' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"connectonion.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
