"""Import the MCP SDK without the work that a server on stdio never needs, since some clients wait only a second."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec
from typing import Any


@contextmanager
def quick_imports() -> Iterator[None]:
    """Put work off for the imports in this block. Whatever is used later is still done then, so nothing is missing."""
    gc.disable()  # imports make no garbage, and each collection goes through all that they have made
    import pydantic

    adapter = pydantic.TypeAdapter

    class DeferredAdapter(adapter):  # type: ignore[misc, valid-type]
        def __init__(self, kind: Any, **options: Any) -> None:
            is_model = isinstance(kind, type)  # it may have a config of its own, and then refuses another
            super().__init__(kind, **(options if is_model else {"config": {"defer_build": True}, **options}))

        def __class_getitem__(cls, _: object) -> type:
            return cls

    # The SDK has about 500 models, of which a session uses a few. Build each one's validator when it is first used.
    pydantic.BaseModel.model_config["defer_build"] = True
    setattr(pydantic, "TypeAdapter", DeferredAdapter)  # noqa: B010 (mypy refuses to assign to a class)
    # These two would load the SDK's client and its high-level server.
    for package in ("mcp", "mcp.server"):
        _defer_package(package)
    try:
        yield
    finally:
        setattr(pydantic, "TypeAdapter", adapter)  # noqa: B010
        del pydantic.BaseModel.model_config["defer_build"]
        gc.freeze()
        gc.enable()


def _defer_package(name: str) -> None:
    """Let a package's modules be imported without running its `__init__`, until a name in that is asked for.

    `importlib.util.LazyLoader` cannot do this: it runs the package as soon as the import system reads `__path__`.
    """
    if name in sys.modules or (spec := find_spec(name)) is None or (loader := spec.loader) is None:
        return
    package = sys.modules[name] = module_from_spec(spec)

    def load(attribute: str) -> object:
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = load
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)
