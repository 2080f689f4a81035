"""Run one of this package's modules in a Python of its own, on the machine or inside a sandbox."""

import os
import sys

PACKAGE_ROOT = os.path.abspath(os.path.join(__file__, "../../.."))
ROOT_IN_SANDBOX = "/.sandbox"  # what a sandbox has in place of `PACKAGE_ROOT`


def base_python() -> str:
    """The real interpreter behind this one. Unlike a venv's link to it, it shows in every sandbox."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def command(python: str, module: str, arguments: str = "", *roots: str) -> list[str]:
    """The command line that runs `main` in a module. It imports only from the standard library and from `roots`."""
    path = list(roots or [PACKAGE_ROOT])
    code = f"import sys; sys.path += {path!a}; from connectonion.{module} import main; main({arguments})"
    return [python, "-I", "-S", "-X", "utf8", "-c", code]


def command_anywhere(module: str, arguments: str = "") -> list[str]:
    """As `command`, for a line that may run inside a sandbox or outside."""
    return command(base_python(), module, arguments, ROOT_IN_SANDBOX, PACKAGE_ROOT)
