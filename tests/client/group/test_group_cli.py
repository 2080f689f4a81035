import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from connectonion import __version__, address
from connectonion.cli.output.group_views import LONGEST_LINE, Prefixer
from connectonion.state import remotes
from support.hosts import CO, co, is_alive, wait_for

AFTER_DELAY = "sh -c 'cat name; sleep $(cat delay)'"
STAY = "sh -c 'echo $$; exec sleep 600'"


def objects(done):
    return {row["name"]: row for row in map(json.loads, done.out.splitlines())}


def test_healthy_dead_slow_and_refusing_hosts_each_get_their_own_result(group, hosts):
    done = co("call", "--json", "--timeout", 3, group("a", "b", "dead", "mute", "slow", "refusing"), AFTER_DELAY)
    results = objects(done)
    assert {name: (row["error_kind"], row["text"]) for name, row in results.items()} == {
        "a": (None, "a\n"),
        "b": (None, "b\n"),
        "dead": ("transport", ""),
        "mute": ("transport", ""),
        "slow": ("timeout", "slow\n"),
        "refusing": ("blocked", ""),
    }
    assert set(list(results)[-2:]) == {"mute", "slow"}, "they held up another host's line"
    assert (results["a"]["address"], results["a"]["exit_code"], results["a"]["ok"]) == (hosts["a"].address, 0, True)
    assert "co allow" in results["refusing"]["error"]
    assert (done.returncode, done.err) == (255, "")


def test_lines_are_prefixed_and_the_streams_kept_apart(group):
    done = co("call", group("a", "b"), "sh -c 'cat name; echo; echo oops >&2; printf \"\\377 unended\"'")
    for name in (b"a", b"b"):
        lines = [line for line in done.stdout.splitlines() if line.startswith(name)]
        assert lines == [name + b": " + name, name + b": ", name + b": \xff unended"]
    assert (sorted(done.err.splitlines()), done.returncode) == (["a: oops", "b: oops"], 0)


def test_a_failure_is_named_and_the_highest_code_is_the_exit_code(group):
    done = co("call", group("a", "b"), "sh -c 'grep -q a name || exit 3'")
    assert (done.returncode, done.out, done.err) == (3, "", "b: exit code 3\n")
    done = co("call", group("refusing"), "sh -c 'exit 3'")
    assert done.returncode == 126
    assert "refusing: blocked: command not in the permission whitelist." in done.err


def test_lines_never_interleave_and_none_is_lost(group):
    done = co("call", group("a", "b", "slow"), "sh -c 'seq -f \"%g $(cat name)\" 300000'")
    for name in ("a", "b", "slow"):
        lines = [line for line in done.out.splitlines() if line.startswith(f"{name}:")]
        assert lines == [f"{name}: {n} {name}" for n in range(1, 300001)]


def test_a_line_that_never_ends_goes_out_in_pieces_of_whole_characters():
    prefixer, text = Prefixer("a"), "x" + "€" * LONGEST_LINE
    data = text.encode()
    early = b"".join(prefixer.feed(data[at : at + 65536]) for at in range(0, len(data), 65536))
    rest = prefixer.flush()
    assert len(rest) <= LONGEST_LINE + len("a: \n")
    assert "".join(line.removeprefix("a: ") for line in (early + rest).decode().splitlines()) == text


def test_a_closed_pipe_ends_an_endless_line(group, hosts):
    with subprocess.Popen([CO, "call", group("a"), "sh -c 'cat /dev/zero'"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"a: " + bytes(LONGEST_LINE) + b"\n"
        process.stdout.close()
        assert process.wait(30) == 141
    wait_for(lambda: not hosts["a"].commands(), "the command to end")


def test_parallel_bounds_the_hosts_that_run_at_once(group, tmp_path):
    log = tmp_path / "log"
    line = f"sh -c 'echo start >> {log}; sleep 0.2; echo end >> {log}'"
    assert co("call", "--parallel", 1, group("a", "b"), line).returncode == 0
    assert log.read_text().split() == ["start", "end", "start", "end"]


def test_each_timeout_starts_with_its_own_host(group):
    results = objects(co("call", "--json", "--parallel", 1, "--timeout", 1.5, group("mute", "slow"), "cat name"))
    assert [(name, row["ok"]) for name, row in results.items()] == [("mute", False), ("slow", True)]


@pytest.mark.parametrize(("limit", "runs_out"), [("-Sn", False), ("-n", True)])
def test_a_low_descriptor_limit_is_raised_or_else_reported_for_each_host(group, limit, runs_out):
    group("mute")
    mute = remotes.find("mute")
    for seed in range(20):
        remotes.save(mute._replace(name=f"n{seed}", address=address.from_seed(bytes([seed]) * 32)["address"]))
    line = f"ulimit {limit} 24; {CO} call --json --timeout 0.3 @web pwd"
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
    assert (done.returncode, len(done.stdout.splitlines()), done.stderr) == (255, 21, "")
    assert ("ulimit -n" in done.stdout) == runs_out


def test_fold_joins_only_hosts_that_agree_in_everything(group):
    web = group("a", "b", "slow")
    assert co("call", "--fold", web, "cat delay").out == "--- a, b (2) ---\n0\n--- slow (1) ---\n600\n"
    done = co("call", "--fold", web, "sh -c 'echo same; grep -qv b name'")
    assert done.out == "--- a, slow (2) ---\nsame\n--- b (1) ---\nsame\n"
    assert (done.err, done.returncode) == ("--- b (1) ---\nexit code 1\n", 1)
    numbers = "".join(f"{n}\n" for n in range(1, 100001))
    assert co("call", "--fold", web, "sh -c 'seq 100000'").out == f"--- a, b, slow (3) ---\n{numbers}"


def test_out_keeps_a_file_for_each_host_and_spares_a_good_one(group, tmp_path):
    web, folder = group("a", "b"), tmp_path / "new" / "folder"
    done = co("call", "--out", folder, web, "sh -c 'grep a name; true'")
    assert (done.returncode, done.out) == (0, "")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a": "a\n", "b": ""}
    done = co("call", "--out", folder, "--json", web, "sh -c 'echo half; grep -q b name'")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        "a": "a\n",
        "a.partial": "half\n",
        "b": "half\n",
    }
    assert {name: row["ok"] for name, row in objects(done).items()} == {"a": False, "b": True}


def test_a_folder_that_cannot_be_used_stops_the_call(group, tmp_path):
    (tmp_path / "b").mkdir()
    done = co("call", "--out", tmp_path, group("a", "b"), f"sh -c 'touch {tmp_path}/ran'")
    assert (done.returncode, os.listdir(tmp_path)) == (2, ["b"])
    assert "Nothing was run" in done.err


def test_tools_and_their_images(group, tmp_path):
    web = group("a", "b")
    assert sorted(co("call", "--tool", "add", web, "a=1", "b=2").out.splitlines()) == ["a: 3", "b: 3"]
    done = co("call", "--tool", "picture", web, cwd=tmp_path)
    assert sorted(done.out.splitlines()) == ["a: screenshot-a.png", "b: screenshot-b.png"]
    assert (tmp_path / "screenshot-b.png").read_text() == "b 0"
    co("call", "--out", "shots", "--tool", "picture", web, "count=2", cwd=tmp_path)
    saved = {path.name: path.read_text() for path in (tmp_path / "shots").iterdir()}
    assert saved == {"a.png": "a 0", "a+2.png": "a 1", "b.png": "b 0", "b+2.png": "b 1"}
    assert objects(co("call", "--json", "--tool", "picture", web))["a"]["images"] == ["data:image/png;base64,YSAw"]
    assert "a: data:image/png;base64,YSAw\n" in co("call", web, "echo data:image/png\\;base64,YSAw").out


@pytest.mark.parametrize("size", [0, 5_000_000])
def test_every_host_gets_the_whole_of_stdin(group, size):
    done = co("call", "-i", "--parallel", 1, group("a", "b"), "wc -c", input=bytes(size))
    assert done.out == f"a: {size}\nb: {size}\n"


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt_ends_every_command_and_starts_no_more(group, number, code):
    command = [CO, "call", "--parallel", "2", group("a", "b", "slow"), STAY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        pids = [int(process.stdout.readline().split()[1]) for _ in range(2)]
        assert all(map(is_alive, pids))
        process.send_signal(number)
        assert (process.wait(30), process.stdout.read()) == (code, "")
    assert not any(map(is_alive, pids))


def test_a_terminal_gets_a_bar_and_a_summary(group):
    ours, theirs = pty.openpty()
    command = [CO, "call", group("a", "b", "dead"), "cat name"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        screen = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                screen += data
    assert b"] 0/3, waiting for a, b, dead" in screen
    assert b"[####################] 3/3, 1 failed" in screen
    *lines, summary = (row.rpartition("\r\x1b[K")[2] for row in screen.decode().split("\r\n")[:-1])
    assert [line[:18] for line in sorted(lines)] == ["a: a", "b: b", "dead: cannot reach"]
    assert re.fullmatch(r"2 of 3 ok, 1 not reached \(dead\) in [\d.]+ s", summary)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["@nobody"], "no remote is in the group 'nobody'"),
        (["--parallel", "0", "@web"], "1 or more"),
        (["--fold", "--json", "@web"], "cannot go with"),
        (["--url", "ws://127.0.0.1:1", "@web"], "--url is one host's"),
        (["--fold", "a"], "are for a group"),
    ],
)
def test_mistakes_are_usage_errors(group, words, complaint):
    group("a")
    done = co("call", *words, "pwd")
    assert (done.returncode, done.out) == (2, "")
    assert complaint in done.err


def test_a_plain_call_loads_no_group_code_and_a_group_call_no_asyncio(group):
    def loaded(target):
        script = "import sys; from connectonion.cli.main import run; run(); print(*sys.modules)"
        return subprocess.check_output([sys.executable, "-c", script, "call", target, "pwd"], text=True).split()

    modules = loaded(group("a"))
    assert "connectonion.cli.commands.call_group" in modules
    assert "asyncio" not in modules
    assert not [name for name in loaded("a") if re.match(r"connectonion\..*(group|mcp)", name)]


def test_a_list_runs_in_its_own_order_and_once_on_each_host(group, hosts):
    group("a", "b")
    assert co("call", "--parallel", 1, f"b,{hosts['b'].address},@web", "cat name").out == "b: b\na: a\n"
    mistake = co("call", "a,nobody", "cat name")
    assert (mistake.returncode, mistake.out, "'nobody' is neither" in mistake.err) == (2, "", True)


def test_hosts_that_were_not_reached_fold_together(group):
    done = co("call", "--fold", "--timeout", 1, group("a", "dead", "mute"), "cat name")
    assert done.out == "--- dead, mute (2) ---\n--- a (1) ---\na\n"
    assert (done.returncode, done.err.count("not reached")) == (255, 1)


def test_doctor_shows_who_is_online_and_at_what_version(group):
    web = group("a", "b", "dead")
    found = {name: (row["online"], row["version"]) for name, row in objects(co("doctor", "--json", web)).items()}
    assert found == {"a": (True, __version__), "b": (True, __version__), "dead": (False, None)}
    table = co("doctor", "a,dead")
    assert [line.split()[:4] for line in table.out.splitlines()[1:3]] == [
        ["a", "online", __version__, "-"],
        ["dead", "offline", "-", "connection:"],
    ]
    assert (table.returncode, co("doctor", "a,b").returncode) == (255, 0)
