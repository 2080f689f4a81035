"""Where `co call` puts a result: the terminal, a file, or one JSON object. And how it ends if told to."""

import _signal as signal  # type: ignore[import-not-found]  # see launcher.py
import itertools
import json
import os
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Self

from connectonion.cli import starter
from connectonion.client.call import CallHandle
from connectonion.core.result import Chunk, ExecResult, as_json
from connectonion.core.text import printable_lines
from connectonion.core.tuning import PIPE_BYTES, widen_pipe
from connectonion.protocol.frames import CHUNK_BYTES

if TYPE_CHECKING:
    from connectonion.cli.output.outfile import OutFile

LAST_WORDS_SECONDS = 0.5


class Streams:
    """The descriptors and the folder of the `co call` that a result is for: here, those of this process."""

    folder = ""
    stdin_fd = 0

    def read(self) -> bytes:
        while True:
            starter.current.wait_to_read()
            try:
                return os.read(0, CHUNK_BYTES)
            except BlockingIOError:  # another program made the shared terminal or pipe non-blocking
                select.select([0], [], [])

    def write(self, fd: int, data: bytes) -> None:
        write_fully(fd, data)

    def note(self, message: str) -> None:
        self.write(2, f"{message}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))


class Sink:
    """Takes stdout to the `--out` file, if there is one, and images to files."""

    def __init__(self, out: str | None, streams: Streams) -> None:
        self._streams = streams
        self._file: OutFile | None = None
        self._image_text = bytearray()
        stem, suffix = os.path.splitext(out or "screenshot.png")
        self._image_paths = (f"{stem}-{n}{suffix}" if n > 1 else f"{stem}{suffix}" for n in itertools.count(1))
        if out is not None:
            from connectonion.cli.output import outfile

            self._file = outfile.OutFile(out)  # now, so that a path that cannot be written stops the call from running

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.discard()

    def write(self, chunk: Chunk) -> None:
        raise NotImplementedError

    def finish(self, result: ExecResult) -> None:
        raise NotImplementedError


class StreamSink(Sink):
    """Passes output on as it comes."""

    def write(self, chunk: Chunk) -> None:
        if chunk.image:
            self._image_text += chunk.data
        elif chunk.stream == "stderr":
            self._streams.write(2, chunk.data)
        elif self._file:
            self._file.write(chunk.data)
        else:
            self._save_images()
            self._streams.write(1, chunk.data)

    def finish(self, result: ExecResult) -> None:
        if self._file and self._image_text:
            self._streams.write(1, self._file.take_back())  # the image takes the file, so the text beside it is printed
        elif self._file:
            self._file.finish(succeeded=result.ok)
        if result.ok or result.exit_code is not None:  # otherwise an image may be incomplete
            self._save_images()

    def _save_images(self) -> None:
        if self._image_text:
            from connectonion.cli.output.outfile import save_images

            text = save_images(
                bytes(self._image_text), self._image_paths, self._streams.folder, replace=bool(self._file)
            )
            self._image_text.clear()
            self._streams.write(1, text if text.endswith(b"\n") else text + b"\n")


class JsonSink(Sink):
    """Holds the output, and prints the whole result as one JSON object."""

    def __init__(self, out: str | None, streams: Streams) -> None:
        super().__init__(out, streams)
        self._output = {"stdout": bytearray(), "stderr": bytearray()}

    def write(self, chunk: Chunk) -> None:
        if chunk.image:
            self._image_text += chunk.data
        if self._file and chunk.stream == "stdout" and not chunk.image:
            self._file.write(chunk.data)
        else:
            self._output[chunk.stream] += chunk.data

    def finish(self, result: ExecResult) -> None:
        if self._file and self._image_text and result.ok:
            from connectonion.cli.output.outfile import save_images

            self._output["stdout"][:0] = self._file.take_back()
            save_images(bytes(self._image_text), self._image_paths, replace=True)
        elif self._file:
            self._file.finish(succeeded=result.ok)
        result.stdout, result.stderr = bytes(self._output["stdout"]), bytes(self._output["stderr"])
        self._streams.write(1, json.dumps(as_json(result)).encode() + b"\n")


def write_fully(fd: int, data: bytes) -> None:
    left = memoryview(data)
    if len(data) > PIPE_BYTES:
        widen_pipe(fd)
    while left:
        try:
            left = left[os.write(fd, left) :]
        except BlockingIOError:  # another program made the shared terminal or pipe non-blocking
            select.select([], [fd], [])


def leave_on_signals() -> None:
    """Unwind on a signal that would end the process, so that calls are cancelled and files and terminals put right."""

    def leave(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    ending = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    for number in ending:
        if signal.getsignal(number) == signal.SIG_DFL:  # under nohup it stays ignored
            signal.signal(number, leave)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*ending, signal.SIGINT, signal.SIGPIPE))  # a parent may block them


@contextmanager
def quit_when_stdout_closes() -> Iterator[None]:
    """`co call box tail -f log | head -1` must end without waiting for the next line to fail on.

    A process has one timer. If the program that started this one has set it, as a timeout, it is left alone.
    """
    if not stat.S_ISFIFO(os.fstat(1).st_mode) or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return
    was_closed = False

    def look(*_: object) -> None:
        """Quit one tick after stdout has closed, so that a command which is about to end keeps its own exit code."""
        nonlocal was_closed
        if was_closed:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise BrokenPipeError
        was_closed = _is_closed(1)

    signal.signal(signal.SIGALRM, look)  # not a thread, since starting one would make a quick verb 10% slower
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, LAST_WORDS_SECONDS, LAST_WORDS_SECONDS)
    try:
        yield
    finally:
        was_closed = False
        signal.setitimer(signal.ITIMER_REAL, 0)


def _is_closed(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, 0)
    return bool(poller.poll(0))


def show_call(call: CallHandle, out: str | None, streams: Streams, *, as_json: bool) -> ExecResult:
    """Wait for a streamed call, show its output and its error, and return its result."""
    sink: Sink = JsonSink(out, streams) if as_json else StreamSink(out, streams)
    with sink, closing(call.events()) as events:
        for event in events:
            if isinstance(event, ExecResult):
                result = event
            else:
                sink.write(event)
        sink.finish(result)
    if not result.ok and result.exit_code is None and not as_json:  # a command that ran has had its say
        streams.note(printable_lines(str(result.error)))
    return result
