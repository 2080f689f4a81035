"""The rules for forwards: which ports a caller may reach through the host, and which it may listen on there."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from connectonion.access.network import (
    LOOPBACK,
    authority,
    canonical,
    is_listed,
    is_localhost,
    own_addresses,
    why_not_resolved_to,
)
from connectonion.core.errors import CallError


class Place(NamedTuple):
    """Where a permitted forward connects or listens."""

    entry: str  # what permitted it, for the audit log
    addresses: tuple[str, ...] = ()  # none: the name has yet to be looked up
    in_sandbox: bool = False  # on the network of the caller's sandbox, and not on the host's


class Ports(NamedTuple):
    """What one caller may forward. Each method that decides raises CallError, with the line that would permit it."""

    anywhere: str | None = None  # why it has no bounds, such as "admin"
    forward: tuple[str, ...] = ()  # each a port of the host's own, or HOST:PORT
    listen: tuple[str, ...] = ()
    has_sandbox: bool = False
    shares_network: bool = False  # its sandbox is on the host's network
    is_visitor: bool = False  # an admin under `--in`, who may also listen in that sandbox
    role: str | None = None
    is_chosen: bool = True  # false for a paid caller or a stranger, whom no list covers

    def to_reach(self, host: str, port: int) -> Place:
        """A listed port of the host's own comes before the same port of the caller's sandbox."""
        own = own_addresses(host)
        if self.anywhere:
            return Place(self.anywhere, own)
        if self._lists(host, port):
            return Place("forward", own)
        if listed := tuple(address for address in own if self._lists(address, port)):
            return Place("forward", listed)
        if own and self.has_sandbox:
            return self.to_reach_sandbox(host)
        raise self._refusal(f"reach {authority(host, port)}", self.line_to_reach(host, port))

    def to_reach_sandbox(self, host: str) -> Place:
        if not (self.has_sandbox and (own := own_addresses(host))):
            raise CallError("blocked", f"blocked: {host} is not in a sandbox of this caller's")
        return Place("sandbox", own, in_sandbox=not self.shares_network)

    def check_resolved(self, host: str, port: int, addresses: Iterable[str]) -> None:
        """A listed name must not lead to this machine's loopback, unless that address is listed too."""
        unlisted = (address for address in addresses if not self._lists(address, port))
        if not self.anywhere and (reason := why_not_resolved_to(host, unlisted)):
            raise CallError("blocked", f"blocked: {reason}, with: {self._line('--forward ADDRESS:' + str(port))}")

    def to_reach_some(self) -> Place:
        """For a SOCKS proxy, whose destinations are not known yet."""
        if self.anywhere or self.forward or self.has_sandbox:
            return Place(self.anywhere or ("forward" if self.forward else "sandbox"))
        raise self._refusal("reach any port", self._line("--forward HOST:PORT"))

    def to_listen(self, host: str, port: int) -> Place:
        own = own_addresses(host)
        if not is_localhost(host):
            raise CallError("blocked", f"blocked: a forward listens only on {' and '.join(LOOPBACK)}, not on {host}")
        if self.is_visitor:
            return Place("sandbox", own, in_sandbox=not self.shares_network)
        if self.anywhere or str(port) in self.listen:
            return Place(self.anywhere or "listen", own)
        raise self._refusal(f"listen on port {port or 'of its choice'}", self._line(f"--listen {port or 'PORT'}"))

    def line_to_reach(self, host: str, port: int) -> str:
        return self._line(f"--forward {port if is_localhost(host) else shlex.quote(authority(canonical(host), port))}")

    def _lists(self, host: str, port: int) -> bool:
        entries = [f"localhost:{entry}" if entry.isdecimal() else entry for entry in self.forward]
        names = (host, "localhost") if canonical(host) in LOOPBACK else (host,)
        return any(is_listed(name, port, entries) for name in names)

    def _line(self, options: str) -> str:
        return f"co allow {options}" + (f" --role {self.role}" if self.role else "")

    def _refusal(self, what: str, line: str) -> CallError:
        if self.is_chosen:
            return CallError(
                "blocked", f"blocked: this caller may not {what}. The host's owner permits it with: {line}"
            )
        return CallError(
            "blocked",
            f"blocked: a paid caller or a stranger may not {what}. "
            f"The host's owner permits it with `co trust add ADDRESS`, and then: {line}",
        )
