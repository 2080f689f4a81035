"""Reaching a server: addresses, proxies, and front ends that answer in its place."""

import asyncio
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from connectonion.core.errors import UsageError
from connectonion.core.url import Url
from connectonion.net import dial, tcp, tunnel, websocket
from connectonion.net.client_socket import ClientSocket
from connectonion.net.listen import listen, urls_of
from connectonion.protocol.websocket import UpgradeError


@contextmanager
def answering(*answers):
    """A server for one connection, which gives these answers in turn."""
    requests = []

    def serve():
        with listener.accept()[0] as connection:
            for answer in answers:
                requests.append(connection.recv(4096).decode())
                connection.sendall(f"HTTP/1.1 {answer}\r\nContent-Length: 0\r\n\r\n".encode())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield SimpleNamespace(url=Url(False, "127.0.0.1", listener.getsockname()[1], ""), requests=requests)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("502 Bad Gateway", "502: a proxy answered, but cannot reach"),
        ("308 Moved\r\nLocation: https://box.invalid/ws", "308 to 'https://box.invalid/ws': a redirect"),
        ("505 Unsupported", "505: a proxy in between does not pass WebSockets"),
        ("404 Not Found", "404: it is not a host or a relay"),
    ],
)
def test_a_refused_upgrade_gives_the_status_and_its_likely_cause(answer, cause):
    with answering(answer) as server, pytest.raises(UpgradeError, match=cause):
        ClientSocket(server.url, 30)
    with answering(answer) as server, pytest.raises(OSError, match=cause):  # as a host dials its relay
        asyncio.run(websocket.dial(server.url, None, max_size=100, timeout=30))
    assert "User-Agent: connectonion-exec/" in server.requests[0]


def test_requests_name_their_sender_and_leave_out_a_default_port(monkeypatch):
    with answering("200 OK", "404 Not Found") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.authority)
        with pytest.raises(UpgradeError):
            ClientSocket(Url.parse("ws://[2001:db8::1]"), 30)
    assert proxy.requests[0].startswith("CONNECT [2001:db8::1]:80 HTTP/1.1\r\n")
    assert "\r\nHost: [2001:db8::1]\r\n" in proxy.requests[1]
    assert all("User-Agent: connectonion-exec/" in request for request in proxy.requests)


def test_a_proxys_refusal_is_the_proxys(monkeypatch):
    with answering("407 Login Required") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.authority)
        with pytest.raises(tcp.ProxyError, match="407"):
            dial.open_tcp(Url.parse("ws://box.invalid"), 30)


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "proxied"),
    [
        ("10.0.0.0/8", "10.1.2.3", "11.1.2.3"),
        ("localhost, *.corp.invalid", "a.corp.invalid", "notcorp.invalid"),
        ("a.invalid b.invalid", "b.invalid", "c.invalid"),
        ("2001:db8::1", "[2001:db8:0::1]", "[2001:db8::2]"),
        ("2001:db8::/64,nonsense/99", "[2001:db8::5]", "[2001:db8:1::5]"),
        ("box.invalid:81", "box.invalid:81", "box.invalid:82"),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, exempt, proxied):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert [tunnel.proxy_for(Url.parse(host)) for host in (exempt, proxied)] == [None, "http://127.0.0.1:1"]


def test_a_silent_address_does_not_hold_up_the_next(monkeypatch):
    with ExitStack() as stack:
        silent, live = (stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0)) for _ in range(2))
        stack.enter_context(socket.create_connection(silent.getsockname()))  # with its queue full, it drops SYNs
        found = [(socket.AF_INET, 0, 0, "", server.getsockname()) for server in (silent, live)]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
        started = time.monotonic()
        assert stack.enter_context(dial.open_tcp(Url.parse("box.invalid"), 60)).getpeername() == live.getsockname()
        assert time.monotonic() - started < 30
        del found[1]
        with pytest.raises(TimeoutError):
            dial.open_tcp(Url.parse("box.invalid"), 0.05)


def test_a_machine_with_only_ipv6_has_a_route_to_give(monkeypatch):
    ips = [SimpleNamespace(ip=ip) for ip in ("127.0.0.1", ("::1", 0, 0), ("fe80::1", 0, 2), ("2001:db8::7", 0, 0))]
    monkeypatch.setattr("ifaddr.get_adapters", lambda: [SimpleNamespace(ips=ips)])
    everywhere = SimpleNamespace(getsockname=lambda: ("::", 80), getsockopt=lambda *_: 0)
    assert urls_of(everywhere) == ["ws://[2001:db8::7]:80", "ws://127.0.0.1:80"]


def test_an_address_in_brackets_and_a_port_as_text_are_understood():
    with listen("[::1]", "0") as listener:
        assert urls_of(listener) == [f"ws://[::1]:{listener.getsockname()[1]}"]
    with pytest.raises(UsageError, match="'http' is not a port"):
        listen("127.0.0.1", "http")


def test_a_host_starts_with_them(start_host):
    host = start_host(script="from connectonion import Agent, host; host(Agent('box'), port=str(PORT), bind='[::1]')")
    assert host.url.startswith("ws://[::1]:") and host.call("pwd").returncode == 0
