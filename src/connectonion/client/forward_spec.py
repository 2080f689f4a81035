"""What a user types for a forward, in ssh's syntax."""

import re
from typing import NamedTuple

from connectonion.access.network import authority, is_host, is_localhost
from connectonion.core.errors import UsageError

_FIELD = re.compile(r"(?:\[([^\[\]]*)\]|([^\[\]:]*))(:|\Z)")
_FORMS = {
    "": "PORT, as in: co forward box 5173",
    "-L": "PORT:HOST:PORT, as in: -L 15432:db.internal:5432",
    "-R": "PORT:HOST:PORT, as in: -R 7000:localhost:3000",
    "-D": "PORT, as in: -D 1080",
}


class Spec(NamedTuple):
    """One forward: where it listens, and where its connections go."""

    port: int  # 0: any that is free
    host: str = ""  # empty for a SOCKS proxy
    host_port: int = 0
    bind: str = "localhost"
    is_remote: bool = False  # it listens on the host, and connects from the caller's machine

    def describe(self, port: int, remote: str) -> str:
        """A line for the user, once it listens on `port`."""
        near, far = (f"on {remote}", "here") if self.is_remote else ("here", f"on {remote}")
        to = f"{authority(self.host, self.host_port)} {far}" if self.host else f"a SOCKS proxy {far}"
        return f"{authority(self.bind, port)} {near} is {to}"


def parse_spec(option: str, text: str) -> Spec:
    """The value of -L, -R or -D, or with no option a bare port. Raises UsageError."""
    wrong = UsageError(f"{option or 'a forward'} takes {_FORMS[option]}. {text[:80]!r} is not that.")
    fields = _fields(text)
    is_socks = option == "-D" or (option == "-R" and len(fields) < 3)
    count = 1 if is_socks or not option else 3
    if len(fields) != count and not (option and len(fields) == count + 1):
        raise wrong
    bind = fields.pop(0) if len(fields) > count else "localhost"
    if not is_localhost(bind):
        raise UsageError(
            f"a forward listens on loopback alone (localhost, 127.0.0.1 or [::1]), and not on {bind[:80]!r}"
        )
    if not option:
        fields += ["localhost", fields[0]]
    port = _port(fields[0])
    if port is None:
        raise wrong
    if is_socks:
        return Spec(port, bind=bind, is_remote=option == "-R")
    if not (host_port := _port(fields[2])) or not is_host(fields[1]):
        raise wrong
    return Spec(port, fields[1], host_port, bind, option == "-R")


def local_spec(port: int, host: str, local_port: int) -> Spec:
    """For `remote.forward`. Raises UsageError."""
    if type(port) is not int or type(local_port) is not int or not (0 < port < 65536 and 0 <= local_port < 65536):
        raise UsageError(f"ports are numbers up to 65535, as in forward(5432, 'db.internal'): {port!r}, {local_port!r}")
    if not (isinstance(host, str) and is_host(host)):
        raise UsageError(f"{str(host)[:80]!r} is not a host's name or address")
    return Spec(local_port, host, port)


def _fields(text: str) -> list[str]:
    """The parts between colons, where brackets hold an IPv6 address. Empty if the brackets make no sense."""
    fields, start = [], 0
    while field := _FIELD.match(text, start):
        fields.append(field[1] or field[2] or "")
        if not field[3]:
            return fields
        start = field.end()
    return []


def _port(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,5}", text) and int(text) < 65536 else None
