"""Why a host cannot be used. It makes the very connection that a call would, and sees how far each route gets."""

import errno
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from connectonion.client.call import list_tools
from connectonion.client.connection import Connector
from connectonion.client.discovery import CERTIFICATE_FIX, STEP_SECONDS, Destination, Route, Through
from connectonion.core.errors import BLOCKED, ConnectError, UserError
from connectonion.core.url import Url
from connectonion.net.tcp import ProxyError
from connectonion.protocol.signing import CLOCK_WINDOW
from connectonion.protocol.websocket import UpgradeError

STEPS = ("discovery", "connection", "clock", "identity", "trust")

_FIND_A_ROUTE = (
    "Start its host, or save the way to it: co remote add NAME ADDRESS --url ws://HOST:PORT (or --relay URL)"
)
_SET_THE_CLOCK = "Compare `date -u` on both machines, and set the one that is wrong: timedatectl set-ntp true"
_WRONG_CLOCK = f"Calls get through, but expiries and the log go by the clock. {_SET_THE_CLOCK}"
_CHECK_THE_ADDRESS = (
    "Run `co status` in the host's project and compare the address. If it is the one you gave, this URL leads to "
    "another machine: do not switch to the address that answered without asking the owner."
)
_CHECK_THE_URL = "Check that the URL is the one that `co host` printed. A relay's goes after --relay, not --url."
_CHECK_THE_NETWORK = (
    "Check that the machine is up, and that no firewall drops the port. Behind NAT, use: co host --relay URL"
)
_NETWORK_FIXES: dict[type[OSError], str] = {
    ProxyError: "Mend the proxy variables (HTTPS_PROXY and the like), or list this host in NO_PROXY.",
    ConnectionRefusedError: "Nothing listens there. Start co host or the relay, and check its --port and --bind.",
    socket.gaierror: "Check the spelling of the machine's name, and your DNS.",
    ssl.SSLCertVerificationError: CERTIFICATE_FIX,
    ssl.SSLError: "That port does not speak TLS. Use ws:// in place of wss://.",
    TimeoutError: _CHECK_THE_NETWORK,
}


class Finding(NamedTuple):
    """How one step on the way to a host went."""

    step: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    fix: str | None = None
    version: str | None = None  # the host's, which it tells only a caller whom it trusts


_CLOCKS_AGREE = Finding("clock", "ok", f"the two clocks are within {CLOCK_WINDOW} s")


class _Attempt(NamedTuple):
    url: Url
    relayed: bool
    failure: ConnectError | None

    def __str__(self) -> str:
        return f"the relay {self.url}" if self.relayed else str(self.url)


class _TracedDestination(Destination):
    """Remembers how each route that it tried turned out."""

    def open(self, through: Through, step_seconds: float = STEP_SECONDS) -> Route:
        self.attempts: list[_Attempt] = []
        return super().open(through, step_seconds)

    def _open(self, url: Url, *, relayed: bool) -> Route:
        try:
            route = super()._open(url, relayed=relayed)
        except ConnectError as failure:
            self.attempts.append(_Attempt(url, relayed, failure))
            raise
        self.attempts.append(_Attempt(url, relayed, None))
        return route


def diagnose(
    name_or_address: str, *, urls: Sequence[str], relay_url: str | None, allow_unsealed: bool
) -> list[Finding]:
    """One finding for each of `STEPS`, and one for a host or a sandbox that is in trouble. Runs nothing there."""
    try:
        destination = _TracedDestination(name_or_address, urls=urls, relay_url=relay_url, allow_unsealed=allow_unsealed)
    except UserError as error:
        fix = "Save the address that `co status` prints on the host: co remote add NAME ADDRESS --url ws://HOST:PORT"
        return _in_step_order([Finding("discovery", "failed", str(error), fix)])
    with closing(Connector(destination)) as connector:
        driver = connector.after_handshake()
        if driver.route:
            return _in_step_order(_after_handshake(connector, driver.failure, driver.route, destination.attempts))
        return _in_step_order(_without_route(destination, driver.failure))


def _in_step_order(findings: list[Finding]) -> list[Finding]:
    """In the order of the steps. The last finding about a step stands, and none follows a failure on the way."""
    by_step = {finding.step: finding for finding in findings}
    ordered: list[Finding] = []
    for step in STEPS:
        is_known = step in by_step and all(one.status != "failed" or one.fix == _WRONG_CLOCK for one in ordered)
        ordered.append(by_step[step] if is_known else Finding(step, "skipped", "not checked"))
    return ordered + [finding for finding in findings if finding.step not in STEPS]


def _without_route(destination: _TracedDestination, failure: ConnectError | None) -> list[Finding]:
    faults = [(attempt, _fault(attempt, attempt.failure)) for attempt in destination.attempts if attempt.failure]
    if not faults and failure and failure.code == "NO_KEY":
        fix = "Restore your key in ~/.co/keys, or move that folder away to get a new address."
        return [Finding("identity", "failed", str(failure), fix)]
    if not faults:
        return [Finding("discovery", "failed", _first_sentence(failure), _FIND_A_ROUTE)]
    # Behind NAT a host's own addresses always fail, so at the same step a relay's fault is the one to mend.
    furthest, fault = max(faults, key=lambda pair: (STEPS.index(pair[1].step), pair[0].relayed))
    tried = ", ".join(str(attempt) for attempt, _ in faults)
    return [
        Finding("discovery", "ok", f"{destination.address}, by {tried}"),
        Finding("connection", "ok", f"{furthest} answers"),
        fault,
    ]


def _after_handshake(
    connector: Connector, failure: ConnectError | None, route: Route, attempts: Sequence[_Attempt]
) -> list[Finding]:
    attempt = next(one for one in attempts if one.url == route.url and not one.failure)
    host, caller = connector.destination.address, connector.destination.keys["address"]
    delay = f" in {route.round_trip * 1000:.1f} ms" if route.round_trip else ""
    findings = [
        Finding("discovery", "ok", f"{host}, by {attempt}"),
        Finding("connection", "ok", f"{attempt} answers{delay}"),
        Finding("clock", "skipped", "the host tells its time only to a caller whom it lets in")
        if route.connection.agreement.challenge
        else _CLOCKS_AGREE,
        Finding("identity", "ok", "the host proved its key, and traffic is sealed")
        if route.connection.agreement.peer
        else Finding("identity", "skipped", "this old host cannot prove its key, and traffic is in clear"),
    ]
    if failure is None:
        return [*findings, *_permissions(connector, route, caller)]
    if failure.kind == "transport" or failure.code == "CLOCK_SKEW":
        return [*findings, _fault(attempt, failure)]
    return [*findings, _not_let_in(failure, caller)]


def _fault(attempt: _Attempt, failure: ConnectError) -> Finding:
    """The step at which a route failed, told by the failure's code or by the socket's error."""
    detail = f"{attempt}: {str(failure).removeprefix(f'{attempt.url}: ')}"
    if failure.code == "CLOCK_SKEW":
        return Finding("clock", "failed", _first_sentence(detail), _SET_THE_CLOCK)
    if failure.code == "UNSEALED":
        fix = "Upgrade the host, or accept calls in clear to a host that has proved nothing: --allow-unsealed"
        return Finding("identity", "failed", _first_sentence(detail), fix)
    if failure.code == "NOT_FORWARDED":
        return Finding("connection", "failed", _first_sentence(detail), detail.partition(". ")[2] or _CHECK_THE_URL)
    if failure.kind == "auth":
        return Finding("identity", "failed", detail, _CHECK_THE_ADDRESS)
    if failure.code == "HOST_OFFLINE":
        fix = f"Check the address, and that the host runs with: co host --relay {attempt.url}"
        return Finding("discovery", "failed", f"{attempt} answers, but no host with this address is linked to it", fix)
    cause = failure.__cause__
    if isinstance(cause, OSError) and cause.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        return Finding("connection", "failed", detail, _CHECK_THE_NETWORK)
    if isinstance(cause, ConnectError) and isinstance(cause.__context__, UserError | ConnectError):  # from `--via`
        fix = "Run `co doctor` on the host in between, and check that it can reach this URL."
        return Finding("connection", "failed", _first_sentence(detail), fix)
    if isinstance(cause, UpgradeError) and cause.is_from_a_proxy:
        return Finding(
            "connection", "failed", detail, "Mend the proxy in front of the server, or use the URL behind it."
        )
    fixes = (fix for error, fix in _NETWORK_FIXES.items() if isinstance(cause, error))
    return Finding("connection", "failed", detail, next(fixes, _CHECK_THE_URL))


def _first_sentence(message: object) -> str:
    """A message without its advice, since a finding has a fix of its own."""
    return str(message).partition(". ")[0]


def _not_let_in(failure: ConnectError, caller: str) -> Finding:
    reason, add = _first_sentence(failure), f"co trust add {caller}"
    if failure.kind == "onboarding":
        reason = "this host does not know you, and takes newcomers by invite or payment"
    if failure.kind == "limit":
        return Finding("trust", "failed", reason, "The host is busy. Try again, or have its owner raise that limit.")
    if failure.code == "CALLER_BLOCKED":
        return Finding("trust", "failed", reason, f"The host's owner can lift the block with: {add}")
    if failure.code == "ACCESS_EXPIRED":
        return Finding("trust", "failed", reason, f"The host's owner can renew it with: {add} --expires 1d")
    fix = f"Use a token from the owner's `co trust invite` with `co join TOKEN`, or have the owner run: {add}"
    return Finding("trust", "failed", reason, fix)


def _clock(hosts_time: object) -> Finding:
    """A host that does not tell its time has compared the clocks itself."""
    skew = hosts_time - time.time() if isinstance(hosts_time, float) else 0
    if abs(skew) <= CLOCK_WINDOW:
        return _CLOCKS_AGREE
    detail = f"the host's clock is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} this machine's"
    return Finding("clock", "failed", detail, _WRONG_CLOCK)


def _permissions(connector: Connector, route: Route, caller: str) -> list[Finding]:
    welcome = f"it lets you in as {caller}"
    if not route.connection.peer_lists_tools:
        return [Finding("trust", "ok", welcome)]
    try:
        listing = list_tools(connector)
    except UserError as error:
        if error.exit_code == BLOCKED:
            return [Finding("trust", "failed", str(error), "The owner must mend .co/host.yaml. No restart is needed.")]
        return [Finding("connection", "failed", str(error), "The host stopped answering. Its log may say why.")]
    counts = f"{len(listing['tools'])} tool(s) and {len(listing['patterns'])} command pattern(s)"
    findings = [Finding("trust", "ok", f"{welcome}, with {counts}", version=str(listing["version"]))]
    findings.append(_clock(listing.get("time")))
    if problem := listing.get("problem"):
        fix = "Its owner or an admin can mend that with no restart. A full disk still takes their calls."
        findings.append(Finding("host", "failed", str(problem), fix))
    if problem := listing.get("sandbox_problem"):
        findings.append(Finding("sandbox", "failed", "its sandboxed entries are refused", f"On the host, {problem}."))
    return findings
