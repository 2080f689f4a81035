"""Find the socket at the far end of a connection on this machine, to learn which program is calling."""

import socket
import struct
from contextlib import suppress

_SOCK_DIAG, _BY_FAMILY, _REQUEST, _LISTENING = 4, 20, 1, 10  # see sock_diag(7)
_ALL = 0xFFFFFFFF  # every state, and any cookie
_HEADER = struct.Struct("IHHII")
_ANSWER = struct.Struct("xB66xI")  # the socket's state and inode


def inode_of_far_end(sock: socket.socket) -> int | None:
    """The inode of the socket that is connected to this IPv4 one. None if it has closed, or the kernel cannot say."""
    with suppress(OSError, struct.error), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        (far, far_port), (near, near_port) = sock.getpeername(), sock.getsockname()
        ends = far_port, near_port, socket.inet_aton(far), socket.inet_aton(near)
        request = struct.pack("BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ALL)
        request += struct.pack("!HH16s16s4xII", *ends, _ALL, _ALL)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _REQUEST, 0, 0) + request)
        answer = kernel.recv(1 << 12)
        if _HEADER.unpack_from(answer)[1] == _BY_FAMILY:
            state, inode = _ANSWER.unpack_from(answer, _HEADER.size)
            if inode and state != _LISTENING:  # with no such connection, the kernel gives a listener on that port
                return int(inode)
    return None
