"""Wait for the person who signs in by hand."""

import select
import sys

from connectonion.core.errors import UserError

_SECONDS = 115


def wait_for_enter(prompt: str, seconds: float | None) -> str:
    seconds = seconds or _SECONDS
    print(prompt, file=sys.stderr, flush=True)
    if not select.select([sys.stdin], [], [], seconds)[0] or not sys.stdin.readline():
        raise UserError(f"Enter was not pressed within {seconds:g} s. --timeout SECONDS allows longer.")
    return "Signed in; the profile keeps the login."
