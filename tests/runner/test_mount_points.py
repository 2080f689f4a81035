"""A caller owns every name in its draft and its HOME, and mount points are made there. None may be made elsewhere.

bubblewrap before 0.12 follows a link on the way to one, into the machine's files at /oldroot (CVE-2026-87766).
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from connectonion import address

OLD = Path(__file__).parents[2] / ".toolchains/bubblewrap/bin"


@pytest.mark.skipif(not OLD.exists() and not os.environ.get("CI"), reason="needs micromamba, and then `make setup`")
def test_a_link_in_the_way_makes_nothing_outside_the_sandbox(start_host, private_home, tmp_path):
    assert subprocess.check_output([OLD / "bwrap", "--version"]).startswith(b"bubblewrap 0.11")
    project, outside = tmp_path / "project", tmp_path / "outside"
    for folder in (project / "data/sets", outside, private_home / "tools/bin"):
        folder.mkdir(parents=True)
    (project / "data/sets/table").write_text("rows\n")
    (private_home / "tools/bin/tool").write_text("tool\n")
    (project / ".gitignore").write_text("data/\n")
    subprocess.run(["git", "init", "-q", project], check=True)
    yaml = json.dumps({"roles": {"coder": {"read": [".", "data/sets"]}}})
    path = f"{OLD}:{private_home}/tools/bin:/usr/bin:/bin"
    host, keys = start_host(project=project, yaml=yaml, env={"PATH": path}), address.generate()
    assert host.co("trust", "add", keys["address"], "--role", "coder").returncode == 0
    assert host.connect(keys=keys).call("bash", command="cat data/sets/table").text == "rows\n"
    host.stop()

    # As the caller could leave them, in a sandbox that was built before these paths were shown.
    [kept] = private_home.glob(f".co/kept/*/{keys['address']}")
    planted = [*kept.glob("draft/*/data"), kept / "home/tools"]
    assert len(planted) == 2
    for folder in planted:
        folder.parent.mkdir(exist_ok=True)
        subprocess.run(["rm", "-rf", folder], check=True)
        folder.symlink_to(f"/oldroot{outside}")
    result = host.start().connect(keys=keys).call("bash", command="cat data/sets/table ~/tools/bin/tool")
    assert not list(outside.iterdir())
    assert result.text == "rows\ntool\n", result.error
