"""What all the sessions of one host share."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from connectonion.address import Keys
from connectonion.config.settings import Settings
from connectonion.dispatch import Dispatcher
from connectonion.net.listen import UnauthenticatedConnections
from connectonion.protocol.signing import ReplayCache
from connectonion.server.approvals import ApprovalManager
from connectonion.trust import Trust

if TYPE_CHECKING:
    from connectonion.server.session import Session
    from connectonion.server.turns import Turns


@dataclass
class HostState:
    name: str
    project: str
    keys: Keys
    trust: Trust
    dispatcher: Dispatcher
    turns: "Turns"
    approvals: ApprovalManager
    allow_unsealed: bool  # as asked for at start; host.yaml can also say so
    sessions: "set[Session]" = field(default_factory=set)
    lobby: UnauthenticatedConnections = field(default_factory=UnauthenticatedConnections)
    replays: ReplayCache = field(default_factory=ReplayCache)
    stopping: bool = False

    @property
    def address(self) -> str:
        return self.keys["address"]

    @property
    def settings(self) -> Settings:
        return self.dispatcher.last_policy.settings
