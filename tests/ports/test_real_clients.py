"""psql to a PostgreSQL behind a relay, and Chromium to a dev server in a coder's sandbox."""

import glob
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from browser.browsing import Browser
from connectonion import connect
from connectonion.state import remotes
from support.hosts import Host, wait_for
from support.ports import Forwarding, Server, add_caller, answers, as_caller, dial, echo
from support.relays import RelayProcess, free_port

pytestmark = pytest.mark.xdist_group("ports")

# Like Vite, it listens on ::1 alone, and its page shows what comes over a WebSocket.
DEV_SERVER = """
const page = `<p>waiting</p><script>
  const ws = new WebSocket("ws://" + location.host);
  ws.onmessage = (event) => (document.body.textContent = event.data);
</script>`;
const server = require("http").createServer((_, reply) => reply.setHeader("content-type", "text/html").end(page));
server.on("upgrade", (request, socket) => {
  const key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  const accept = require("crypto").createHash("sha1").update(key).digest("base64");
  socket.on("error", () => {});
  socket.write("HTTP/1.1 101 OK\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n");
  socket.write(`Sec-WebSocket-Accept: ${accept}\\r\\n\\r\\n`);
  socket.write(Buffer.concat([Buffer.from([0x81, 10]), Buffer.from("hot reload")]));
});
server.listen(Number(process.argv[2]), "::1", () => require("fs").writeFileSync("/tmp/listening", ""));
"""
YAML = """
roles:
  coder:
    permissions: ["Bash(co browser *)"]
"""


@pytest.fixture
def postgres():
    """Its port. PostgreSQL will not run as root, so root runs it as nobody."""
    programs = Path(max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None) or shutil.which("initdb")).parent
    user, port = {"user": 65534, "group": 65534} if os.geteuid() == 0 else {}, free_port()
    with tempfile.TemporaryDirectory() as data:
        if user:
            os.chown(data, 65534, 65534)
        initdb = [programs / "initdb", "--no-sync", "--no-locale", "--auth=trust", "--username=app", data]
        subprocess.run(initdb, cwd=data, capture_output=True, check=True, **user)
        serve = [programs / "postgres", "-D", data, "-F", "-k", "", "-h", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(serve, cwd=data, stderr=subprocess.PIPE, **user) as server:
            try:
                assert any(b"ready to accept connections" in line for line in server.stderr)
                yield port
            finally:
                server.terminate()


def test_psql_to_a_database_behind_a_relay(start_host, postgres, tmp_path, monkeypatch):
    rows = "".join(f"{n}\trow {n}\n" for n in range(20_000))
    script = f"create table t (n int, s text);\ncopy t from stdin;\n{rows}\\.\ncopy t to stdout;\n"
    with RelayProcess() as relay:
        host = start_host("--relay", relay.url, "--relay-only", home=tmp_path, yaml=f"forward: [{postgres}]\n")
        analyst = as_caller(add_caller(host, "analyst"))
        relay.wait_until_listed(host.address)
        with Forwarding(host.address, "--relay", relay.url, "-L", f"0:localhost:{postgres}", env=analyst) as running:
            psql = ["psql", "-XqAt", f"postgresql://app@localhost:{running.ports[0]}/postgres"]
            assert subprocess.run(psql, input=script, capture_output=True, text=True, check=True).stdout == rows
            relay.kill()
            relay.start()
            running.wait_to_say("co: reconnected")
            assert subprocess.check_output([*psql, "-c", "select count(*) from t"]) == b"20000\n"
        assert {row["source"] for row in host.audit() if row.get("call_kind") == "forward"} == {"relay"}
        monkeypatch.setenv("CO_KEY", as_caller(host.keys)["CO_KEY"])
        remotes.save(remotes.SavedRemote("box", host.address, relay=relay.url))
        remotes.save(remotes.SavedRemote("again", host.address, relay=relay.url, via="box"))
        with connect("again") as relayed_twice:
            assert relayed_twice.call("bash", command="echo far").text == "far\n"
        assert any(row.get("args", {}).get("port") == relay.port for row in host.audit())


@pytest.fixture(scope="module")
def coding(tmp_path_factory):
    """A host whose coder runs a dev server, on a port that a server of the host's own has too."""
    project, home = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("home")
    (project / "dev.js").write_text(DEV_SERVER)
    with Server(echo) as own, Browser(home, "--headless") as browser, Host(project, home, yaml=YAML) as host:
        host.own, host.browser, host.coder = own, browser, add_caller(host, "agent", "coder")
        host.agent = host.connect(keys=host.coder)
        host.agent.start("bash", command=f"node dev.js {own.port}")
        assert host.agent.call("bash", command="until [ -e /tmp/listening ]; do sleep 0.05; done").ok
        yield host


def test_the_owners_chromium_sees_the_coders_dev_server(coding):
    words = coding.address, "--url", coding.url, "-L", f"0:localhost:{coding.own.port}"
    with Forwarding("--in", "agent", *words, env=as_caller(coding.keys)) as running:
        coding.browser("go_to", f"http://localhost:{running.ports[0]}/")
        wait_for(lambda: "hot reload" in coding.browser("get_text"), "the WebSocket's message")
    refused = coding.co("forward", "--in", "agent", *words, env=as_caller(coding.coder))
    assert refused.returncode == 126 and coding.own.connections == 0


def test_so_does_the_coders_own_browser(coding):
    def browser(*words):
        return coding.agent.call("bash", command=shlex.join(["co", "browser", *words]))

    assert (loaded := browser("go_to", f"http://localhost:{coding.own.port}/")).ok, loaded
    wait_for(lambda: "hot reload" in browser("get_text").text, "the WebSocket's message")
    for name in ("127.0.0.1", "127.0.0.2", "0.0.0.0"):  # nothing listens there in the sandbox
        assert not browser("go_to", f"http://{name}:{coding.own.port}/").ok
    assert coding.own.connections == 0


def test_localhost_is_each_callers_own_sandbox(coding):
    with coding.agent.forward(coding.own.port) as port, dial(port) as sock:
        sock.sendall(b"GET / ")
        wait_for(lambda: coding.audit()[-1].get("tool") == "connect", "the connection")
        coding.write_yaml(YAML + f"    forward: [{coding.own.port}]\n")  # which takes nothing from an open connection
        time.sleep(0.7)
        coding.write_yaml(YAML)
        sock.sendall(b"HTTP/1.0\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 200"
    other = as_caller(add_caller(coding, "other", "reader"))
    assert coding.co("call", coding.address, "true", env=other).returncode == 0
    with Forwarding(coding.address, "--url", coding.url, "-L", f"0:localhost:{coding.own.port}", env=other) as running:
        assert not answers(running.ports[0])
        running.wait_to_say(f"would need: co allow --forward {coding.own.port} --role reader\n")
    assert coding.own.connections == 0


def test_an_admin_listens_inside_a_sandbox_which_then_is_not_idle(coding, server):
    add_caller(coding, "quiet", "reader")

    def outlasts_idleness():
        inside("echo kept > /tmp/mark")
        coding.write_yaml(YAML + "limits: {sandbox_idle_seconds: 0.5}\n")
        time.sleep(1.5)
        coding.write_yaml(YAML)
        return inside("cat /tmp/mark") == "kept\n"

    def inside(line):
        return coding.call(line, options=["--in", "quiet"]).out

    for words in (["-R", f"7000:localhost:{server.port}"], ["-L", "0:localhost:7000"]):
        with Forwarding("--in", "quiet", coding.address, "--url", coding.url, *words, env=as_caller(coding.keys)):
            assert outlasts_idleness()
            if words[0] == "-R":
                assert inside("exec 3<>/dev/tcp/127.0.0.1/7000; echo hello >&3; head -1 <&3") == "hello\n"
    assert not outlasts_idleness()
