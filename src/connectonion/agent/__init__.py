"""The agent: a name, its tools and, if it has one, a model."""

from connectonion.agent.agent import Agent

__all__ = ["Agent"]
