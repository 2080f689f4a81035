"""An audit hook that keeps an upstream peer on loopback."""

import sys

LOOPBACK = {"127.0.0.1", "::1", "localhost"}


def loopback_only(event, args):
    if event == "socket.getaddrinfo":
        name = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        name = args[1][0]
    else:
        return
    name = name.decode() if isinstance(name, bytes) else name
    if name is not None and name not in LOOPBACK:
        print(f"REFUSED outside connection to {name}", file=sys.stderr)
        raise OSError(f"outside connection refused: {name}")
