"""The caller's end of a copy: an `Upload` or a `Download`, each one call however many files it holds."""

import os
import stat
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import takewhile

from connectonion.access.secrets import Secrets
from connectonion.client import local_streams
from connectonion.client.call import CallHandle, Transport, events_of, events_of_async, new_request
from connectonion.core.errors import CallError, ConnectOnionError, UserError
from connectonion.core.result import CANCELLED, Chunk, ExecResult, Outcome
from connectonion.core.store import StrPath
from connectonion.core.text import printable
from connectonion.protocol.channel import Event
from connectonion.protocol.files import COPY, DOWNLOAD, UPLOAD, reports_a_loss
from connectonion.protocol.messages import Request
from connectonion.tools import transfer
from connectonion.tools.bounds import OpenScope
from connectonion.tools.receiver import Receiver, receive_into
from connectonion.tools.sender import Sender, Source, StreamSource
from connectonion.tools.transfer import Tally

_NOTES_BYTES = 64 << 10
_STOP_SECONDS = 3
_INCOMPLETE = Outcome(
    "failed", "the copy is not whole, since something was left out. --allow-skipped (allow_skipped=True) accepts that."
)


class Upload:
    """Sends the same files to one host or to several. Each host's are read as it takes them, so none waits for another.

    `problem` is set if a source cannot be sent, and then no host is called: a mistyped name copies nothing.
    """

    def __init__(
        self,
        hosts: Mapping[str, Transport],
        local: Sequence[StrPath],
        path: StrPath,
        *,
        recursive: bool = True,
        timeout: float | None = None,
        follow_links: bool = False,
        allow_skipped: bool = False,
    ) -> None:
        self.problem: ConnectOnionError | None = None
        self._hosts, self._allows_skipped = hosts, allow_skipped
        self._total: int | None = None
        self._calls: dict[CallHandle, tuple[str, Sender]] = {}
        self._results: dict[str, ExecResult] = {}
        paths = [os.fspath(each) for each in local]
        args = {"path": os.fspath(path) or ".", "names": list(map(transfer.name_of, paths)), "recursive": recursive}
        request = new_request(UPLOAD, args, timeout, kind=COPY, stdin=True)
        try:
            sources = _local_sources(paths, recursive, readers=len(hosts))
        except ConnectOnionError as error:
            self.problem = error
            self._results = {name: _result(ExecResult(), Outcome("failed", str(error)), Tally()) for name in hosts}
            return
        self._is_measurable = all(isinstance(source, Source) for source in sources)
        for name, transport in hosts.items():
            self._add(name, transport, request, Sender(sources, recursive=recursive, follow_links=follow_links))

    def measure(self) -> None:
        """Walk the sources, so that `progress` knows the total."""
        if self._is_measurable:
            self._total = max(next(iter(self._calls.values()))[1].measure()) * len(self._hosts)

    def progress(self) -> tuple[int, int | None]:
        """The bytes sent and the bytes to send, over all hosts. Any thread may ask."""
        return sum(sender.tally.size for _, sender in self._calls.values()), self._total

    def results(self, parallel: int = 1, *, fail_fast: bool = False) -> Generator[tuple[str, ExecResult], None, None]:
        """Each host's name and result, as it ends. Leaving early ends the copies."""
        may_start = takewhile(lambda _: not fail_fast or all(each.ok for each in self._results.values()), self._calls)
        with closing(events_of(may_start, parallel)) as events:
            for delivery in events:
                yield self._finish(*delivery)

    def wait(self, parallel: int = 1) -> dict[str, ExecResult]:
        list(self.results(parallel))
        return {name: self._results[name] for name in self._hosts}

    async def wait_async(self, parallel: int = 1) -> dict[str, ExecResult]:
        async for delivery in events_of_async(self._calls, parallel):
            self._finish(*delivery)
        return {name: self._results[name] for name in self._hosts}

    def _add(self, name: str, transport: Transport, request: Request, sender: Sender) -> None:
        def stream() -> Iterator[bytes]:
            try:
                yield from sender.stream()
            except ConnectOnionError as error:
                call.cancel(Outcome("failed", str(error)))

        call = CallHandle(transport, request, stdin=stream())
        self._calls[call] = name, sender

    def _finish(self, call: CallHandle, event: Event) -> tuple[str, ExecResult]:
        assert isinstance(event, ExecResult)
        name, sender = self._calls[call]
        self._results[name] = _result(event, sender.failed if event.ok else None, sender.tally, self._allows_skipped)
        return name, self._results[name]


class Download:
    """Fetches a file, a folder, or what a glob matches. Whatever the host sends, nothing is written outside `local`."""

    def __init__(
        self,
        transport: Transport,
        path: StrPath,
        local: StrPath,
        *,
        recursive: bool = True,
        timeout: float | None = None,
        with_total: bool = False,
        follow_links: bool = False,
        allow_skipped: bool = False,
        taken: set[str] | None = None,
    ) -> None:
        """`taken` is shared by the downloads of one copy, so that none replaces what another has brought."""
        self._taken = taken
        self._path, self._local, self._is_recursive = os.fspath(path) or ".", os.fspath(local) or ".", recursive
        self._tally, self._allows_skipped = Tally(), allow_skipped
        args = {"path": self._path, "recursive": recursive, "total": with_total}
        if follow_links:
            args["follow_links"] = True
        self._call = CallHandle(transport, new_request(DOWNLOAD, args, timeout, kind=COPY), streamed=True)
        self._host_result = ExecResult()
        self._notes = b""
        self._is_cancelled = False

    def progress(self) -> tuple[int, int | None]:
        """The bytes received, and the bytes to expect if the host has said. Any thread may ask."""
        return self._tally.size, self._tally.total

    def wait(self) -> ExecResult:
        failure = None
        with closing(self._call.events()) as events:
            pieces = self._pieces(events)
            try:
                self._receive(pieces)
                if any(pieces):
                    raise UserError("the host sent more after the end of its files")
            except ConnectOnionError as error:
                failure = Outcome("failed", str(error))
        self._host_result.stderr = self._notes
        own_failure = failure if self._host_result.ok else None  # if the host failed too, that is the cause
        return _result(self._host_result, own_failure, self._tally, self._allows_skipped)

    def _receive(self, pieces: Iterator[bytes]) -> None:
        if local_streams.is_target(self._local):
            with local_streams.writing(self._local) as output:
                return receive_into(output, pieces, self._tally)
        receiver = Receiver(
            transfer.writing_below(*_here(), self._local),
            self._local,
            [transfer.name_of(self._path)],
            recursive=self._is_recursive,
            may_be_glob=True,
            taken=self._taken,
            link_scope=OpenScope(Secrets(*_here(), trees=())),
        )
        self._tally = receiver.tally
        return receiver.receive(pieces)

    async def wait_async(self) -> ExecResult:
        """As `wait`, on a thread, since it writes to disk. Cancelling the task ends the copy, with no partial file."""
        import asyncio

        from connectonion.tools.threads import in_thread

        thread = in_thread(self.wait)
        try:
            return await asyncio.shield(thread)
        except asyncio.CancelledError:
            self._is_cancelled = True
            self._call.cancel()
            await asyncio.wait([thread], timeout=_STOP_SECONDS)
            raise

    def _pieces(self, events: Iterator[Event]) -> Iterator[bytes]:
        for event in events:
            if self._is_cancelled:
                raise CallError("failed", str(CANCELLED.error))
            if not isinstance(event, Chunk):
                self._host_result = event
            elif event.stream == "stdout":
                yield event.data
            else:
                self._notes = (self._notes + event.data)[:_NOTES_BYTES]


def _local_sources(paths: list[str], recursive: bool, readers: int) -> Sequence[Source | StreamSource]:
    """Each path with a scope of its own, so that no link is followed out of it. Raises UserError."""
    transfer.require_distinct_names(paths)
    secrets, sources = Secrets(*_here(), trees=()), list[Source | StreamSource]()
    for path in paths:
        if local_streams.is_source(path):
            sources.append(StreamSource(local_streams.blocks(path, readers), path))
            continue
        try:
            mode = os.stat(os.path.expanduser(path) if path.partition("/")[0] == "~" else path).st_mode
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read `{printable(path)}`: {getattr(error, 'strerror', error)}") from None
        if stat.S_ISDIR(mode) and not recursive:
            raise UserError(transfer.needs_recursion(path))
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            raise UserError(f"`{printable(path)}` is a device, and not a file")
        sources.append(Source(transfer.confined(transfer.reading_anywhere(secrets, path), path), path))
    return sources


def _result(host_result: ExecResult, failure: Outcome | None, tally: Tally, allow_skipped: bool = False) -> ExecResult:
    """`text` says how much was copied, and `stderr` what was left out. `failure` is this side's own."""
    kind, error = failure[:2] if failure else (host_result.error_kind, host_result.error)
    text = "" if kind else host_result.text or tally.summary()  # whichever end wrote the files has counted them
    notes = tally.notes() + host_result.stderr
    if not kind and not allow_skipped and reports_a_loss(notes):
        kind, error = _INCOMPLETE[:2]
    return ExecResult(
        text, "error" if kind else "success", host_result.duration_ms, error, stderr=notes, error_kind=kind
    )


def _here() -> tuple[str, str]:
    """Where this side's relative paths start, and where `~` leads."""
    return os.getcwd(), os.path.expanduser("~")
