"""Ready-made plugins for an `Agent`, under the import path that scripts for upstream use."""

from connectonion.agent.chat import current_chat
from connectonion.agent.config import after_user_input
from connectonion.useful_tools.browser_tools import bound_session

__all__ = ["bind_browser_session"]


async def _bind(_agent: object) -> None:
    """Name the turn's tab. It is async so that it runs in the turn's context, which only that turn's tools inherit."""
    if chat := current_chat.get():
        bound_session.set(f"{chat.caller}/{chat.id}")  # with the caller, since two callers may choose one id


# Gives each conversation a tab of its own in every `BrowserAutomation`.
bind_browser_session = [after_user_input(_bind)]
