import functools
import itertools
import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from connectonion import address
from connectonion.cli.commands.call import call_parser, parse_call
from connectonion.core.about import VERBS
from support.hosts import CO, co, is_alive, wait_for

PNG = b"\x89PNG\r\n\x1a\n"


def test_exit_codes_reach_the_shell_and_the_log(box):
    assert box.call("ls", "missing-file").returncode == 2
    assert box.call("sh", "-c", "exit 42").returncode == 42
    codes = {record["args"].get("command"): record["exit_code"] for record in box.audit()}
    assert (codes["ls missing-file"], codes["sh -c 'exit 42'"]) == (2, 42)


def test_streams_stay_apart_and_nothing_is_added(box):
    done = box.call("sh -c 'printf data; printf careful >&2; exit 3'")
    assert (done.returncode, done.out, done.err) == (3, "data", "careful")


def test_several_words_arrive_as_exactly_those_arguments(box):
    words = ["a  b", "it's", "$HOME", "--timeout", "", "*", "--", "~", "{a,b}", os.fsdecode(b"\xff")]
    done = box.call("sh", "-c", 'printf "[%s]" "$@"', "sh", *words)
    assert done.stdout == os.fsencode("".join(f"[{word}]" for word in words))
    assert box.call("echo a | wc -c").out.strip() == "2"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ls | rev", "co allow"),
        ("time ls", "time"),
        ("echo $((1+2))", "arithmetic"),
        ("cat <<EOF\nx\nEOF", "here-document"),
    ],
)
def test_a_refusal_is_126_and_names_its_cause(box, line, words):
    done = box.call(line)
    assert (done.returncode, done.out) == (126, "")
    assert done.err.startswith("blocked: command not in the permission whitelist.") and words in done.err


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["0x12", "ls"],
        ["HOST"],
        ["--timeout", "-1", "HOST", "ls"],
        ["--nope", "HOST", "ls"],
        ["--tool", "add", "HOST", "a"],
    ],
)
def test_a_usage_error_is_2_and_one_line(box, args):
    done = box.co("call", *(box.address if word == "HOST" else word for word in args))
    assert (done.returncode, done.out, done.err.count("\n")) == (2, "", 1)


def test_not_reached_or_not_let_in_is_255_and_one_line(box, private_home):
    nobody = address.generate()["address"]
    for args in (
        [nobody],
        ["--url", "ws://127.0.0.1:1", nobody],
        ["--url", box.url, nobody],
        ["--url", box.url, box.address],
    ):
        done = co("call", *args, "pwd")
        assert (done.returncode, done.out, done.err.count("\n")) == (255, "", 1), done.err
    key = private_home / ".co" / "keys" / "agent.key"
    key.write_bytes(b"torn")
    assert "corrupt" in co("call", "--url", box.url, box.address, "pwd").err and key.read_bytes() == b"torn"


def test_tool_arguments_follow_the_tools_types(box):
    assert box.call("a=2", "b=3", options=["--tool", "add"]).out == "5"
    assert box.call("name=007.0", options=["--tool", "greet"]).out == "glad 007.0"
    assert box.call("name=true", options=["--tool", "greet"]).out == "glad true"
    assert box.call("tool=1", "timeout=2", options=["--tool", "clash"]).out == "1 2"
    failed = box.call(options=["--tool", "fail"])
    assert (failed.returncode, failed.err) == (1, "ValueError: planned failure\n")


def test_json_holds_the_whole_result(box):
    done = box.call(r"""sh -c 'printf "a\377"; echo b >&2; exit 4'""", options=["--json"])
    result = json.loads(done.out)
    assert (done.returncode, done.err, result["exit_code"], result["ok"]) == (4, "", 4, False)
    assert (result["text"], result["stdout_base64"], result["stderr"]) == ("a\ufffd", "Yf8=", "b\n")


def test_an_image_is_saved_and_its_path_printed(box, tmp_path):
    assert box.call(options=["--tool", "picture"], cwd=tmp_path).out == "screenshot.png\n"
    assert box.call(options=["--out", "shot.png", "--tool", "picture"], cwd=tmp_path).out == "shot.png\n"
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"screenshot.png": PNG, "shot.png": PNG}


def test_an_image_with_no_out_never_replaces_a_file(box, tmp_path):
    (tmp_path / "screenshot.png").write_text("mine")
    (tmp_path / "screenshot-2.png").symlink_to("nowhere")
    assert box.call(options=["--tool", "picture"], cwd=tmp_path).out == "screenshot-3.png\n"
    assert [(tmp_path / f"screenshot{n}.png").read_bytes() for n in ("", "-3")] == [b"mine", PNG]


def test_a_programs_output_is_never_an_image(box, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("data:image/png;base64,iVBORw0KGgo=")
    assert box.call("cat", page, cwd=tmp_path).out == page.read_text()
    assert box.call(f"path={page}", options=["--tool", "read"], cwd=tmp_path).out == page.read_text()
    assert [*tmp_path.iterdir()] == [page]
    assert box.call("cat", page, options=["--out", "copy"], cwd=tmp_path).out == ""
    assert (tmp_path / "copy").read_text() == page.read_text()


@pytest.mark.parametrize(
    "line", ["sh -c 'echo part; exit 1'", "sh -c 'echo part; sleep 100'", "touch x", "cat missing"]
)
def test_out_never_replaces_a_good_file_with_a_part(box, tmp_path, line):
    (tmp_path / "good").write_text("good")
    assert box.call(line, options=["--out", "good", "--timeout", 2], cwd=tmp_path).returncode
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == {"good": "good", **({"good.partial": "part\n"} if "part" in line else {})}


def test_an_out_that_cannot_be_written_runs_nothing(box, tmp_path):
    done = box.call(f"sh -c 'touch {tmp_path}/ran'", options=["--out", tmp_path / "no" / "file"])
    assert (done.returncode, [*tmp_path.iterdir()]) == (2, [])


def test_progress_shows_only_on_a_terminal(box, tmp_path):
    command = [CO, "call", "--out", tmp_path / "file", box.address, "sh -c 'echo a; sleep 1.2; echo b'"]
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, env=box.env, stderr=terminal):
        assert subprocess.run(command, env=box.env, capture_output=True).stderr == b""
    assert b"MB/s" in os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)


def test_co_call_loads_nothing_heavy(box):
    probe = "import sys; from connectonion.cli.main import run; run(); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", probe, "call", box.address, "echo", "hi"], env=box.env, capture_output=True
    )
    loaded = set(done.stderr.decode().split())
    heavy = {"asyncio", "yaml", "websockets", "dataclasses", "ssl", "logging", "inspect", "subprocess", "shutil"}
    heavy.add("argparse")  # for a call with no option
    ours = {f"connectonion.{name}" for name in ("server", "agent", "browser", "gate", "config", "fleet", "relay")}
    assert done.stdout == b"hi\n" and not loaded & (heavy | ours)


def test_a_call_without_options_is_read_just_as_the_parser_would():
    words = ["box", "", "help", "--", "-", "-i", "-h", "--help", "--json", "--out", "--timeout=5", "--t", "-5", "a b"]
    for argv in itertools.product(["box", "", "a b"], words, words):
        assert vars(parse_call([*argv])) == vars(call_parser().parse_args([*argv])), argv


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_has_help_with_an_example(verb):
    done = co(verb, "--help")
    assert done.returncode == 0 and "example" in done.out.lower()


def test_a_misspelt_verb_gets_a_guess():
    done = co("cal")
    assert (done.returncode, "`co call`" in done.err) == (2, True)


def test_help_and_pythons_own_words_work(box):
    assert co("call", "help").out.startswith("usage: co call")
    said = [box.call(f"value={word}", options=["--tool", "same"]).out.strip() for word in ("True", "False", "None")]
    assert said == ["true", "false", "null"]
    assert box.call("name=True", options=["--tool", "greet"]).out.strip() == "glad True"


def test_a_timeout_says_that_the_command_was_ended_and_what_to_do(box):
    late = box.call("sleep 600", options=["--timeout", "0.5s"])
    assert late.returncode == 124
    assert all(part in late.err for part in ("was ended", "--timeout", "--detach"))


@pytest.mark.parametrize("target", ["one", "@all"])
def test_a_non_blocking_stdin_arrives_whole(box, target):
    box.co("remote", "add", "one", box.address, "--group", "all")
    source, sink = os.pipe2(os.O_NONBLOCK)
    with subprocess.Popen(
        [CO, "call", "-i", target, "wc -c"], env=box.env, stdin=source, stdout=subprocess.PIPE
    ) as call:
        for _ in range(3):
            os.write(sink, b"12345")
            time.sleep(0.3)
        os.close(sink)
        assert call.stdout.read().split()[-1] == b"15"
    os.close(source)


def test_closed_streams_and_blocked_signals_are_not_inherited(box):
    assert (
        subprocess.run(
            ["bash", "-c", f"{CO} call -i {box.address} \"sh -c 'seq 9; exit 4'\" <&- >&- 2>&-"], env=box.env
        ).returncode
        == 4
    )
    blocking = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, signal.valid_signals())
    command = [CO, "call", box.address, "sh -c 'echo $$; exec sleep 600'"]
    with subprocess.Popen(command, env=box.env, stdout=subprocess.PIPE, preexec_fn=blocking) as call:
        pid = int(call.stdout.readline())
        call.terminate()
        assert call.wait(30) in (143, -signal.SIGTERM)
    wait_for(lambda: not is_alive(pid), "the command to end")


def test_an_alarm_that_was_set_before_it_started_still_ends_it(box):
    """`perl -e 'alarm 5; exec @ARGV' co call ...` is the usual timeout where there is no `timeout`, as on macOS."""
    with_alarm = [sys.executable, "-c", "import os, signal, sys; signal.alarm(1); os.execv(sys.argv[1], sys.argv[1:])"]
    call = [CO, "call", "--url", box.url, box.address, "sh -c 'sleep 5'"]
    assert subprocess.run([*with_alarm, *call], env=box.env, capture_output=True).returncode == -signal.SIGALRM


def test_a_deleted_working_folder_is_named_as_the_cause(box, tmp_path):
    line = f"mkdir gone && cd gone && rmdir ../gone && {CO} cp {box.address}:x ."
    done = subprocess.run(line, shell=True, cwd=tmp_path, env=box.env, capture_output=True, text=True)
    assert done.returncode == 1 and "has been deleted" in done.stderr


@pytest.mark.parametrize("line", ["", " ", "# a comment"])
def test_a_line_that_holds_no_command_does_nothing(box, line):
    done = box.call(line, options=["-n"])
    assert (done.returncode, done.out, done.err) == (0, "", "")
