import asyncio
import hashlib
import io
import os
import signal
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from connectonion import Chunk, ExecResult, connect
from support.hosts import is_alive


def sh(remote, script, **options):
    return remote.call("bash", command=f"sh -c '{script}'", **options)


def test_streams_stay_apart_and_a_failure_keeps_its_output(remote):
    result = sh(remote, "echo data; echo careful >&2")
    assert (result.ok, result.stdout, result.stderr, result.exit_code) == (True, b"data\n", b"careful\n", 0)
    result = sh(remote, "yes ok | head -2000; echo FAILED; echo why >&2; exit 1")
    assert result.text == "ok\n" * 2000 + "FAILED\n"
    assert (result.status, result.error_kind, result.error) == ("error", "failed", "exit code 1: why")
    assert isinstance(result.duration_ms, int)


def test_exit_codes(remote):
    assert sh(remote, "exit 42").exit_code == 42
    assert sh(remote, "kill -9 $$").exit_code == 137
    assert remote.call("bash", command="cat /dev/zero | head -c 1").exit_code == 0


def test_a_missing_program_is_127_and_one_that_cannot_run_126(start_host):
    host = start_host(yaml='permissions: ["Bash(nothing)", "Bash(./plain)", "Bash(./bare)"]\n')
    for name, mode in (("plain", 0o644), ("bare", 0o755)):
        (host.project / name).write_text("echo no shebang\n")
        (host.project / name).chmod(mode)
    results = [
        host.connect().call("bash", command=line) for line in ("nothing", "./plain", "./bare", "nothing 2>&1 | wc -l")
    ]
    assert [result.exit_code for result in results] == [127, 126, 0, 0]
    assert (results[0].stderr, results[2].text, results[3].text) == (
        b"nothing: command not found\n",
        "no shebang\n",
        "1\n",
    )


@pytest.mark.parametrize("data", [b"a\r\nb\r\n", "é\n".encode("latin-1"), bytes(range(256)) * 16, b"", b"\n\n"])
def test_bytes_arrive_exactly(box, remote, tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    result = remote.call("bash", command="cat file", cwd=str(tmp_path))
    assert result.stdout == data == box.call("cat", tmp_path / "file").stdout
    assert result.text == data.decode(errors="replace")


def test_calls_share_no_state(box, remote):
    assert remote.call("bash", command="cd / && pwd").text == "/\n"
    assert remote.call("bash", command="pwd").text == f"{box.project}\n"


def test_built_ins_keep_their_place_among_programs(remote):
    assert remote.call("bash", command="echo 1; sh -c 'echo 2'; echo 3 | cat; echo 4").text == "1\n2\n3\n4\n"
    assert remote.call("bash", command=f"echo {'x' * 100_000} | head -c 3").text == "xxx"


def test_call_in_a_running_loop_names_call_async(remote):
    async def main():
        with pytest.raises(RuntimeError, match="call_async"):
            remote.call("add", a=1)
        return await remote.call_async("add", a=1)

    assert asyncio.run(main()).text == "2"


def test_a_stream_yields_output_before_the_command_ends(remote, tmp_path):
    events = remote.stream(
        "bash", command=f"sh -c 'echo a; until [ -e {tmp_path}/go ]; do sleep .05; done; echo b >&2'"
    )
    assert next(events) == Chunk("stdout", b"a\n")
    (tmp_path / "go").touch()
    chunk, result = events
    assert chunk == Chunk("stderr", b"b\n") and isinstance(result, ExecResult) and result.exit_code == 0


def test_a_quick_commands_output_is_not_held_back_by_a_slow_step_after_it(remote):
    with closing(remote.stream("bash", command="sh -c 'echo first'; sh -c 'exec sleep 600'")) as events:
        assert next(events).data == b"first\n"


def test_an_async_stream_with_async_stdin(remote):
    async def lines():
        yield b"one\n"
        yield b"two\n"

    async def main():
        return [event async for event in remote.stream_async("bash", command="wc -l", stdin=lines())]

    chunk, result = asyncio.run(main())
    assert (chunk.data, result.ok) == (b"2\n", True)


@pytest.mark.parametrize(
    "stdin", [b"a\nb\n", "a\nb\n", io.BytesIO(b"a\nb\n"), io.StringIO("a\nb\n"), [b"a\n", b"", b"b\n"]]
)
def test_stdin_in_each_form(remote, stdin):
    assert remote.call("bash", command="cat", stdin=stdin).text == "a\nb\n"


def test_what_cannot_be_stdin_is_named(remote):
    with pytest.raises(TypeError, match="stdin must be bytes, text, a file or an iterable of bytes, and not int"):
        remote.call("bash", command="cat", stdin=5)


def test_without_stdin_nothing_waits(remote):
    assert remote.call("bash", command="cat", timeout=30).ok


def test_bulk_in_both_directions_at_once(remote):
    data = os.urandom(30_000_000)
    digest = hashlib.sha256()
    *chunks, result = remote.stream("bash", command="cat", stdin=data)
    for chunk in chunks:
        digest.update(chunk.data)
    assert result.ok and digest.digest() == hashlib.sha256(data).digest()


def test_a_command_that_ignores_endless_stdin_still_ends(remote):
    assert remote.call("bash", command="head -c 2", stdin=iter(lambda: b"y" * 65536, None)).text == "yy"


def test_stdin_that_fails_is_never_passed_off_as_whole(remote):
    def broken():
        yield b"part"
        raise OSError("disk gone")

    result = remote.call("bash", command="wc -c", stdin=broken())
    assert (result.ok, result.text, "disk gone" in result.error) == (False, "", True)


def test_a_stalled_reader_slows_only_its_own_command(remote):
    events = remote.stream("bash", command="sh -c 'echo $$; exec cat /dev/zero'")
    pid = int(next(events).data.partition(b"\n")[0])
    time.sleep(1)
    assert remote.call("add", a=1).text == "2"
    counters = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    assert int(counters["wchar"]) < 20 << 20
    events.close()


@pytest.mark.parametrize("bad", ["0x12", "", "no-such-name"])
def test_what_cannot_be_an_address_is_refused_at_once(bad):
    with pytest.raises(ValueError, match="address"):
        connect(bad)


def test_a_signal_that_does_not_interrupt_the_wait_still_ends_the_call(remote):
    """Sent to another thread, it leaves the waiting one as unaware as a signal that lands just before the wait."""
    events = remote.stream("bash", command="sh -c 'echo $$; sleep 100'", timeout=None)
    pid = int(next(events).data)
    threading.Timer(0.3, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        next(events)
    assert not is_alive(pid)
