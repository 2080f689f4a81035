import pytest

from support.hosts import Host
from support.ports import Server, echo

DEFAULTS = "permissions:\n"


@pytest.fixture(scope="session")
def shared_host(tmp_path_factory):
    with Host(
        tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("owner"), "--trust", "open", yaml=DEFAULTS
    ) as host:
        yield host


@pytest.fixture
def host(shared_host):
    shared_host.write_yaml(DEFAULTS)
    return shared_host


@pytest.fixture
def owner(host):
    with host.connect() as remote:
        yield remote


@pytest.fixture
def server():
    with Server(echo) as started:
        yield started
