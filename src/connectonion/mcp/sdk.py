"""Import the MCP SDK without the work that a server on stdio never needs, since some clients wait only a second."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

# The shortcuts depend on how the SDK is laid out, so any release but this one is imported in the usual way.
_TESTED_RELEASE = "2.4."
# Modules whose names the SDK imports, and that a session seldom uses: the models of two versions of the protocol, of
# which it speaks one, and what `Server` has for HTTP alone.
_SELDOM_USED = [
    "mcp_types._v2025_11_25",
    "mcp_types._v2026_07_28",
    *(f"starlette.{name}" for name in ("applications", "middleware", "middleware.authentication", "routing")),
    *(f"mcp.server.auth.{name}" for name in ("provider", "routes", "settings")),
    *(f"mcp.server.auth.middleware.{name}" for name in ("auth_context", "bearer_auth")),
    *(f"mcp.server.{name}" for name in ("streamable_http", "streamable_http_manager", "transport_security")),
]


@contextmanager
def quick_imports() -> Iterator[None]:
    """Import the SDK in this block. Its `Server` then cannot serve HTTP, and the rest is loaded when first used."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # or it reads every installed package to find them
    with _no_collections(), ExitStack() as undo:
        from importlib.metadata import version

        if version("mcp").startswith(_TESTED_RELEASE):
            undo.enter_context(_deferred_validators())
            for package in ("mcp", "mcp.server"):  # these would load the SDK's client, and its high-level server
                _defer_package(package)
            for name in set(_SELDOM_USED) - set(sys.modules):
                sys.modules[name] = _DeferredModule(name)
                undo.callback(sys.modules.pop, name)
        yield


@contextmanager
def _no_collections() -> Iterator[None]:
    """Pause the garbage collector. Imports make little garbage, and it would go through all that they have made."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _DeferredModule(ModuleType):
    """Stands in for a module, which is imported when one of its names is first used."""

    def __getattr__(self, name: str) -> "_DeferredName":
        if name.startswith("__"):
            raise AttributeError(name)
        return _DeferredName(partial(self._find, name))

    def _find(self, name: str) -> object:
        with _no_collections(), _deferred_validators():
            return getattr(import_module(self.__name__), name)


class _DeferredName:
    """Stands in for a model, or a union of models, in the SDK's tables of methods."""

    def __init__(self, find: Callable[[], Any]) -> None:
        self.find = cache(find)

    def __getattr__(self, name: str) -> object:
        return getattr(self.find(), name)

    def __or__(self, other: "_DeferredName") -> "_DeferredName":
        return _DeferredName(lambda: self.find() | other.find())


@contextmanager
def _deferred_validators() -> Iterator[None]:
    """Have pydantic build each validator when it is first used. Of the SDK's 500 models, a session uses a few."""
    pydantic: Any = import_module("pydantic")
    model, adapter = pydantic.BaseModel, pydantic.TypeAdapter
    rebuild = vars(model)["model_rebuild"]

    class DeferredAdapter(adapter):  # type: ignore[misc, valid-type]
        def __init__(self, kind: Any, **options: Any) -> None:
            kind = kind.find() if isinstance(kind, _DeferredName) else kind
            is_model = isinstance(kind, type)  # it has a config of its own, and refuses another
            super().__init__(kind, **(options if is_model else {"config": {"defer_build": True}, **options}))

        def __class_getitem__(cls, _: object) -> type:
            return cls

    def rebuild_on_use(cls: type, /, **options: Any) -> Any:
        is_first_use = options.get("raise_errors") is False  # as pydantic itself asks for a deferred validator
        return rebuild.__func__(cls, **options) if is_first_use else None

    model.model_config["defer_build"] = True
    model.model_rebuild, pydantic.TypeAdapter = classmethod(rebuild_on_use), DeferredAdapter
    try:
        yield
    finally:
        model.model_rebuild, pydantic.TypeAdapter = rebuild, adapter
        del model.model_config["defer_build"]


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
