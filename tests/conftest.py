import gc
import itertools
import os
import signal
from contextlib import ExitStack

import pytest

from support import toolbox
from support.hosts import Host

# A run that a script starts in the background ignores these two, and would pass that on to every `co`.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

_home_numbers = itertools.count()

# Fixtures that take seconds to start, with the one worker that is to start each. Most files name their own group.
_GROUPS = {"daemon": "browser", "shared_model": "agent", "hosts": "group"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the modules and the tests, which are many and last for the whole run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    group = next((_GROUPS[name] for name in item.fixturenames if name in _GROUPS), None)
    if group and not item.get_closest_marker("xdist_group"):
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True, scope="session")
def private_environment(tmp_path_factory):
    """No test or shared fixture sees the real ~/.co, a proxy, a relay or a model key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith(("CO_", "OPENAI_", "ANTHROPIC_", "STRIPE_")):
                patch.delenv(name)
        patch.setenv("CO_SHARE", "0")  # or each private HOME would start a process; cli/test_sharing.py turns it on
        yield
    for homes in ("*", "h/*"):
        for path in tmp_path_factory.getbasetemp().glob(f"{homes}/.co/share/*.sock"):
            path.unlink(missing_ok=True)  # a sharing process leaves when its socket has gone


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """It is not made by `mktemp`, which would list the folders of all the tests before this one."""
    home = tmp_path_factory.getbasetemp() / "h" / f"home{next(_home_numbers)}"
    home.mkdir(mode=0o700, parents=True)
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.fixture
def start_host(tmp_path_factory, private_home):
    """`start_host(*co_host_args, yaml=, script=, env=)`: a host in a new project, owned by this test's user."""
    with ExitStack() as hosts:

        def start(*args, project=None, home=private_home, **options):
            return hosts.enter_context(Host(project or tmp_path_factory.mktemp("project"), home, *args, **options))

        yield start


@pytest.fixture(scope="session")
def box(tmp_path_factory):
    """One host for all the tests that leave it as they found it: the toolbox's tools, `sh *` and `sleep *`."""
    project, home = tmp_path_factory.mktemp("box"), tmp_path_factory.mktemp("box-home")
    with Host(project, home, yaml=toolbox.YAML, script=toolbox.SCRIPT) as host:
        yield host


@pytest.fixture
def remote(box):
    with box.connect() as remote:
        yield remote
