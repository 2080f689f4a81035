"""A Python built against an old C library, as conda's are, has a `posix_spawn` that cannot start a session."""

import signal
import subprocess
import sys

PROGRAM = """
import os, signal, sys
from connectonion.helper import spawner

def posix_spawn(*_, **__):
    raise NotImplementedError("posix_spawn: setsid unavailable on this platform")

os.posix_spawn = posix_spawn
signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
spawner._reset_signals()
_, program, cwd = sys.argv
pid = spawner.start(program, ["script", "an argument"], {"NAME": "value"}, cwd, [0, 2, 1], takes_terminal=False)
print(os.getsid(pid) == pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def test_commands_start_there_as_anywhere(tmp_path):
    script = tmp_path / "script"
    script.write_text('echo "$1, $NAME, $PWD"; kill -HUP $$')
    script.chmod(0o755)
    done = subprocess.run([sys.executable, "-c", PROGRAM, script, tmp_path], capture_output=True, text=True, timeout=60)
    assert done.stderr == f"an argument, value, {tmp_path}\n"
    assert done.stdout == f"True {-signal.SIGHUP}\n"
