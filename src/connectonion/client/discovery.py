"""From an address to a proven route. Ways are tried in order, but a silent one holds up the next only briefly."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from connectonion import address as addresses
from connectonion.address import Keys
from connectonion.core.errors import ConnectError, ProtocolError, UserError
from connectonion.core.url import Url
from connectonion.net.client_socket import ClientSocket
from connectonion.net.dial import OpenTcp, get_json, open_tcp
from connectonion.net.race import Race
from connectonion.net.tcp import describe
from connectonion.protocol.client_end import ClientConnection
from connectonion.state import remotes, running

STEP_SECONDS = 8
CERTIFICATE_FIX = "Give the server a certificate for this name, or put its authority in SSL_CERT_FILE."

_HEAD_START_SECONDS = 0.3
_MAX_ENDPOINTS = 32
_DEFAULT_PORT = 8000
_ASK_INFO_AFTER = 0.5  # upstream 1.3 answers SEAL with silence, so a slow answer prompts a look at its /info
_RELAYED_SILENCE = 5
_CANNOT_SEAL = (
    "it did not answer the offer to seal, as upstream 1.3 does not. Upgrade it, or accept that calls travel in clear "
    "to a host that has proved nothing: allow_unsealed=True, or --allow-unsealed"
)


class Route(NamedTuple):
    """An open way to a host, which has proved its key unless it is too old to."""

    socket: ClientSocket
    connection: ClientConnection
    url: Url
    round_trip: float = 0

    def flush(self) -> None:
        """Send what the connection has queued, as far as the socket takes it."""
        for message in self.connection.outgoing():
            self.socket.queue(message)
        self.socket.flush()


Attempt = Callable[[], Route]
Through = Callable[[str, "Destination"], OpenTcp]  # how to open sockets from the host with this name


class Destination:
    """A host, who is calling it, and what the caller said about the way there."""

    def __init__(
        self,
        name_or_address: str,
        *,
        keys: addresses.Keys | None = None,
        urls: Sequence[str] = (),
        relay_url: str | None = None,
        allow_unsealed: bool = False,
        saved: remotes.SavedRemote | None = None,  # from a group, which must not read every remote for each of them
        via: str | None = None,  # in place of the saved remote's
    ) -> None:
        self._name = None if addresses.is_address(name_or_address) else name_or_address
        self._saved = saved or remotes.named(name_or_address)
        self.address = self._saved.address if self._saved else addresses.parse(name_or_address)
        self._keys = keys
        self._urls = [Url.parse(url) for url in urls]
        self._relay = Url.parse(relay_url) if relay_url else None
        self._allow_unsealed = allow_unsealed
        self._via = via
        self._step_seconds: float = STEP_SECONDS
        self._dial: OpenTcp = open_tcp

    @property
    def keys(self) -> addresses.Keys:
        if not self._keys:
            self._keys = remotes.keys_for(self._saved)
        return self._keys

    def open(self, through: Through, step_seconds: float = STEP_SECONDS) -> Route:
        """The first route that works, where each step may take `step_seconds`. Raises ConnectError."""
        self._step_seconds = step_seconds
        try:
            self.keys  # noqa: B018  # made here, once, and not by each of the racing attempts
        except UserError as error:
            raise ConnectError(str(error), "NO_KEY") from None
        try:
            return _race(self._stages(through))
        except UserError as error:
            raise ConnectError(str(error), "NO_ROUTE") from None
        except ConnectError as error:
            who = self._name or addresses.short(self.address)
            # With `--via`, a failure to reach the middle host has a hint of its own.
            hint = ". Is its host running?" if error.kind == "transport" and not str(error).endswith("?") else ""
            if error.code == "BAD_CERTIFICATE":
                hint = f". {CERTIFICATE_FIX}"
            raise ConnectError(f"cannot reach {who}: {error}{hint}", error.code) from None

    def fingerprint(self) -> Hashable:
        """Equal for two destinations that would dial the same routes with the same key. It reads the user's files."""
        given = self._name, self.address, self.keys["address"], tuple(self._urls), self._relay, self._allow_unsealed
        if self._urls:
            return given, self._via
        local, saved = running.find(self.address), self._saved or remotes.find(self.address)
        middles = [Destination(middle.name, saved=middle._replace(via=None)) for middle in remotes.middles(saved)]
        return given, saved, local and local.url, remotes.default_relay(), *(each.fingerprint() for each in middles)

    def files(self) -> list[str]:
        """The files that `fingerprint` reads. Which ones they are depends on the saved remotes, which are left out."""
        paths = [remotes.key_path_for(self._saved), running.record_path(self.address), remotes.config_path()]
        for middle in () if self._urls else remotes.middles(self._saved or remotes.find(self.address)):
            paths += remotes.key_path_for(middle), running.record_path(middle.address)
        return paths

    def _stages(self, through: Through) -> Iterator[list[Attempt]]:
        """The ways to try, best first. The files of later ones are read only if they are needed."""
        saved = None if self._urls else self._saved or remotes.find(self.address)
        if via := self._via or (saved and saved.via):
            remotes.middles(saved)  # raises if they go round in a circle
            self._dial = through(via, Destination(via))
            yield from self._stages_from_afar(saved)
            return
        self._dial = open_tcp
        if self._urls:
            yield self._direct(self._urls)
            if self._relay:
                yield [partial(self._through, self._relay)]
            return
        tried = [Url.parse(url) for url in saved.urls] if saved else []
        yield self._direct(tried)
        local = running.find(self.address)
        if local and Url.parse(local.url) not in tried:
            yield self._direct([Url.parse(local.url)])
        named = [saved.relay if saved else None, str(self._relay) if self._relay else remotes.default_relay()]
        relays = dict.fromkeys(Url.parse(relay) for relay in named if relay)
        for relay in relays:
            yield [partial(self._through, relay)]
        if not (tried or local or relays):
            raise UserError(
                f"cannot reach {self._name or addresses.short(self.address)}: no such host runs on this machine, "
                "and no route to it is known. Start it, or name a route: --url or --relay (url= or relay_url=)."
            )

    def _stages_from_afar(self, saved: remotes.SavedRemote | None) -> Iterator[list[Attempt]]:
        """The ways to try from the middle host. With none, a remote's name is taken for its machine's, as in ssh."""
        urls = self._urls or [Url.parse(url) for url in (saved.urls if saved else ())]
        relay = self._relay or (Url.parse(saved.relay) if saved and saved.relay else None)
        if not urls and not relay and saved:
            urls = [Url(False, saved.name, _DEFAULT_PORT, "")]
        for is_loopback in (False, True):  # an invite names loopback too, which there is most likely another host
            yield self._direct([url for url in urls if url.is_loopback == is_loopback])
        if relay:
            yield [partial(self._through, relay)]

    def _direct(self, urls: Sequence[Url]) -> list[Attempt]:
        return [partial(self._open, url, relayed=False) for url in urls]

    def _through(self, relay: Url) -> Route:
        return _race(iter([[partial(self._by_lookup, relay)], [partial(self._open, relay, relayed=True)]]))

    def _by_lookup(self, relay: Url) -> Route:
        """The direct routes that the host announced. The relay is not trusted, so each must prove the key."""
        try:
            found = get_json(relay.at(f"/api/agents/{self.address}"), min(3, self._step_seconds), self._dial)
            endpoints = found.get("endpoints")
            listed = endpoints[:_MAX_ENDPOINTS] if isinstance(endpoints, list) else []
            urls = dict.fromkeys(_valid_urls(listed))
            return _race(iter([self._direct([url for url in urls if url not in self._urls])]))
        except OSError:
            raise ConnectError("") from None  # the attempt through the relay reports the failure

    def _open(self, url: Url, *, relayed: bool) -> Route:
        return _open_route(
            url,
            self.keys,
            self.address,
            self._step_seconds,
            self._dial,
            relayed=relayed,
            allow_unsealed=self._allow_unsealed,
        )


def _valid_urls(endpoints: list[object]) -> Iterator[Url]:
    for endpoint in endpoints:
        with suppress(UserError):
            yield Url.parse(str(endpoint)).at("")


def _race(stages: Iterator[list[Attempt]]) -> Route:
    race = Race[Route](lambda route: route.socket.close())
    if route := race.run(stages, _HEAD_START_SECONDS):
        return route
    failures = [error if isinstance(error, ConnectError) else ConnectError(str(error)) for error in race.failures]
    # The most telling reason goes first: a refusal, then a network failure with a code, then the rest.
    failures.sort(key=lambda failure: (failure.kind == "transport", failure.code is None))
    reasons = [str(failure) for failure in failures if str(failure)]
    if failures and failures[0].code == "NOT_FORWARDED":
        del reasons[1:]  # each ends with a line to type, and one is enough
    raise ConnectError("; ".join(reasons[:3]), failures[0].code if failures else None)


def _open_route(
    url: Url, keys: Keys, address: str, step_seconds: float, dial: OpenTcp, *, relayed: bool, allow_unsealed: bool
) -> Route:
    """Raises ConnectError, whose message starts with the URL, and whose cause is the socket's error if any."""
    endpoint = url if url.path.endswith("/ws/input") else url.at("/ws/input" if relayed else "/ws")
    try:
        route = Route(ClientSocket(endpoint, step_seconds, dial), ClientConnection(keys, address), url)
        started = time.monotonic()
        try:
            if _seal(route, address, step_seconds, dial, relayed=relayed):
                return route._replace(round_trip=time.monotonic() - started)
        finally:
            if route.connection.state != "SEALED":
                route.socket.close()
        if not allow_unsealed:
            raise ConnectError(_CANNOT_SEAL, "UNSEALED")
        return Route(ClientSocket(endpoint, step_seconds, dial), ClientConnection(keys, address), url)
    except (OSError, ProtocolError) as error:
        code = error.code if isinstance(error, ConnectError) else None
        if hasattr(error, "verify_code"):  # ssl.SSLCertVerificationError, without importing `ssl`
            code = "BAD_CERTIFICATE"
        raise ConnectError(f"{url}: {describe(error)}", code) from error


def _seal(route: Route, address: str, step_seconds: float, dial: OpenTcp, *, relayed: bool) -> bool:
    """Make the other end prove that it holds the address's key. False for a host that is too old to seal."""
    route.connection.offer_seal()
    route.flush()
    try:
        reply = route.socket.receive(min(step_seconds, _RELAYED_SILENCE) if relayed else _ASK_INFO_AFTER)
    except TimeoutError:
        if relayed and step_seconds < _RELAYED_SILENCE:
            raise  # too soon to conclude that the host is old
        if relayed or (not route.socket.is_ours and _is_old_host(route.url, address, dial)):
            return False
        reply = route.socket.receive(step_seconds)
    route.connection.receive(reply)
    return True


def _is_old_host(url: Url, address: str, dial: OpenTcp) -> bool:
    try:
        info = get_json(url.at("/info"), 2, dial)
    except OSError:
        return False
    if "protocol" in info or "address" not in info:
        return False
    if info["address"] != address:
        raise ConnectError(f"wrong recipient: the host there is {str(info['address'])[:66]}", "WRONG_HOST")
    return True
