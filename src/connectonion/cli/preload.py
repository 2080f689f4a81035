"""Load what `co check` and `co status` otherwise load on first use, for the process that their workers are forked from.

It is all code. Nothing here may look at a project or the machine, since what it learnt would go stale.
"""

from functools import cache
from importlib import import_module

from connectonion.access import names
from connectonion.gate.guards import shipped


@cache
def preload() -> None:
    import_module("connectonion.view.trial")
    for family in shipped.FAMILIES:
        shipped.programs(family)
    names.compile_all()
