"""`input()` on the host's side."""

import os
from typing import TYPE_CHECKING

from connectonion.wire.frames import Frame

if TYPE_CHECKING:
    from connectonion.server.session import Session


class Turns:
    def attach(self, session: "Session", connect: Frame, connected: Frame) -> None:
        """Answer a CONNECT: `connected` still lacks what it says about the conversation."""
        session.send({**connected, "session_id": os.urandom(16).hex(), "status": "new"})

    def detach(self, session: "Session") -> None:
        pass

    def receive(self, session: "Session", frame: Frame, size: int) -> bool:
        """False for a frame that is not about conversations."""
        if frame["type"] != "INPUT":
            return False
        text = "This host has no model, so only call() works. Its owner can set `model:` in .co/host.yaml"
        session.send({"type": "OUTPUT", "result": text, "session": {}})
        return True

    async def close(self) -> None:
        pass
