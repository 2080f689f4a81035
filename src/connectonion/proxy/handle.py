"""The host's side of one sandbox's proxy. It listens from the start, and starts the process at the first need."""

import asyncio
import base64
import json
import os
import secrets
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import astuple
from typing import Any, Protocol

from connectonion.access.network import host_and_port, is_address
from connectonion.access.scope import Scope
from connectonion.core import modules
from connectonion.core.calls import Caller
from connectonion.core.errors import CallError, missing_extra
from connectonion.helper import link
from connectonion.helper.channel import HelperChannel
from connectonion.helper.link import FAILED
from connectonion.proxy import clients

_RESTART_SECONDS = 1
_TRUST_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")


class NetworkLog(Protocol):
    """Where a host records what sandboxes reach."""

    def use(self, caller: Caller, target: str, credential: str | None) -> str | None:
        """Log a connection or a credential's use. Returns why it could not be logged, and so must not happen."""

    def refusal(self, caller: Caller, target: str, reason: str, *, is_unlisted: bool) -> str:
        """Log a refusal, and return what to tell the client."""


class Sandbox(Protocol):
    """What the proxy needs of its sandbox."""

    @property
    def shares_network(self) -> bool: ...

    async def new_socket(self) -> socket.socket:
        """A TCP socket on its network."""

    def holds_socket(self, inode: int) -> bool:
        """Whether one of its processes has this socket open."""

    async def publish(self, files: Mapping[str, bytes]) -> None:
        """Put files in `clients.FOLDER`. Raises OSError."""


class WayOut:
    """One caller's proxy. `parent` gives the spawner that starts its process."""

    def __init__(
        self, caller: Caller, scope: Scope, sandbox: Sandbox, parent: Callable[[], HelperChannel], log: NetworkLog
    ) -> None:
        self.scope = scope  # the caller's latest
        self._caller, self._sandbox, self._parent, self._log = caller, sandbox, parent, log
        # On the machine's own network any program could reach the listener, and use the credentials.
        self._login = f"co:{secrets.token_hex(16)}" if sandbox.shares_network else ""
        self._listeners: dict[tuple[str, int] | None, socket.socket] = {}  # under None, the proxy's own port
        self._applying: asyncio.Task[str | None] | None = None
        self._process: HelperChannel | None = None
        self._answering: asyncio.Task[None] | None = None
        self._authority = ""  # kept for the next process, since running programs trust this one
        self._port, self._has_node_script, self._is_closed = 0, False, False

    def follow(self, scope: Scope) -> None:
        """Apply the caller's scope to the connections that follow."""
        old, self.scope = self.scope, scope
        if self._applying and (old.network, old.credentials) != (scope.network, scope.credentials):
            self._applying = asyncio.create_task(self._apply(scope, self._applying))

    async def variables(self, own: Mapping[str, str]) -> dict[str, str]:
        """What a command needs to use the proxy, beside its `own` variables. Raises CallError."""
        scope, applying = self.scope, self._applying
        if self._sandbox.shares_network and not scope.credentials:
            return {}
        if not applying or (applying.done() and applying.result()):  # what failed is tried again
            applying = self._applying = asyncio.create_task(self._apply(scope, None))
        if problem := applying.result() if applying.done() else await asyncio.shield(applying):
            raise CallError("blocked", f"blocked: nothing ran, because {problem}")
        return clients.variables(self._port, self._login, scope, own)

    def close(self) -> None:
        self._is_closed = True
        self._stop_watching()
        while self._listeners:
            self._listeners.popitem()[1].close()
        if self._process:
            self._process.close()

    async def _apply(self, scope: Scope, earlier: "asyncio.Task[str | None] | None") -> str | None:
        """Give the proxy a scope's rules and listeners. Returns what went wrong, or None."""
        if earlier:
            await earlier
        try:
            if self._process or scope.credentials:
                await self._send_rules(scope)
            await self._listen(None)
            for target in () if self._sandbox.shares_network else _loopback_ports(scope):
                with suppress(OSError):  # the sandbox's own server has that port
                    await self._listen(target)
            if (scope.network or scope.credentials) and not self._has_node_script:
                await self._sandbox.publish({clients.NODE_SCRIPT: clients.node_script()})
                self._has_node_script = True
        except OSError as error:
            return str(error)
        return None

    async def _listen(self, target: tuple[str, int] | None) -> None:
        """Listen in the sandbox, on the proxy's port or a listed one: Go and Java never send loopback to a proxy."""
        if target in self._listeners:
            return
        with await self._sandbox.new_socket() as made:
            made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            made.bind(target or ("127.0.0.1", 0))
            made.listen(socket.SOMAXCONN)
            self._require_open()
            listener = self._listeners[target] = made.dup()
        self._port = self._listeners[None].getsockname()[1]
        if self._process:
            self._process.ask("listen", target, fds=[listener.fileno()])
        else:
            self._watch()

    async def _send_rules(self, scope: Scope) -> None:
        self._require_open()
        reply = await (self._process.ask(*self._rules(scope))[1] if self._process else self._start(scope))
        if reply.code == FAILED:
            raise OSError(str(missing_extra("credentials", "a role with `credentials`")))
        if reply.code:
            raise OSError("the sandbox's proxy has ended")
        if made := json.loads(reply.text):
            stores = dict(zip((clients.BUNDLE, clients.JAVA_STORE), map(base64.b64decode, made[1:]), strict=True))
            await self._sandbox.publish(stores | {clients.WGET_SETTINGS: clients.wget_settings()})
            self._authority = made[0]

    def _rules(self, scope: Scope) -> tuple[Any, ...]:
        """The request that gives the process its rules, and of the host's variables only those that it needs."""
        env, credentials = os.environ, list(map(astuple, scope.credentials))
        tokens = {name: env[name] for each in scope.credentials if (name := each.from_env) and name in env}
        variables = {name: env[name] for name in env if name.lower().endswith("_proxy")}
        variables |= {name: os.path.abspath(env[name]) for name in _TRUST_VARIABLES if env.get(name)}
        return "rules", scope.network, credentials, self._login, tokens, variables, self._authority

    def _start(self, scope: Scope) -> Awaitable[Any]:
        """Start the process, and return its reply to the rules."""
        self._stop_watching()
        process = self._process = HelperChannel()
        argv = modules.command(
            sys.executable, "proxy.process", "", modules.PACKAGE_ROOT, *map(os.path.abspath, sys.path)
        )
        self._answering = asyncio.create_task(self._answer(process))
        with process.far_end as stdin, open(os.devnull, "wb") as null:
            streams = [stdin.fileno(), null.fileno(), null.fileno()]
            self._parent().ask("start", argv[0], argv, link.environment(), "/", False, fds=streams)
        reply = process.ask(*self._rules(scope))[1]
        for target, listener in self._listeners.items():
            process.ask("listen", target, fds=[listener.fileno()])
        return reply

    async def _answer(self, process: HelperChannel) -> None:
        """Answer the process's questions for as long as it lives."""
        asked = process.ask("next", "")[1]
        while not (reply := await asked).code:
            match json.loads(reply.text):
                case ["use", target, credential]:
                    asked = process.ask("next", self._log.use(self._caller, target, credential) or "")[1]
                case ["refusal", target, reason, is_unlisted]:
                    told = self._log.refusal(self._caller, target, reason, is_unlisted=is_unlisted)
                    asked = process.ask("next", told)[1]
                case ["holds", inode]:
                    is_held = await asyncio.to_thread(self._sandbox.holds_socket, inode)
                    asked = process.ask("next", "yes" if is_held else "")[1]
                case _:
                    try:
                        with await self._sandbox.new_socket() as made:
                            asked = process.ask("next", "", fds=[made.fileno()])[1]
                    except OSError:
                        asked = process.ask("next", "")[1]
        self._process = None
        if not self._is_closed:
            asyncio.get_running_loop().call_later(_RESTART_SECONDS, self._watch)

    def _watch(self) -> None:
        """While there is no process, wait for the connection that needs one."""
        for listener in () if self._process else self._listeners.values():
            asyncio.get_running_loop().add_reader(listener.fileno(), self._wake)

    def _stop_watching(self) -> None:
        for listener in self._listeners.values():
            asyncio.get_running_loop().remove_reader(listener.fileno())

    def _wake(self) -> None:
        if not self._process:
            with suppress(OSError):  # its channel has closed then, so it is tried again
                self._start(self.scope)

    def _require_open(self) -> None:
        if self._is_closed:
            raise OSError("the sandbox has ended")


def _loopback_ports(scope: Scope) -> list[tuple[str, int]]:
    listed = map(host_and_port, scope.hosts)
    return [(host, port) for host, port in listed if port and is_address(host) and host.startswith("127.")]
