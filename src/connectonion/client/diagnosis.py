"""Why a host cannot be used. It makes the very connection that a call would, and sees how far each route gets."""

import re
from collections.abc import Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from connectonion.client.connection import Connection
from connectonion.client.connector import Connector
from connectonion.client.discovery import Destination
from connectonion.client.listing import list_tools
from connectonion.client.route import NoConnection, Route
from connectonion.core.errors import BLOCKED, UserError
from connectonion.core.url import Url
from connectonion.protocol.signing import CLOCK_WINDOW

STEPS = ("discovery", "connection", "clock", "identity", "trust")

_FIND_A_ROUTE = (
    "Start its host, or save the way to it: co remote add NAME ADDRESS --url ws://HOST:PORT (or --relay URL)"
)
_SET_THE_CLOCK = "Compare `date -u` on both machines, and set the one that is wrong: timedatectl set-ntp true"
_CHECK_THE_ADDRESS = (
    "Run `co status` in the host's project and compare the address. If it is the one you gave, this URL leads to "
    "another machine: do not switch to the address that answered without asking the owner."
)
_CHECK_THE_URL = "Check that the URL is the one that `co host` printed. A relay's goes after --relay, not --url."
_NETWORK_FIXES = {
    r"proxy": "Mend the proxy variables (HTTPS_PROXY and the like), or list this host in NO_PROXY.",
    r"refused": "Nothing listens there. Start the host (co host) or the relay, and check its --port and --bind.",
    r"name or service|name resolution|nodename|no address": "Check the spelling of the machine's name, and your DNS.",
    r"certificate": "Give the server a certificate for this name, or name its authority in SSL_CERT_FILE.",
    r"\bssl\b": "That port does not speak TLS. Use ws:// in place of wss://.",
    r"no answer|silent|unreachable|no route": (
        "Check that the machine is up, and that no firewall drops the port. Behind NAT, use: co host --relay URL"
    ),
}


class Finding(NamedTuple):
    step: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    fix: str | None = None


class _Attempt(NamedTuple):
    url: Url
    relayed: bool
    failure: NoConnection | None

    def __str__(self) -> str:
        return f"the relay {self.url}" if self.relayed else str(self.url)


class _TracedDestination(Destination):
    """Remembers how each route that it tried turned out."""

    def open(self) -> Route:
        self.attempts: list[_Attempt] = []
        return super().open()

    def _open(self, url: Url, *, relayed: bool) -> Route:
        try:
            route = super()._open(url, relayed=relayed)
        except NoConnection as failure:
            self.attempts.append(_Attempt(url, relayed, failure))
            raise
        self.attempts.append(_Attempt(url, relayed, None))
        return route


def diagnose(
    name_or_address: str, *, urls: Sequence[str], relay_url: str | None, allow_unsealed: bool
) -> list[Finding]:
    """One finding for each of `STEPS`, of which at most one has failed. Runs nothing on the host."""
    try:
        destination = _TracedDestination(name_or_address, urls=urls, relay_url=relay_url, allow_unsealed=allow_unsealed)
    except UserError as error:
        fix = "Save the address that `co status` prints on the host: co remote add NAME ADDRESS --url ws://HOST:PORT"
        return _walk([Finding("discovery", "failed", str(error), fix)])
    with closing(Connector(destination)) as connector:
        connection = connector.admitted()
        if connection.route:
            return _walk(_after_handshake(connector, connection, connection.route, destination.attempts))
        return _walk(_without_route(destination, connection))


def _walk(findings: list[Finding]) -> list[Finding]:
    """In the order of the steps. The last finding about a step stands, and none follows a failure."""
    by_step = {finding.step: finding for finding in findings}
    walked: list[Finding] = []
    for step in STEPS:
        is_known = step in by_step and all(earlier.status != "failed" for earlier in walked)
        walked.append(by_step[step] if is_known else Finding(step, "skipped", "not checked"))
    return walked


def _without_route(destination: _TracedDestination, connection: Connection) -> list[Finding]:
    failure = connection.failure
    faults = [(attempt, _fault(attempt, attempt.failure)) for attempt in destination.attempts if attempt.failure]
    if not faults and failure and failure.kind == "auth":
        fix = "Restore your key in ~/.co/keys, or move that folder away to get a new address."
        return [Finding("identity", "failed", str(failure), fix)]
    if not faults:
        return [Finding("discovery", "failed", str(failure).partition(". Start it")[0], _FIND_A_ROUTE)]
    furthest, fault = max(faults, key=lambda pair: STEPS.index(pair[1].step))
    tried = ", ".join(str(attempt) for attempt, _ in faults)
    return [
        Finding("discovery", "ok", f"{destination.address}, by {tried}"),
        Finding("connection", "ok", f"{furthest} answers"),
        fault,
    ]


def _after_handshake(
    connector: Connector, connection: Connection, route: Route, attempts: Sequence[_Attempt]
) -> list[Finding]:
    attempt = next(one for one in attempts if one.url == route.url and not one.failure)
    host, caller = connector.destination.address, connector.destination.keys["address"]
    delay = f" in {route.round_trip * 1000:.1f} ms" if route.round_trip else ""
    findings = [
        Finding("discovery", "ok", f"{host}, by {attempt}"),
        Finding("connection", "ok", f"{attempt} answers{delay}"),
        Finding("clock", "ok", f"the two clocks are within {CLOCK_WINDOW} s"),
        Finding("identity", "ok", "the host proved its key, and traffic is sealed")
        if route.channel.peer
        else Finding("identity", "skipped", "this old host cannot prove its key, and traffic is in clear"),
    ]
    failure = connection.failure
    if failure is None:
        return [*findings, _permissions(connector, route, caller)]
    if failure.kind == "transport" or _is_about_time(str(failure)):
        return [*findings, _fault(attempt, failure)]
    return [*findings, _not_let_in(failure, caller)]


def _fault(attempt: _Attempt, failure: NoConnection) -> Finding:
    """A peer gives its reasons only as text."""
    reason = str(failure).removeprefix(f"{attempt.url}: ")
    detail = f"{attempt}: {reason}"
    if failure.kind == "auth" and _is_about_time(reason):
        return Finding("clock", "failed", detail.partition(". Set the clock")[0], _SET_THE_CLOCK)
    if failure.kind == "auth" and "allow-unsealed" in reason:
        fix = "Upgrade the host, or accept calls in clear to a host that has proved nothing: --allow-unsealed"
        return Finding("identity", "failed", detail.partition(". Upgrade")[0], fix)
    if failure.kind == "auth":
        return Finding("identity", "failed", detail, _CHECK_THE_ADDRESS)
    if attempt.relayed and "not connected" in reason.lower():
        fix = f"Check the address, and that the host runs with: co host --relay {attempt.url}"
        return Finding("discovery", "failed", f"{attempt} answers, but no host with this address is linked to it", fix)
    fixes = (fix for pattern, fix in _NETWORK_FIXES.items() if re.search(pattern, reason, re.IGNORECASE))
    return Finding("connection", "failed", detail, next(fixes, _CHECK_THE_URL))


def _is_about_time(reason: str) -> bool:
    return re.search(r"signature expired|timestamp|is stale", reason, re.IGNORECASE) is not None


def _not_let_in(failure: NoConnection, caller: str) -> Finding:
    reason, add = str(failure).partition(". Its owner can let you in")[0], f"co trust add {caller}"
    if failure.kind == "onboarding":
        reason = "this host does not know you, and takes newcomers by invite or payment"
    if failure.kind == "limit":
        return Finding("trust", "failed", reason, "The host is busy. Try again, or have its owner raise that limit.")
    if "blocked" in reason:
        return Finding("trust", "failed", reason, f"The host's owner can lift the block with: {add}")
    fix = f"Use a token from the owner's `co trust invite` with `co join TOKEN`, or have the owner run: {add}"
    return Finding("trust", "failed", reason, fix)


def _permissions(connector: Connector, route: Route, caller: str) -> Finding:
    welcome = f"it lets you in as {caller}"
    if not route.channel.extended:
        return Finding("trust", "ok", welcome)
    try:
        listing = list_tools(connector)
    except UserError as error:
        if error.exit_code == BLOCKED:
            return Finding("trust", "failed", str(error), "The owner must mend .co/host.yaml. No restart is needed.")
        return Finding("connection", "failed", str(error), "The host stopped answering. Its log may say why.")
    counts = f"{len(listing['tools'])} tool(s) and {len(listing['patterns'])} command pattern(s)"
    return Finding("trust", "ok", f"{welcome}, with {counts}")
