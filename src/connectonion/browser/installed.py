"""Which Chrome or Chromium this machine has, found without loading Playwright."""

import os
import platform
import shutil
import sys
from contextlib import suppress

from connectonion.core.errors import UserError

_PROGRAMS = (
    "google-chrome-stable",
    "google-chrome",
    "chromium",
    "chromium-browser",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
)
_GET_CHROME = "install Google Chrome's .deb, from https://www.google.com/chrome"


def find_program() -> str:
    """A snap comes last, and only with a profile folder that the user chose: it cannot write under ~/.co."""
    given = os.environ.get("CO_BROWSER_PATH")
    found = sorted(filter(None, map(shutil.which, [given] if given else _PROGRAMS)), key=_is_snap)
    if not found and given:
        raise UserError(f"CO_BROWSER_PATH names {given}, which is not a program. Unset it, or {_install_hint()}")
    if not found:
        raise UserError(f"no Chrome or Chromium was found. Set CO_BROWSER_PATH, or {_install_hint()}")
    if _is_snap(found[0]) and not os.environ.get("CO_BROWSER_PROFILE_DIR"):
        raise UserError(
            f"{found[0]} is a snap, which cannot write its profile under ~/.co. "
            f"Set CO_BROWSER_PROFILE_DIR=~/snap/chromium/common/co-profile, or {_GET_CHROME}"
        )
    return found[0]


def _is_snap(program: str) -> bool:
    """A snap's command is a link to `snap` itself, and Ubuntu's chromium-browser is a script that runs that command."""
    if os.path.basename(os.path.realpath(program)) == "snap":
        return True
    with suppress(OSError), open(program, "rb") as file:
        start = file.read(8192)
        return start.startswith(b"#!") and b"/snap/bin/" in start
    return False


def _install_hint() -> str:
    if sys.platform == "darwin":
        return "install one with: brew install --cask google-chrome"
    with suppress(OSError):
        system = platform.freedesktop_os_release()
        if "ubuntu" in (system["ID"], *system.get("ID_LIKE", "").split()):  # whose chromium package is a snap
            return _GET_CHROME
    return "install one with: sudo apt install chromium"
