"""A running host's side of drafts: having each ready for its caller, and taking checkpoints off the calls' path.

Drafts are polled for changes, since watching them would let a caller use up the user's inotify watches.
"""

import asyncio
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError
from connectonion.config.settings import Settings
from connectonion.core.calls import DRAFT_VARIABLE, Caller
from connectonion.core.command import CommandResult
from connectonion.core.errors import CallError, ConnectOnionError, UserError
from connectonion.drafts.draft import Draft
from connectonion.drafts.folder import Folder
from connectonion.drafts.history import Refs
from connectonion.drafts.opening import locked, opened
from connectonion.drafts.room import LimitError
from connectonion.tools.threads import in_thread
from connectonion.view.slow import off_loop_if_slow

_QUIET_SECONDS = 1
_BUSY_SECONDS = 60  # a draft that is never quiet gets a checkpoint this often
_LONGEST_PAUSE = 300
_REST = 10  # between two looks at a draft, rest this many times as long as one takes, or a tenth of its idle time


class Place(NamedTuple):
    """Where a draft's files are. A sandbox that was built on another place must be built again."""

    folder: str
    read_only: tuple[str, ...]  # real paths of the project, to show on top of it
    writable: tuple[str, ...]  # under a narrower `write`, its paths in the folder, and `.git`. Each is a mount.
    identity: object

    def is_current(self) -> bool:
        """False once the draft has been discarded or has moved to another key, or a mount in it has fallen off."""
        return _identity(self.folder, self.writable) == self.identity


def _identity(folder: str, writable: Sequence[str]) -> object:
    """When the draft was made, and the inodes of some paths in it."""
    try:
        made = os.stat(f"{os.path.dirname(folder)}/store/config").st_mtime_ns
        return made, *(status and status.st_ino for status in map(Folder(folder).status, writable))
    except OSError:
        return None


@dataclass
class _State:
    """What the host knows of one caller's draft."""

    caller: Caller
    scope: Scope
    settings: Settings
    place: Place | None = None
    inputs: object = None  # all that `place` depends on
    preparing: "asyncio.Task[Place] | None" = None
    watcher: "asyncio.Task[None] | None" = None
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    active: float = field(default_factory=time.monotonic)  # when a call last ran, or a change was last seen
    changing_since: float | None = None
    refs: Refs | None = None  # as they were at the last look
    look_seconds: float = 0  # what the last look cost
    quiet_seconds: float = 0  # how long a change had been left alone then, if not yet for long enough


class Drafts:
    """The drafts of one host's callers. All the work on their files is done in threads."""

    def __init__(self, project: str) -> None:
        self._project = project
        self._states: dict[str, _State] = {}
        self._calls = Counter[str]()  # those that are running, by the caller's address
        self._commands = defaultdict[str, asyncio.Lock](asyncio.Lock)  # so that each has one process at a time

    def close(self) -> None:
        for state in self._states.values():
            for task in filter(None, (state.preparing, state.watcher)):
                task.cancel()

    def prepare(self, caller: Caller, scope: Scope, settings: Settings) -> "asyncio.Task[Place]":
        """Start making a caller's draft, or bringing it up to date, unless that is under way."""
        state = self._states.setdefault(caller.address, _State(caller, scope, settings))
        state.caller, state.scope, state.settings = caller, scope, settings
        if state.preparing is None or state.preparing.done():
            state.preparing = asyncio.create_task(self._prepare(state))
            state.preparing.add_done_callback(lambda task: task.cancelled() or task.exception())  # `ready` reports it
        return state.preparing

    async def ready(self, caller: Caller, scope: Scope, settings: Settings) -> Place:
        """A caller's draft, made if need be, with nothing in it that the caller may not have. Raises CallError."""
        try:
            inputs = await off_loop_if_slow(partial(_inputs, scope))
            while state := self._states.get(caller.address):
                state.caller, state.settings = caller, settings
                if state.place and state.inputs == inputs and state.place.is_current():
                    return state.place
                if state.preparing is None or state.preparing.done():
                    break
                await asyncio.shield(state.preparing)  # it may have begun before the latest change
            return await asyncio.shield(self.prepare(caller, scope, settings))
        except (UserError, SecretError, OSError) as error:
            message = f"the host has no draft ready for you: {error}"
            raise CallError("limit" if isinstance(error, LimitError) else "failed", message) from None

    async def _prepare(self, state: _State) -> Place:
        state.place = None
        state.inputs, state.place = await in_thread(_make_ready, state.caller, state.scope, state.settings)
        if state.watcher is None or state.watcher.done():
            state.watcher = asyncio.create_task(self._watch(state))
        return state.place

    @contextmanager
    def working(self, caller: Caller) -> Iterator[None]:
        """Goes around each call in a caller's draft, so that a checkpoint soon follows what the call changes."""
        self._note(caller, 1)
        try:
            yield
        finally:
            self._note(caller, -1)

    def _note(self, caller: Caller, calls: int) -> None:
        self._calls[caller.address] += calls
        if state := self._states.get(caller.address):
            state.active = time.monotonic()
            state.woken.set()

    async def _watch(self, state: _State) -> None:
        """Look at a draft every second while it is in use, and ever less often after, for its background processes."""
        while state.place is None or state.place.is_current():
            state.woken.clear()
            await asyncio.sleep(max(_QUIET_SECONDS - state.quiet_seconds, _REST * state.look_seconds))
            state.quiet_seconds = 0
            if self._calls[state.caller.address]:
                state.active = time.monotonic()
            with suppress(ConnectOnionError, OSError):  # such as a full disk: the next look tries again
                if state.place:
                    await in_thread(_look, state, os.path.dirname(state.place.folder))
            if (pause := min(_LONGEST_PAUSE, (time.monotonic() - state.active) / _REST - _QUIET_SECONDS)) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(state.woken.wait(), pause)

    async def command(self, caller: Caller, scope: Scope, settings: Settings, words: Sequence[str]) -> CommandResult:
        """Run `co draft WORDS` on the caller's own draft, as a process of its own. Raises CallError."""
        if scope.draft:
            await self.ready(caller, scope, settings)
        async with self._commands[caller.address]:
            return await self._run(caller, words)

    async def _run(self, caller: Caller, words: Sequence[str]) -> CommandResult:
        environment = {name: value for name, value in os.environ.items() if name != "CO_KEY"}
        # -P keeps the project out of the import path.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "connectonion", "draft", *words),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            cwd=self._project,
            env=environment | {DRAFT_VARIABLE: caller.address},
            start_new_session=True,
        )
        try:
            stdout, stderr = await process.communicate()
        finally:
            with suppress(ProcessLookupError):
                process.kill()  # if it is cancelled. The journal makes that safe.
        code = await process.wait()
        return CommandResult(code if code >= 0 else 128 - code, stdout, stderr)


def _inputs(scope: Scope) -> object:
    """All that decides what a draft may hold, and what shows in it. It is quick to make and to compare."""
    named = [path for path in scope.read or () if path.startswith(f"{scope.project}/")]
    return scope, scope.secrets.settings, scope.secrets.search(), list(map(os.path.lexists, named))


def _make_ready(caller: Caller, scope: Scope, settings: Settings) -> tuple[object, Place]:
    inputs = _inputs(scope)
    with opened(caller, scope, settings.limits, making=True) as draft:
        read_only = draft.project.shown_read_only()
        for path in (*read_only, *filter(None, draft.project.write)):
            _make_mount_point(draft, path, is_shown=path in read_only)
        # The draft's repository is the caller's own, however narrow its `write` is.
        folder, writable = draft.files.path, () if "" in draft.project.write else (*draft.project.write, ".git")
        return inputs, Place(folder, tuple(map(draft.project.real, read_only)), writable, _identity(folder, writable))


def _make_mount_point(draft: Draft, path: str, *, is_shown: bool) -> None:
    """Give a path of the project that the sandbox mounts a place in the draft, if the caller has left it free."""
    with suppress(OSError):
        if draft.project.files.is_folder(path):
            with draft.files.opened(path, make=True):
                pass
        elif is_shown and not draft.files.status(path):
            draft.files.write(path, b"")


def _look(state: _State, folder: str) -> None:
    """Take a checkpoint if the draft has changed, and has been quiet since."""
    with locked(folder, state.caller, state.scope, state.settings.limits) as draft:
        started = time.thread_time()
        scan, refs, now = draft.scan(), draft.repository.refs(), time.monotonic()
        state.look_seconds = time.thread_time() - started
        if scan.has_changes:
            state.active, state.changing_since = now, state.changing_since or now
            if scan.quiet_seconds < _QUIET_SECONDS and now - state.changing_since < _BUSY_SECONDS:
                state.quiet_seconds = min(scan.quiet_seconds, _QUIET_SECONDS * 0.9)
                return
        files = scan.snapshot(draft.room()).tree
        if files != draft.record.checkpoints[-1].files or refs != state.refs:
            draft.checkpoint("quiet", files)
            draft.tidy()
        state.refs, state.changing_since = refs, None
