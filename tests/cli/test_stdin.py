"""`co call` reads its stdin as a local command would: all of it, a part, or none."""

import os
import random
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from connectonion import address
from connectonion.protocol.stdin import OFFERED_BYTES
from connectonion.state import remotes
from support import toolbox
from support.hosts import ALLOW_SH, CO, Host, wait_for

pytestmark = pytest.mark.xdist_group("stdin")
WAYS = {"native": CO, "python": f"{CO}-python", "direct": f"env CO_SHARE=0 {CO}"}


@pytest.fixture(scope="module")
def shell(box, tmp_path_factory):
    """Runs a bash line as the box's owner, with `box` and the group `@two` saved, and connections shared."""
    home = tmp_path_factory.mktemp("stdin")
    env = {**box.env, "HOME": str(home), "CO_SHARE": "1", "PATH": f"{Path(CO).parent}:{box.env['PATH']}"}

    def run(line, stdin=subprocess.DEVNULL):
        done = subprocess.run(["bash", "-c", line], env=env, cwd=home, stdin=stdin, capture_output=True, timeout=100)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    run.home = home
    address.save(box.keys, home / ".co")
    twin = Host(tmp_path_factory.mktemp("twin"), home)
    with twin, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        for name, host in (("box", box), ("twin", twin)):
            remotes.save(remotes.SavedRemote(name, host.address, (host.url,), groups=("two",)))
        patch.undo()
        yield run
    shutil.rmtree(home / ".co" / "share", ignore_errors=True)


@pytest.mark.fuzz
def test_it_agrees_with_the_local_command(shell):
    rng = random.Random(27)
    for _ in range(40 * int(os.environ.get("FUZZ_SCALE", 1))):
        size = rng.choice([0, 1, 50, 4096, OFFERED_BYTES - 1, OFFERED_BYTES, OFFERED_BYTES + 1, 70_000, 3_000_000])
        (shell.home / "data").write_bytes(rng.randbytes(size))
        part = rng.choice([1, 7, 5000, OFFERED_BYTES - 1])
        reader = rng.choice(
            ["cksum", "exit 3", "sleep 0.02", f"head -c {part} | cksum", f"head -c {part} | wc -c; false"]
        )
        producers = [
            "cat data | { CALL; cksum; }",
            "{ head -c 9 data; sleep 0.03; tail -c +10 data | head -c 90; sleep 0.03; cat data; } | { CALL; cksum; }",
            "{ CALL; cksum; } < data",
            "{ head -c 3 > /dev/null; CALL; cksum; } < data",
            "true | { CALL; cksum; }",
        ]
        if reader != "cksum":
            producers += ["seq 1 inf | { CALL; head -c 99999 | cksum; }", "{ CALL; } < /dev/zero"]
        line, command = rng.choice(producers), f"sh -c {shlex.quote(reader)}"
        [way] = rng.choices(list(WAYS.values()), [12, 2, 1])
        local, remote = (
            shell(line.replace("CALL", f"{start}{command}; echo $?")) for start in ("", f"{way} call box ")
        )
        assert remote == local, (size, way, line, reader)


@pytest.mark.parametrize(
    "call", ["co call box", "co call @two", "co call --job loop-$n-$RANDOM box", "co call --tool add box a=1 #"]
)
def test_a_read_loop_keeps_its_lines(shell, call):
    loop = f"while read -r n; do echo $n; >/dev/null {call} uname\ndone"
    assert shell(f"printf 'a\\nb\\n' | tee lines | {loop}; {loop} < lines") == (0, "a\nb\n" * 2, "")


def test_a_command_that_reads_one_line_leaves_the_next(shell):
    line = "co call box sh -c 'read x; echo got $x'"
    assert shell(f"seq 3 | {{ {line}; {line}; cat; }}") == (0, "got 1\ngot 2\n3\n", "")


def test_a_file_is_left_just_past_what_was_read_however_much_that_is(shell):
    line = "seq 999999 > many; { co call box sh -c 'head -c 3000000 | wc -c'; wc -c; } < many"
    assert shell(line) == (0, "3000000\n3888888\n", "")


def test_a_socket_is_offered_as_a_pipe_is(shell):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"one\ntwo\n")
        ours.shutdown(socket.SHUT_WR)
        assert shell("co call box true; co call box sh -c 'read x'; co call box cat", theirs)[1] == "two\n"


def test_n_gives_nothing_and_i_everything(shell):
    assert shell("seq 2 | { co call -n box wc -l; co call -i box wc -l; }") == (0, "0\n2\n", "")
    assert shell("co call -n -i box cat")[0] == 2


def test_what_cannot_be_read_is_never_taken_for_an_empty_input(shell):
    code, _, said = shell("co call box cat < /")
    assert (code, "-n" in said) == (2, True)
    assert shell("co call box wc -c 0> written") == (0, "0\n", "")  # as nohup leaves it


def test_each_host_of_a_group_gets_all_of_it_within_the_limit(shell):
    code, out, _ = shell("{ echo a; sleep 0.1; seq 99999; } | co call --parallel 1 @two wc -l")
    assert (code, out.split()) == (0, ["box:", "100000", "twin:", "100000"])
    assert shell("yes | co call --fold @two head -n 1")[1].split()[-1] == "y"
    code, out, said = shell("co call @two wc -c < /dev/zero")
    assert (code, out, said.count("64 MiB")) == (2, "", 2)


@pytest.mark.parametrize("option", ["--detach", "--ask"])
def test_where_it_cannot_go_data_is_a_usage_error_and_stays_unread(shell, tmp_path, option):
    call = f"co call {option} box sh -c 'echo > {tmp_path}/ran'"
    _, out, said = shell(f"echo kept | {{ {call}; echo $?; cat; }}")
    assert (out, "-n" in said, [*tmp_path.iterdir()]) == ("2\nkept\n", True, [])
    assert shell(f"true | {call}")[0] == 0
    wait_for((tmp_path / "ran").exists)


def test_data_that_comes_late_ends_a_call_that_cannot_take_it(shell, tmp_path):
    producer = f"until [ -e {tmp_path}/began ]; do sleep 0.02; done; echo late"
    code, _, said = shell(f"{{ {producer}; }} | co call --ask box sh -c 'echo > {tmp_path}/began; sleep 600'")
    assert (code, "-n" in said) == (2, True)


def test_a_host_that_is_too_old_runs_only_a_call_with_nothing_on_stdin(start_host):
    forget = "from connectonion.protocol import handshake as h; h.EXTENSIONS = h.EXTENSIONS[:7]\n"
    host = start_host(yaml=ALLOW_SH, script=forget + toolbox.SCRIPT)
    for options in ([], ["--job", "a"]):
        done = host.call("sh -c 'cat > kept'", options=options, input=b"new")
        assert (done.returncode, "-n" in done.err, (host.project / "kept").exists()) == (2, True, False)
        assert host.call("wc -c", options=options, input=b"").out == "0\n"
    assert host.call("wc -c", options=["-i"], input=b"new").out == "3\n"
    assert "too old" in host.call("wc -c", options=["-i", "--job", "b"], input=b"new").err
