"""Use other processors for work that only reads, such as asking for the status of every file.

Threads cannot help, since each system call is shorter than handing over Python's lock. So the work goes to forked
processes. Where that is unsafe, as in a host, or if it fails, this process does the same work itself.
"""

import marshal
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, TypeVar

from connectonion.drafts.git import scratch_file

T = TypeVar("T")
R = TypeVar("R")
_FILES_WORTH_A_FORK = 3000
_MOST_PROCESSES = 8


def in_shares(work: Callable[[Sequence[T]], R], items: Sequence[T], files: int) -> list[R]:
    """The results of `work` on consecutive shares of some items, which stand for that many files in all."""
    count = max(1, min(files // _FILES_WORTH_A_FORK, os.cpu_count() or 1, _MOST_PROCESSES))
    first, *rest = (items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count))
    with ExitStack() as stack:
        others = [stack.enter_context(beside(partial(work, share))) for share in rest]
        return [work(first), *(result() for result in others)]


@contextmanager
def beside(work: Callable[[], R]) -> Iterator[Callable[[], R]]:
    """Start some work, and give a function that returns its result. That must be a value that `marshal` takes."""
    with scratch_file() as answer:
        pid = _fork(work, answer)

        def result() -> R:
            nonlocal pid
            if pid:
                waited, pid = pid, 0
                with suppress(ChildProcessError):
                    if os.waitpid(waited, 0)[1] == 0:
                        answer.seek(0)
                        found: R = marshal.loads(answer.read())
                        return found
            return work()  # which also raises any error as it always would

        try:
            yield result
        finally:
            if pid:
                with suppress(ProcessLookupError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)


def _fork(work: Callable[[], object], answer: IO[bytes]) -> int:
    """The pid of a process that writes the work's result to a file, or 0 if none was started."""
    try:
        if len(os.listdir("/proc/self/task")) > 1:  # a fork would copy the locks that other threads hold
            return 0
        if pid := os.fork():
            return pid
    except OSError:
        return 0
    try:
        answer.write(marshal.dumps(work()))  # type: ignore[arg-type]
        answer.flush()
        os._exit(0)
    finally:
        os._exit(1)
