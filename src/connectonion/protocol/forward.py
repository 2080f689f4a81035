"""The kind of call that carries TCP connections: its actions, and the caller's end of one connection."""

from collections import deque
from collections.abc import Callable

from connectonion.core.errors import ProtocolError
from connectonion.core.result import ExecResult
from connectonion.protocol.channel import FORWARD_WINDOW, ClientChannel, Event
from connectonion.protocol.frames import STDIN, STDOUT, Data
from connectonion.protocol.messages import Cancel, Credit, Position, Request, Resize, ToClientChannel

# The `tool` of a request. The first two last as long as a forward, and the others as long as one of its connections.
OPEN, LISTEN, CONNECT, ACCEPT = "forward", "listen", "connect", "accept"
BROKEN = 1  # the exit code of a connection that was made, and then reset. One that was never made has none.


class TunnelChannel(ClientChannel):
    """One TCP connection: stdin is what goes to the far socket, and stdout what comes from it.

    `on_change` is called whenever the host has sent something, or the channel has opened or finished.
    """

    def __init__(self, request: Request, on_change: Callable[[], None]) -> None:
        super().__init__(request, self._take, streamed=True)
        self.is_connected = False
        self.result: ExecResult | None = None
        self._on_change = on_change
        self._stdin_credit = FORWARD_WINDOW
        self._pieces: deque[bytes] = deque()
        self.has_output_ended = False

    @property
    def room(self) -> int:
        """How many bytes `write` takes now."""
        return self._stdin_credit if self._send and not self.is_finished else 0

    def write(self, data: bytes) -> None:
        """Send bytes, or with none the end of the stream."""
        assert self._send
        self._stdin_credit -= len(data)
        self._send(Data(STDIN, self.request.exec_id, data))

    def read(self) -> bytes | None:
        """The next piece from the far socket: empty at its end, and None if it has not come yet."""
        if not self._pieces:
            return b"" if self.has_output_ended else None
        data = self._pieces.popleft()
        if self.note_consumed(len(data)):
            self.give_credit()
        return data

    def opened(self, send: Callable[[Data | Credit | Resize | Cancel], None], window: int | None) -> None:
        super().opened(send, window)
        self._on_change()

    def receive(self, message: ToClientChannel) -> None:
        self.is_connected |= isinstance(message, Position | Data)
        if isinstance(message, Data) and (message.stream != STDOUT or self.has_output_ended):
            raise ProtocolError("the host sent a forwarded connection what it cannot carry")
        super().receive(message)
        if not self.is_finished:
            self._on_change()

    def _take(self, event: Event) -> None:
        if isinstance(event, ExecResult):
            self.result = event
            on_change, self._on_change = self._on_change, lambda: None  # it refers back to this channel
            on_change()
        elif event.data:
            self._pieces.append(event.data)
        else:
            self.has_output_ended = True
