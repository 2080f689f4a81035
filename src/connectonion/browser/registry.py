"""The tabs by name, and who holds each. Nothing here waits, so a race for a tab has one winner."""

import asyncio
import math
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from connectonion.browser.protocol import BUSY, NO_TAB
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.browser_grammar.url_policy import HIDDEN, UrlPolicy
from connectonion.browser_grammar.urls import scheme_of, without_secrets
from connectonion.core.errors import UserError

if TYPE_CHECKING:
    from connectonion.browser.tab import Tab

CLAIM_SECONDS = 120
MAX_TABS = 100
MAX_CONVERSATIONS = 50  # a conversation that just stops never closes its tab
_TYPED = ("text", "js", "value", "key", "args_json", "option", "more")  # arguments that a listing masks


class TabUser(NamedTuple):
    """Who sent a command."""

    who: str | None  # None is anonymous
    url_policy: UrlPolicy | None = None  # None is local
    is_owner: bool = False  # remote, with the address of the host's owner


class TabEntry:
    """A tab's name, its claim and its queue of commands. The `Tab` itself comes with the first command."""

    def __init__(self, name: str, *, isolated: bool = False) -> None:
        self.name = name
        self.isolated = isolated
        self.tab: Tab | None = None
        self.queue = asyncio.Lock()
        self.active: dict[asyncio.Task[Any], tuple[TabUser, str]] = {}  # what runs or waits here
        self.purpose: str | None = None
        self._holder: TabUser | None = None
        self._until = 0.0
        self._last: tuple[BrowserCommand, float, TabUser] | None = None

    @property
    def holder(self) -> TabUser | None:
        """Who holds the tab, if anyone. A claim does not run out while a command of its holder runs."""
        is_running = any(user == self._holder for user, _ in self.active.values())
        return self._holder if is_running or time.time() < self._until else None

    def stops(self, user: TabUser) -> bool:
        """Whether a claim keeps this user out. The owner's remote claim does not keep out a local user."""
        holder = self.holder
        return holder is not None and holder.who != user.who and not (holder.is_owner and user.url_policy is None)

    def check_free_for(self, user: TabUser) -> None:
        if self.holder and self.stops(user):
            purpose = f" for {self.purpose!r}" if self.purpose else ""
            raise UserError(
                f"tab {self.name!r} is busy: {self.holder.who} holds it{purpose}, with {self._seconds_left()} s left. "
                "Open your own with `co browser tab open NAME --who YOU`, then use `co browser -t NAME ...`.",
                BUSY,
            )

    def claim(self, user: TabUser, purpose: str | None = None, seconds: float = 0) -> None:
        self.check_free_for(user)
        if user.who:
            if self._holder and self._holder.who != user.who:
                self.purpose, self._until = None, 0
            self._holder = user
            self._until = max(self._until, time.time() + max(seconds, CLAIM_SECONDS))
        self.purpose = purpose or self.purpose

    @contextmanager
    def used_by(self, user: TabUser, command: BrowserCommand) -> Iterator[None]:
        for step in command.steps:
            self.claim(user, step.args.get("purpose"), step.args.get("hours", 0) * 3600)
        task = asyncio.current_task()
        assert task is not None
        self.active[task] = (user, command.verb.name)
        self._last = (command, time.time(), user)
        try:
            yield
        finally:
            del self.active[task]
            if self._holder == user:
                self._until = max(self._until, time.time() + CLAIM_SECONDS)

    def row(self, viewer: TabUser) -> dict[str, Any]:
        """The tab as `tab ls` shows it. A URL can hold a password or a token, so only its user sees all of it."""
        command, last_at, user = self._last or (None, None, viewer)
        is_own = user.who == viewer.who
        is_stranger = not is_own and viewer.url_policy is not None

        def shown(url: str) -> str:
            if viewer.url_policy and viewer.url_policy.hides(url):
                return HIDDEN
            if is_own or scheme_of(url) not in ("http", "https"):
                return url
            return without_secrets(url, keep_path=not is_stranger)

        url = self.tab.url if self.tab else "about:blank"
        last_line = command.verb.name if command else None
        if command and shown(url) != HIDDEN and not is_stranger:
            args = {name: shown(value) if name == "url" else value for name, value in command.args.items()}
            words = [
                "***" if name in _TYPED else _spelt(args[name]) for name in command.verb.positional if name in args
            ]
            last_line = f"{last_line} {shlex.join(words)}".strip()[:200]
        return {
            "tab": self.name,
            "url": shown(url),
            "isolated": self.isolated,
            "who": self.holder.who if self.holder else None,
            "purpose": self.purpose,
            "last_line": last_line,
            "last_at": last_at and datetime.fromtimestamp(last_at, UTC).isoformat(timespec="seconds"),
            "active_requests": [{"who": user.who, "verb": verb} for user, verb in self.active.values()],
            "seconds_left": self._seconds_left() if self.holder else 0,
        }

    def _seconds_left(self) -> int:
        return max(math.ceil(self._until - time.time()), CLAIM_SECONDS if self.active else 0)


def _spelt(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


class TabRegistry:
    """One browser's tabs, by name. `main` is always there."""

    def __init__(self) -> None:
        self.entries = {"main": TabEntry("main")}

    def find(self, name: str) -> TabEntry:
        if name not in self.entries:
            raise UserError(
                f"no tab is named {name!r}. Open it with `co browser tab open {shlex.quote(name)}`; "
                "`co browser tab ls` lists the tabs.",
                NO_TAB,
            )
        return self.entries[name]

    def open(self, name: str | None, user: TabUser, purpose: str | None, seconds: float, isolated: bool) -> TabEntry:
        name = name or f"tab-{os.urandom(3).hex()}"
        if name not in self.entries and len(self.entries) >= MAX_TABS:
            raise UserError(f"{MAX_TABS} tabs are open, the limit. Close one with: co browser tab close NAME")
        entry = self.entries.setdefault(name, TabEntry(name, isolated=isolated))
        if isolated and not entry.isolated:
            raise UserError(
                f"tab {name!r} is already open, with the profile's logins. Give the isolated one another name."
            )
        entry.claim(user, purpose, seconds)
        return entry

    def remove(self, name: str, user: TabUser) -> TabEntry:
        entry = self.find(name)
        entry.check_free_for(user)
        if name == "main":
            self.entries[name] = TabEntry(name)
        else:
            del self.entries[name]
        return entry
