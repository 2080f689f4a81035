import pytest

from conftest import private_environment, private_home, start_host  # noqa: F401
from connectonion.net.dial import raise_descriptor_limit


@pytest.fixture(autouse=True, scope="session")
def room_for_many_clients():
    raise_descriptor_limit()
