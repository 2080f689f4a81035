"""Serve one connection from a sandbox: a tunnel, plain HTTP, or HTTPS to a host that has a credential."""

import base64
import hmac
import select
import socket
import ssl
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import h11

from connectonion.access.credentials import why_not_for
from connectonion.config.settings import Credential
from connectonion.net.tcp import describe
from connectonion.proxy import swapping, wire
from connectonion.proxy.destinations import Route, Rules, UnlistedError, connect
from connectonion.proxy.swapping import Scrubber, Values
from connectonion.proxy.wire import Headers, Peer, RefusedError, Target, values_of, without

if TYPE_CHECKING:
    from connectonion.proxy.authority import Authority

_IDLE_SECONDS = 60  # for a request to begin
_QUIET_SECONDS = 3600  # for the next bytes of a request or its reply
_SMALL_BODY = 1 << 20
_TLS_HANDSHAKE = b"\x16"
# Request headers with which a server would act on another host, method or path than was checked.
_REROUTING = (b"forwarded", b"x-forwarded-host", b"x-host", b"x-original-url", b"x-rewrite-url")
_REROUTING_METHOD = (b"x-http-method-override", b"x-http-method", b"x-method-override")
# Request headers with which a reply could hold a credential compressed or in parts, and so escape the scrubber.
_HIDING = (b"accept-encoding", b"range", b"if-range", b"request-range")


class Host(Protocol):
    """What the proxy asks of the host."""

    def log_use(self, target: Target, credential: str | None) -> None:
        """Log a connection or a credential's use. Raises RefusedError if it cannot be logged."""

    def log_refusal(self, target: Target, reason: str, *, is_unlisted: bool) -> str:
        """Log a refusal, and return what to tell the client."""

    def socket_inside(self) -> socket.socket: ...

    def is_from_inside(self, client: socket.socket) -> bool:
        """Whether a process of the sandbox holds the far end of this connection."""


class Proxy:
    """What the connections of one sandbox share."""

    def __init__(self, host: Host) -> None:
        self.host, self.rules, self.values = host, Rules(), Values()
        self.login = ""  # `user:password`, where other programs of the machine can reach the proxy too
        self.authority: Authority | None = None

    @cached_property
    def verifier(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def serve(self, sock: socket.socket, target: Target | None = None) -> None:
        """Serve one client. With `target`, it called that address itself, and does not know of the proxy."""
        with suppress(OSError, h11.ProtocolError, zlib.error), ExitStack() as closing:
            closing.enter_context(sock).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _Connection(self, sock, closing).serve(target)


class _Connection:
    """One client, and the server that it spoke to last."""

    def __init__(self, proxy: Proxy, sock: socket.socket, closing: ExitStack) -> None:
        self._proxy, self._closing = proxy, closing
        self._client = Peer(sock, is_client=True)
        self._target: Target | None = None
        self._is_secure = False  # the proxy has ended the client's TLS, and all its requests are for `_target`
        self._route: Route | None = None
        self._server: Peer | None = None
        closing.callback(self._drop_server)

    def serve(self, target: Target | None) -> None:
        try:
            self._target = target
            goes_on = self._tunnel(target, announce=False) if target else True
            while goes_on and (request := self._next_request()):
                goes_on = self._answer(request)
        except RefusedError as refusal:
            if self._target and refusal.status in (403, 502):
                is_unlisted = isinstance(refusal, UnlistedError)
                told = self._proxy.host.log_refusal(self._target, str(refusal), is_unlisted=is_unlisted)
                refusal = RefusedError(told, refusal.status)
            self._client.refuse(refusal)

    def _next_request(self) -> h11.Request | None:
        self._client.sock.settimeout(_IDLE_SECONDS)
        try:
            request = self._client.next()
        except h11.RemoteProtocolError as error:
            raise RefusedError(f"this is the sandbox's proxy, and that is not HTTP/1.1: {error}", 400) from None
        self._client.sock.settimeout(_QUIET_SECONDS)
        return request if isinstance(request, h11.Request) else None

    def _answer(self, request: h11.Request) -> bool:
        """Serve one request, and return whether another may follow."""
        if self._is_secure and self._target:
            return self._with_credentials(request, self._target)
        self._check_login(request)
        try:
            target, path = wire.read_target(request)
        except ValueError:
            raise RefusedError("this is the sandbox's proxy; it takes CONNECT and http:// URLs", 400) from None
        if target != self._target or request.method == b"CONNECT":
            self._drop_server()
        self._target = target
        if request.method == b"CONNECT":
            return self._tunnel(target, announce=True)
        headers = self._check_narrowed(request, target, path, [])
        host = str(target).removesuffix(":80").encode()
        return self._exchange(request.method, path, [(b"Host", host), *without(headers, b"host")], None)

    def _check_login(self, request: h11.Request) -> None:
        """Refuse the machine's other programs. Java cannot be given the login, so it is known by its socket."""
        given = b"".join(values_of(request.headers, b"proxy-authorization")).rpartition(b" ")[2]
        has_login = not self._proxy.login or hmac.compare_digest(given, base64.b64encode(self._proxy.login.encode()))
        if not (has_login or self._is_from_inside):
            raise RefusedError("this proxy serves one sandbox, whose `https_proxy` has its login", 407)

    @cached_property
    def _is_from_inside(self) -> bool:
        return self._proxy.host.is_from_inside(self._client.sock)

    def _check_narrowed(self, request: h11.Request, target: Target, path: bytes, used: list[Credential]) -> Headers:
        """The request's headers, if it keeps to the `methods` and `paths` that bind it.

        It must keep to those of every credential that it uses. If only credentials permit the target, it must keep to
        those of at least one.
        """
        rules, headers = self._proxy.rules, wire.onward_headers(request)
        here = rules.credentials_for(target)
        reasons = {each: why_not_for(each, request.method.decode(), path.decode("latin-1")) for each in here}
        binding = used or (here if not rules.permits_all_at(target) and all(reasons.values()) else [])
        if reason := next(filter(None, map(reasons.get, binding)), None):
            raise RefusedError(reason)
        return (
            without(headers, *_REROUTING, *(_REROUTING_METHOD if any(each.methods for each in here) else ()))
            if here
            else headers
        )

    def _tunnel(self, target: Target, *, announce: bool) -> bool:
        """Join the client to its target. Where a credential is for that, end TLS instead, and return True."""
        proxy, client = self._proxy, self._client.sock
        route = self._connect(target, is_tunnel=True)
        if announce:
            self._client.send(h11.Response(status_code=200, headers=[], reason=b"Connection established"))
        early = self._client.state.trailing_data[0]
        may_end_tls = proxy.rules.credentials_for(target) and not route.is_inside and not early
        if proxy.authority and may_end_tls and _begins_tls(client, route.sock):
            client.settimeout(_IDLE_SECONDS)
            secure = proxy.authority.context_for(target.host).wrap_socket(client, server_side=True)
            self._client, self._is_secure = Peer(self._closing.enter_context(secure), is_client=True), True
            return True
        if not (route.is_inside or proxy.rules.permits_all_at(target)):
            self._client = Peer(client, is_client=True)
            raise RefusedError(f"a credential's `methods` and `paths` bind {target}, so it takes only HTTPS")
        route.sock.sendall(early)
        wire.join(client, route.sock)
        return False

    def _with_credentials(self, request: h11.Request, target: Target) -> bool:
        here, values = self._proxy.rules.credentials_for(target), self._proxy.values
        if not request.target.startswith(b"/") or not _names(request, target):
            raise RefusedError(f"this connection is to {target}, and the request names another host")
        if b"websocket" in b"".join(values_of(request.headers, b"upgrade")).lower():
            raise RefusedError(f"{target} has a credential, which a WebSocket could give away, so it takes none")
        used = [each for each in here if swapping.is_in(each, wire.onward_headers(request))]
        headers = self._check_narrowed(request, target, request.target, used)
        for credential in self._proxy.rules.credentials:
            with suppress(RefusedError):  # a server may repeat a value that this request does not use
                values.read(credential)
        headers, scrubber = values.swap(headers, used)
        headers = without(headers, *_HIDING)
        headers += [] if values_of(headers, b"host") else [(b"Host", str(target).encode())]
        return self._exchange(
            request.method, request.target, [*headers, (b"Accept-Encoding", b"identity")], scrubber, used
        )

    def _exchange(
        self, method: bytes, path: bytes, headers: Headers, scrubber: Scrubber | None, used: Iterable[Credential] = ()
    ) -> bool:
        """Pass one request on, and its reply back."""
        assert self._target
        client, is_reused = self._client, self._has_idle_server()
        server = self._server if is_reused and self._server else self._new_server(self._target)
        for credential in used:
            self._proxy.host.log_use(self._target, credential.name)
        if self._route and self._route.proxy_headers is not None:
            if method.upper() == b"TRACE":
                raise RefusedError("the host's own proxy would answer TRACE with its login, so that is not passed on")
            path, headers = b"http://" + headers[0][1] + path, [*headers, *self._route.proxy_headers]
        self._send_request(server, h11.Request(method=method, target=path, headers=without(headers, b"expect")))
        try:
            while isinstance(reply := server.next(), h11.InformationalResponse):
                pass
        except (OSError, h11.ProtocolError):  # its text is not repeated, since it may quote the reply
            if is_reused:
                return False  # the server closed an idle connection just then. The client knows how to try again.
            raise RefusedError(f"{self._target} gave no valid HTTP reply", 502) from None
        assert isinstance(reply, h11.Response)
        has_body = method != b"HEAD" and reply.status_code not in (204, 304)
        if scrubber:
            self._send_scrubbed(server, reply, scrubber, has_body)
        elif has_body and _length(reply) > _SMALL_BODY:
            self._send_large(server, reply)
        else:
            self._send_reply(reply.status_code, reply.reason, wire.onward_headers(reply), server.body())
        return client.can_go_on()

    def _send_request(self, server: Peer, head: h11.Request) -> None:
        if self._client.state.they_are_waiting_for_100_continue:
            self._client.send(h11.InformationalResponse(status_code=100, headers=[]))

        def send(event: h11.Event) -> bool:
            with suppress(OSError):  # a server may answer, and stop reading, before the request has ended
                server.send(event)
                return True
            return False

        is_read = send(head)
        for piece in self._client.body():
            is_read = is_read and send(h11.Data(piece))
        if is_read:
            send(h11.EndOfMessage())

    def _send_reply(self, status: int, reason: bytes, headers: Headers, body: Iterable[bytes]) -> None:
        self._client.send(h11.Response(status_code=status, reason=reason, headers=headers))
        for piece in filter(None, body):
            self._client.send(h11.Data(piece))
        self._client.send(h11.EndOfMessage())

    def _send_large(self, server: Peer, reply: h11.Response) -> None:
        """Pass a reply on, and let the kernel copy its body. h11 then loses its place, so both connections end."""
        headers, size = [*wire.onward_headers(reply), (b"Connection", b"close")], _length(reply)
        self._client.send(h11.Response(status_code=reply.status_code, reason=reply.reason, headers=headers))
        self._client.sock.sendall(early := server.state.trailing_data[0][:size])
        self._client.sock.setblocking(True)
        server.sock.setblocking(True)
        wire.copy(server.sock, self._client.sock, size - len(early))

    def _send_scrubbed(self, server: Peer, reply: h11.Response, scrubber: Scrubber, has_body: bool) -> None:
        kept = without(wire.onward_headers(reply), b"accept-ranges", b"alt-svc")
        headers, body = [(scrubber.clean(name), scrubber.clean(value)) for name, value in kept], server.body()
        if has_body:
            coding = b",".join(values_of(headers, b"content-encoding")).lower() or b"identity"
            if coding not in (b"identity", b"gzip", b"x-gzip", b"deflate"):
                raise RefusedError(f"{self._target} compressed its reply in a way that could hide a credential", 502)
            body = scrubber.clean_stream(body if coding == b"identity" else swapping.decompressed(body))
            headers = without(headers, b"content-length", b"content-encoding")  # a placeholder has another length
            if coding == b"identity" and 0 <= _length(reply) <= _SMALL_BODY:
                body = iter([whole := b"".join(body)])
                headers.append((b"Content-Length", str(len(whole)).encode()))
        self._send_reply(reply.status_code, scrubber.clean(reply.reason), headers, body)

    def _has_idle_server(self) -> bool:
        server = self._server
        return bool(server and server.can_go_on() and not _readable([server.sock], 0))

    def _new_server(self, target: Target) -> Peer:
        """A connection to the server. A tunnel's first request takes the one made for the tunnel, if still open."""
        is_fresh = self._route and not self._server and not _readable([self._route.sock], 0)
        route = self._route if self._route and is_fresh else self._connect(target, is_tunnel=self._is_secure)
        if self._is_secure:
            route.sock.settimeout(_IDLE_SECONDS)
            try:
                route = self._route = Route(self._proxy.verifier.wrap_socket(route.sock, server_hostname=target.host))
            except ssl.SSLCertVerificationError as error:
                why = f"its certificate does not verify ({error.verify_message})"
                fix = "To trust a private authority, the owner starts the host with SSL_CERT_FILE"
                raise RefusedError(f"nothing was sent to {target}, because {why}. {fix}", 502) from None
            except OSError as error:
                raise RefusedError(f"TLS with {target} failed: {describe(error)}", 502) from None
        route.sock.settimeout(_QUIET_SECONDS)
        self._server = Peer(route.sock, is_client=False)
        return self._server

    def _connect(self, target: Target, *, is_tunnel: bool) -> Route:
        self._drop_server()
        host = self._proxy.host
        route = self._route = connect(target, self._proxy.rules, host.socket_inside, is_tunnel=is_tunnel)
        if not route.is_inside:
            host.log_use(target, None)
        elif self._is_secure:
            raise RefusedError(f"{target} is no longer listed")
        return route

    def _drop_server(self) -> None:
        if self._route:
            self._route.sock.close()
        self._route = self._server = None


def _begins_tls(client: socket.socket, server: socket.socket) -> bool:
    """Wait until either end speaks, and return whether the client has begun TLS. ssh and the like have not."""
    return client in _readable([client, server], None) and client.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE


def _names(request: h11.Request, target: Target) -> bool:
    """Whether a request's `Host` is the target. A front end that serves several sites goes by that header."""
    try:
        return all(
            Target.parse(host.decode("ascii"), target.port) == target and b"@" not in host
            for host in values_of(request.headers, b"host")
        )
    except ValueError:
        return False


def _length(reply: h11.Response) -> int:
    """The length of a reply's body, or -1 if it does not say."""
    return int(next(iter(values_of(wire.onward_headers(reply), b"content-length")), -1))


def _readable(socks: list[socket.socket], milliseconds: int | None) -> list[socket.socket]:
    poller = select.poll()
    for sock in socks:
        poller.register(sock, select.POLLIN)
    ready = dict(poller.poll(milliseconds))
    return [sock for sock in socks if sock.fileno() in ready]
