"""`co relay`: its routes, limits, TLS, mistakes and systemd unit."""

import json
import signal
import socket
import ssl
import subprocess
import sys

import pytest
from websockets.exceptions import InvalidStatus

from connectonion.cli.commands import relay as command
from connectonion.cli.service import unit_text
from connectonion.core.errors import UserError
from connectonion.protocol import websocket
from connectonion.relay import hosts
from connectonion.relay.admission import AllowList
from support.hosts import wait_for
from support.relays import PATIENCE, free_port, new_keys, plain_announce


def test_health_and_metrics(start_relay, wires):
    relay = start_relay()
    status, body = relay.get("/health")
    assert (status, json.loads(body)["status"]) == (200, "healthy")
    assert relay.get("/other")[0] == 404
    host = wires.plain_host(relay)
    client = wires.client(relay, host.address)
    host.frame()
    assert [relay.metric(f"co_relay_{name}") for name in ("hosts", "clients", "sessions_total")] == [1, 1, 1]
    assert relay.metric("co_relay_forwarded_bytes_total") > 66
    assert host.address not in relay.get("/metrics")[1]
    client.close()
    host.close()
    wait_for(lambda: relay.metric("co_relay_hosts") == relay.metric("co_relay_clients") == 0)


def test_hosts_clients_and_messages_are_bounded(start_relay, wires):
    relay, keys = start_relay("--max-hosts", 1, "--max-clients", 1, "--max-message", "1MB"), new_keys()
    wires.own_host(relay, keys)
    assert "full, with 1 hosts" in wires.announce(relay, plain_announce(new_keys(), relay.url)).refusal()
    host = wires.own_host(relay, keys)  # it takes its own place
    client = wires.client(relay, host.address)
    host.receive(), host.receive()
    refusal = wires.client(relay, host.address).frame()
    assert "full, with 1 clients" in refusal["message"] and refusal["code"] == "LIMIT"
    client.send(bytes(1 << 20))
    assert len(host.receive()) > 1 << 20
    client.send(bytes((1 << 20) + 1))
    assert client.until_closed() == []
    assert wires.client(relay, host.address, pad="x" * 300_000).until_closed() == []
    wait_for(lambda: relay.drops("too_large") == 2)
    assert relay.drops("too_many_hosts") == relay.drops("too_many_clients") == 1


def test_a_silent_socket_runs_out_of_time_and_an_announced_one_does_not(start_relay, wires):
    relay = start_relay("--handshake-timeout", "1s")
    host = wires.plain_host(relay)
    with socket.create_connection(("127.0.0.1", relay.port), PATIENCE) as before_http:
        for silent in [wires.open(f"{relay.url}/ws/{path}") for path in ("announce", "input")]:
            assert silent.until_closed() == []
        assert before_http.recv(1) == b""
    assert relay.drops("handshake") == 3
    assert relay.lookup(host.address)["online"]


def test_a_crowd_of_silent_sockets_pushes_out_its_oldest(start_relay, wires):
    relay = start_relay("--max-waiting", 3, "--handshake-timeout", "1h")
    crowd = [wires.open(f"{relay.url}/ws/input") for _ in range(3)]
    wires.plain_host(relay)
    assert crowd[0].until_closed() == []


def test_a_silent_host_and_a_delisted_one_lose_their_addresses(relay_in_process, wires, monkeypatch, tmp_path):
    monkeypatch.setattr(hosts, "PING_SECONDS", 0.05)
    monkeypatch.setattr(hosts, "DEAD_SECONDS", 1.5)
    keys, listed = [new_keys() for _ in range(3)], tmp_path / "hosts.txt"
    listed.write_text(keys[2]["address"])
    relay = relay_in_process([keys[0]["address"], keys[1]["address"]], str(listed))
    live, silent, delisted = (wires.plain_host(relay, each) for each in keys)
    with silent.socket.protocol_mutex:  # so that it answers no ping
        listed.write_text("")
        wait_for(lambda: list(relay.state.hosts) == [live.address])
    assert "only listed hosts" in delisted.refusal()


def test_when_all_buffers_together_are_full_the_largest_holders_go(start_relay, wires):
    relay = start_relay("--max-message", "4M", "--max-total-buffer", "8M")
    host = wires.plain_host(relay)
    senders = [wires.client(relay, host.address) for _ in range(3)]
    for sender, megabytes in zip(senders, (3, 3.9, 2), strict=True):
        host.frame()
        unfinished = websocket.encode(websocket.BINARY, bytes(int(megabytes * 2**20)))[:-1]
        sender.socket.socket.sendall(unfinished)
    assert senders[1].until_closed() == []
    assert host.frame()["type"] == "close"
    assert (relay.drops("out_of_buffer"), relay.metric("co_relay_clients")) == (1, 2)

    wires.client(relay, host.address, options={"max_queue": 1})
    bulk = json.dumps({"type": "SEALED", "conn_id": host.frame()["conn_id"], "c": "x" * 1_000_000})
    for _ in range(40):  # within what one connection may hold
        host.send(bulk)
    wait_for(lambda: relay.drops("out_of_buffer") >= 2)
    assert relay.lookup(host.address)["online"]


def test_web_pages_need_a_listed_origin(start_relay, wires):
    relay = start_relay("--origin", "https://app.test/")
    wires.open(f"{relay.url}/ws/input", origin="https://app.test")
    with pytest.raises(InvalidStatus, match="403"):
        wires.open(f"{relay.url}/ws/input", origin="https://other.test")


def test_tls(start_relay, wires, echo_host, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ed25519 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    url = f"wss://127.0.0.1:{start_relay('--tls-cert', cert, '--tls-key', key).port}"
    distrustful = echo_host(url, wait=False)
    assert "certificate" in wait_for(lambda: distrustful.said)[0]
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    hello = {"type": "SEAL", "to": echo_host(url).address}
    client = wires.open(f"{url}/ws/input", hello, ssl=ssl.create_default_context())
    assert client.frame() == hello
    client.send("flood 40")
    assert all(client.receive() == number.to_bytes(4) * (64 << 10) for number in range(40))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_cleanly(start_relay, wires, number):
    relay = start_relay()
    host = wires.plain_host(relay)
    relay.process.send_signal(number)
    assert host.until_closed() == []
    assert host.socket.close_code == 1000
    assert relay.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--allow", "bob"], "not an address"),
        (["--allow-file", "/nonexistent"], "cannot read /nonexistent"),
        (["--allow-file", __file__], "line 1"),
        (["--tls-key", "key.pem"], "needs --tls-cert"),
        (["--tls-cert", "/nonexistent"], "No such file"),
        (["--tls-cert", __file__], "expected a PEM"),
        (["--max-message", "big"], "not a size"),
        (["--max-message", "1K"], "from 1M"),
        (["--max-buffer", "1M"], "at least 4M"),
        (["--max-total-buffer", "8M"], "twice --max-message"),
        (["--max-hosts", "0"], "above 0"),
        (["--public-url", "a b"], "not a URL"),
        (["--port", "70000"], "not a port"),
        (["--nats", "http://127.0.0.1:1"], "cannot use NATS"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(UserError, match=cause):
        command.run_relay(["--bind", "127.0.0.1", "--port", "0", *options])


def test_an_absent_nats_stops_it_without_showing_the_password():
    with pytest.raises(UserError, match="cannot use NATS") as raised:
        command.run_relay(
            ["--bind", "127.0.0.1", "--port", "0", "--nats", f"nats://me:hunter2@127.0.0.1:{free_port()}"]
        )
    assert "hunter2" not in str(raised.value)


def systemd_reading(unit, tmp_path):
    """What systemd makes of a unit that it has nothing to say against."""
    path = tmp_path / "co-test.service"
    path.write_text(unit)
    verdict = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True, check=True)
    assert path.name not in verdict.stderr
    command = ["env", "SYSTEMD_LOG_LEVEL=debug", "systemd-analyze", "verify", path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_printed_service_is_valid_and_confined(capsys, tmp_path):
    assert command.run_relay(["--port", "443", "--print-service", "--max-hosts", "5"]) == 0
    reading = systemd_reading(capsys.readouterr().out, tmp_path)
    assert f"{sys.executable} -P -m connectonion relay --port 443 --max-hosts 5\n" in reading
    assert "ProtectSystem: strict" in reading


def test_a_units_arguments_stay_text(tmp_path):
    folder = tmp_path / "50% of 'it'"
    arguments = ["a b", "%h", "$HOME", ";", 'x"\nExecStartPost=/bin/true', "back\\", "é"]
    reading = systemd_reading(unit_text("100%h", arguments, directory=str(folder), environment={"A": "%u b"}), tmp_path)
    expected = r"""-m connectonion "a b" %h "\$\$HOME" ";" "x\"\nExecStartPost=/bin/true" "back\\" é"""
    for line in (expected, f"WorkingDirectory: {folder}", "Description: 100%h", "Environment: A=%u b"):
        assert f"{line}\n" in reading
    assert "ProtectHome: no" in reading
    with pytest.raises(UserError, match="cannot hold"):
        unit_text("host", [], directory="/tmp/a\nUser=root")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_allow_file_is_read_as_editors_save_it(tmp_path, encoding):
    listed, other = new_keys()["address"], new_keys()["address"]
    (tmp_path / "hosts").write_bytes(f"# café\r\n{listed} \r\n".encode(encoding))
    allowed = AllowList([], str(tmp_path / "hosts"), print)
    assert (listed in allowed, other in allowed) == (True, False)


def test_a_nats_login_comes_from_the_environment_and_is_never_in_a_unit(monkeypatch):
    url = f"nats://me:hunter2@127.0.0.1:{free_port()}"
    with pytest.raises(UserError, match="CO_NATS"):
        command.run_relay(["--nats", url, "--print-service"])
    monkeypatch.setenv("CO_NATS", url)
    with pytest.raises(UserError, match="NATS"):
        command.run_relay(["--bind", "127.0.0.1", "--port", "0"])
