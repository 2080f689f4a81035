"""Keep an upload by rsync or scp out of a sandbox's private folders, for a caller who has no shell there.

A sandbox has a `/tmp` and a HOME of its own. An upload into one would succeed, and the owner would find nothing.
"""

import os
from collections.abc import Sequence

from connectonion.access.paths import within
from connectonion.access.scope import Scope, real_paths
from connectonion.core.text import printable


def why_undelivered(argv: Sequence[str], cwd: str, scope: Scope) -> str | None:
    """Why a sandboxed command that receives files would put them where nobody sees them, or None."""
    program = os.path.basename(argv[0])
    if program == "rsync" and "--server" in argv and "--sender" not in argv:
        if "." not in argv:  # which comes before the target
            return "Under -s (--secluded-args), the host cannot see whether the target is in the `write` scope"
    elif program != "scp" or "-t" not in argv:
        return None
    shown = (scope.project, *(scope.for_sandbox().read or ()))  # a write outside `write` fails there by itself
    for found in real_paths([argv[-1]], cwd).values():
        if any(within(found.path, root) and (root != "/" or not within(found.path, "/tmp")) for root in shown):
            return None
    return f"`{printable(argv[-1])}` is outside what this caller may write ({', '.join(scope.write) or 'nothing'})"
