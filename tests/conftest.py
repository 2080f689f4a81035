import os

import pytest


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """No test sees the real ~/.co, a proxy, a relay or a model key."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("CO_", "OPENAI_", "ANTHROPIC_", "STRIPE_")):
            monkeypatch.delenv(name)
    return home
