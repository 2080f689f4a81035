"""What all the sessions and jobs of one host share."""

from dataclasses import dataclass, field

from connectonion.address import Keys
from connectonion.agent import Agent
from connectonion.config.settings import Settings
from connectonion.dispatch.execute import Dispatcher
from connectonion.dispatch.limits import TurnLimiter
from connectonion.net.listen import UnauthenticatedConnections
from connectonion.protocol.signing import ReplayCache
from connectonion.server.approvals import ApprovalManager
from connectonion.server.jobs import JobTable
from connectonion.trust.admission import Trust


@dataclass
class HostState:
    """A running host's parts. None of them knows about sessions, which reach them through this."""

    agent: Agent
    project: str
    keys: Keys
    trust: Trust
    dispatcher: Dispatcher
    approvals: ApprovalManager
    allow_unsealed: bool  # as asked for at start; host.yaml can also say so
    jobs: JobTable = field(default_factory=JobTable)
    unauthenticated: UnauthenticatedConnections = field(default_factory=UnauthenticatedConnections)
    turns: TurnLimiter = field(default_factory=TurnLimiter)
    replays: ReplayCache = field(default_factory=ReplayCache)

    @property
    def name(self) -> str:
        return self.agent.name

    @property
    def address(self) -> str:
        return self.keys["address"]

    @property
    def settings(self) -> Settings:
        return self.dispatcher.last_policy.settings

    @property
    def model_name(self) -> str | None:
        return self.agent.model_name or self.settings.model
