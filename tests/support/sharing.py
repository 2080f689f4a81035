"""Finding the sharing processes of a home."""

import os
import socket
import struct
from contextlib import suppress


def sharing_processes(home):
    """The pid behind each socket."""
    found = []
    for path in home.glob(".co/share/*.sock"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            probe.connect(os.fspath(path))
            found.append(struct.unpack("iII", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    return found
