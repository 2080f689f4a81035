"""The files whose contents stay on the host. Their names and sizes are not secret."""

from connectonion.gate.secrets.index import SecretError, Secrets, secret_error

__all__ = ["SecretError", "Secrets", "secret_error"]
