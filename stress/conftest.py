from functools import partial

import pytest

from conftest import private_environment, private_home, start_host  # noqa: F401
from connectonion.core.tuning import raise_descriptor_limit


@pytest.fixture(autouse=True, scope="session")
def room_for_many_clients():
    raise_descriptor_limit()


@pytest.fixture
def start_capped_host(start_host):  # noqa: F811
    """As `start_host`, for a host that cannot allocate more than 1 GB."""
    return partial(start_host, wrapper=["prlimit", f"--data={1 << 30}"])
