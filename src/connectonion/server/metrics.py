"""A host's `/metrics`, in Prometheus's format. No label names a caller or a command."""

import ipaddress
import re
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector
from websockets.http11 import Request, Response

from connectonion import __version__
from connectonion.net.websocket import http_response
from connectonion.server.state import HostState

_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_RESULTS = ("ok", "failed", "blocked", "timeout", "limit")  # shown from the start, so that a rate sees the first one
_LOOPBACK_NAME = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_PASSED_ON = re.compile(r"forwarded|x-forwarded-.*|x-real-ip|via|.*-(client|connecting)-ip|origin", re.IGNORECASE)


def respond(host: HostState, peer_ip: str, request: Request) -> Response:
    if not _is_from_this_machine(peer_ip, request):
        return http_response(403, {"error": "/metrics is for this machine alone: ask 127.0.0.1, through no proxy"})
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_HostCollector(host))
    return http_response(200, generate_latest(registry), _TYPE)


def _is_from_this_machine(peer_ip: str, request: Request) -> bool:
    """A reverse proxy and a web page connect from loopback too, so any sign of one refuses the request.

    A proxy that is set up for WebSockets may add nothing but `Connection: upgrade`, and a scraper never sends that.
    """
    headers = request.headers
    names = headers.get_all("Host")
    return (
        bool(peer_ip)
        and ipaddress.ip_address(peer_ip.removeprefix("::ffff:")).is_loopback
        and len(names) == 1
        and _LOOPBACK_NAME.fullmatch(names[0]) is not None
        and not any(map(_PASSED_ON.fullmatch, headers))
        and not any("upgrade" in value.lower() for value in headers.get_all("Connection"))
    )


class _HostCollector(Collector):
    """Reads what the host counts anyway, so that a call pays nothing for it."""

    def __init__(self, host: HostState) -> None:
        self._host = host

    def collect(self) -> Iterator[Metric]:
        host, dispatcher = self._host, self._host.dispatcher
        yield InfoMetricFamily("co_host", "The host's release.", {"version": __version__})
        is_healthy = not (dispatcher.problem() or host.trust.problem())
        yield GaugeMetricFamily("co_host_healthy", "1 while /health answers 200.", is_healthy)
        yield GaugeMetricFamily("co_host_running", "Calls, jobs and turns in progress.", len(host.jobs.running))
        calls = CounterMetricFamily("co_host_calls", "Calls that have ended, by result.", labels=["result"])
        for result in dict.fromkeys([*_RESULTS, *dispatcher.results]):
            calls.add_metric([result], dispatcher.results[result])
        yield calls
        yield CounterMetricFamily("co_host_call_seconds", "How long those calls ran.", dispatcher.run_ms / 1000)
