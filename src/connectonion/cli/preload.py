"""Load what a local verb otherwise loads on first use, for the process that its workers are forked from.

It is all code. Nothing here may look at a project or the machine, since what it learnt would go stale.
"""

from functools import cache
from importlib import import_module

from connectonion.access import names
from connectonion.gate.guards import shipped

_FOR_DRAFTS = ("connectonion.cli.project", "connectonion.drafts.opening", "connectonion.drafts.patch", "pydantic_core")


@cache
def preload(verb: str) -> None:
    if verb == "draft":
        for module in _FOR_DRAFTS:
            import_module(module)
    else:
        import_module("connectonion.view.trial")
        for family in shipped.FAMILIES:
            shipped.programs(family)
    names.compile_all()
