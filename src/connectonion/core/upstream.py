"""Explain the failed import of a part of upstream ConnectOnion that this implementation leaves out."""

import sys


class MissingPartFinder:
    """The last finder on `sys.meta_path`, so it sees only the names that nothing else could import.

    Python also asks it about a name that `from connectonion import NAME` does not find. A module's `__getattr__`
    cannot do this job: Python drops its message, and any other exception would break `hasattr`.
    """

    @classmethod
    def install(cls) -> None:
        sys.meta_path.append(cls)

    @staticmethod
    def find_spec(fullname: str, path: object, target: object = None) -> None:
        if fullname.startswith("connectonion.") and "._" not in fullname:
            raise ModuleNotFoundError(
                f"connectonion-exec has no {fullname}. It implements only ConnectOnion's remote tool calls: "
                "docs/upstream.md lists what is left out."
            )
