"""Upstream 1.9.2 and 1.3.0, as clients and as hosts, directly and through our relay."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from connectonion import connect
from support.peers import CLIENT_KEYS, NEW, OLD, UpstreamHost, upstream_calls
from support.relayed_hosts import RelayedHost
from support.relays import new_keys

pytestmark = pytest.mark.xdist_group("upstream")
both_versions = pytest.mark.parametrize("version", [NEW, OLD])
ADD = ("add", {"a": 40, "b": 2})


@pytest.fixture(scope="module")
def peers(relay, tmp_path_factory):
    """The hosts, and what is too slow to do a test at a time: upstream's calls."""
    with ExitStack() as stack:
        theirs = {
            version: UpstreamHost(version, tmp_path_factory.mktemp("peer"), "--contact", CLIENT_KEYS["address"], *way)
            for version, way in ((NEW, ("--relay", relay.url)), (OLD, ()))
        }
        for host in theirs.values():
            stack.callback(host.stop)
        lenient = stack.enter_context(RelayedHost(tmp_path_factory.mktemp("host"), relay.url, allow_unsealed=True))
        default = stack.enter_context(RelayedHost(tmp_path_factory.mktemp("host"), relay.url, relay_only=False))
        for host in (lenient, default):
            assert host.co("trust", "add", CLIENT_KEYS["address"]).returncode == 0
        stack.enter_context(theirs[OLD])
        for host in (lenient, default, stack.enter_context(theirs[NEW])):
            relay.wait_until_listed(host.address)

        pool = stack.enter_context(ThreadPoolExecutor(4))
        calls = plan(relay, theirs, lenient, default)
        yield SimpleNamespace(
            theirs=theirs,
            their_calls={version: pool.submit(upstream_calls, version, calls) for version in (NEW, OLD)},
        )


def plan(relay, theirs, lenient, default):
    ours = (lenient.address, relay.url)
    return {
        "as relay_url": (default.address, default.url, *ADD),
        "by lookup": (default.address, relay.url, *ADD),
        "as relay_url, relay only": (lenient.address, lenient.url, *ADD),
        "relayed": (*ours, *ADD),
        "streams": (*ours, "bash", {"command": "sh -c 'echo first >&2; echo second'"}),
        "failure": (*ours, "bash", {"command": "sh -c 'exit 3'"}),
        "blocked": (*ours, "bash", {"command": "touch x"}),
        "image": (*ours, "blob", {"size": 900_000}),
        "2 MB": (*ours, "blob", {"size": 2_000_000}),
        "over the relay's limit": (*ours, "blob", {"size": 40_000_000}),
        "absent": (new_keys()["address"], relay.url, *ADD),
        NEW: (theirs[NEW].address, relay.url, *ADD),
    }


def call(host, tool, args, **options):
    with connect(host.address, keys=CLIENT_KEYS, **options) as remote:
        return remote.call(tool, **args)


@pytest.fixture
def their(peers, version):
    return peers.their_calls[version].result()


@pytest.mark.parametrize(("version", "way"), [(NEW, "url"), (NEW, "relay_url"), (OLD, "url")])
def test_our_client_calls_their_host(peers, relay, version, way):
    host = peers.theirs[version]
    route = {way: host.url if way == "url" else relay.url}
    with connect(host.address, keys=CLIENT_KEYS, allow_unsealed=version == OLD, **route) as remote:
        with ThreadPoolExecutor(4) as pool:
            sums = pool.map(lambda n: remote.call("add", a=n, b=1).text, range(8))
        assert list(sums) == [str(n + 1) for n in range(8)]
        echoed = remote.call("bash", command="echo café")
        assert (echoed.text, echoed.exit_code) == ("café", 0)
        assert remote.call("bash", command="ls /nonexistent").exit_code == 2
        assert remote.call("deploy", target="x").error_kind == "blocked"
        assert "planned failure" in remote.call("fail").error
        assert "Upgrade" in remote.put(__file__, ".").error
        assert len(remote.call("blob", size=2_000_000).images[0]) > 2_000_000


def test_a_turn_on_their_host_passes_our_relay(peers, relay):
    with connect(peers.theirs[NEW].address, keys=CLIENT_KEYS, relay_url=relay.url) as remote:
        assert remote.input('tool add {"a": 2, "b": 2}').text == "result: 4"
        assert [item["status"] for item in remote.ui if item["type"] == "tool_call"] == ["done"]


def test_our_client_refuses_an_old_host_without_the_opt_in(peers):
    result = call(peers.theirs[OLD], *ADD, url=peers.theirs[OLD].url)
    assert result.error_kind == "auth"
    assert "allow_unsealed=True" in result.error


@both_versions
@pytest.mark.parametrize("way", ["as relay_url, relay only", "relayed"])
def test_their_client_calls_our_host(their, way):
    assert (their[way]["ok"], their[way]["text"]) == (True, "42")


@both_versions
@pytest.mark.parametrize("way", ["as relay_url", "by lookup"])
def test_by_default_our_host_serves_only_a_client_that_seals(their, version, way):
    if version == NEW:
        assert their[way]["text"] == "42"
    else:
        assert "allow_unsealed: true" in their[way]["error"]


@both_versions
def test_their_client_gets_stderr_after_stdout_and_clear_failures(their):
    assert their["streams"]["text"] == "second\nfirst\n"
    assert "3" in their["failure"]["error"]
    assert their["blocked"]["error"].startswith("blocked: command not in the permission whitelist.")
    assert "Agent not connected" in their["absent"]["error"]


@both_versions
def test_their_client_never_gets_a_frame_too_large(their, version):
    assert their["image"]["images"] == 1
    assert len(their["2 MB"]["text"]) > 2_000_000 if version == NEW else their["2 MB"]["error"].startswith("limit:")
    assert "larger than the one frame" in their["over the relay's limit"]["error"]


@both_versions
def test_their_client_meets_their_host_through_our_relay(their):
    assert their[NEW]["text"] == "42"
