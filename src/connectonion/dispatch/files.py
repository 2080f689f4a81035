"""The kind of call that copies files. A download is judged as the tool `read`, and an upload as `write`."""

import asyncio
import os
import queue
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from connectonion.access.scope import LONGEST_PATH
from connectonion.access.secrets import SecretError
from connectonion.core.calls import Call
from connectonion.core.errors import CallError, ConnectOnionError
from connectonion.core.output import Input, write_paced
from connectonion.core.quick_work import may_take_long
from connectonion.core.result import BLOCKED_PREFIX, Outcome
from connectonion.dispatch.bounds import bounds_for
from connectonion.dispatch.gate_executor import may_leave_project
from connectonion.dispatch.kinds import Execution, Kind
from connectonion.gate import refusals
from connectonion.gate.check import check
from connectonion.gate.permit import LinePermit, Refusal, ToolPermit
from connectonion.gate.policy import Policy
from connectonion.gate.rules import Rule, deciding
from connectonion.protocol.files import DOWNLOAD, UPLOAD, is_name
from connectonion.protocol.frames import STDERR, STDOUT
from connectonion.tools import scoped, transfer
from connectonion.tools.bounds import AccessError, Bounds, OpenScope
from connectonion.tools.builtin import BUILT_IN
from connectonion.tools.receiver import Receiver
from connectonion.tools.running import ToolRun
from connectonion.tools.sender import Sender, Source
from connectonion.tools.threads import in_thread
from connectonion.view.pool import Views
from connectonion.view.slow import off_loop_if_slow

_ARGUMENTS = {DOWNLOAD: {"path", "recursive", "total", "follow_links"}, UPLOAD: {"path", "recursive", "names"}}
_PIECES_AHEAD = 2
_STOP_SECONDS = 2


class CopyPermit(NamedTuple):
    """Permission to copy: the sender or receiver that will do it, which holds the caller's scope."""

    entry: str
    end: Sender | Receiver


class CopyKind(Kind[CopyPermit]):
    """A download, whose stream of files is the call's stdout, or an upload, whose stream is its stdin."""

    def __init__(self, views: Views) -> None:
        self._views = views

    async def check(self, execution: Execution, *, approved: bool) -> CopyPermit | Refusal:
        call = execution.call
        if not _is_well_formed(call) or (call.tool == UPLOAD and execution.stdin is None):
            return refusals.failed("wrong arguments for a copy")
        bounds = await bounds_for(self._views, call.caller, execution.policy, writes=call.tool == UPLOAD)
        checker = CopyChecker(call, execution.policy, bounds)
        judge, path = checker.download if call.tool == DOWNLOAD else checker.upload, call.args["path"]
        try:
            return await (in_thread(judge) if may_leave_project(path) else off_loop_if_slow(judge))
        except ConnectOnionError as error:
            raise as_call_error(error) from None

    async def run(self, permit: CopyPermit, execution: Execution) -> Outcome:
        execution.started, end = time.monotonic(), permit.end
        try:
            await (_send(end, execution) if isinstance(end, Sender) else _receive(end, execution))
        except ConnectOnionError as error:
            raise as_call_error(error) from None
        await write_paced(execution.output, STDERR, end.tally.notes())
        return end.failed if isinstance(end, Sender) and end.failed else Outcome()


class CopyChecker:
    """Judges the paths that a copy names. What lies inside a folder is judged as the copy comes to it."""

    def __init__(self, call: Call, policy: Policy, scope: Bounds) -> None:
        self._call, self._policy = call, policy
        self._path: str = call.args["path"]
        self._has_login = policy.has_login(call.caller)
        self._scope = scope
        self._rules = policy.access(call.caller).whitelist.for_tool(call.tool)
        self._is_recursive = call.args.get("recursive") is True
        # Without a `when`, the entry that lets the copy start covers every path in it.
        self._path_check = self._why_refused if any(rule.entry.when for rule in self._rules) else None

    def download(self) -> CopyPermit | Refusal:
        scope = self._scope
        if self._has_login:
            scope = transfer.reading_anywhere(self._policy.scope(self._call.caller).secrets, self._path)
        elif DOWNLOAD in self._policy.own_tools:
            return refusals.blocked("This host has a tool of its own named `read`, so no entry permits a download.")
        entry = self._entry_for(os.path.join(self._path, "") if transfer.is_folder(scope, self._path) else self._path)
        if isinstance(entry, Refusal):
            return entry
        scoped.readable(scope, self._path)
        sender = Sender(
            [Source(scope, self._path)],
            recursive=self._is_recursive,
            follow_links=self._call.args.get("follow_links") is True,
            why_refused=self._path_check,
        )
        return CopyPermit(entry, sender)

    def upload(self) -> CopyPermit | Refusal:
        scope, names, link_scope = self._scope, self._call.args["names"], None
        if len(names) > 1:
            may_take_long()
        if self._has_login:
            link_scope = OpenScope(scope.secrets)
            scope = transfer.writing_below(scope.secrets.project, scope.secrets.home, "/")
        receiver = Receiver(
            scope,
            self._path,
            names,
            recursive=self._is_recursive,
            why_refused=self._path_check,
            link_scope=link_scope,
            takes_secrets=self._has_login,
        )
        entries = set()
        for path in map(receiver.path_for, names):
            entry = self._entry_for(path)
            if isinstance(entry, Refusal):
                return entry
            scoped.writable(scope, path)
            entries.add(entry)
        return CopyPermit(", ".join(sorted(entries)), receiver)

    def _entry_for(self, path: str) -> str | Refusal:
        """The entry that permits the tool on this path. A login needs none, but deny entries bind it too."""
        shell = self._policy.shell(self._call.caller)
        verdict: ToolPermit | LinePermit | Refusal
        if denial := self._denial(path):
            verdict = refusals.denied(f"The tool `{self._call.tool}`", denial)
        elif self._has_login and shell:
            return shell.entry.pattern
        else:
            verdict = check(self._call_for(path), self._policy)
        if isinstance(verdict, Refusal):  # never approvable: an approver could not tell what a folder holds
            return Refusal(" ".join(verdict.message.splitlines()), verdict.kind)
        return verdict.entry

    def _why_refused(self, path: str) -> str | None:
        if denial := self._denial(path):
            return f"is switched off on line {denial.entry.line} of host.yaml"
        call = self._call_for(path)
        is_listed = deciding((rule for rule in self._rules if rule.covers(call)), call.caller)
        return None if is_listed or self._has_login or path.endswith("/") else f"matches no entry for `{call.tool}`"

    def _denial(self, path: str) -> Rule | None:
        """A deny entry for a path, as it is written or as it really is, since `-r` comes to files through links."""
        if all(rule.entry.allowed for rule in self._rules):
            return None
        project, end = self._policy.project, "/" if path.endswith("/") else ""
        spellings = [path]
        if found := scoped.locate(self._scope, path):
            spellings += [found.path + end, os.path.relpath(found.path, project) + end]
        for rule in self._rules:
            if rule.entry.allowed:
                continue
            # One that looks at a file's content could not be applied to a stream, so it refuses every copy.
            is_about_content = "content" in rule.entry.when and rule.binds(self._call.caller)
            if is_about_content or any(rule.covers(self._call_for(each)) for each in spellings):
                return rule
        return None

    def _call_for(self, path: str) -> Call:
        """The copy of one path, as a call of the tool. `recursive` is kept so that no grant for the tool matches it."""
        return replace(self._call, args={"path": path, "recursive": self._is_recursive})


async def _send(sender: Sender, execution: Execution) -> None:
    async def write(data: bytes) -> None:
        if data and not execution.output.ready:
            await execution.output.wait_ready()
        execution.output.write(STDOUT, data)

    run = ToolRun(BUILT_IN[DOWNLOAD], write)
    try:
        await run.run(partial(sender.stream, with_total=execution.call.args.get("total") is True))
    finally:
        execution.thread = run.thread


async def _receive(receiver: Receiver, execution: Execution) -> None:
    """Hand stdin to the receiver, on a thread. Ending its stream early stops it, and removes a partial file."""
    loop, room = asyncio.get_running_loop(), asyncio.Semaphore(_PIECES_AHEAD)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def pieces() -> Iterator[bytes]:
        while piece := inbox.get():
            with suppress(RuntimeError):  # the host has stopped
                loop.call_soon_threadsafe(room.release)
            yield piece

    async def feed(stdin: Input) -> None:
        while await room.acquire() and (piece := await stdin.read()):
            inbox.put(piece)
        inbox.put(b"")

    assert execution.stdin
    feeding = asyncio.create_task(feed(execution.stdin))
    thread = execution.thread = in_thread(receiver.receive, pieces())
    thread.add_done_callback(asyncio.Future.exception)  # take its exception, or asyncio logs it as unhandled
    try:
        await asyncio.wait([thread])
    finally:
        feeding.cancel()
        inbox.put(b"")
        await asyncio.wait([thread], timeout=_STOP_SECONDS)
    thread.result()
    execution.output.write(STDOUT, receiver.tally.summary().encode())


def _is_well_formed(call: Call) -> bool:
    if call.tool not in _ARGUMENTS or not call.args.keys() <= _ARGUMENTS[call.tool]:
        return False
    path, names = call.args.get("path"), call.args.get("names")
    if call.tool == UPLOAD and not (isinstance(names, list) and names):
        return False
    return bool(path) and _is_path(path) and all(_is_path(name) and (is_name(name) or not name) for name in names or ())


def _is_path(text: object) -> bool:
    try:
        return isinstance(text, str) and "\0" not in text and len(os.fsencode(text)) <= LONGEST_PATH
    except UnicodeEncodeError:
        return False


def as_call_error(error: ConnectOnionError) -> CallError:
    if isinstance(error, CallError):
        return error
    if isinstance(error, SecretError | AccessError):
        return CallError("blocked", f"{BLOCKED_PREFIX} {error}.")
    return CallError("failed", str(error))
