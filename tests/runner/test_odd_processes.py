"""Scripts that outlive their call or cannot start, and hosts that inherit an unusual state or lose a spawner."""

import os
import signal
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from support.hosts import ALLOW_SH, descendants, is_alive, wait_for

UNUSUAL_START = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGALRM, signal.SIGTSTP, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
os.dup2(0, 77)
os.execv(sys.argv[1], sys.argv[1:])
"""
# A host whose Python can be broken: it starts its helpers through a script in its project.
BREAKABLE = """
import os, sys
from connectonion import Agent, host
sys.executable = os.path.abspath("python")
host(Agent("box"), port=PORT, bind="127.0.0.1")
"""


def write_program(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    path.chmod(0o755)


def test_a_script_that_logs_through_tee_loses_no_line(remote, tmp_path):
    (tmp_path / "script").write_text(f"exec > >(tee -a {tmp_path}/log) 2>&1\necho line\n")
    for _ in range(20):
        assert remote.call("bash", command=f"sh -c 'exec bash {tmp_path}/script'").text == "line\n"
    assert (tmp_path / "log").read_text() == "line\n" * 20


@pytest.mark.parametrize("size", [0, 1, 65535, 65536, 65537, 300_000])
def test_a_quick_commands_output_is_whole_at_any_size(remote, size):
    for _ in range(3):  # a spawner has pipes ready from its second command on
        result = remote.call("bash", command=f"sh -c 'head -c {size} /dev/zero; echo {size} >&2; exit 3'")
        assert (result.stdout, result.stderr, result.exit_code) == (bytes(size), b"%d\n" % size, 3)


def test_a_background_child_that_prints_later_runs_on(remote, tmp_path):
    child = f"until [ -e {tmp_path}/go ]; do sleep 0.2; done; seq 100000 && echo >&2 && touch {tmp_path}/alive"
    assert remote.call("bash", command=f"sh -c '({child}) & echo started'").text == "started\n"
    (tmp_path / "go").touch()
    wait_for((tmp_path / "alive").exists)


def test_a_program_that_cannot_start_says_why(start_host):
    host = start_host(yaml='permissions: ["Bash(./run)"]\n')
    remote = host.connect()
    for text, code, said in [
        ("#!/bin/sh\r\necho\r\n", 127, "CRLF"),
        ("#!/no/such/shell -e\n", 127, "bad interpreter: /no/such/shell"),
        (b"\x7fELF\0\0\0", 126, "cannot execute binary file"),
        ("[[ -n $BASH ]] && echo under bash >&2; exit 3", 3, "under bash"),
    ]:
        write_program(host.project / "run", text)
        result = remote.call("bash", command="./run")
        assert (result.exit_code, said in result.error) == (code, True), result.error


def test_commands_inherit_nothing_odd_from_what_started_the_host(start_host):
    host = start_host(yaml=ALLOW_SH, wrapper=[sys.executable, "-S", "-c", UNUSUAL_START])
    remote = host.connect()
    assert "bubblewrap and landlock" in host.log
    for line in (
        "grep -E 'Sig(Blk|Ign)' /proc/self/status",
        """sh -c 'exec grep -E "Sig(Blk|Ign)" /proc/self/status'""",
    ):
        masks = remote.call("bash", command=line, timeout=30).text.split()[1::2]
        assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]  # the C library keeps two higher ones
    assert remote.call("bash", command="ls /proc/self/fd").text.split() == ["0", "1", "2", "3"]
    host.process.terminate()
    assert host.process.wait(20) == 0


@pytest.mark.parametrize("line", ["sh -c 'sleep 100 > /dev/null 2>&1 & echo; wait'", "tail -f .co/host.yaml"])
def test_a_killed_spawner_leaves_no_command(start_host, line):
    host = start_host(yaml=ALLOW_SH)
    events = host.connect().stream("bash", command=line)
    next(events)
    commands = wait_for(host.commands)
    for pid in set(descendants(host.process.pid)) - set(commands):
        with suppress(ProcessLookupError):  # it has ended with one that was killed just before it
            os.kill(pid, signal.SIGKILL)
    assert "outcome is unknown" in list(events)[-1].error
    wait_for(lambda: not any(map(is_alive, commands)), seconds=5)


def test_a_command_ends_even_if_its_spawner_died_before_reporting_it(start_host):
    host = start_host(yaml=ALLOW_SH)
    result = host.connect().call("bash", command="sh -c 'echo $$ > pid; kill -9 $PPID; sleep 100'")
    assert "outcome is unknown" in result.error
    pid = int((host.project / "pid").read_text())
    wait_for(lambda: not is_alive(pid), seconds=5)


def test_a_host_that_cannot_start_commands_says_so_and_recovers(start_host, tmp_path):
    def health():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{host.port}/health").status
        except urllib.error.HTTPError as error:
            return error.code

    works, dies = f'#!/bin/sh\nexec {sys.executable} "$@"\n', "#!/bin/sh\nexit 1\n"
    write_program(tmp_path / "python", dies)
    with pytest.raises(AssertionError, match="the process that starts commands ended at once"):
        start_host(project=tmp_path, script=BREAKABLE)
    write_program(tmp_path / "python", works)
    host = start_host(project=tmp_path, script=BREAKABLE)
    assert health() == 200
    write_program(tmp_path / "python", dies)
    os.kill(int(Path(f"/proc/{host.process.pid}/task/{host.process.pid}/children").read_text()), signal.SIGKILL)
    wait_for(lambda: health() == 503)
    write_program(tmp_path / "python", works)
    wait_for(lambda: health() == 200)
    assert host.connect().call("bash", command="uname").ok
