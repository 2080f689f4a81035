"""`input()` on the host's side. The loop, the model and the database load at the first prompt."""

from connectonion.server.turns.switchboard import Turns

__all__ = ["Turns"]
