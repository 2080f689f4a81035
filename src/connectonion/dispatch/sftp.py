"""The kind of call that is an SFTP session. Each request in it is judged by the policy as it then stands.

Reading and writing are judged as `co cp` is. A copy never removes, renames or links, so those requests are run as the
caller's own `rm`, `rmdir`, `mv` and `ln`: only its whitelist can permit them, and its sandbox bounds them.
"""

import asyncio
import errno
import itertools
import os
import shlex
import stat
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from connectonion.audit.writer import AuditLog
from connectonion.core.calls import Call
from connectonion.core.errors import CallError, ConnectOnionError, ProtocolError
from connectonion.core.output import HeldOutput, Output, write_paced
from connectonion.core.result import SHELL_TOOL, Outcome
from connectonion.core.text import printable_lines
from connectonion.dispatch.bounds import bounds_for
from connectonion.dispatch.files import as_call_error
from connectonion.dispatch.kinds import Execution, Kind, PlainPermit
from connectonion.dispatch.sftp_files import REFUSED, SftpFiles
from connectonion.gate import refusals
from connectonion.gate.check import check_line
from connectonion.gate.permit import Refusal
from connectonion.gate.policy import Policy
from connectonion.protocol import sftp
from connectonion.protocol.files import DOWNLOAD, UPLOAD
from connectonion.protocol.frames import STDERR, STDOUT
from connectonion.protocol.sftp import Packet, Reply, Status
from connectonion.tools.threads import in_thread
from connectonion.view.pool import Views

OPEN_FILES = 512  # for each caller, over all its sessions
_ENTRIES_A_REPLY = 100
_OK = sftp.status(Status.OK)
_FLAGS = {sftp.APPEND: os.O_APPEND, sftp.CREATE: os.O_CREAT, sftp.TRUNCATE: os.O_TRUNC, sftp.EXCLUSIVE: os.O_EXCL}
_COMMANDS = {
    "remove": ("rm",),
    "rmdir": ("rmdir",),
    "rename": ("mv", "-T"),
    "posix-rename": ("mv", "-T"),
    "symlink": ("ln", "-sT", "--"),
    "hardlink": ("ln", "-T"),
}
_LOOKS = ("stat", "lstat", "realpath", "readlink", "opendir", "statvfs")  # logged only if they are refused
_STATUS_OF_ERROR = dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ELOOP), Status.MISSING) | dict.fromkeys(
    (errno.EACCES, errno.EPERM, errno.EROFS), Status.DENIED
)


class Services(NamedTuple):
    """What a session needs of the dispatcher."""

    views: Views
    audit: AuditLog
    policy: Callable[[], Policy]
    execute: Callable[[Call, Output], Awaitable[Outcome]]


class SftpKind(Kind[PlainPermit]):
    def __init__(self, services: Services) -> None:
        self._services = services
        self._open_files: defaultdict[str, set[int]] = defaultdict(set)  # descriptors, by caller

    async def check(self, execution: Execution, *, approved: bool) -> PlainPermit | Refusal:
        call, policy = execution.call, execution.policy
        if call.tool != sftp.SFTP or call.args or execution.stdin is None:
            return refusals.failed("wrong arguments for an SFTP session")
        if policy.has_login(call.caller):
            return PlainPermit(SHELL_TOOL)
        if tools := [tool for tool in (DOWNLOAD, UPLOAD) if policy.permits_tool(tool, call.caller)]:
            return PlainPermit(", ".join(tools))
        return refusals.blocked("SFTP and scp need the tool `read` or `write`, and this caller has neither.")

    async def run(self, permit: PlainPermit, execution: Execution) -> Outcome:
        execution.started = time.monotonic()
        session = _Session(self._services, execution, self._open_files[execution.call.caller.address])
        packets = sftp.PacketReader()
        assert execution.stdin
        try:
            while piece := await execution.stdin.read():
                for packet in packets.feed(piece):
                    await write_paced(execution.output, STDOUT, await session.answer(packet))
        except ProtocolError as error:
            return Outcome("failed", str(error))
        finally:
            session.close()
        return Outcome()


@dataclass(slots=True)
class _Handle:
    """An open file or folder."""

    fd: int
    path: str
    tools: tuple[str, ...]  # what it was opened for
    policy: Policy  # that last permitted it
    real: str = ""  # of a file that is being written
    entries: Iterator[tuple[str, os.stat_result]] | None = None


class _Session:
    """Answers requests in order. Each `_on_NAME` answers one, on a thread."""

    _files: SftpFiles

    def __init__(self, services: Services, execution: Execution, open_files: set[int]) -> None:
        self._services, self._execution, self._call = services, execution, execution.call
        self._handles: dict[bytes, _Handle] = {}
        self._names = (str(number).encode() for number in itertools.count())
        self._open_files, self._last_reason = open_files, ""

    async def answer(self, packet: Packet) -> bytes:
        if packet.kind == sftp.INIT:
            return sftp.greeting()
        try:
            name = packet.name()
            reply = await self._reply(name, packet) if name else sftp.status(Status.UNSUPPORTED)
        except REFUSED as error:
            reply = await self._failure(Status.DENIED, str(as_call_error(error)))
        except OSError as error:
            reply = sftp.status(_STATUS_OF_ERROR.get(error.errno or 0, Status.FAILED), error.strerror or "")
        except (ProtocolError, OverflowError, ValueError) as error:  # such as an offset or a name that no file has
            reply = sftp.status(Status.MALFORMED, str(error))
        except ConnectOnionError as error:
            reply = await self._failure(Status.FAILED, str(error))
        return reply.packet(packet.id)

    async def _failure(self, code: Status, reason: str) -> Reply:
        """The reason goes to stderr too, since OpenSSH's clients show only the code. A repeat is left out."""
        if reason != self._last_reason:
            self._last_reason = reason
            await write_paced(self._execution.output, STDERR, f"{printable_lines(reason)}\n".encode(errors="replace"))
        return sftp.status(code, reason)

    def close(self) -> None:
        """Close what is open, once no thread is using it."""
        if (thread := self._execution.thread) and not thread.done():
            thread.add_done_callback(lambda _: self.close())
            return
        for name in list(self._handles):
            with suppress(OSError):
                self._release(name)

    async def _reply(self, name: str, packet: Packet) -> Reply:
        policy, caller = self._services.policy(), self._call.caller
        if name not in ("read", "write", "close") or not self._handles or policy is not self._files.policy:
            views = self._services.views
            reading, writing = [await bounds_for(views, caller, policy, writes=writes) for writes in (False, True)]
            self._files = SftpFiles(self._call, policy, reading, writing)
        if name in _COMMANDS:
            return await self._run_command(name, packet)
        on_request: Callable[..., Reply] = getattr(self, f"_on_{name}")
        thread = in_thread(self._look, on_request, packet.path()) if name in _LOOKS else in_thread(on_request, packet)
        self._execution.thread = thread
        thread.add_done_callback(asyncio.Future.exception)  # take its exception, or asyncio may log it as unhandled
        return await asyncio.shield(thread)

    def _look(self, on_request: Callable[[str], Reply], path: str) -> Reply:
        with self._refusal_logged(DOWNLOAD, path):
            return on_request(path)

    async def _run_command(self, name: str, packet: Packet) -> Reply:
        files, paths = self._files, [packet.path() for _ in range(1 if name in ("remove", "rmdir") else 2)]
        words = list(map(files.as_word, paths))
        if name == "symlink":
            words[0] = paths[0]  # the link's text
        call = Call(
            SHELL_TOOL, {"command": shlex.join([*_COMMANDS[name], *words])}, self._call.caller, self._call.exec_id
        )
        await in_thread(self._prepare_command, name, paths, call)
        outcome = await self._services.execute(call, HeldOutput(1 << 20))
        if outcome.error_kind == "blocked":
            raise CallError("blocked", str(outcome.error))
        return sftp.status(Status.FAILED, str(outcome.error)) if outcome.error_kind else _OK

    def _prepare_command(self, name: str, paths: list[str], call: Call) -> None:
        """Raise what a client tells apart, which an exit code does not."""
        files = self._files
        with suppress(*REFUSED):  # the command then has its own say
            if name != "symlink":
                files.own_status(paths[0])
            if name == "rename":  # unlike `posix-rename`, it replaces nothing
                with suppress(FileNotFoundError):
                    files.own_status(paths[1])
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        if files.policy.works_in_sandbox(call.caller):
            verdict = check_line(call, files.policy, approved=False)
            if not isinstance(verdict, Refusal) and any(each.confinement != "sandbox" for each in verdict.launches):
                raise CallError(
                    "blocked", f"blocked: `{_COMMANDS[name][0]}` runs outside your sandbox, on other files."
                )

    @contextmanager
    def _refusal_logged(self, tool: str, path: str) -> Iterator[Call]:
        call = replace(self._call, tool=tool, args={"path": path})
        try:
            yield call
        except REFUSED as error:
            self._services.audit.decision(call, allowed=False, reason=str(as_call_error(error)))
            raise

    @contextmanager
    def _logged(self, tools: tuple[str, ...], path: str) -> Iterator[None]:
        """Around the opening or changing of a path: judge it, and log it as a call of the last of the tools."""
        with self._refusal_logged(tools[-1], path) as call:
            entries = [self._files.entry(tool, path) for tool in tools]
        audit = self._services.audit
        record, error_kind = audit.decision(call, allowed=True, entry=entries[-1]), "failed"
        try:
            yield
            error_kind = ""
        finally:
            audit.outcome(record, exit_code=None, error_kind=error_kind or None, duration_ms=0)

    def _require_room(self) -> None:
        if len(self._open_files) >= OPEN_FILES:
            raise CallError("limit", f"limit: a caller may have {OPEN_FILES} files open over SFTP. Close some.")

    def _keep(self, handle: _Handle) -> Reply:
        self._handles[name := next(self._names)] = handle
        self._open_files.add(handle.fd)
        return sftp.handle(name)

    def _release(self, name: bytes) -> None:
        if handle := self._handles.pop(name, None):
            self._open_files.discard(handle.fd)
            os.close(handle.fd)

    def _handle(self, packet: Packet, tool: str | None = None) -> _Handle:
        """The handle that a request names, if it was opened for this tool, and an edit has not withdrawn that."""
        handle = self._handles.get(packet.string())
        if handle is None or tool not in (None, *handle.tools):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        if handle.policy is not self._files.policy:
            for each in handle.tools:
                self._files.entry(each, handle.path)
            handle.policy = self._files.policy
        return handle

    def _on_open(self, packet: Packet) -> Reply:
        path, asked, mode, files = packet.path(), packet.number(), packet.attributes().mode, self._files
        self._require_room()
        if not asked & sftp.WRITE and not asked & sftp.CREATE:
            with self._logged((DOWNLOAD,), path):
                return self._keep(_Handle(files.open_to_read(path), path, (DOWNLOAD,), files.policy))
        tools = (DOWNLOAD, UPLOAD) if asked & sftp.READ else (UPLOAD,)
        flags = sum(flag for bit, flag in _FLAGS.items() if asked & bit)
        with self._logged(tools, path):
            real = files.real_target(path)
            fd = files.open_to_write(path, flags, 0o666 if mode is None else mode)
            return self._keep(_Handle(fd, path, tools, files.policy, real))

    def _on_opendir(self, path: str) -> Reply:
        path = os.path.join(path, "")
        self._require_room()
        folder = self._files.open_folder(path)
        return self._keep(
            _Handle(folder.fileno(), path, (DOWNLOAD,), self._files.policy, entries=self._files.entries_of(folder))
        )

    def _on_close(self, packet: Packet) -> Reply:
        self._release(packet.string())
        return _OK

    def _on_read(self, packet: Packet) -> Reply:
        fd, offset = self._handle(packet, DOWNLOAD).fd, packet.number(8)
        return sftp.data(os.pread(fd, min(packet.number(), sftp.LONGEST_DATA), offset))

    def _on_write(self, packet: Packet) -> Reply:
        handle = self._handle(packet, UPLOAD)
        self._files.write(handle.fd, handle.real, packet.number(8), packet.string())
        return _OK

    def _on_fsync(self, packet: Packet) -> Reply:
        os.fsync(self._handle(packet).fd)
        return _OK

    def _on_readdir(self, packet: Packet) -> Reply:
        return sftp.listing(itertools.islice(self._handle(packet).entries or (), _ENTRIES_A_REPLY))

    def _on_stat(self, path: str) -> Reply:
        return sftp.attributes(self._files.status(path))

    def _on_lstat(self, path: str) -> Reply:
        return sftp.attributes(self._files.own_status(path))

    def _on_fstat(self, packet: Packet) -> Reply:
        return sftp.attributes(os.fstat(self._handle(packet).fd))

    def _on_setstat(self, packet: Packet) -> Reply:
        path, wanted = packet.path(), packet.attributes()
        with suppress(*REFUSED):
            path = os.path.join(path, "") if stat.S_ISDIR(self._files.status(path).st_mode) else path
        with self._logged((UPLOAD,), path):
            self._files.change(path, wanted)
        return _OK

    def _on_fsetstat(self, packet: Packet) -> Reply:
        handle, wanted = self._handle(packet), packet.attributes()
        if UPLOAD in handle.tools:
            self._files.change_open(handle.fd, wanted)
        else:
            with self._logged((UPLOAD,), handle.path):
                self._files.change(handle.path, wanted)
        return _OK

    def _on_mkdir(self, packet: Packet) -> Reply:
        path, mode = os.path.join(packet.path(), ""), packet.attributes().mode
        with self._logged((UPLOAD,), path):
            self._files.make_folder(path, 0o777 if mode is None else mode)
        return _OK

    def _on_realpath(self, path: str) -> Reply:
        return sftp.path(self._files.real_path(path))

    def _on_readlink(self, path: str) -> Reply:
        return sftp.path(self._files.link_text(path))

    def _on_statvfs(self, path: str) -> Reply:
        return sftp.disk(self._files.disk(path))

    def _on_limits(self, packet: Packet) -> Reply:
        return sftp.limits(OPEN_FILES)
