"""Find out whether a socket file could lead out of a sandbox. A file is bound only once, so the answer lasts."""

import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress

from connectonion.view.limits import kernel_is_at_least

_SOCK_DIAG, _BY_FAMILY, _DUMP, _SHOW_FILE, _FILE = 4, 20, 0x301, 2, 1  # see sock_diag(7)
_HEADER = struct.Struct("IHHII")
_SOCKET_BYTES = 16


def leads_outside(file: str, folder: str, *, has_own_network: bool) -> bool:
    """Whether a process outside this network namespace may be listening on a socket file. In doubt, True."""
    with suppress(OSError):
        status = os.stat(file)
        device = os.major(status.st_dev) << 20 | os.minor(status.st_dev)
        if has_own_network and (status.st_ino, device) in _bound_here():
            return False
        # A file appears just before it is bound. From Linux 5.14 its folder is locked until then, so a listing waits.
        if kernel_is_at_least(5, 14) or time.time() - status.st_ctime > 1:
            with os.scandir(folder) as listing:
                next(listing, None)
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:  # no server notices this kind
                try:
                    probe.connect(file)
                except ConnectionRefusedError:
                    return False
    return True


def _bound_here() -> Iterator[tuple[int, int]]:
    """The inode and device of each file that a socket of this network namespace is bound to."""
    request = struct.pack("BBHIII8x", socket.AF_UNIX, 0, 0, 0xFFFFFFFF, 0, _SHOW_FILE)
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                size, kind, *_ = _HEADER.unpack_from(data)
                if kind != _BY_FAMILY:
                    return
                first = data[_HEADER.size + _SOCKET_BYTES : size]
                if first[:4] == struct.pack("HH", 12, _FILE):
                    yield struct.unpack_from("II", first, 4)
                data = data[size + -size % 4 :]
