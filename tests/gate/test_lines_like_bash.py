import os
import random
import subprocess

import pytest

from support import lines
from support.hosts import Host


@pytest.mark.fuzz
def test_random_lines_print_and_exit_as_in_bash(tmp_path):
    # Deep, so that `cd ..` meets only folders that nothing else changes.
    root, env = lines.make_folder(tmp_path / "a" / "b" / "c" / "d" / "e" / "project")
    rng, ran = random.Random(3), 0
    count = 300 * int(os.environ.get("FUZZ_SCALE", 1))
    with Host(root, env["HOME"], env=env) as host:
        remote = host.connect()
        for _ in range(count):
            line = lines.line(rng)
            ours = remote.call("bash", command=line)
            if ours.exit_code is None:
                assert ours.error_kind in ("blocked", "failed"), line
                continue
            ran += 1
            bash = subprocess.run(
                ["bash", "-c", line], cwd=root, env=env, stdin=subprocess.DEVNULL, capture_output=True
            )
            assert (ours.stdout, ours.exit_code) == (bash.stdout, bash.returncode), line
    assert ran > 0.9 * count
