"""Which hosts may register, and whether an ANNOUNCE is fresh or a replay.

Our hosts sign a challenge, so a copy is useless. Upstream's cannot, so theirs must name this relay and be newer than
any other seen for that address.
"""

import json
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import NamedTuple

from connectonion import address
from connectonion.core import store
from connectonion.core.errors import UsageError, UserError
from connectonion.core.url import Url
from connectonion.protocol.relay import Announcement
from connectonion.protocol.signing import CLOCK_WINDOW
from connectonion.relay.limits import DropError


class AllowList:
    """The hosts that a relay serves: all, unless addresses or a file are given. An edit of the file applies at once."""

    def __init__(self, addresses: Collection[str], path: str | None, log: Callable[[str], None]) -> None:
        self._addresses = frozenset(addresses)
        self._log = log
        self._file = None
        if path is not None:
            _read_addresses(path)  # a mistake stops the relay from starting
            self._file = store.Watched([path], lambda: self._reread(path))

    def __contains__(self, host: str) -> bool:
        if self._file is None:
            return not self._addresses or host in self._addresses
        return host in self._addresses or host in self._file.get()

    def _reread(self, path: str) -> frozenset[str]:
        try:
            return _read_addresses(path)
        except UserError as error:
            self._log(f"{error}. Until it is mended, it allows no host.")
            return frozenset()


def _read_addresses(path: str) -> frozenset[str]:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    lines = [line.partition("#")[0].strip() for line in data.decode(json.detect_encoding(data), "replace").splitlines()]
    for number, line in enumerate(lines, 1):
        if line and not address.is_address(line):
            raise UserError(f"{path}, line {number}: expected one address (0x and 64 hex digits)")
    return frozenset(line.lower() for line in lines if line)


def check_relay_named(announcement: Announcement, names: Collection[tuple[str, int]]) -> None:
    """Refuse an ANNOUNCE that was signed for another relay. The Host header cannot tell: a replayer writes that too."""
    if not announcement.relay:
        return  # its signer bound it to no relay
    try:
        url = Url.parse(announcement.relay)
        if (url.host, url.port) in names:
            return
    except UsageError:
        pass
    raise DropError(
        "wrong_relay",
        f"this ANNOUNCE is for the relay {announcement.relay[:200]!r}. If that is this one, start it with --public-url",
    )


class _Seen(NamedTuple):
    timestamp: float
    signatures: tuple[str, ...]  # of the ANNOUNCEs with that timestamp
    recorded_at: float  # by the monotonic clock


class SeenAnnouncements:
    """The newest unchallenged ANNOUNCE of each address, for as long as its timestamp could pass."""

    _CAPACITY = 500_000
    _MOST_AT_ONE_TIME = 16  # different ANNOUNCEs of one address with the same timestamp

    def __init__(self) -> None:
        self._newest: OrderedDict[str, _Seen] = OrderedDict()  # oldest first

    def record(self, host: str, timestamp: float, signature: str) -> bool:
        """Remember an ANNOUNCE. Returns False for a copy, or for one older than the newest."""
        now = time.monotonic()
        while self._newest and now - next(iter(self._newest.values())).recorded_at > 2 * CLOCK_WINDOW:
            self._newest.popitem(last=False)
        if host not in self._newest and len(self._newest) >= self._CAPACITY:
            return False  # forgetting one would let it be replayed
        newest, signatures, _ = self._newest.get(host, (0, (), 0))
        if timestamp > newest:
            signatures = ()
        elif timestamp < newest or signature in signatures or len(signatures) >= self._MOST_AT_ONE_TIME:
            return False
        self._newest[host] = _Seen(timestamp, (*signatures, signature), now)
        self._newest.move_to_end(host)
        return True
