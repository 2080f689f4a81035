import shlex

import pytest

from browser.browsing import SAYS, Browser, Site
from connectonion.core.result import BLOCKED_PREFIX
from support.hosts import Host

DEFAULTS = "trust: careful\n"


@pytest.fixture(autouse=True, scope="module")
def headless():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER_PROXY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """One browser for all the tests that do not end it."""
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        browser("--headless", "open_browser")
        yield browser


@pytest.fixture
def tab_name(daemon):
    name = daemon("tab", "open")
    yield name
    holder = daemon.row(name)["who"]
    daemon("tab", "close", name, *(["--who", holder] if holder else []))


@pytest.fixture
def tab(daemon, tab_name):
    return daemon.on(tab_name)


@pytest.fixture
def show(tab, site):
    """Load some HTML in the test's tab."""
    return lambda html: tab("go_to", site.page(html))


@pytest.fixture
def fresh(private_home):
    """A browser that has not started yet."""
    with Browser(private_home) as browser:
        yield browser


@pytest.fixture(scope="session")
def shared_host(daemon, tmp_path_factory):
    with Host(tmp_path_factory.mktemp("project"), daemon.home, "--trust", "open", yaml=DEFAULTS) as host:
        yield host


@pytest.fixture
def host(shared_host):
    shared_host.write_yaml(DEFAULTS)
    return shared_host


@pytest.fixture
def remote(host, tab_name):
    """`remote(*words, code=0)`: the owner calls `co browser` on the test's tab."""
    connection = host.connect()

    def call(*words, code=0, **options):
        result = connection.call("bash", command=shlex.join(["co", "browser", "-t", tab_name, *words]), **options)
        if code == 126:
            assert result.error_kind == "blocked" and result.error.startswith(BLOCKED_PREFIX), result
        else:
            assert result.exit_code == code, result
        return result

    return call


@pytest.fixture
def run(remote):
    """Run steps in one batch, and give what the last one printed on its last line."""
    return lambda *steps: remote("batch", *steps).stdout.decode().splitlines()[-1]


@pytest.fixture
def load(remote, site):
    return lambda html: remote("go_to", site.page(SAYS + html))
