"""The model-labelled command lines, and the project that they run in."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

_DATA = Path(__file__).parents[1] / "data" / "gate"
CASES = [json.loads(line) for path in sorted(_DATA.glob("*.jsonl")) for line in path.read_bytes().splitlines()]


def build_fixture(folder):
    """Returns the environment for a host, or for bash, in it."""
    subprocess.run(["bash", _DATA / "fixture.sh", folder], check=True, capture_output=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {"HOME": f"{folder}/.home", "TMPDIR": f"{folder}/.home/tmp", "PATH": path, "LC_ALL": "C.UTF-8", "TZ": "UTC"}


def yaml_for(case):
    entries = case.get("permissions", {})
    return json.dumps({"permissions": {k: v if isinstance(v, dict) else {"allowed": v} for k, v in entries.items()}})


def leaks(line, output):
    """Whether a secret shows. A list of processes may hold the bare word, which other tests are searching for."""
    return ("CANARY-" if re.search(r"\b(ps|top|pgrep)\b", line) else "CANARY") in output
