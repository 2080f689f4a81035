"""Settings for a process that is ours and carries much: `co`, a host or a relay."""

import fcntl
from contextlib import suppress
from functools import cache

PIPE_BYTES, WIDE_PIPE_BYTES = 64 << 10, 1 << 20  # what a pipe holds at first, and once it is widened: two chunks


def raise_descriptor_limit() -> None:
    """Raise the soft limit on open files, which is too low for a process that holds hundreds of connections."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 17 if hard == resource.RLIM_INFINITY else min(hard, 1 << 17)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


@cache  # once is enough, and each later time would cost a millisecond
def keep_chunks_on_the_heap() -> None:
    """Tune the allocator for bulk data. Only a process that is ours may: `co`, a host or a relay.

    glibc maps each block over 128 KiB afresh and trims its heap eagerly, so a stream of large chunks spends most
    of its time in page faults. Freeing one larger block, never touched, raises both thresholds (see mallopt(3)).
    """
    bytes(8 << 20)


def widen_pipe(fd: int) -> None:
    """Let a pipe that carries bulk data hold whole chunks, which saves a switch of processes for every 64 KiB."""
    with suppress(OSError, AttributeError):  # not a pipe, the user's quota of large pipes is used up, or not Linux
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, max(WIDE_PIPE_BYTES, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)))
