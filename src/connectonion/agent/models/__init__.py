"""The models that an agent can use. Each SDK is an extra, and is imported only when its model is asked."""

from connectonion.agent.models.providers import open_model

__all__ = ["open_model"]
