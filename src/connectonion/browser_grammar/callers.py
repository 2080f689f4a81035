"""A remote caller as the browser knows it: whose browser it drives, and what it may load there."""

import os
from contextvars import ContextVar
from typing import Any, NamedTuple

from connectonion.browser_grammar.url_policy import UrlPolicy


class RemoteCaller(NamedTuple):
    """What the gate has decided about one caller's use of the browser."""

    address: str
    url_policy: UrlPolicy = UrlPolicy()
    profile: str | None = None  # the folder of its own browser; None if it drives the owner's
    is_owner: bool = False
    is_stranger: bool = False

    @classmethod
    def from_json(cls, fields: list[Any]) -> "RemoteCaller":
        address, (sites, local, *more), *rest = fields
        return cls(address, UrlPolicy(None if sites is None else tuple(sites), tuple(local), *more), *rest)


# Set while a host runs Python code for a caller, so that a `BrowserAutomation` in it acts as that caller.
remote_caller: ContextVar[RemoteCaller | None] = ContextVar("remote_caller", default=None)


def guest_profile(project: str, address: str) -> str:
    """The folder with a guest's cookies and site data. Like all of `.co/`, no caller can read it."""
    return os.path.join(project, ".co", "browsers", address)
