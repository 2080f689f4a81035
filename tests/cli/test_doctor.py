import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from connectonion import __version__, address, connect
from support.confinement import CONFINEMENTS
from support.hosts import Host, co
from support.peers import NEW, UpstreamHost
from support.relays import RelayProcess, free_port

pytestmark = pytest.mark.xdist_group("doctor")

STEPS = ["discovery", "connection", "clock", "identity", "trust"]
NOBODY = address.from_seed(bytes(32))["address"]
FAST_CLOCK = "import time; real = time.time; time.time = lambda: real() + 900\n"
HOST = "from connectonion import Agent, host; host(Agent('box'), port=PORT, bind='127.0.0.1')"
RUN_CO = "from connectonion.cli.main import run; run()"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Owned by another user, so each test's own user is a stranger."""
    with Host(tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("home"), yaml="name: box\n") as started:
        yield started


@pytest.fixture
def me(private_home):
    return address.load_or_create(private_home / ".co")["address"]


def failure(*words, **options):
    """The one step that failed. None after it is reported as sound."""
    done = co("doctor", "--json", *words, **options)
    report = json.loads(done.out)
    assert (done.returncode, report["ok"]) == (255, False)
    assert [step["step"] for step in report["steps"]] == STEPS
    failed, *later = report["steps"][STEPS.index(report["failed"]) :]
    assert (failed["status"], {step["status"] for step in later} - {"skipped"}) == ("failed", set())
    return failed["step"], failed["detail"], failed["fix"]


def test_a_sound_host_passes_every_step_and_runs_nothing(host):
    done = host.co("doctor", host.address)
    assert [line.split()[:2] for line in done.out.splitlines()[:5]] == [[step, "ok"] for step in STEPS]
    assert (done.returncode, host.audit()) == (0, [])


@pytest.mark.parametrize(("target", "cause"), [("nobody", "nor a name"), (NOBODY, "no route to it is known")])
def test_discovery(target, cause):
    step, detail, fix = failure(target)
    assert step == "discovery"
    assert cause in detail
    assert "co remote add" in fix


def test_through_a_relay(start_host):
    with RelayProcess() as relay:
        step, _, fix = failure("--relay", relay.url, NOBODY)
        assert step == "discovery"
        assert f"co host --relay {relay.url}" in fix
        assert "--relay" in failure("--url", relay.url, NOBODY)[2]
        hidden = start_host("--relay", relay.url, "--relay-only")
        relay.wait_until_listed(hidden.address)
        done = co("doctor", "--url", f"ws://127.0.0.1:{free_port()}", "--relay", relay.url, hidden.address)
    assert done.returncode == 0
    assert f"the relay {relay.url} answers" in done.out


def test_connection_to_a_closed_port():
    done = co("doctor", "--url", f"ws://127.0.0.1:{free_port()}", NOBODY)
    assert [line.split()[1] for line in done.out.splitlines()[:5]] == ["ok", "FAILED", "skipped", "skipped", "skipped"]
    assert "Fix: Nothing listens there." in done.out


def test_connection_to_another_kind_of_server():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.timeout = 30
        threading.Thread(target=server.handle_request, daemon=True).start()
        step, detail, fix = failure("--url", f"ws://127.0.0.1:{server.server_port}", NOBODY)
    assert step == "connection"
    assert "501" in detail
    assert "Check that the URL" in fix


def test_clock(start_host):
    report = json.loads(co("doctor", "--json", start_host(script=FAST_CLOCK + HOST).address).out)
    assert [step["status"] for step in report["steps"]] == ["ok", "ok", "failed", "ok", "ok"]
    assert "s ahead of this machine's" in report["steps"][2]["detail"]
    assert "set-ntp" in report["steps"][2]["fix"]


def test_an_upstream_host_is_understood_too(me, tmp_path):
    with UpstreamHost(NEW, tmp_path, "--contact", me) as peer:
        words = ["--url", peer.url, peer.address]
        assert co("doctor", *words).returncode == 0
        assert failure("--url", peer.url, NOBODY)[0] == "identity"
        (tmp_path / "stranger").mkdir()
        assert failure(*words, home=tmp_path / "stranger")[0] == "trust"
        report = subprocess.check_output([sys.executable, "-c", FAST_CLOCK + RUN_CO, "doctor", "--json", *words])
    assert json.loads(report)["failed"] == "clock"


def test_identity_of_a_wrong_address_at_a_live_url(host):
    step, detail, fix = failure("--url", host.url, NOBODY)
    assert step == "identity"
    assert host.address in detail
    assert "co status" in fix


def test_identity_with_a_damaged_key_of_our_own(host, me, private_home):
    for folder, _, names in os.walk(private_home / ".co" / "keys"):
        for name in names:
            with open(os.path.join(folder, name), "w") as file:
                file.write("damaged")
    step, _, fix = failure("--url", host.url, host.address)
    assert step == "identity"
    assert "~/.co/keys" in fix


def test_trust_of_a_stranger_and_of_a_blocked_caller_and_the_fix_works(host, me):
    words = ["--url", host.url, host.address]
    step, detail, fix = failure(*words)
    assert step == "trust"
    assert "does not know you" in detail
    assert fix.endswith(f"co trust add {me}")

    host.co("trust", "invite")
    step, detail, fix = failure(*words)
    assert step == "trust"
    assert "by invite" in detail
    assert "co join TOKEN" in fix

    host.co("trust", "block", me)
    step, detail, fix = failure(*words)
    assert (step, detail) == ("trust", "forbidden: this address is blocked")
    host.co(*fix.split()[-3:])
    assert co("doctor", *words).returncode == 0


def test_a_broken_whitelist_is_named(host):
    host.write_yaml("permissions: [\n")
    try:
        step, _, fix = failure(host.address, home=host.home)
    finally:
        host.write_yaml("name: box\n")
    assert step == "trust"
    assert "host.yaml" in fix


def test_a_host_that_cannot_build_its_sandbox_is_still_online_at_its_version(start_host):
    host = start_host(yaml="permissions:\n  bash: {allowed: true, sandbox: true}\n", wrapper=CONFINEMENTS["landlock"])
    report = json.loads(host.co("doctor", "--json", host.address).out)
    assert (report["failed"], report["online"], report["version"]) == ("sandbox", True, __version__)


def test_an_untrusted_relay_is_blamed_and_not_the_hosts_private_address(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ed25519 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with RelayProcess("--tls-cert", cert, "--tls-key", key) as relay:
        routes = "--url", f"ws://127.0.0.1:{free_port()}", "--relay", f"wss://127.0.0.1:{relay.port}"
        step, detail, fix = failure(*routes, NOBODY)
        error = connect(NOBODY, url=routes[1], relay_url=routes[3]).call("bash", command="uname").error
    assert error.endswith(fix)
    assert (step, "certificate" in detail, "SSL_CERT_FILE" in fix) == ("connection", True, True)


def test_a_front_end_that_cannot_reach_the_host_is_named():
    class BadGateway(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(502)

    with HTTPServer(("127.0.0.1", 0), BadGateway) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        _, detail, fix = failure("--url", f"ws://127.0.0.1:{server.server_port}", NOBODY)
    assert "HTTP 502" in detail and "proxy" in fix
