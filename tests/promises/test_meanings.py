"""What the environment variables, the keys of host.yaml and the shipped roles mean, which no list of names can show."""

import shutil
from pathlib import Path

import pytest

from connectonion import address
from connectonion.config.load import load_settings
from support.gates import Project, with_role
from support.hosts import co

SAMPLES = Path(__file__).with_name("stored") / "0.2"
BOB = address.from_seed(bytes([2]) * 32)["address"]


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    shutil.copy(SAMPLES / "project/host.yaml", project.yaml)
    project.restart()
    return project


def test_co_key_signs_a_call_and_nothing_is_stored(start_host, tmp_path):
    host = start_host()
    host.co("trust", "add", BOB)
    key = (SAMPLES / f"user/keys/{BOB}.key").read_text()
    done = co("call", "--url", host.url, host.address, "true", home=tmp_path, env={"CO_KEY": key, "CO_SHARE": "1"})
    assert done.returncode == 0
    assert [call["caller"] for call in host.audit()] == [BOB]
    assert list(tmp_path.iterdir()) == []


def test_calls_share_a_connection_unless_co_share_is_0(start_host, monkeypatch):
    host = start_host()
    assert host.call("true", env={"CO_SHARE": "0"}).returncode == 0
    assert not (host.home / ".co/share").exists()
    monkeypatch.delenv("CO_SHARE")
    assert host.call("true").returncode == 0
    [socket] = host.home.glob(".co/share/*.sock")
    socket.unlink()  # which ends its process


def test_the_keys_of_scopes_roles_entries_and_limits(project):
    settings = load_settings(str(project.root))
    assert (settings.read, settings.write, settings.warnings) == ((".", "/var/log/app"), ("uploads",), ())
    assert settings.network == ("mirror.example.com", "*.example.org:443")
    assert [(entry.sandbox, entry.tty) for entry in settings.permissions[:2]] == [(True, False), (False, True)]
    builder, limits = settings.roles["builder"], settings.limits
    assert (builder.extends, builder.write, builder.network) == ("coder", ("build",), True)
    assert (limits.jobs_per_caller, limits.job_keep_seconds, limits.job_output_bytes) == (8, 86400, 1 << 20)
    assert (limits.sandbox_processes, limits.sandbox_memory_bytes, limits.sandbox_tmp_bytes) == (100, 2 << 30, 1 << 30)


def test_a_role_gets_its_own_entries_inside_its_own_scope(project):
    lines = ["tail docs/a.txt", "tail notes.txt", "cat docs/a.txt", "top"]
    assert [project.allows(line, with_role("contractor")) for line in lines] == [True, False, False, False]


def test_a_star_in_a_deny_entry_stands_anywhere(project):
    assert "`Bash(git log * --patch)`" in project.check("git log -n 1 --patch").message


@pytest.mark.parametrize(
    ("role", "has_bash", "writes"),
    [("reader", True, None), ("coder", True, "."), ("builder", True, "build"), ("operator", False, None)],
)
def test_the_shipped_roles_and_extends(project, role, has_bash, writes):
    caller = with_role(role)
    assert project.allows("for word in a; do echo $word; done", caller) == has_bash
    launch = project.launch("awk 1 notes.txt", caller)
    assert launch.confinement == "sandbox"
    assert list(launch.scope.write) == ([str(project.root / writes)] if writes else [])
    assert project.allows_tool("read", caller, path="notes.txt")
