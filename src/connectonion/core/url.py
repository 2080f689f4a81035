"""The URL of a host or a relay."""

import re
from contextlib import suppress
from typing import NamedTuple

from connectonion.core.errors import UsageError

_USES_TLS = {"ws": False, "http": False, "wss": True, "https": True}
_NAME = r"[^][/?#@: ]+"
# The path goes into a request line as it is. `urlsplit` lets more pass, and importing it slows a first call by 4%.
_URL = re.compile(rf"(?P<scheme>\w+)://(?P<host>{_NAME}|\[[^][/?#@ ]+\])(?::(?P<port>[0-9]*))?(?P<path>/[!-~]*)?")


class Url(NamedTuple):
    """Where a host or a relay listens. Two spellings of one place are equal."""

    tls: bool
    host: str  # ASCII, in lower case, with no brackets
    port: int
    path: str  # no trailing slash

    @classmethod
    def parse(cls, text: str) -> "Url":
        """`ws`, `wss`, `http` and `https` are all accepted, and a bare `host:port` means `ws`."""
        url = _with_scheme(text)
        if url.isprintable() and (parts := _URL.fullmatch(url)):
            with suppress(KeyError, ValueError):
                tls = _USES_TLS[parts["scheme"]]
                if 0 < (port := int(parts["port"] or (443 if tls else 80))) < 1 << 16:
                    return cls(tls, _plain_host(parts["host"]), port, (parts["path"] or "").rstrip("/"))
        raise UsageError(f"{text[:80]!r} is not a URL such as ws://HOST:PORT or wss://HOST")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def host_header(self) -> str:
        """The authority without a default port, as RFC 6455 asks: some front ends match it as text."""
        return self.authority.removesuffix(":443" if self.tls else ":80")

    @property
    def is_loopback(self) -> bool:
        numeric = self.host.replace(".", "").isdigit()
        return self.host in ("localhost", "::1") or (numeric and self.host.startswith("127."))

    def at(self, path: str) -> "Url":
        """A route of the same server, which may sit under a prefix behind a proxy."""
        return self._replace(path=self.path.removesuffix("/ws") + path)

    def __str__(self) -> str:
        return f"{'wss' if self.tls else 'ws'}://{self.authority}{self.path}"


def checked_url(text: str) -> str:
    """The URL in its user's own spelling, with a scheme, for saving. Raises UsageError unless it can be dialled."""
    Url.parse(text)
    return _with_scheme(text)


def _plain_host(typed: str) -> str:
    """A host as `Url` holds it. Raises ValueError."""
    host, mark, zone = typed.strip("[]").partition("%")
    host = host.lower() + mark + zone  # an interface's name keeps its case
    if typed.startswith("["):
        from ipaddress import IPv6Address

        IPv6Address(host)
    elif not host.isascii():
        host = host.encode("idna").decode()
        host = host if re.fullmatch(_NAME, host) else ""  # IDNA turns some characters into `/` or `@`
    if not host or not host.isascii():
        raise ValueError(typed)
    return host


def _with_scheme(text: str) -> str:
    scheme, found, rest = text.strip().partition("://")
    return f"{scheme.lower()}://{rest}" if found and "/" not in scheme else f"ws://{text.strip()}"
