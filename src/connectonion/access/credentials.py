"""The rules for a credential: what stands for it in a sandbox, and which requests may carry it."""

import hashlib
import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

from connectonion.access.network import lists_all_of
from connectonion.config.settings import Credential

JAVA_STORE_PASSWORD = "changeit"  # of a sandbox's trust store, which holds no key. It is Java's usual one.

# What some server reads as a step up, a separator or an end, or would decode a second time.
_AMBIGUOUS = re.compile(r"(^|/)\.+ *(/|;|$)|[\\\x00-\x1f#?]|%[0-9a-fA-F]{2}|\ufffd")


def placeholder(name: str) -> str:
    """What a credential's variable holds in a sandbox. It is no secret, and never changes, so files may keep it."""
    return f"co-placeholder-{hashlib.sha256(name.encode()).hexdigest()[:24]}"


def is_narrowed(credential: Credential) -> bool:
    return bool(credential.methods or credential.paths)


def why_not_for(credential: Credential, method: str, path: str) -> str | None:
    """Why a request to one of its hosts is outside a credential's `methods` or `paths`, or None."""
    if credential.methods and method not in credential.methods:
        return f"the credential {credential.name} is only for the methods {', '.join(credential.methods)}"
    if credential.paths and not _is_below(path.partition("?")[0], credential.paths):
        return f"the credential {credential.name} is only for the paths {', '.join(credential.paths)}"
    return None


def gives_all_of(new: Credential, old: Credential) -> bool:
    """Whether an edited credential serves every host, method and path that it did."""
    has_methods = not new.methods or bool(old.methods and {*old.methods} <= {*new.methods})
    has_paths = not new.paths or bool(old.paths and all(p in new.paths or _is_below(p, new.paths) for p in old.paths))
    return new.name == old.name and lists_all_of(new.hosts, old.hosts) and has_methods and has_paths


def _is_below(path: str, listed: tuple[str, ...]) -> bool:
    """Whether a path is a listed one or lies below one, whether or not the server decodes it before it splits it."""
    if _AMBIGUOUS.search(unquote(path)):
        return False
    readings = [unquote(step) for step in path.split("/")], unquote(path).split("/")
    for entry in listed:
        wanted = [unquote(step) for step in entry.rstrip("/").split("/")]
        if _begins_with(readings[0], wanted) and _begins_with(readings[1], "/".join(wanted).split("/")):
            return True
    return False


def _begins_with(steps: list[str], wanted: list[str]) -> bool:
    return len(steps) >= len(wanted) and all(steps[1 : len(wanted)]) and all(map(fnmatchcase, steps, wanted))
