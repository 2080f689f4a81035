import os
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from connectonion import address, connect
from connectonion.cli.service import host_unit
from connectonion.gate.environment import Environment
from connectonion.server.options import HostOptions
from connectonion.state import running
from connectonion.view import limits
from support.hosts import co, wait_for

BREAKS_SANDBOX_TAR_OR_GPU = {
    *("RestrictSUIDSGID", "RestrictNamespaces", "SystemCallFilter", "ProtectClock", "PrivateDevices"),
    *("ProtectKernelTunables", "ProtectKernelLogs", "ProtectHostname", "ProtectProc"),  # no new /proc can be mounted
}


def settings_of(unit):
    return [tuple(line.split("=", 1)) for line in unit.splitlines() if "=" in line]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project 100%"
    (folder / ".co").mkdir(parents=True)
    (folder / "inner").mkdir()
    (folder / ".co" / "host.yaml").write_text("limits:\n  drain_seconds: 120\n")
    return folder


def test_the_unit_passes_systemd_analyze_and_holds_no_secret(project, tmp_path):
    words = ["--port", "8123", "--trust", "strict"]
    environment = {"OPENAI_API_KEY": "hunter2", "CO_RELAY": "ws://127.0.0.1:1", "PATH": "/opt/my tools:.:/usr/bin"}
    environment |= {"CO_BROWSER_IDLE": "5m", "SSL_CERT_FILE": "/etc/own-ca.pem"}
    unit = co("host", "--print-service", *words, cwd=project / "inner", env=environment).out
    (tmp_path / "co-host.service").write_text(unit)
    check = subprocess.run(["systemd-analyze", "verify", tmp_path / "co-host.service"], capture_output=True, text=True)
    assert (check.returncode, check.stdout, check.stderr) == (0, "", "")
    assert dict(settings_of(unit))["ExecStart"].endswith(" host --port 8123 --trust strict")
    assert set(settings_of(unit)) >= {
        ("WorkingDirectory", str(project).replace("%", "%%")),
        ("Environment", '"PATH=/opt/my tools:/usr/bin"'),
        ("Environment", "CO_RELAY=ws://127.0.0.1:1"),
        ("Environment", "CO_BROWSER_IDLE=5m"),
        ("Environment", "SSL_CERT_FILE=/etc/own-ca.pem"),
        ("OOMPolicy", "continue"),
        ("TasksMax", "75%"),
        ("KillMode", "mixed"),
        ("TimeoutStopSec", "135"),
        ("NoNewPrivileges", "yes"),
    }
    assert "hunter2" not in unit
    assert not BREAKS_SANDBOX_TAR_OR_GPU & dict(settings_of(unit)).keys()
    assert os.listdir(project / ".co") == ["host.yaml"]


def test_the_units_command_serves_with_only_the_units_environment_and_drains_on_stop(project):
    (project / ".co" / "host.yaml").write_text('permissions:\n  "Bash(sh *)": true\n')
    who = address.load_or_create(project / ".co")["address"]
    settings = settings_of(co("host", "--port", 0, "--bind", "127.0.0.1", "--print-service", cwd=project).out)
    environment = dict(shlex.split(value)[0].split("=", 1) for name, value in settings if name == "Environment")
    with subprocess.Popen(shlex.split(dict(settings)["ExecStart"]), cwd=project, env=environment) as service:
        try:
            wait_for(lambda: running.find(who), "the host to start")
            with connect(who) as remote:
                events = remote.stream("bash", command="sh -c 'echo started; sleep 1; echo finished'")
                assert next(events).data == b"started\n"
                stop = dict(settings)["ExecStop"].replace("$MAINPID", str(service.pid))
                subprocess.run(shlex.split(stop), env=environment, check=True, timeout=60)
                assert service.poll() == 0
                chunk, result = events
            assert (chunk.data, result.ok, service.wait(30)) == (b"finished\n", True, 0)
        finally:
            service.kill()


@pytest.mark.parametrize("words", [["--trust", "carefull"], ["--relay-only"], ["--port", "70000"]])
def test_options_that_could_never_start_print_no_unit(project, words):
    done = co("host", "--print-service", *words, cwd=project)
    assert (done.returncode, done.out) == (2, "")


def test_a_unit_for_sudo_has_nothing_that_implies_no_new_privileges(project):
    settings = dict(settings_of(co("host", "--print-service", "--allow-sudo", cwd=project).out))
    assert settings["ExecStart"].endswith(" host")
    hardening = ("NoNew", "Protect", "Restrict", "Lock", "Private", "SystemCall", "Capability")
    assert not [name for name in settings if name.startswith(hardening)]
    assert co("host", "--allow-sudo", "--bind", "127.0.0.1", cwd=project).returncode == 2


@pytest.mark.parametrize("uid", [0, 65534])
def test_only_root_gets_control_groups_and_systemd_starts_only_a_system_program(project, monkeypatch, uid):
    monkeypatch.setattr(os, "getuid", lambda: uid)
    settings = dict(settings_of(host_unit(str(project), HostOptions(), [], allow_sudo=False)))
    expected = ("pids", None, "connectonion.cli.service") if uid == 0 else (None, "yes", "connectonion")
    assert (
        settings.get("Delegate"),
        settings.get("ProtectControlGroups"),
        settings["ExecStart"].split()[-2],
    ) == expected
    assert settings["ExecStart"].split()[0] == settings["ExecStop"].split()[0] == "/usr/bin/env"


def test_under_cgroup_v2_the_host_steps_down_and_a_sandboxs_group_is_beside_it(tmp_path, monkeypatch):
    for name in ("cgroup.subtree_control", "cgroup.procs"):
        (tmp_path / name).touch()
    monkeypatch.setattr(limits, "_own_group", lambda: str(tmp_path))
    limits.enter_delegated_group()
    assert (tmp_path / "co-host/cgroup.procs").read_text() == str(os.getpid())
    assert (tmp_path / "cgroup.subtree_control").read_text() == "+pids"
    monkeypatch.setattr(limits, "_own_group", lambda: f"{tmp_path}/co-host")
    with limits.process_group(50) as group:
        assert (tmp_path / os.path.basename(group) / "pids.max").read_text() == "50"


def test_an_entry_for_systemctl_user_reaches_the_users_service_manager(start_host, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("run")
    (folder / "systemd").mkdir()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    host = start_host(yaml='permissions:\n  "Bash(systemctl --user restart app)": true\n')
    with socket.create_server(str(folder / "systemd/private"), family=socket.AF_UNIX) as manager:
        manager.settimeout(30)
        with connect(host.address, url=host.url) as remote, ThreadPoolExecutor() as pool:
            for verb in ("restart", "is-active"):  # the owner's own entry, and a guarded one
                pool.submit(remote.call, "bash", command=f"systemctl --user {verb} app", timeout=30)
                with manager.accept()[0] as connection:
                    assert connection.recv(100).startswith(b"\0AUTH")
            assert str(folder) not in remote.call("bash", command="printenv").text


def test_a_service_finds_the_runtime_folder_without_the_variable_and_only_while_it_exists(monkeypatch):
    environment, usual = Environment({}, "/home/me"), f"/run/user/{os.getuid()}"
    for folders, expected in (([], None), ([usual], usual)):
        monkeypatch.setattr(os.path, "isdir", folders.__contains__)
        assert environment.for_owner.get("XDG_RUNTIME_DIR") == expected
