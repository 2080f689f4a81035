"""A host's life: start, announce itself, watch its callers' access, drain and stop."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import uvloop

from connectonion import address
from connectonion.agent import Agent
from connectonion.audit import changes
from connectonion.browser import guest_data
from connectonion.config.load import check_not_lost, init_project
from connectonion.core import store
from connectonion.core.calls import ADMIN_KIND
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.dispatch.admin import AdminKind
from connectonion.dispatch.execute import Dispatcher
from connectonion.gate.live import Gate
from connectonion.gate.policy import Policy
from connectonion.net.listen import Acceptor, listen, urls_of
from connectonion.protocol.messages import FORWARD, JOB, RESUME
from connectonion.server import trust_settings
from connectonion.server.approvals import ApprovalManager
from connectonion.server.forwards import ForwardKind
from connectonion.server.http import HttpRouter
from connectonion.server.named_jobs import JobKind
from connectonion.server.options import HostOptions
from connectonion.server.own_cli import OwnCli
from connectonion.server.session import Session
from connectonion.server.state import HostState
from connectonion.server.terminals import ResumeKind
from connectonion.state import approval_store, running
from connectonion.state.gitignore import keep_out_of_git
from connectonion.state.running import RunningHost
from connectonion.trust.levels import WHAT_A_GUEST_GETS
from connectonion.trust.store import TrustStore
from connectonion.view.probe import probe

_TRUST_POLL_SECONDS = 0.1
_EDIT_POLL_SECONDS = 0.5
_PRUNE_SECONDS = 60
_STOPPING = (signal.SIGTERM, signal.SIGINT)
_WHO_GETS_IN = {
    "open": "anyone who can reach this host gets in",
    "careful": "you, and the callers you add or invite (co trust invite)",
    "strict": "you, and the callers you add by address (co trust add)",
}


def serve(agent: Agent, project: str, options: HostOptions) -> None:
    if sys.getfilesystemencoding() != "utf-8":
        _start_again_in_utf8()
    uvloop.run(_Host(agent, project, options).run())


def _start_again_in_utf8() -> None:
    """Replace this process with one in Python's UTF-8 mode, which can be chosen only at its start.

    Calls, host.yaml and the host's helpers all spell file names in UTF-8. In another encoding the gate would check
    one name, and the command would open another.
    """
    can_be_rerun = sys.argv[0] == "-c" or os.path.isfile(sys.argv[0])
    if not can_be_rerun or "utf8" in sys._xoptions or threading.current_thread() is not threading.main_thread():
        raise UserError(f"a host needs UTF-8 file names, not {sys.getfilesystemencoding()}. Set PYTHONUTF8=1.")
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _say(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


def _say_new_warnings(old: Policy, new: Policy) -> None:
    said = set(old.warnings)
    for warning in new.warnings:
        if warning not in said:
            _say(f"warning: {printable(warning)}")


class _Host:
    """Builds a host's parts, and runs them."""

    def __init__(self, agent: Agent, project: str, options: HostOptions) -> None:
        store.require_home()
        known = TrustStore.read(project)
        check_not_lost(project, has_callers=bool(known.callers or known.open_invites()))
        init_project(project)
        with suppress(UserError):  # a full disk must not stop a host
            keep_out_of_git(project)
        keys = address.load_or_create(os.path.join(project, ".co"))
        gate = Gate(project, partial(probe, project), agent.tools)
        settings = gate.policy().settings
        trust = options.make_trust(project, keys["address"], settings)
        own_cli = OwnCli(self._status, lambda: self._state, agent)
        dispatcher = Dispatcher(project, gate, agent.tools, own_cli)
        dispatcher.audit.spare.use_if_full()
        self._admin = dispatcher.kinds[ADMIN_KIND] = AdminKind(project, dispatcher.audit.spare)
        approvals = ApprovalManager(project, dispatcher)
        self._state: HostState = HostState(agent, project, keys, trust, dispatcher, approvals, options.allow_unsealed)
        self._named_jobs = dispatcher.kinds[JOB] = JobKind(self._state)
        dispatcher.kinds[RESUME] = ResumeKind(self._state)
        self._forwards = dispatcher.kinds[FORWARD] = ForwardKind(self._state)
        self._options = options
        self._sessions: set[Session] = set()
        self._relay = options.relay(settings, trust.level)
        self._stop = asyncio.Event()

    async def run(self) -> None:
        state, options = self._state, self._options
        port = state.settings.port if options.port is None else options.port
        interface = options.interface(state.settings, state.trust.level)
        with listen(interface, port) as listener, running.claimed(state.project, state.address):
            async with state.dispatcher:
                if unmet := state.dispatcher.last_policy.support.unmet_requirement(state.settings.sandbox):
                    raise UserError(f"{unmet}. Or set `sandbox: auto`.")
                urls, code = urls_of(listener), state.dispatcher.last_policy.code
                endpoints = [] if options.relay_only else urls
                record = running.RunningHost(
                    os.getpid(), urls[-1], endpoints, self._relay, state.trust.level, name=state.name, **self._sandbox()
                )._replace(tools=[*state.agent.tools], code=code, support=state.dispatcher.last_policy.support)
                with running.registered(state.address, record):
                    await self._serve(listener, record)

    async def _serve(self, listener: socket.socket, record: running.RunningHost) -> None:
        state = self._state
        _on_stop_signal(self._stop.set)
        approval_store.clear(state.project)
        self._named_jobs.load()
        open_session = partial(Session, state, self._sessions)
        router = HttpRouter(state, open_session, direct=not self._options.relay_only)
        server = Acceptor(listener, router.accept)
        edits = changes.Watcher(state.project)
        self._tend_the_log(edits)
        _say(_banner(state, record))
        background = [asyncio.create_task(self._watch_trust()), asyncio.create_task(self._named_jobs.sweep())]
        background.append(asyncio.create_task(self._follow_edits(edits, state.dispatcher.last_policy)))
        background.append(asyncio.create_task(state.dispatcher.end_withdrawn_lines()))
        background += map(asyncio.create_task, (self._forwards.watch(), self._forwards.serve_browsers()))
        background.append(asyncio.create_task(trust_settings.follow(state, self._options, _say)))
        background.append(asyncio.create_task(self._prune_browsers()))
        if self._relay:
            from connectonion.server.relay_client import RelayClient

            routes = [url for base in record.endpoints for url in (f"http{base[2:]}", f"{base}/ws")]
            relay_client = RelayClient(
                state.keys, self._relay, open_session, endpoints=routes, name=state.name, log=_say
            )
            background.append(asyncio.create_task(relay_client.run()))
        gc.freeze()  # what start-up made lives for good, so no collection need walk it
        try:
            await self._stop.wait()
        finally:
            server.close()
            await self._drain()
            for task in background:
                task.cancel()
            await asyncio.wait(background)
            edits.look()

    async def _watch_trust(self) -> None:
        """End the sessions, jobs and sandbox of a caller who has lost its access. New calls ask trust themselves.

        It polls, since access also ends by the clock, and no watcher of files works on every file system.
        """
        state, seen, views = self._state, None, self._state.dispatcher.spawners.views
        views.policy = state.dispatcher.refresh
        views.readmit = lambda caller: state.trust.readmit(caller)  # an edit of host.yaml replaces `state.trust`
        while True:
            await asyncio.sleep(_TRUST_POLL_SECONDS)
            if self._admin.is_forcing:
                continue
            if (self._sessions or state.jobs.running) and (revision := state.trust.revision()) is not seen:
                seen = revision
                for session in list(self._sessions):
                    session.recheck_access()
                state.jobs.recheck_access(state.trust)
            views.review()

    async def _prune_browsers(self) -> None:
        """Keep the browser profiles of strangers and of former guests from piling up."""
        project = self._state.project
        while True:
            if outsiders := list(filter(self._state.trust.is_outsider, guest_data.addresses(project))):
                await asyncio.to_thread(guest_data.prune, project, outsiders)
            await asyncio.sleep(_PRUNE_SECONDS)

    async def _follow_edits(self, edits: changes.Watcher, policy: Policy) -> None:
        """Log what is edited by hand, and give each new warning. Both take a thread, or they would hold up calls."""
        while True:
            await asyncio.sleep(_EDIT_POLL_SECONDS)
            await asyncio.to_thread(self._tend_the_log, edits)
            old, policy = policy, self._state.dispatcher.last_policy
            if policy is not old:
                await asyncio.to_thread(_say_new_warnings, old, policy)

    def _tend_the_log(self, edits: changes.Watcher) -> None:
        edits.look()
        if self._state.dispatcher.audit.problem() is None:  # asking also writes the records that wait for room
            self._state.dispatcher.audit.spare.keep()

    async def _drain(self) -> None:
        """Give running calls a short grace, which a second signal cuts short, and then hang up on everyone."""
        jobs, grace = self._state.jobs, self._state.settings.limits.drain_seconds
        self._stop.clear()
        if waiting := sum(job.gets_grace for job in jobs.running):
            _say(f"Stopping: {waiting} running call(s) have {grace:g} s to finish.")
        await jobs.drain(grace, self._stop)
        transports = [session.transport for session in self._sessions]
        for session in list(self._sessions):
            session.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                for transport in transports:
                    await transport.writable.wait()
        await asyncio.sleep(0.05 if transports else 0)  # for the last results to leave

    def _sandbox(self) -> dict[str, Any]:
        return self._state.dispatcher.last_policy.support.status(self._state.settings.sandbox)

    def _status(self) -> dict[str, object]:
        state = self._state
        known = {"address": state.address, "name": state.name, "project": state.project, "trust": state.trust.level}
        return {**known, "running": True, **self._sandbox()}


def _banner(host: HostState, record: RunningHost) -> str:
    policy = host.dispatcher.last_policy
    facts = {
        "address": host.address,
        "url": "  ".join(record.endpoints) or f"{record.url} (this machine only)",
        "relay": record.relay,
        "trust": f"{record.trust}: {_WHO_GETS_IN[record.trust]}",
        "sandbox": record.sandbox,
    }
    warnings = [*policy.warnings, *host.trust.warnings]
    if record.sandbox_problem:
        warnings.append(f"sandboxed entries are refused: {record.sandbox_problem}")
    if host.allow_unsealed or policy.settings.allow_unsealed:
        warnings.append("allow_unsealed is on: old clients' calls travel in clear, and can be altered on the way")
    lines = [
        f"{printable(host.name)} is serving {printable(host.project)}",
        *(f"  {name:<8} {value}" for name, value in facts.items() if value),
        *(f"warning: {printable(warning)}" for warning in dict.fromkeys(warnings)),
        WHAT_A_GUEST_GETS,
        "Try it:",
        f"  co call {host.address} uname -a",
    ]
    return "\n".join(lines)


def _on_stop_signal(stop: Callable[[], None]) -> None:
    if threading.current_thread() is not threading.main_thread():
        return  # only that one gets signals
    loop = asyncio.get_running_loop()
    for number in _STOPPING:
        loop.add_signal_handler(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPING)  # whatever started the host may have blocked them
    _keep_from_forks(loop)


def _keep_from_forks(loop: asyncio.AbstractEventLoop) -> None:
    """A tool's forked child, such as a `multiprocessing` worker, would ignore its own SIGTERM and pass it to the loop.

    The signals are held across the fork, since one may come before the child has run a line.
    """
    host, forking = os.getpid(), threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, set(_STOPPING) - forking.mask)

    def reset() -> None:
        if os.getppid() == host and not loop.is_closed():
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=reset)
