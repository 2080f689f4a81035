"""A host's views: one of the whole machine, and a sandbox for each caller. Each is replaced when it is outdated."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from connectonion.access.root import MACHINE, Root
from connectonion.access.scope import SYSTEM_PATHS, Scope
from connectonion.access.secrets import SecretError, Secrets
from connectonion.config.settings import Settings
from connectonion.core.calls import Caller
from connectonion.core.errors import CallError
from connectonion.gate.confinement import Support
from connectonion.gate.policy import Policy
from connectonion.helper.channel import HelperChannel
from connectonion.proxy.handle import NetworkLog, WayOut
from connectonion.view.handle import View, ViewError
from connectonion.view.layout import Spec
from connectonion.view.probe import PYTHON
from connectonion.view.slow import off_loop_if_slow

_MAX_SANDBOXES = 64
_POLL_SECONDS = 0.5  # for folders that cannot be watched


class DraftPlace(Protocol):
    """Where a caller's draft is. A sandbox that was built on one that is not equal must be built again."""

    @property
    def folder(self) -> str: ...

    @property
    def read_only(self) -> tuple[str, ...]:
        """The project's own paths that show in it."""

    def is_current(self) -> bool:
        """False once the draft has been discarded."""


DraftOf = Callable[[Caller, Scope, Settings], Awaitable[DraftPlace]]  # raises CallError


class _Kept(NamedTuple):
    view: View
    caller: Caller  # who used it last, which under `--in` is an admin
    secrets: Secrets  # as they were then
    draft: DraftPlace | None


class Views:
    """Builds views as they are needed, and keeps their masks up to date while commands run in them.

    `parent` gives the spawner that starts keepers. `network_log` records what sandboxes reach.
    """

    def __init__(
        self,
        parent: Callable[[], HelperChannel],
        scratch: str,
        network_log: NetworkLog,
        draft_of: DraftOf,
    ) -> None:
        self._parent, self._scratch, self._network_log, self._draft_of = parent, scratch, network_log, draft_of
        self._machine: View | None = None
        self._retired: list[View] = []  # earlier views of the machine, in which commands still run
        self._sandboxes: dict[str, _Kept] = {}  # by the caller's address, the most recently used last
        self._secrets: Secrets | None = None
        self._following: asyncio.Task[None] | None = None
        self.support, self.search_path = Support(), os.defpath

    async def machine(self, scope: Scope) -> View:
        """The view of the whole machine, with every secret of this scope masked. Raises CallError."""
        spec, view = Spec(str(self.support.bubblewrap), PYTHON, self.support.landlock, self._scratch), self._machine
        if view is None or not view.is_current(spec):
            if view:
                view.spawner.retire()
                self._retired = [old for old in (*self._retired, view) if not old.spawner.closed]
            view = self._machine = View(self._parent(), spec)
        self._follow(scope.secrets)
        view.spawner.hold()  # or another call could retire it while this one waits
        try:
            await view.prepare(scope.secrets, [root for root in scope.read or () if root != "/"])
        except ViewError as error:
            raise CallError(
                "blocked", f"blocked: the host could not hide its secrets, so nothing ran: {error}"
            ) from None
        finally:
            asyncio.get_running_loop().call_soon(view.spawner.release)
        return view

    async def sandbox(self, caller: Caller, scope: Scope, settings: Settings) -> View:
        """A caller's own sandbox, ready for a command. Raises CallError."""
        scope, owner = scope.for_sandbox(), caller.sandbox_owner
        draft = await self._draft_of(owner, scope, settings) if scope.draft else None
        spec = self._sandbox_spec(scope, settings, draft)
        kept = self._sandboxes.get(owner.address)
        if kept and kept.draft == draft and _still_serves(kept, scope) and kept.view.is_current(spec):
            view = self._sandboxes.pop(owner.address).view
        else:
            self._make_room(owner)
            _make_missing_folders(scope)
            view = View(self._parent(), spec, scope)
            view.way_out = WayOut(owner, scope, view, self._parent, self._network_log)
        self._sandboxes[owner.address] = _Kept(view, caller, scope.secrets, draft)
        self._follow(scope.secrets)
        try:
            await view.prepare(scope.secrets)
        except ViewError as error:
            raise CallError("blocked", f"blocked: the sandbox could not be built, so nothing ran: {error}") from None
        return view

    def running(self, caller: Caller) -> View | None:
        """A caller's sandbox, if it has been built and has not ended."""
        kept = self._sandboxes.get(caller.sandbox_owner.address)
        return kept.view if kept and kept.view.root is not MACHINE and not kept.view.spawner.closed else None

    async def root_for(self, caller: Caller, policy: Policy, *, writes: bool = False) -> Root:
        """The root through which the host opens files for a caller. Raises CallError.

        A caller with a sandboxed shell or a draft gets what its sandbox sees. Others read through the view of the
        machine. That view is read-only, so for their writes, as without bubblewrap, the classifier stands alone.
        """
        scope = policy.scope(caller)
        if scope.draft and not self.support.bubblewrap:
            raise CallError("blocked", self.support.why_no_sandbox())
        if not self.support.bubblewrap or policy.has_login(caller):
            return MACHINE
        if policy.works_in_sandbox(caller):
            return (await self.sandbox(caller, scope, policy.settings)).root
        return MACHINE if writes or policy.settings.sandbox == "off" else (await self.machine(scope)).root

    def review(self, scope_of: Callable[[Caller], Scope | None]) -> None:
        """End each sandbox whose caller's scope has changed. `scope_of` gives None for one who has lost access."""
        for address, kept in list(self._sandboxes.items()):
            scope = scope_of(kept.caller)
            if scope is None or not _still_serves(kept, scope.for_sandbox()):
                self.end_sandbox(address, "its caller's access has changed")
            elif kept.draft and not kept.draft.is_current():
                self.end_sandbox(address, "its draft was discarded")

    def end_sandbox(self, address: str, reason: str) -> None:
        if kept := self._sandboxes.pop(address, None):
            kept.view.spawner.why_closed = f"the sandbox was ended, because {reason}"
            kept.view.close()

    def close(self) -> None:
        if self._following:
            self._following.cancel()
        for address in list(self._sandboxes):
            self.end_sandbox(address, "the host stopped")
        for view in self._open_views():
            view.close()

    def _open_views(self) -> list[View]:
        views = (self._machine, *self._retired, *(kept.view for kept in self._sandboxes.values()))
        return [view for view in views if view and not view.spawner.closed]

    def _sandbox_spec(self, scope: Scope, settings: Settings, draft: DraftPlace | None) -> Spec:
        limits = settings.limits
        # The sandbox's first process must be the host's Python, and not the caller's copy of it.
        own_python = [prefix] if scope.is_in_draft(prefix := os.path.realpath(sys.base_prefix)) else []
        return Spec(
            str(self.support.bubblewrap),
            PYTHON,
            self.support.landlock,
            project=scope.project,
            home=scope.secrets.home,
            read=scope.read or (),
            write=scope.write,
            protected=tuple(held.path for held in scope.protected),
            system=SYSTEM_PATHS,
            search_path=self.search_path,
            shares_network=scope.network is True,
            processes=limits.sandbox_processes,
            memory_bytes=limits.sandbox_memory_bytes,
            tmp_bytes=limits.sandbox_tmp_bytes,
            draft=draft.folder if draft else None,
            beside_draft=(*draft.read_only, *own_python) if draft else (),
        )

    def _make_room(self, caller: Caller) -> None:
        self.end_sandbox(caller.address, "its caller's scope has changed")
        if len(self._sandboxes) >= _MAX_SANDBOXES:
            idle = next((address for address, kept in self._sandboxes.items() if not kept.view.spawner.users), None)
            if idle is None:
                raise CallError("limit", f"limit: {_MAX_SANDBOXES} other callers are using a sandbox. Try again later.")
            self.end_sandbox(idle, "it made room for another caller's")

    def _follow(self, secrets: Secrets) -> None:
        if secrets is not self._secrets or not self._following or self._following.done():
            if self._following:
                self._following.cancel()
            self._secrets, self._following = secrets, asyncio.create_task(self._follow_changes(secrets))

    async def _follow_changes(self, secrets: Secrets) -> None:
        """Mask each secret as it appears, for the sake of the commands that already run."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the host has stopped
                loop.call_soon_threadsafe(changed.set)

        finder = await off_loop_if_slow(lambda: secrets.finder)
        finder.on_change, watch = wake, finder.watch
        while views := self._open_views():
            with suppress(SecretError):  # each view meets the same error, and ends
                await off_loop_if_slow(secrets.search)
            for view in views:
                await view.update(secrets, between_commands=False)
            if watch.fd >= 0:
                loop.add_reader(watch.fd, changed.set)
            try:
                while not changed.is_set():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_SECONDS if watch.polled else None):
                            await changed.wait()
                    if any(view.is_in_use for view in self._open_views()):
                        break
            finally:
                changed.clear()
                if watch.fd >= 0:
                    loop.remove_reader(watch.fd)


def _still_serves(kept: _Kept, scope: Scope) -> bool:
    """Whether a sandbox may go on, with its proxy now following this scope. A process may hold a new secret open."""
    old, new = kept.secrets.settings, scope.secrets.settings
    way_out = kept.view.way_out
    if not way_out or not ({*new.secrets} <= {*old.secrets} and {*old.public} <= {*new.public}):
        return False
    if scope != way_out.scope and (
        way_out.scope.with_reach_of(scope) != scope or not scope.keeps_reach_of(way_out.scope)
    ):
        return False
    way_out.follow(scope)
    return True


def _make_missing_folders(scope: Scope) -> None:
    """Only what exists can be mounted. A `write` path with an extension is taken for a file, and left to the owner."""
    for path in scope.in_place:
        is_folder = not os.path.splitext(path)[1] and not path.startswith("/dev/")
        if (
            is_folder
            and not os.path.lexists(path)
            and os.path.realpath(path) == path
            and not scope.why_unwritable(path)
        ):
            with suppress(OSError):
                os.makedirs(path)
