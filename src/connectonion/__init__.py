"""Run a tool on another machine: `connect(address).call(tool, **args)`.

Public names load on first use, because imports are most of the time that a cold `co call` takes.
"""

import sys

TYPE_CHECKING = False  # importing `typing` for this would slow every `co` command
if TYPE_CHECKING:
    from connectonion import address as address
    from connectonion.agent import Agent as Agent
    from connectonion.agent.config import after_each_tool as after_each_tool
    from connectonion.agent.config import after_user_input as after_user_input
    from connectonion.agent.config import before_each_tool as before_each_tool
    from connectonion.agent.config import on_complete as on_complete
    from connectonion.client.conversation import Response as Response
    from connectonion.client.group import RemoteGroup as RemoteGroup
    from connectonion.client.group import connect_group as connect_group
    from connectonion.client.jobs import RemoteJob as RemoteJob
    from connectonion.client.remote import RemoteAgent as RemoteAgent
    from connectonion.client.remote import connect as connect
    from connectonion.core.errors import ApprovalPendingError as ApprovalPendingError
    from connectonion.core.errors import ConnectError as ConnectError
    from connectonion.core.errors import ConnectOnionError as ConnectOnionError
    from connectonion.core.errors import TurnError as TurnError
    from connectonion.core.errors import TurnTimeoutError as TurnTimeoutError
    from connectonion.core.errors import UsageError as UsageError
    from connectonion.core.errors import UserError as UserError
    from connectonion.core.result import Chunk as Chunk
    from connectonion.core.result import ExecResult as ExecResult
    from connectonion.server.app import host as host
    from connectonion.tools.builtin import bash as bash
    from connectonion.tools.builtin import glob as glob
    from connectonion.tools.builtin import grep as grep
    from connectonion.tools.builtin import read_file as read_file

__version__ = "0.3.0"

_HOMES = {
    "Agent": "agent",
    "ApprovalPendingError": "core.errors",
    "Chunk": "core.result",
    "ConnectError": "core.errors",
    "ConnectOnionError": "core.errors",
    "TurnError": "core.errors",
    "TurnTimeoutError": "core.errors",
    "UsageError": "core.errors",
    "UserError": "core.errors",
    "ExecResult": "core.result",
    "RemoteAgent": "client.remote",
    "RemoteGroup": "client.group",
    "RemoteJob": "client.jobs",
    "Response": "client.conversation",
    "after_each_tool": "agent.config",
    "after_user_input": "agent.config",
    "bash": "tools.builtin",
    "before_each_tool": "agent.config",
    "connect": "client.remote",
    "connect_group": "client.group",
    "glob": "tools.builtin",
    "grep": "tools.builtin",
    "host": "server.app",
    "on_complete": "agent.config",
    "read_file": "tools.builtin",
}
__all__ = [
    "Agent",
    "ApprovalPendingError",
    "Chunk",
    "ConnectError",
    "ConnectOnionError",
    "ExecResult",
    "RemoteAgent",
    "RemoteGroup",
    "RemoteJob",
    "Response",
    "TurnError",
    "TurnTimeoutError",
    "UsageError",
    "UserError",
    "address",
    "after_each_tool",
    "after_user_input",
    "bash",
    "before_each_tool",
    "connect",
    "connect_group",
    "glob",
    "grep",
    "host",
    "on_complete",
    "read_file",
]


class _MissingPartFinder:
    """Explains the failed import of a part of upstream ConnectOnion that this implementation leaves out.

    It is last on `sys.meta_path`, so it sees only the names that nothing else could import. Python also asks it about
    a name that `from connectonion import NAME` does not find. A module's `__getattr__` cannot do this job: Python drops
    its message, and any other exception would break `hasattr`.
    """

    @staticmethod
    def find_spec(fullname: str, path: object, target: object = None) -> None:
        if fullname.startswith("connectonion.") and "._" not in fullname:
            raise ModuleNotFoundError(
                f"connectonion-exec has no {fullname}. It implements only ConnectOnion's remote tool calls: "
                "docs/upstream.md lists what is left out."
            )


sys.meta_path.append(_MissingPartFinder)


def __getattr__(name: str) -> object:
    if name == "address":
        return __import__("connectonion.address", fromlist=["*"])  # `importlib` would bring `warnings` along
    if name not in _HOMES:
        raise AttributeError(f"module 'connectonion' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"connectonion.{_HOMES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
