"""One caller's connection, direct or relayed: it drives the protocol's host end, and acts on its events."""

import asyncio
import logging

from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UserError
from connectonion.core.result import Outcome
from connectonion.protocol.channel import HostChannel
from connectonion.protocol.connection import MISSED_KEEPALIVES
from connectonion.protocol.frames import Message
from connectonion.protocol.host_end import Hello, HostConnection, StopCall
from connectonion.protocol.messages import Connected, Error, Prompt
from connectonion.server.calls import Attachment, CallJob
from connectonion.server.jobs import access_ended
from connectonion.server.state import HostState
from connectonion.server.transport import SessionTransport
from connectonion.server.turns import TurnRouter
from connectonion.trust.onboarding import OnboardingRefused

_log = logging.getLogger("connectonion")
_ONBOARDING_SECONDS = 120  # long enough for a person to paste a code
_FEW_CALLS = 4
_LOST = Outcome("transport", "the connection to the caller was lost", ended_by="link_lost")


class Session:
    """Lets a caller in or turns it away, and then attaches its channels to jobs. It is in `sessions` while open."""

    def __init__(self, host: HostState, sessions: "set[Session]", transport: SessionTransport) -> None:
        settings = host.dispatcher.refresh().settings
        self.transport = transport
        self._host, self._sessions = host, sessions
        self._connection = HostConnection(
            host.keys,
            host.replays,
            allow_unsealed=host.allow_unsealed or settings.allow_unsealed,
            carries_binary=transport.carries_binary,
            max_message_bytes=transport.max_message_bytes,
        )
        self._caller: Caller | None = None  # None until it is let in
        self._attachments: dict[HostChannel, Attachment] = {}
        self._turns: TurnRouter | None = None
        self._loop = asyncio.get_running_loop()
        self._due_flush: asyncio.Handle | None = None
        self._keepalive: asyncio.TimerHandle | None = None
        self._onboarding: asyncio.Task[None] | None = None
        transport.limit_messages(settings.limits.handshake_bytes)
        self._allow_time_to_authenticate(settings.limits.handshake_seconds)
        sessions.add(self)

    def receive(self, message: Message) -> None:
        try:
            match self._connection.receive(message):
                case None:
                    pass
                case HostChannel() as channel if channel in self._attachments:
                    self._attachments[channel].wake()
                case HostChannel() as channel:
                    self._start_call(channel)
                case StopCall(channel, outcome):
                    self._detach(self._attachments[channel], outcome)
                case Hello() as hello:
                    self._decide_on(hello)
                case Prompt() as prompt:
                    self._start_turn(prompt)
                case command:
                    if (caller := self.recheck_access()) and self._turns:
                        self._turns.receive(command, caller)
        except Exception:
            _log.exception("a frame could not be handled")  # one caller's frame must not end a relay's whole link
            self.close(Error("the host failed on that frame; its log says why", "HOST_FAILED"))
        if self._connection.state == "CLOSED":
            self.close()
        elif self._connection.has_output:
            self._flush_soon()

    def recheck_access(self) -> Caller | None:
        """Ask trust again. A caller who was removed or blocked loses the connection and its running calls."""
        if earlier := self._caller:
            self._caller = self._host.trust.readmit(earlier)
            if self._caller is None:
                outcome = access_ended(earlier, self._host.trust)
                self.close(Error(str(outcome.error), "REVOKED"), outcome)
        return self._caller

    def close(self, error: Error | None = None, outcome: Outcome = _LOST) -> None:
        """Hang up, after saying why. `outcome` is that of the calls that this ends."""
        if self in self._sessions:
            self._connection.close(error)
            self._flush()
            self.on_closed(outcome)
            self.transport.close()

    def on_closed(self, outcome: Outcome = _LOST) -> None:
        self._connection.close()
        self._sessions.discard(self)
        self._host.unauthenticated.leave(self)
        if self._keepalive:
            self._keepalive.cancel()
        for attachment in list(self._attachments.values()):
            self._detach(attachment, outcome)
        if self._turns:
            self._turns.detach()

    def _allow_time_to_authenticate(self, seconds: float) -> None:
        capacity = self._host.settings.limits.unauthenticated_connections
        self._host.unauthenticated.enter(
            self, lambda reason: self.close(Error(reason, "LIMIT")), seconds=seconds, capacity=capacity
        )

    def _decide_on(self, hello: Hello) -> None:
        trust, address = self._host.trust, hello.address
        if hello.credentials:
            self._onboarding = asyncio.create_task(self._onboard(hello))
        elif caller := trust.admit(address, self.transport.source):
            self._admit(caller, hello)
        elif offer := trust.offer(address):
            self._log_refusal(address, "ONBOARD_REQUIRED")
            self._allow_time_to_authenticate(max(_ONBOARDING_SECONDS, self._host.settings.limits.handshake_seconds))
            self._connection.offer_onboarding(list(offer.methods), offer.payment_amount, offer.payment_link)
        else:
            self._log_refusal(address, code := trust.refusal_code(address))
            self._connection.refuse(Error(trust.refusal(address), code))

    def _log_refusal(self, address: str, code: str) -> None:
        self._host.dispatcher.audit.refused_connection(self._host.trust.describe(address, self.transport.source), code)

    async def _onboard(self, hello: Hello) -> None:
        host, source = self._host, self.transport.source
        try:
            has_entries = bool(host.dispatcher.refresh().settings.entries_for(hello.address))
            caller = await asyncio.to_thread(
                host.trust.onboard, hello.address, hello.credentials or {}, source, has_entries=has_entries
            )
        except OnboardingRefused as refusal:
            self._log_refusal(hello.address, refusal.code or "UNAUTHORIZED")
            if self in self._sessions:
                self._connection.refuse(Error(str(refusal), refusal.code))
        else:
            host.dispatcher.audit.event("onboarded", caller, role=caller.role, source=source)
            host.dispatcher.prepare_for(caller)
            if self in self._sessions:
                self._admit(caller, hello)
        self._flush()

    def _admit(self, caller: Caller, hello: Hello) -> None:
        limits = self._host.settings.limits
        self._caller = caller
        self._host.unauthenticated.leave(self)
        self.transport.limit_messages(3 * limits.request_bytes + (1 << 20))  # a signed request is doubled, then base64
        turns = self._turns = TurnRouter(self._host, hello, self._connection, self._flush_soon)
        self._connection.admit(
            Connected(turns.session_id, turns.status, limits.request_bytes, limits.keepalive_seconds)
        )
        turns.resume()
        self._await_keepalive()

    def _start_call(self, channel: HostChannel) -> None:
        if caller := self._caller_for_new_work():
            if who := channel.request.inside:
                try:
                    caller = self._host.trust.put_inside(caller, who)
                except UserError as error:
                    call = Call(channel.request.tool, channel.request.args, caller, channel.request.exec_id)
                    self._host.dispatcher.log_refusal(call, f"blocked: {error}")
                    channel.finish(Outcome("blocked", f"blocked: {error}"))
                    return
            held_bytes = self._host.settings.limits.output_bytes
            attachment = Attachment(channel, self.transport.writable, self._flush_channel, held_bytes)
            self._attachments[channel] = attachment
            self._host.jobs.start(CallJob(self._host, caller, attachment))
        elif self._caller:
            channel.finish(Outcome("auth", self._host.trust.refusal(self._caller.address)))

    def _start_turn(self, prompt: Prompt) -> None:
        if (caller := self._caller_for_new_work()) and self._turns:
            self._turns.receive(prompt, caller)
        elif self._caller:
            self._connection.send(Error(self._host.trust.refusal(self._caller.address), "NOT_TRUSTED", prompt.input_id))

    def _caller_for_new_work(self) -> Caller | None:
        """None if it may start nothing now. If that is only because a file is unreadable, the session stays open."""
        caller = self._caller and self._host.trust.admit(self._caller.address, self._caller.source)
        if caller:
            self._caller = caller
        else:
            self.recheck_access()
        return caller

    def _detach(self, attachment: Attachment, outcome: Outcome) -> None:
        if attachment.job:
            attachment.job.stop(outcome)

    def _flush_channel(self, channel: HostChannel) -> None:
        """Send a result or interactive output at once, unless many calls are in flight and can share one write."""
        if channel.is_finished:
            self._attachments.pop(channel, None)
        if not self._connection.has_output:
            return
        if (channel.is_finished or channel.is_interactive) and len(self._attachments) < _FEW_CALLS:
            self._flush()
        else:
            self._flush_soon()

    def _flush_soon(self) -> None:
        """Delay small frames by one loop iteration, so that several share one message."""
        if self._connection.is_urgent:
            self._flush()
        elif self._due_flush is None:
            self._due_flush = self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if self._due_flush:
            self._due_flush.cancel()
            self._due_flush = None
        for message in self._connection.outgoing():
            self.transport.send(message)

    def _await_keepalive(self) -> None:
        interval = self._host.settings.limits.keepalive_seconds
        self._keepalive = self._loop.call_later(interval, self._check_alive, interval)

    def _check_alive(self, interval: float) -> None:
        # Upstream's client does not answer a PING. Its absence shows later, when TCP cannot deliver one.
        silent_for = self._loop.time() - self.transport.heard_at
        if self._connection.peer_answers_pings and silent_for > (MISSED_KEEPALIVES - 0.5) * interval:
            self.close(Error(f"the host heard nothing from you for {silent_for:.0f} s"))
        else:
            self._connection.ping()
            self._flush()
            self._await_keepalive()
