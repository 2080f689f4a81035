"""Keep a host's views: one of the whole machine, and a sandbox for each caller."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from connectonion.access.root import MACHINE, Root
from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError, Secrets
from connectonion.config.settings import Settings
from connectonion.core.calls import Caller
from connectonion.core.errors import CallError, UserError
from connectonion.gate.confinement import Support
from connectonion.gate.losses import loss, sandbox_loss
from connectonion.gate.policy import Policy
from connectonion.helper.channel import HelperChannel
from connectonion.proxy.handle import NetworkLog, WayOut
from connectonion.view.handle import View, ViewError
from connectonion.view.layout import Spec
from connectonion.view.probe import PYTHON
from connectonion.view.slow import off_loop_if_slow
from connectonion.view.specs import DraftPlace, make_denied_folders, sandbox_spec

_MAX_SANDBOXES = 64
_POLL_SECONDS = 0.5  # for folders that cannot be watched
_REST_SECONDS = 0.05  # between two searches while no command runs
_MID_SAVE_SECONDS = 0.3  # host.yaml can seem empty for this long while an editor saves it

DraftOf = Callable[[Caller, Scope, Settings], Awaitable[DraftPlace]]  # raises CallError
HomeOf = Callable[[Caller], str]  # makes the caller's lasting HOME, and returns its real path


@dataclass
class _Kept:
    """A caller's sandbox, with the scope and settings that it was last built or widened for."""

    view: View
    caller: Caller  # who used it last, which under `--in` is an admin
    scope: Scope
    settings: Settings
    draft: DraftPlace | None
    judged: tuple[Policy, Caller] | None  # the last policy that was found to take nothing away
    used_at: float = field(default_factory=time.monotonic)
    losing_since: float | None = None

    def follow(self, scope: Scope) -> None:
        if self.view.way_out and not self.view.spawner.closed:
            self.view.way_out.follow(scope)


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
        home_of: HomeOf,
    ) -> None:
        self._parent, self._scratch, self._network_log, self._draft_of = parent, scratch, network_log, draft_of
        self._machine: View | None = None
        self._retired: list[View] = []  # earlier views of the machine, in which commands still run
        self._sandboxes: dict[str, _Kept] = {}  # by the caller's address
        self._secrets: Secrets | None = None
        self._following: asyncio.Task[None] | None = None
        self._used = asyncio.Event()  # set when a command is about to start in a view
        self._home_of = home_of
        self._changing = defaultdict[str, asyncio.Lock](asyncio.Lock)
        # A running host sets these two. `readmit` gives a caller's current record, or None if it has lost access.
        self.readmit: Callable[[Caller], Caller | None] = lambda caller: caller
        self.policy: Callable[[], Policy] | None = None
        self.support, self.search_path = Support(), os.defpath

    async def machine(self, scope: Scope) -> View:
        """The view of the whole machine, with every secret of this scope masked. Raises CallError."""
        spec, view = Spec(str(self.support.bubblewrap), PYTHON, self.support.landlock, self._scratch), self._machine
        if view is None or not view.is_current():
            if view:
                view.spawner.retire()
                self._retired = [old for old in (*self._retired, view) if not old.spawner.closed]
            view = self._machine = View(self._parent(), spec)
            view.spawner.on_hold = self._used.set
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
        kept = self._sandboxes.get(owner.address)
        if kept and self.policy and not (kept.settings is settings and kept.scope == scope):
            # A line keeps the policy that it began with, and its later commands must not undo an edit.
            policy, admitted = self.policy(), self.readmit(caller)
            if admitted and policy.scope(admitted).draft == scope.draft:
                scope, settings = policy.scope(admitted).for_sandbox(), policy.settings
        draft = await self._draft_of(owner, scope, settings) if scope.draft else None
        kept = self._sandboxes.get(owner.address)
        if not (kept and _fits(kept, scope, settings, draft)):
            async with self._changing[owner.address]:
                kept = await self._fitted(caller, scope, settings, draft)
        view, kept.caller, kept.used_at = kept.view, caller, time.monotonic()
        self._follow(scope.secrets)
        if scope.denied_writes:
            make_denied_folders(scope)
        try:
            await view.prepare(scope.secrets, sandboxes=len(self._sandboxes))
        except ViewError as error:
            raise CallError("blocked", f"blocked: the sandbox could not be built, so nothing ran: {error}") from None
        return view

    async def _fitted(self, caller: Caller, scope: Scope, settings: Settings, draft: DraftPlace | None) -> _Kept:
        """The caller's sandbox, widened if it can go on, and otherwise a new one."""
        owner = caller.sandbox_owner
        try:
            # A stranger gets nothing on disk, since new keys are free.
            home = None if owner.is_stranger else self._home_of(owner)
        except (OSError, UserError) as error:
            if not owner.may_administer:
                raise CallError("failed", f"the host could not make your HOME, so nothing ran: {error}") from None
            home = None  # whoever must mend a full disk has to be able to look at it
        spec = await off_loop_if_slow(
            partial(sandbox_spec, scope, settings.limits, self.support, self.search_path, draft, home)
        )
        kept = self._sandboxes.get(owner.address)
        if kept and not (reason := _why_outdated(kept, scope, settings, spec)):
            await kept.view.widen(spec, scope)
            kept.follow(scope)
            kept.scope, kept.settings, kept.draft = scope, settings, draft
            return kept
        if kept:
            self.end_sandbox(owner.address, str(reason))
        self._make_room()
        view, judged = View(self._parent(), spec, scope), (self.policy(), owner) if self.policy else None
        view.spawner.on_hold = self._used.set
        view.way_out = WayOut(owner, scope, view, self._parent, self._network_log)
        kept = self._sandboxes[owner.address] = _Kept(view, caller, scope, settings, draft, judged)
        return kept

    def running(self, caller: Caller) -> View | None:
        """A caller's sandbox, if it has been built and has not ended."""
        kept = self._sandboxes.get(caller.sandbox_owner.address)
        return kept.view if kept and kept.view.root is not MACHINE and not kept.view.spawner.closed else None

    async def after_command(self, caller: Caller) -> None:
        """Call this when a sandboxed command that writes in place has ended."""
        if (view := self.running(caller)) and self._secrets:
            await view.after_command(self._secrets)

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

    def review(self) -> None:
        """End each sandbox whose caller has lost something, or that has been idle for too long."""
        now = time.monotonic()
        for address, kept in list(self._sandboxes.items()) if self.policy else ():
            assert self.policy
            policy, caller = self.policy(), self.readmit(kept.caller)
            if now - kept.used_at > min(1, policy.settings.limits.sandbox_idle_seconds / 2) and kept.view.is_in_use:
                kept.used_at = now
            if caller is None:
                self.end_sandbox(address, "its caller's access has ended")
            elif kept.draft and not kept.draft.is_current():
                self.end_sandbox(address, "its draft was discarded")
            elif lost := _loss(kept, policy, owner := caller.sandbox_owner):
                kept.losing_since = kept.losing_since or now
                if now - kept.losing_since >= _MID_SAVE_SECONDS:
                    self.end_sandbox(address, f"its caller lost {lost}")
            elif kept.view.spawner.closed or now - kept.used_at > policy.settings.limits.sandbox_idle_seconds:
                self.end_sandbox(address, "it was idle (limits: sandbox_idle_seconds)")
            elif kept.judged != (policy, owner) or kept.losing_since:
                kept.follow(policy.scope(caller).for_sandbox())
                kept.judged, kept.losing_since = (policy, owner), None

    def end_sandbox(self, address: str, reason: str) -> None:
        if (kept := self._sandboxes.pop(address, None)) and not kept.view.spawner.closed:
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

    def _make_room(self) -> None:
        if len(self._sandboxes) >= _MAX_SANDBOXES:
            unused = [address for address, kept in self._sandboxes.items() if not kept.view.spawner.users]
            if not unused:
                raise CallError("limit", f"limit: {_MAX_SANDBOXES} other callers are using a sandbox. Try again later.")
            oldest = min(unused, key=lambda address: self._sandboxes[address].used_at)
            self.end_sandbox(oldest, "it made room for another caller's")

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
            await self._rest()

    async def _rest(self) -> None:
        """Let changes gather while no command could see them. A search for each would halve the speed of an upload."""
        if not any(view.is_in_use for view in self._open_views()):
            self._used.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_REST_SECONDS):
                    await self._used.wait()


def _fits(kept: _Kept, scope: Scope, settings: Settings, draft: DraftPlace | None) -> bool:
    """Whether a sandbox can run a command with no change. Every command asks, so this must be quick."""
    view = kept.view
    is_same = kept.settings is settings and kept.scope == scope and kept.draft == draft
    waits_for_network = (scope.network is True) != view.spec.shares_network and not view.is_in_use
    return is_same and view.is_current() and not view.lacks_a_new_path() and not waits_for_network


def _why_outdated(kept: _Kept, scope: Scope, settings: Settings, spec: Spec) -> str | None:
    """Why a sandbox cannot be widened to this scope, or None."""
    view = kept.view
    if lost := sandbox_loss(kept.scope, scope, kept.settings.limits, settings.limits):
        return f"its caller lost {lost}"
    if spec.draft != view.spec.draft or (kept.draft and not kept.draft.is_current()):
        return "its draft was made or discarded"
    if spec.shares_network != view.spec.shares_network and not view.is_in_use:
        return "it was given the host's network"
    return None if view.is_current() else "a path of its scope was replaced, or had a disk mounted in it"


def _loss(kept: _Kept, policy: Policy, caller: Caller) -> str | None:
    if kept.judged is None or (kept.judged[0] is policy and kept.judged[1] == caller):
        return None
    return loss(*kept.judged, policy, caller)
