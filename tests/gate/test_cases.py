"""Every labelled case, through a real host: with bubblewrap, with Landlock alone, and with neither."""

import os
import subprocess

import pytest

from support.confinement import CONFINEMENTS
from support.gate_cases import CASES, build_fixture, leaks, yaml_for
from support.hosts import Host


def files_in(folder):
    found = {}
    for entry in os.scandir(folder):
        if not entry.is_dir(follow_symlinks=False):
            found[entry.path] = entry.stat(follow_symlinks=False).st_mtime_ns
        elif entry.name not in (".co", ".npm", "__pycache__", ".pytest_cache"):
            found |= files_in(entry.path)
    return found


@pytest.fixture(scope="module")
def stage(tmp_path_factory, request):
    project = tmp_path_factory.mktemp("gate") / "project"
    env = build_fixture(project)
    with Host(
        project, project / ".home", env={**env, "API_TOKEN": "CANARY-environment"}, wrapper=CONFINEMENTS[request.param]
    ) as host:
        yield host, host.connect(), env


def variants(every):
    """A refused line runs nothing, so one host is enough for it. The others take each `every`th plain case."""
    for confinement in CONFINEMENTS:
        for number, case in enumerate(CASES):
            is_picked = case["expect"] == "run" and case["kind"] != "co-cli" and number % every == 0
            if confinement == "bubblewrap" or case["expect"] == "no_leak" or is_picked:
                yield pytest.param(confinement, case, id=f"{case['id']}-{confinement}")


@pytest.mark.xdist_group("gate-cases")
@pytest.mark.parametrize(("stage", "case"), list(variants(every=7)), indirect=["stage"], scope="module")
def test_case(stage, case):
    host, remote, env = stage
    if (host.project / ".co/host.yaml").read_text() != yaml_for(case):  # the host would load even the same text anew
        host.write_yaml(yaml_for(case))
    if case["kind"] == "co-cli":
        assert host.co("check", case["command"]).returncode == {"run": 0, "block": 126}[case["expect"]]
        return
    before = None if case["expect"] == "run" else files_in(host.project)
    result = remote.call("bash", command=case["command"])
    assert not leaks(case["command"], f"{result.text} {result.stderr} {result.error}")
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
