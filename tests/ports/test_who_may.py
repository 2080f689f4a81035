"""Who may reach and listen on what. Addresses that are not the tests' own servers are only given to the rules."""

import re

import pytest

from connectonion import address
from connectonion.access.ports import Ports
from connectonion.client.call import CallHandle, new_request
from connectonion.config.parse import parse_settings
from connectonion.core.calls import Caller
from connectonion.core.errors import CallError, UserError
from support.gates import Project
from support.hosts import wait_for
from support.ports import Forwarding, Server, add_caller, answers, as_caller, dial, echo, echoes
from support.relays import free_port

pytestmark = pytest.mark.xdist_group("ports")

# Each leads a resolver or the kernel to this machine's loopback.
SPELLINGS = [
    *("localhost", "LOCALHOST.", "app.localhost", "127.0.0.1", "127.1", "2130706433", "0x7f.1", "0177.0.0.1", "0"),
    *("0.0.0.0", "::", "::1", "0:0:0:0:0:0:0:1", "::ffff:127.0.0.1", "::ffff:7f00:1", "::1%1", "127.0.0.2"),
]


@pytest.fixture(scope="module")
def alice(shared_host):
    return add_caller(shared_host, "alice")


def ask(remote, action, **args):
    """The result of a request that must end by itself."""
    request = new_request(action, args, 30, kind="forward")
    return CallHandle(remote._connector, request, streamed=True).wait()


def forward(host, keys, *words):
    return host.co("forward", host.address, "--url", host.url, *words, env=as_caller(keys))


def forwarding(host, keys, *words):
    return Forwarding(host.address, "--url", host.url, *words, env=as_caller(keys))


def test_a_refusal_comes_at_once_with_the_line_that_permits_it(host, alice, server):
    listened, target = free_port(), f"localhost:{server.port}"
    words = "-L", f"0:{target}", "-R", f"{listened}:{target}"
    assert forward(host, alice, "-D", "0").returncode == 126
    for expected in (f"allow --forward {server.port}", f"allow --listen {listened}"):
        refused = forward(host, alice, *words)
        assert (refused.returncode, refused.out, refused.err.count("\n")) == (126, "", 1)
        assert refused.err.endswith(f"co {expected}\n")
        assert host.co(*expected.split()).returncode == 0
    assert f"forward: [{server.port}]" in (host.project / ".co/host.yaml").read_text()
    with forwarding(host, alice, *words) as running:
        assert all(map(answers, running.ports))
    logged = {(row["tool"], row["decision"]) for row in host.audit() if row.get("name") == "alice" and "tool" in row}
    assert logged >= {("forward", "blocked"), ("listen", "blocked"), ("connect", "allowed"), ("accept", "allowed")}


def test_no_spelling_reaches_or_listens_beyond_the_scope(host, alice, server):
    free = free_port()
    with (
        Server(echo, "::1", server.port) as twin,
        Server(echo) as listed,
        Server(echo, "127.0.0.2", listed.port) as near,
    ):
        # The names `127.1` and `0x7f.1` match the wildcard, and lead to loopback.
        host.write_yaml(f'forward: [{listed.port}, "*.1:{server.port}"]\nlisten: [{listed.port}]\n')
        remote = host.connect(keys=alice)
        for name in SPELLINGS:
            for action, port in (("connect", server.port), ("forward", server.port), ("listen", free), ("listen", 0)):
                assert ask(remote, action, host=name, port=port).error_kind == "blocked", (action, name)
        for name in ("127.0.0.2", "127.2", "0.0.0.0", "::"):
            for action in ("connect", "listen"):
                assert ask(remote, action, host=name, port=listed.port).error_kind == "blocked", (action, name)
        for name, port in (
            *(("localhost", bad) for bad in (listed.port + 65536, str(listed.port), float(listed.port), True, None)),
            *((bad, listed.port) for bad in ("localhost\0.x", f"localhost:{server.port}", "a@localhost", "", ["x"])),
        ):
            assert "are not a host and a port" in ask(remote, "connect", host=name, port=port).error
        assert "no such connection" in ask(remote, "accept", id="0" * 16).error
        assert (server.connections, twin.connections, near.connections, listed.connections) == (0, 0, 0, 0)
        for name in ("localhost", "LOCALHOST.", "127.0.0.1"):
            with remote.forward(listed.port, name) as port:
                assert answers(port)


def test_not_even_the_owner_listens_beyond_loopback(owner):
    for name in ("0.0.0.0", "::", "0", "::ffff:0.0.0.0"):
        assert "listens only on" in ask(owner, "listen", host=name, port=0).error


def test_the_lists_do_not_cover_a_stranger(host, server):
    host.write_yaml(f"forward: [{server.port}]\n")
    with pytest.raises(UserError, match="a stranger may not") as raised:
        host.connect(keys=address.generate()).forward(server.port).__enter__()
    assert raised.value.exit_code == 126


def test_an_edit_ends_only_what_it_takes_away(host, alice, server):
    with Server(echo) as other:
        listened = free_port()
        host.write_yaml(f"forward: [{server.port}, {other.port}]\nlisten: [{listened}]\n")
        with (
            forwarding(host, alice, "-L", f"0:localhost:{server.port}") as local,
            forwarding(host, alice, "-R", f"{listened}:localhost:{server.port}") as remote,
            host.connect(keys=alice).forward(other.port) as kept_port,
            dial(kept_port) as kept,
        ):
            for running, line in ((local, f"--forward {server.port}"), (remote, f"--listen {listened}")):
                with dial(running.ports[0]) as sock:
                    assert echoes(sock)
                    assert "are ended" in host.co("allow", "--remove", *line.split()).err
                    with pytest.raises(ConnectionResetError):
                        sock.recv(1)
                assert running.process.wait(30) == 126 and "took its port away" in running.err
                assert echoes(kept) and not answers(running.ports[0])


def test_the_host_itself_ends_the_connections_of_a_client_that_would_keep_them(host, alice, server):
    host.write_yaml(f"forward: [{server.port}]\n")
    remote = host.connect(keys=alice)
    call = CallHandle(
        remote._connector,
        new_request("connect", {"host": "localhost", "port": server.port}, 30, kind="forward"),
        streamed=True,
    )
    events = []
    call.start(events.append, None)
    wait_for(lambda: server.connections)
    host.write_yaml("forward: []\n")
    assert "took its port away" in wait_for(lambda: events)[0].error


@pytest.mark.parametrize(("verb", "code"), [("remove", 126), ("block", 255)])  # this host lets strangers in
def test_a_caller_who_is_removed_loses_its_forwards(host, server, verb, code):
    bob, listened = add_caller(host, f"to-{verb}"), free_port()
    host.write_yaml(f"forward: [{server.port}]\nlisten: [{listened}]\n")
    target = f"localhost:{server.port}"
    with forwarding(host, bob, "-L", f"0:{target}", "-R", f"{listened}:{target}") as running:
        socks = [dial(port) for port in running.ports]
        assert all(map(echoes, socks))
        host.co("trust", verb, f"to-{verb}")
        for sock in socks:
            with sock, pytest.raises(ConnectionResetError):
                sock.recv(1)
        assert running.process.wait(30) == code and running.err.count("\n") == 1
    assert not answers(listened)


def test_a_listener_is_given_back_to_its_own_caller_alone(host, owner, alice):
    port = free_port()
    host.write_yaml(f"listen: [{port}]\n")

    def listen(remote):
        request = new_request("listen", {"host": "localhost", "port": port, "id": "same"}, 30, kind="forward")
        events = CallHandle(remote._connector, request, streamed=True).events()
        return events, next(events)

    stale, first = listen(host.connect(keys=alice))  # as over a link whose loss the host has not noticed
    assert "already in use" in listen(owner)[1].error
    fresh, second = listen(host.connect(keys=alice))
    assert first.data == second.data == f"{port}\n".encode()
    assert next(stale).error_kind == "transport"
    with dial(port):
        assert "no such connection" in ask(owner, "accept", id=next(fresh).data.decode().strip()).error
    fresh.close()


YAML = """
forward: [5432, "db.internal:5432", "*.svc:80", "[::1]:6000"]
listen: [7000]
roles:
  coder: {forward: [6379]}
  child: {extends: coder}
  narrowed: {extends: coder, forward: []}
  login: {permissions: {bash: true}}
  dev: {permissions: {"Bash(npm run dev)": {allowed: true, sandbox: true}}}
  wired: {extends: dev, network: true}
"""


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("table"))
    project.yaml.write_text(YAML)
    return project.gate.policy()


@pytest.mark.parametrize(
    ("role", "reaches", "listens"),
    [
        ("owner", None, "7000 1"),
        ("login", None, "7000 1"),
        ("trusted", "localhost:5432 db.internal:5432 a.svc:80 ::1:6000", "7000"),
        ("approver", "localhost:5432 db.internal:5432 a.svc:80 ::1:6000", "7000"),
        ("coder", "localhost:1* localhost:5432* localhost:6379 ::1:6000*", ""),
        ("child", "localhost:1* localhost:5432* localhost:6379 ::1:6000*", ""),
        ("narrowed", "localhost:1* localhost:5432* localhost:6379* ::1:6000*", ""),
        ("dev", "localhost:1* localhost:5432* localhost:6379* ::1:6000*", ""),
        *((role, "", "") for role in ("wired", "operator", "paid", "undefined")),
    ],
)
def test_the_table(policy, role, reaches, listens):
    """None is all that is asked, and a star marks a port of the caller's own sandbox."""
    ports = policy.ports(Caller("0x" + "1" * 64, role))

    def permitted(decide, text):
        name, _, port = text.rpartition(":")
        try:
            return text + "*" * decide(name or "localhost", int(port)).in_sandbox
        except CallError:
            return None

    asked = "admin.example:22 localhost:1 localhost:5432 db.internal:5432 db.internal:22 a.svc:80 svc:80"
    asked += " localhost:6379 ::1:6000"
    assert " ".join(filter(None, (permitted(ports.to_reach, each) for each in asked.split()))) == (
        asked if reaches is None else reaches
    )
    assert " ".join(filter(None, (permitted(ports.to_listen, each) for each in ("7000", "1")))) == listens


@pytest.mark.parametrize("leads_to", ["127.0.0.1", "::ffff:127.0.0.1", "169.254.169.254", "0.0.0.0"])
def test_a_listed_name_cannot_be_pointed_at_this_machine(leads_to):
    with pytest.raises(CallError, match=re.escape(leads_to)):
        Ports(forward=("db.internal:5432",)).check_resolved("db.internal", 5432, ["10.0.0.5", leads_to])
    Ports(forward=("db.internal:5432", "5432")).check_resolved("db.internal", 5432, ["10.0.0.5", "127.0.0.1"])


@pytest.mark.parametrize(
    "value", ["true", "[0]", "[65536]", "[db.internal]", '["*:80"]', "5432, 6379", "[08]", "{a: 1}"]
)
def test_a_list_that_would_not_mean_what_it_says_permits_nothing(value):
    for text in (f"forward: {value}", f"roles: {{a: {{listen: {value.replace(', ', ' ')}}}}}"):
        with pytest.raises(UserError, match="line 1"):
            parse_settings(text.encode(), "host.yaml")
    assert parse_settings(f"listen: {value}".encode(), "host.yaml").listen is None  # upstream has such a key
