"""The one way to run a tool: limits, the gate, the audit log, and only then the runner."""
