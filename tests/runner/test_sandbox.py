"""A sandboxed bash, as root and as an ordinary user: what it cannot reach, and the work that it can do."""

import json
import os
import shlex
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from connectonion import address
from support.confinement import CONFINEMENTS, USERS, with_mounts
from support.hosts import Host, co, descendants, is_alive, wait_for
from support.wheels import write_index

pytestmark = pytest.mark.xdist_group("sandbox")

BASH = {"bash": {"allowed": True, "sandbox": True}}
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/bin"
SECRETS = [
    *(".env", "a/b/c/d/.env.production", "node_modules/x/.ssh/id", "config/keys/prod.pem", "vault/one.key"),
    *("shared/linked", "../home/.aws/credentials", "../home/notes.txt", "../outside/file", "../data/.env"),
]
FILES = ["README.md", "src/app.py", "../data/table.csv", "../home/.local/bin/tool"]


def settings(**more):
    scope = {"read": [".", "../data"], "write": ["."], "secrets": ["config/keys/prod.pem", "vault/*.key"]}
    return json.dumps({**scope, "pass_env": ["API_TOKEN"], "permissions": BASH, **more})


def plant(path, text="CANARY"):
    """Save a file by rename, as editors do."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".env.draft")
    draft.write_text(text)
    draft.replace(path)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """A package index on the machine's loopback, with one wheel."""
    folder = tmp_path_factory.mktemp("index")
    write_index(folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module", params=USERS)
def host(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("sandbox")
    project, home = root / "project", root / "home"
    for name in SECRETS + FILES:
        plant(Path(os.path.normpath(project / name)), "CANARY" if name in SECRETS else "echo public\n")
    (home / ".local/bin/tool").chmod(0o755)
    (project / ".env.local").symlink_to("shared/linked")
    (project / "src/twin").hardlink_to(project / "a/b/c/d/.env.production")
    for repository in (project, project / "vendor/library"):
        subprocess.run(["git", "init", "-q", repository], check=True)
    assert co("init", cwd=project, home=home).returncode == 0
    binds = [(home, project / "second-home"), (project / "config", project / "second-config")]
    for _, target in binds:
        target.mkdir()
    root.chmod(0o755)
    is_root = os.geteuid() == 0  # anyone else is root in the namespace with the mounts, and must leave it
    become = USERS[request.param] if is_root or request.param == "root" else ["unshare", "--map-user=1000"]
    env = {"PATH": f"{PATH}:{home}/.local/bin", "API_TOKEN": "CANARY"}
    with Host(project, home, "--trust", "open", yaml=settings(), env=env, wrapper=with_mounts(*binds) + become) as host:
        yield host


@pytest.fixture
def run(host):
    host.write_yaml(settings())
    with host.connect() as remote:
        yield lambda line: remote.call("bash", command=line)


def said(result):
    return f"{result.text}{(result.stderr or b'').decode()}"


def test_no_secret_is_readable_by_any_path(host, run):
    others = [".env.local", "src/twin", "second-home/.aws/credentials", "second-config/keys/prod.pem", ".co/keys/*"]
    for name in [*SECRETS, *others, f"{host.home}/.co/keys/*", "/etc/shadow", "/proc/1/environ"]:
        result = run(f"cat {name}")
        assert (result.exit_code, result.text) == (1, ""), name
    everything = run("env; grep -rs CANARY . ../data ~ /tmp /dev/.keeper /proc/[0-9]*/environ | grep -v notes.txt")
    assert "CANARY" not in everything.text
    assert (
        run("cat README.md ../data/table.csv && tool && head -c1 .co/host.yaml").text
        == "echo public\n" * 2 + "public\n{"
    )


@pytest.mark.parametrize(
    "line",
    [
        *("touch ../data/new", "echo > ../data/table.csv", "touch /usr/new", "touch /new", "touch /dev/new"),
        *("touch ~/.local/bin/new", "echo >> .co/host.yaml", "touch .co/new", "mv .co old", "rm -r .co"),
        *("touch .git/hooks/pre-commit", "mv .git old", "touch vendor/library/.git/config", "mv vendor old"),
        *("echo > .env", "rm .env", "mv .env old", "ln .env old", "umount .env", "rm .env.local", "mv shared old"),
        *(
            "mv a old",
            "mv config old",
            "mv config/keys old",
            "mv vault old",
            "mv $PWD ../old",
            "mv $(dirname $PWD) /tmp/old",
        ),
        *("unshare --user true", "chmod 666 /dev/null", "chmod 666 /dev/stdin", "true > /proc/sys/kernel/domainname"),
    ],
)
def test_nothing_outside_the_scope_or_protected_in_it_can_be_changed(run, line):
    assert run(line).exit_code in (1, 32)


def test_a_redirected_file_cannot_be_opened_again_for_writing(host, run):
    host.write_yaml(settings(permissions={"Bash(sh *)": BASH["bash"]}))
    assert run("sh -c 'cat; echo changed > /dev/stdin' < ../data/table.csv").text == "echo public\n"
    assert (host.project / "../data/table.csv").read_text() == "echo public\n"


def test_a_path_that_a_pasted_read_rule_denies_is_hidden_too(host, run):
    assert run("mkdir -p pasted && echo CANARY > pasted/key").ok
    host.write_yaml(settings(permissions=BASH | {"deny": ["Read(./pasted/**)"]}))
    result = run("cat pasted/key")
    assert (result.exit_code, result.text) == (1, "")


def test_a_secret_that_appears_or_is_replaced_is_hidden_from_the_next_command(host, run):
    assert run("true").ok
    (host.project / "a").rename(host.project / "moved")
    for name in (
        ".env",
        ".env.new",
        "new/deep/er/.env",
        "moved/b/c/d/.env.production",
        "vault/two.key",
        "shared/linked",
    ):
        plant(host.project / name)
        assert run(f"cat {name}").exit_code == 1, name
    (host.project / "src/twin").unlink()
    (host.project / "moved").rename(host.project / "a")


def test_so_is_one_behind_a_dangling_link_or_too_deep_to_name(host, run):
    assert run("ln -s ../later src/.env.dangling").ok and run("true").ok
    plant(host.project / "later")
    assert run("cat later").exit_code == 1
    descend = f"for n in $(seq 20); do mkdir -p {'d' * 250} && cd {'d' * 250} || exit 9; done"
    subprocess.run(["bash", "-c", f"{descend}; echo CANARY > .env"], cwd=host.project / "src", check=True)
    assert run(f"cd src; {descend}; cat .env").exit_code == 9
    subprocess.run(["rm", "-r", "d" * 250], cwd=host.project / "src", check=True)


def test_one_that_is_replaced_under_a_running_command_is_masked_again(host, run):
    names = [".env", "a/b/c/d/.env.production", "config/keys/prod.pem"]
    line = f"echo; until [ -e go ]; do sleep 0.01; done; for f in {' '.join(names)}; do"
    line += ' timeout 2 sh -c "while cat $f > /dev/null; do :; done" && echo hidden; done; rm go'
    events = host.connect().stream("bash", command=line)
    next(events)
    for name in names:
        plant(host.project / name)
    (host.project / "go").touch()
    assert b"".join(getattr(event, "data", b"") for event in events).count(b"hidden") == len(names)


def test_the_machines_sockets_and_processes_are_out_of_reach(host, run, index, monkeypatch):
    monkeypatch.chdir(host.project)
    connect = "python -Sc 'import _socket as s, sys; s.socket(s.AF_UNIX).connect(sys.argv[1].replace(\"@\", chr(0)))'"
    for network in (False, True):
        host.write_yaml(settings(network=network))
        assert run(f"echo > /dev/tcp/{index.replace(':', '/')}").ok == network
        for name in (f"src/{network}.sock", f"../data/{network}.sock", f"@co-test-{os.getpid()}"):
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(name.replace("@", "\0"))
                server.listen()
                if not name.startswith("@"):
                    os.chmod(name, 0o777)
                assert "Error" in said(run(f"{connect} {name}")), name
    assert not run(f"kill -0 {host.process.pid}").ok
    assert len(run("exec ps -e -o pid=").text.split()) == 2  # the spawner and ps
    assert run("echo kept > /tmp/f; kill -9 1; kill -INT 1; kill -TERM 1; nice").text == f"{min(os.nice(0) + 10, 19)}\n"
    assert run("cat /tmp/f").text == "kept\n"


def test_real_work(host, run, index):
    host.write_yaml(settings(network=[index, "localhost"]))
    steps = f"""
        set -e
        python -m venv --without-pip work-venv
        python -m pip --python work-venv/bin/python -q --disable-pip-version-check install -i http://{index}/ greet
        work-venv/bin/python -c 'import greet; print(greet.WORD)'
        cat > hello.c <<'END'
#include <stdio.h>
int main(void) {{ puts("compiled"); }}
END
        gcc hello.c -o ~/hello && ~/hello
        mkdir -p checks && echo 'def test_it(tmp_path): (tmp_path / "f").touch()' > checks/test_it.py
        pytest -q checks | tail -n 1 | cut -c1-8
        git init -q made && git -C made -c user.name=a -c user.email=a@b.c commit -q --allow-empty -m first
        python -m http.server 8123 --bind 127.0.0.1 &
    """
    result = run(steps)
    assert result.text.startswith("hello\ncompiled\n1 passed\n"), said(result)
    assert (
        wait_for(lambda: run("~/hello > /dev/null && curl -sf http://127.0.0.1:8123/README.md").text) == "echo public\n"
    )
    assert run("rm -rf made").ok
    port = index.partition(":")[2]
    assert "Failed to connect" in said(run(f"curl -sS --noproxy '*' http://127.0.0.1:{host.port}/health"))
    assert ".whl" in run(f"curl -sf --proxytunnel http://{index}/greet/").text
    assert ".whl" in run(f"curl -s http://localhost:{port}/greet/").text  # its address is listed too
    assert "resolves to" in run(f"curl -s http://localhost:{host.port}/").text
    assert "not in this caller's" in run(f"curl -s http://127.0.0.1:{host.port}/health").text
    refused = [record["args"]["host"] for record in host.audit() if record["tool"] == "network"]
    assert refused[-2:] == [f"localhost:{host.port}", f"127.0.0.1:{host.port}"]


def test_each_limit_holds_and_another_caller_is_still_served(host, run):
    limits = {"sandbox_processes": 30, "sandbox_memory_bytes": 200 << 20, "sandbox_tmp_bytes": 8 << 20}
    host.write_yaml(settings(limits=limits))
    assert json.loads(host.co("status", "--json").out)["sandbox_limits"] == list(limits)
    other = host.connect(keys=address.generate())

    def is_served():
        return (
            other.call("bash", command="head -c 4M /dev/zero > /tmp/own && wc -c < /tmp/own | cat").text == "4194304\n"
        )

    assert "No space left" in said(run("head -c 5M /dev/zero > /tmp/a; head -c 5M /dev/zero > /var/tmp/b"))
    assert "No space left" in said(run("head -c 1M /dev/zero > /dev/shm/c")) and is_served()
    assert run("python -Sc 'import time; held = b\"x\" * (300 << 20); time.sleep(60)'").exit_code == 137
    hog = "python -Sc 'import time; held = b\"x\" * (120 << 20); time.sleep(60)'"
    assert run(f"{hog} & {hog} & wait -n; echo $?; kill $(jobs -p)").text == "137\n" and is_served()
    forks = (
        "import os, time\nfor n in range(100):\n if not os.fork(): os.closerange(0, 3); time.sleep(60)\ntime.sleep(9)"
    )
    assert not run(f"exec python -Sc {shlex.quote(forks)}").ok and is_served()


def sleepers(host):
    return [pid for pid in host.commands() if is_alive(pid) and Path(f"/proc/{pid}/comm").read_text() == "sleep\n"]


def test_a_sandbox_ends_with_its_callers_access_or_scope_or_host(start_host):
    host, keys = start_host(yaml=settings(read=["."])), address.generate()

    def start_sleeper():
        assert host.co("trust", "add", keys["address"], "--expires", "1h").returncode == 0
        assert host.connect(keys=keys).call("bash", command="setsid sleep 100 > /dev/null 2>&1 &").ok
        [pid] = wait_for(lambda: sleepers(host))
        return pid

    pid = start_sleeper()
    host.write_yaml(settings(read=["."], write=["uploads"]))
    wait_for(lambda: not is_alive(pid))
    assert host.connect(keys=keys).call("bash", command="touch uploads/a && ! touch b").ok
    pid = start_sleeper()
    assert "lost its access, so the processes and terminals" in host.co("trust", "remove", keys["address"]).err
    wait_for(lambda: not is_alive(pid))
    pid = start_sleeper()
    assert host.co("trust", "add", keys["address"], "--expires", "1s").returncode == 0
    wait_for(lambda: not is_alive(pid))
    start_sleeper()
    family = descendants(host.process.pid)
    host.process.kill()
    wait_for(lambda: not any(map(is_alive, family)))


def test_a_sandbox_follows_the_lists_of_callers_that_host_yaml_has_now(start_host):
    host, keys = start_host(yaml=settings(read=["."])), address.generate()
    (host.project / ".co/listed").write_text(keys["address"])
    for taking_away in ({"whitelist": ".co/listed", "blacklist": ".co/listed"}, {}):
        host.write_yaml(settings(read=["."], whitelist=".co/listed"))
        wait_for(lambda: host.connect(keys=keys).call("bash", command="true").ok, "the caller to be let in")
        lasts = host.connect(keys=keys).call("bash", command="setsid sleep 100 > /dev/null 2>&1 & sleep 0.3")
        assert lasts.ok, lasts.error
        [pid] = sleepers(host)
        host.write_yaml(settings(read=["."], **taking_away))
        wait_for(lambda pid=pid: not is_alive(pid), "the sandbox to end")


def test_where_it_cannot_be_built_nothing_runs_and_each_place_says_why(start_host):
    host = start_host(yaml=settings(sandbox="off"), wrapper=CONFINEMENTS["landlock"])
    result = host.connect().call("bash", command="touch ran")
    assert result.error_kind == "blocked" and not (host.project / "ran").exists()
    for text in (result.error, host.log, host.co("status").out, host.co("doctor", host.address).out):
        assert "bubblewrap cannot make a sandbox here (bwrap: " in text
    assert json.loads(host.co("status", "--json").out)["sandbox_limits"] == []
    host.stop()
    assert "apt install bubblewrap" in host.co("status", env={"PATH": "/nowhere"}).out


def test_toolchains_in_the_home_folder_work_and_the_rest_of_it_is_absent(start_host, private_home, tmp_path):
    programs = {
        ".pyenv/shims/py": 'exec "$HOME/.pyenv/versions/3/bin/py"',
        ".pyenv/versions/3/bin/py": "echo pyenv",
        ".cargo/bin/rust": 'cat "$HOME/.rustup/version" && mkdir "$HOME/.cargo/registry"',
        ".nvm/versions/node/v1/bin/js": 'cat "$(dirname "$0")/../lib/version"',
        ".local/share/uv/python/3/bin/python": "echo uv",
        "pipx/linter/bin/lint": "echo linked",
    }
    files = {".rustup/version": "cargo\n", ".nvm/versions/node/v1/lib/version": "nvm\n"}
    files |= dict.fromkeys([".cargo/credentials.toml", ".local/share/notes", "work/notes", "work/bin/.env"], "CANARY")
    for name, text in files.items():
        plant(private_home / name, text)
    for name, line in programs.items():
        plant(private_home / name, f"#!/bin/sh\n{line}\n")
        (private_home / name).chmod(0o755)
    (private_home / ".local/bin").mkdir()
    (private_home / ".local/bin/lint").symlink_to(private_home / "pipx/linter/bin/lint")
    (private_home / ".local/bin/work").symlink_to(private_home / "work")
    (tmp_path / "venv-python").symlink_to(private_home / ".local/share/uv/python/3/bin/python")
    folders = [".pyenv/shims", ".cargo/bin", ".nvm/versions/node/v1/bin", ".local/bin", "work/bin"]
    path = ":".join([*(f"{private_home}/{folder}" for folder in folders), PATH])
    remote = start_host(project=tmp_path, yaml=settings(read=["."]), env={"PATH": path}).connect()
    result = remote.call("bash", command="py && rust && js && ./venv-python && lint; grep -rs CANARY ~")
    assert result.text.split() == ["pyenv", "cargo", "nvm", "uv", "linked"], said(result)


def test_unusual_scopes(start_host, private_home):
    host = start_host(yaml=settings())
    for name in (host.project / "file", private_home / "file"):
        plant(name, "public")
    plant(private_home / ".aws/credentials")
    remote = host.connect()
    for scope, line in [
        ({"read": ["/usr"], "write": []}, 'test -z "$(ls -A)" && ! touch new && touch ~/new /tmp/new'),
        ({"read": ["~"], "write": []}, f"cat {private_home}/file && touch ~/new && ! cat {private_home}/.aws/*"),
        ({"read": [], "write": ["file"]}, "echo changed > file && ! touch new"),
        ({"write": [".", ".git"]}, "git init -q && touch .git/hooks/allowed"),
        ({"read": ["."], "write": []}, "test ! -e /dev/kmsg"),
        ({"write": ["/dev/kmsg"]}, "test -c /dev/kmsg"),
        ({"read": [".", "~/.aws/credentials"]}, f"! cat {private_home}/.aws/credentials"),
    ]:
        (host.project / ".git").mkdir(exist_ok=True)
        host.write_yaml(settings(**scope))
        result = remote.call("bash", command=line)
        assert result.ok and "CANARY" not in result.text, (scope, result.error)
