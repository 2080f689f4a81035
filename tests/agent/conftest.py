import pytest

from agent.scripts import SCRIPT, YAML
from support.hosts import Host
from support.models import ModelServer


@pytest.fixture(scope="session")
def shared_model():
    with ModelServer() as server:
        yield server


@pytest.fixture
def model(shared_model, monkeypatch):
    for name, value in shared_model.environment.items():
        monkeypatch.setenv(name, value)
    shared_model.requests.clear()
    shared_model.faults.clear()
    return shared_model


@pytest.fixture(scope="session")
def shared_host(tmp_path_factory, shared_model):
    """One for all tests, since a host takes a second or two to load an SDK."""
    folders = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("home")
    with Host(*folders, yaml=YAML, script=SCRIPT, env=shared_model.environment) as host:
        yield host


@pytest.fixture
def host(shared_host, model):
    yield shared_host
    shared_host.write_yaml(YAML)
