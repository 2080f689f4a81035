"""A host's life: start, announce itself, watch its callers' standing, drain and stop."""

import asyncio
import gc
import os
import socket
import sys
from contextlib import suppress
from functools import partial

import uvloop

from connectonion import address
from connectonion.agent import Agent
from connectonion.config.load import init_project
from connectonion.core.about import describe_sandbox
from connectonion.core.errors import UserError
from connectonion.core.result import Outcome
from connectonion.dispatch import Dispatcher
from connectonion.gate.policy import Gate
from connectonion.net.listen import Acceptor, listen, urls_of
from connectonion.server.approvals import ApprovalManager
from connectonion.server.banner import banner
from connectonion.server.front import Front
from connectonion.server.options import HostOptions
from connectonion.server.own_cli import OwnCli
from connectonion.server.relay_client import RelayClient
from connectonion.server.session import Session
from connectonion.server.signals import on_stop_signal
from connectonion.server.state import HostState
from connectonion.server.turns import Turns
from connectonion.state import approval_store, running

_TRUST_POLL_SECONDS = 0.1
_STOPPED = Outcome("transport", "the host stopped, and ended the call before it finished")


def serve(agent: Agent, project: str, options: HostOptions) -> None:
    uvloop.run(_Host(agent, project, options).run())


def _say(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


class _Host:
    def __init__(self, agent: Agent, project: str, options: HostOptions) -> None:
        init_project(project)
        keys = address.load_or_create(os.path.join(project, ".co"))
        gate = Gate(project)
        settings = gate.policy().settings
        trust = options.make_trust(project, keys["address"], settings)
        own_cli = OwnCli(self._status, lambda: self._state, agent)
        dispatcher = Dispatcher(project, gate, agent.tools, own_cli)
        turns, approvals = Turns(agent, project), ApprovalManager(project, dispatcher)
        self._state: HostState = HostState(
            agent.name, project, keys, trust, dispatcher, turns, approvals, options.allow_unsealed
        )
        self._options = options
        self._relay = options.relay(settings, trust.level)
        self._stop = asyncio.Event()

    async def run(self) -> None:
        state, options = self._state, self._options
        port = state.settings.port if options.port is None else options.port
        with listen(options.interface(state.settings, state.trust.level), port) as listener:
            running.refuse_second(state.address)
            async with state.dispatcher:
                if state.settings.sandbox == "required" and not state.dispatcher.spawners.landlock:
                    raise UserError(
                        "host.yaml has `sandbox: required`, but this system has no Landlock (Linux 5.13 or later). "
                        "Enable it, or set `sandbox: auto`."
                    )
                urls = urls_of(listener)
                endpoints = [] if options.relay_only else urls
                record = running.RunningHost(
                    os.getpid(), urls[-1], endpoints, self._relay, state.trust.level, self._sandbox(), state.name
                )
                with running.registered(state.address, record):
                    await self._serve(listener, record)

    async def _serve(self, listener: socket.socket, record: running.RunningHost) -> None:
        state = self._state
        on_stop_signal(self._stop.set)
        approval_store.clear(state.project)
        front = Front(state, direct=not self._options.relay_only)
        server = Acceptor(listener, front.accept)
        _say(banner(state, record))
        background = [asyncio.create_task(self._watch_trust())]
        if self._relay:
            routes = [url for base in record.endpoints for url in (f"http{base[2:]}", f"{base}/ws")]
            uplink = RelayClient(
                state.keys, self._relay, partial(Session, state), endpoints=lambda: routes, name=state.name, log=_say
            )
            background.append(asyncio.create_task(uplink.run()))
        gc.freeze()  # what start-up made lives for good, so no collection need walk it
        try:
            await self._stop.wait()
        finally:
            server.close()
            await self._drain()
            for task in background:
                task.cancel()
            await asyncio.wait(background)

    async def _watch_trust(self) -> None:
        """New calls ask trust themselves. This ends the running calls of a caller who has lost it."""
        seen = None
        while True:
            await asyncio.sleep(_TRUST_POLL_SECONDS)
            if self._state.sessions and (revision := self._state.trust.revision()) is not seen:
                seen = revision
                for session in list(self._state.sessions):
                    session.still_admitted()

    async def _drain(self) -> None:
        """Running calls get a short grace, which a second signal cuts short."""
        state = self._state
        state.stopping = True
        self._stop.clear()
        await state.turns.close()
        for session in list(state.sessions):
            if not session.exchanges.tasks:
                session.close()
        if tasks := [task for session in state.sessions for task in session.exchanges.tasks]:
            grace = state.settings.limits.drain_seconds
            _say(f"Stopping: {len(tasks)} running call(s) have {grace:g} s to finish.")
            waits = [asyncio.create_task(asyncio.wait(tasks)), asyncio.create_task(self._stop.wait())]
            await asyncio.wait(waits, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
            for session in state.sessions:
                session.exchanges.cancel_all(_STOPPED)
            await asyncio.wait(tasks, timeout=3)
        links = [session.link for session in state.sessions]
        for session in list(state.sessions):
            session.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                for link in links:
                    await link.writable.wait()
        await asyncio.sleep(0.05 if links else 0)  # for the last results to leave

    def _sandbox(self) -> str:
        return describe_sandbox(self._state.settings.sandbox, self._state.dispatcher.spawners.landlock)

    def _status(self) -> dict[str, object]:
        state = self._state
        known = {"address": state.address, "name": state.name, "project": state.project, "trust": state.trust.level}
        return {**known, "running": True, "sandbox": self._sandbox()}
