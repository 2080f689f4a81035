"""The one way to run a tool: limits, the gate, the audit log, and only then the runner."""

from connectonion.dispatch.execute import Approve, Dispatcher

__all__ = ["Approve", "Dispatcher"]
