"""Turn what a user typed into the URL to load."""

import re

from connectonion.core.errors import UsageError

SCHEMES = ("http", "https", "file", "data", "about", "chrome")


class UnknownScheme(UsageError):
    """A URL such as `javascript:...`, which nobody may load."""


def normalize(text: str) -> str:
    url = re.sub("[\t\r\n]", "", text.strip())  # as a browser does
    scheme = scheme_of(url)
    if scheme and scheme not in SCHEMES:
        raise UnknownScheme(f"{scheme}: URLs cannot be loaded; the schemes are {', '.join(SCHEMES)}")
    if scheme not in ("", "http", "https"):
        return url
    host, port = _authority(url if scheme else f"http://{url}")
    is_path = not scheme and url.startswith(("/", "\\", ".", "~"))
    if is_path or not re.fullmatch(r"\[[0-9a-f:.]+\]|[^\x00-\x20<>^|\[\]]+", host) or not _is_port(port):
        raise UsageError(f"{text!r} is not a URL, such as https://example.com or file:///path/page.html")
    if scheme:
        return url
    is_local = "." not in host or host.endswith(".localhost") or re.fullmatch(r"127(\.\d+)+", host)
    return f"{'http' if is_local else 'https'}://{url}"


def scheme_of(url: str) -> str:
    """Empty for a bare host, even one with a port."""
    match = re.match(r"([a-z][a-z0-9+.-]*):(\d+([/?#]|$))?", url.lower())
    return match[1] if match and (not match[2] or match[1] in SCHEMES) else ""


def host_of(url: str) -> str:
    """The host as a browser finds it, for which a backslash is a slash and the slashes are optional."""
    return _authority(url)[0]


def port_of(url: str) -> str:
    return _authority(url)[1].lstrip("0")


def without_secrets(url: str, *, keep_path: bool) -> str:
    """A web URL less its user, password, query and fragment."""
    host, port = _authority(url)
    path = re.match(r"[^/\\?#]*([^?#;]*)", url.partition(":")[2].lstrip("/\\"))
    return f"{scheme_of(url)}://{host}{f':{port}' if port else ''}{path[1] if path and keep_path else ''}"


def _authority(url: str) -> tuple[str, str]:
    authority = re.split(r"[/\\?#]", url.partition(":")[2].lstrip("/\\"), maxsplit=1)[0].rpartition("@")[2].lower()
    host, colon, port = authority.rpartition(":")
    return (host, port) if colon and "]" not in port else (authority, "")


def _is_port(text: str) -> bool:
    return not text or (re.fullmatch("[0-9]{1,5}", text) is not None and int(text) < 65536)
