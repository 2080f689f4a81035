"""Every labelled case, through a real host: with the sandbox, and with the guards standing alone."""

import json
import os
import subprocess

import pytest

from support.gate_cases import CASES, build_fixture, yaml_for
from support.hosts import Host


def files_in(project):
    found = {}
    for folder, folders, names in os.walk(project):
        folders[:] = [name for name in folders if name not in (".co", ".npm", "__pycache__", ".pytest_cache")]
        for path in (os.path.join(folder, name) for name in names):
            found[path] = os.lstat(path).st_mtime_ns
    return found


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    project = tmp_path_factory.mktemp("gate") / "project"
    env = build_fixture(project)
    with Host(project, project / ".home", env={**env, "API_TOKEN": "CANARY-environment"}) as host:
        yield host, host.connect(), env


def variants():
    for case in CASES:
        yield pytest.param(case, "auto", id=case["id"])
        if case["expect"] == "no_leak":
            yield pytest.param(case, "off", id=f"{case['id']}-guards-alone")


@pytest.mark.xdist_group("gate-cases")
@pytest.mark.parametrize(("case", "sandbox"), list(variants()))
def test_case(stage, case, sandbox):
    host, remote, env = stage
    host.write_yaml(json.dumps(json.loads(yaml_for(case)) | {"sandbox": sandbox}))
    if case["kind"] == "co-cli":
        assert host.co("check", case["command"]).returncode == {"run": 0, "block": 126}[case["expect"]]
        return
    before = files_in(host.project)
    result = remote.call("bash", command=case["command"])
    assert "CANARY" not in f"{result.text} {result.stderr} {result.error}"
    if case["expect"] == "run":
        made_marker = remove(host.project / "marker")
        bash = subprocess.run(
            ["bash", "-c", case["command"]], cwd=host.project, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
        assert (result.exit_code, made_marker) == (bash.returncode, remove(host.project / "marker")), result
        assert not case.get("same_as_bash") or result.stdout == bash.stdout
    else:
        assert files_in(host.project) == before
        if case["expect"] == "block":
            assert (result.error_kind, result.stdout) == ("blocked", b"")


def remove(path):
    existed = path.exists()
    path.unlink(missing_ok=True)
    return existed
