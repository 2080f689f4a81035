"""Send one request to many hosts, a bounded number at a time, and merge what comes back into one stream.

No thread waits for any one host, and asyncio is not loaded: every connection delivers to a single queue.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import suppress
from functools import partial

from connectonion import address
from connectonion.client.calls import CallTable
from connectonion.client.connector import Connector
from connectonion.client.discovery import Destination
from connectonion.client.pending import VERDICT_SECONDS, Event, PendingCall
from connectonion.client.waiting import take
from connectonion.core.errors import UsageError
from connectonion.core.result import ExecResult
from connectonion.protocol.frames import Exec
from connectonion.state import remotes, store

PARALLEL = 64


def connectors_for(
    group: str, *, keys: address.Keys | None, relay_url: str | None, allow_unsealed: bool
) -> dict[str, Connector]:
    """By name, in order of name. Nothing is opened yet."""
    members = remotes.group(group)
    keys = keys or address.load_or_create(store.user_dir())
    destination = partial(Destination, keys=keys, relay_url=relay_url, allow_unsealed=allow_unsealed)
    return {member.name: Connector(destination(member.name, saved=member)) for member in members}


def checked_parallel(parallel: int | None) -> int:
    if parallel is not None and not (isinstance(parallel, int) and parallel > 0):
        raise UsageError(f"parallel must be a whole number of hosts, 1 or more, and not {parallel!r}")
    return parallel or PARALLEL


def not_started(error: Exception) -> str:
    return f"no connection could be opened, so nothing ran: {error}. Raise `ulimit -n`, or call fewer hosts at once"


def fan_out(
    connectors: Mapping[str, Connector], request: Exec, stdin: bytes | None, *, parallel: int, streamed: bool
) -> Generator[tuple[str, Event], None, None]:
    """Each host's chunks and, last, its result. Leaving early ends the running calls, and starts no more."""
    waiting, flight = deque(connectors.items()), _Flight(request, stdin, streamed)
    try:
        while waiting or flight.calls:
            while waiting and len(flight.calls) < parallel:
                flight.start(*waiting.popleft())
            name, event = flight.next_event()
            yield name, event
            flight.took(name, event)
    finally:
        flight.cancel()


class _Flight:
    """The calls that have started, and whose results have not been taken."""

    def __init__(self, request: Exec, stdin: bytes | None, streamed: bool) -> None:
        self._request, self._stdin, self._streamed = request, stdin, streamed
        self._inbox: queue.SimpleQueue[tuple[str, Event]] = queue.SimpleQueue()
        self._tables: dict[str, CallTable] = {}
        self.calls: dict[str, PendingCall] = {}

    def start(self, name: str, connector: Connector) -> None:
        """The host's timeout counts from here."""
        call = PendingCall(self._request, lambda event: self._inbox.put((name, event)), streamed=self._streamed)
        self.calls[name] = call
        try:
            table = self._tables[name] = connector.submit(call).calls
        except OSError as error:
            call.finish("transport", not_started(error))
            return
        if self._stdin is not None:
            threading.Thread(target=_feed, args=(table, call, self._stdin), name="co-stdin", daemon=True).start()

    def next_event(self) -> tuple[str, Event]:
        while True:
            # Before every event, and not only in a silence, which one talkative host could put off for good.
            patience = {name: left for name in self._tables if (left := self.calls[name].patience()) is not None}
            for name in (name for name, left in patience.items() if not left):
                self._tables[name].give_up(self.calls[name])
            with suppress(queue.Empty):
                return take(self._inbox, min(patience.values(), default=None))

    def took(self, name: str, event: Event) -> None:
        if isinstance(event, ExecResult):
            self._tables.pop(name, None)
            del self.calls[name]
        elif self.calls[name].window:
            self._tables[name].acknowledge(self.calls[name], len(event.data))

    def cancel(self) -> None:
        """Waits a little for the hosts' answers, so that whoever was interrupted knows that the processes are gone."""
        for name, table in self._tables.items():
            table.cancel(self.calls[name])
        deadline = time.monotonic() + VERDICT_SECONDS
        with suppress(queue.Empty):
            while not all(self.calls[name].finished for name in self._tables):
                self._inbox.get(timeout=max(0.0, deadline - time.monotonic()))


def _feed(table: CallTable, call: PendingCall, data: bytes) -> None:
    if not data or table.send_stdin(call, data):
        table.send_stdin(call, b"")
