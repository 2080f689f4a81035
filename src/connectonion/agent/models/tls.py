"""The certificates that the SDKs check a provider against.

Each turn has a new client, and loading the certificates for it would take longer than all the rest of a turn.
"""

import os
import ssl
from functools import lru_cache

import httpx2


def verifier() -> ssl.SSLContext:
    """What an SDK would make for itself. It is made again only if the variables that name the certificates change."""
    return _verifier_for(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@lru_cache(1)
def _verifier_for(*_variables: str | None) -> ssl.SSLContext:
    return httpx2.create_ssl_context()
