"""On a machine with no bubblewrap, what needs it is refused with the fix, and all else works."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from connectonion import address

FIX = "sudo apt install bubblewrap"
YAML = 'permissions:\n  "Bash(printf *)": {allowed: true, sandbox: true}\n'


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder on PATH."""
    folder = tmp_path / "programs"
    folder.mkdir()
    for name in ("cat", "printf", "rm", "sort", "uname", "uniq"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    return folder


def test_the_demo_shows_the_rest_and_names_the_fix(programs):
    demo = Path(__file__).parents[3] / "examples" / "demo.py"
    shown = subprocess.check_output([sys.executable, demo], text=True, timeout=100)
    assert "2 pear" in shown
    assert "needs the sandbox" in shown.splitlines()[-1] and FIX in shown.splitlines()[-1]


def test_the_read_only_list_works_and_a_coder_is_told_the_fix(programs, start_host):
    host, coder = start_host(), address.generate()
    (host.project / ".env").write_text("TOKEN=planted\n")
    assert FIX in host.log and FIX in host.co("status").out
    assert host.call("uname").returncode == 0
    assert host.call("cat", ".env").returncode == 126
    host.co("trust", "add", coder["address"], "--role", "coder")
    refused = host.connect(keys=coder).call("bash", command="uname")
    assert refused.error_kind == "blocked" and FIX in refused.error


def test_a_refused_job_runs_under_the_same_name_once_it_is_installed(programs, start_host):
    host = start_host(yaml=YAML)
    refused = host.call("printf", "done", options=["--job", "check-41"])
    assert refused.returncode == 126 and FIX in refused.err
    assert [call["decision"] for call in host.audit()] == ["blocked"]
    assert FIX in host.co("doctor", host.address).out
    host.stop()
    host.env["PATH"] += os.pathsep + os.defpath
    assert host.start().call("printf", "done", options=["--job", "check-41"]).out == "done"
