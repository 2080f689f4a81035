"""Try work on the host's event loop, and give up as soon as it turns out to be slow.

A hop to a thread costs more than most checks do, but while one runs on the loop every other caller waits.
"""

from contextvars import ContextVar

from connectonion.core.errors import ConnectOnionError

# True while a check runs on the host's event loop.
on_event_loop = ContextVar("on_event_loop", default=False)


class NeedsThread(ConnectOnionError):
    """A check on the event loop has come to work that may take long, and must start again on a thread."""


class OnlyQuickWork:
    """A `with` block that ends early, with no error, once something in it calls `may_take_long`."""

    def __enter__(self) -> None:
        self._token = on_event_loop.set(True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        on_event_loop.reset(self._token)
        return kind is NeedsThread


def may_take_long() -> None:
    """Call this before work that grows with what is on the disk, such as listing a folder."""
    if on_event_loop.get():
        raise NeedsThread
