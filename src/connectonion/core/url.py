"""The URL of a host or a relay."""

from typing import NamedTuple
from urllib.parse import urlsplit

from connectonion.core.errors import UsageError

_USES_TLS = {"ws": False, "http": False, "wss": True, "https": True}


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
        try:
            parts = urlsplit(url)
            tls, host = _USES_TLS[parts.scheme], parts.hostname or ""
            path = url.partition("://")[2].removeprefix(parts.netloc)
            # urlsplit drops some characters in silence, and the path goes into a request line as it is.
            is_clean = url.isprintable() and " " not in url and path.isascii() and path[:1] in ("", "/")
            if is_clean and host and parts.port != 0 and parts.username is None:
                host = host if host.isascii() else host.encode("idna").decode()
                return cls(tls, host, parts.port or (443 if tls else 80), path.rstrip("/"))
        except (KeyError, ValueError):
            pass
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


def _with_scheme(text: str) -> str:
    scheme, found, rest = text.strip().partition("://")
    return f"{scheme.lower()}://{rest}" if found and "/" not in scheme else f"ws://{text.strip()}"
