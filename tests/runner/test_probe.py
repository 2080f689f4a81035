"""The probe gives one answer, whether it can fork or has to start a Python."""

import os
import subprocess
import sys

SCRIPT = """
import sys, threading
from connectonion.view.probe import probe
started = []
sys.addaudithook(lambda event, _: event in ("os.fork", "subprocess.Popen") and started.append(event))
alone = probe("/")
threading.Thread(target=threading.Event().wait, daemon=True).start()
assert probe("/usr") == alone and started == ["os.fork", "subprocess.Popen"], started
print(alone.problem)
"""


def problem(**env):
    return subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | env, text=True)


def test_a_sandbox_that_works():
    assert problem() == "None\n"


def test_one_that_fails_says_why_and_gets_none_of_the_owners_variables(tmp_path):
    (tmp_path / "bwrap").write_text('#!/bin/sh\necho "out of order$PLANTED"\n')
    (tmp_path / "bwrap").chmod(0o755)
    assert "cannot make a sandbox here (out of order)." in problem(PATH=str(tmp_path), PLANTED="secret")
