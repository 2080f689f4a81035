"""`input()` on the caller's side. A script that only calls never loads it."""

from connectonion.client.conversation.driver import Conversation
from connectonion.client.conversation.handlers import Handlers
from connectonion.client.conversation.replies import Response

__all__ = ["Conversation", "Handlers", "Response"]
