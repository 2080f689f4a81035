import json
import subprocess
import sys
import tracemalloc
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from audit.sample_calls import ALICE, commands, finish, run, start
from connectonion.audit.reader import Joiner, LogReader
from connectonion.audit.writer import AuditLog
from connectonion.cli.main import main
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UsageError, UserError


def test_one_row_a_call_in_the_order_of_deciding(log, rows):
    slow = start(log, "ls missing")
    log.decision(Call("write", {"path": "x"}, ALICE, via="input"), allowed=False, reason="no entry")
    log.event("onboarded", ALICE.address, method="invite_code")
    finish(log, slow, 2)
    first, second = rows()
    assert abs(datetime.fromisoformat(first.pop("time")) - datetime.now(UTC)) < timedelta(minutes=5)
    assert first == {
        "caller": ALICE.address,
        "name": "alice",
        "tool": "bash",
        "args": {"command": "ls missing"},
        "decision": "allowed",
        "entry": "Bash(ls *)",
        "reason": None,
        "exit_code": 2,
        "error_kind": "failed",
        "duration_ms": 7,
        "ended_by": None,
        "call_kind": None,
        "exec_id": "exec-1",
        "via": "call",
        "id": slow,
        "truncated": False,
        "masked": False,
        "in": None,
        "source": None,
    }
    assert (second["decision"], second["reason"], second["via"]) == ("blocked", "no entry", "input")
    event = rows("--events")[2]
    assert (event["event"], event["args"]) == ("onboarded", {"method": "invite_code"})
    assert event.keys() > second.keys()


def test_the_table(log, capsys):
    finish(log, start(log, "ls missing"), 2)
    log.decision(Call("read", {"path": ".env"}, ALICE), allowed=False)
    start(log, "sleep 9")
    main(["log"])
    assert [" ".join(line.split()[2:]) for line in capsys.readouterr().out.splitlines()] == [
        "alice allowed exit 2 7 ms $ ls missing",
        'alice blocked read(path=".env")',
        "alice allowed unfinished $ sleep 9",
    ]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_callers_text_stays_text(log, rows, capsys, flags):
    text = 'a\n{"version":1,"kind":"decision"}\r\x1b[2J\x9b\x7f\u2028\u202e\ud800'
    log.decision(Call(text, {text: text}, ALICE, text), allowed=False, reason=text)
    run(log, text)
    log.event("asked", ALICE.address, question=text)
    main(["log", "--events", *flags])
    lines = capsys.readouterr().out.removesuffix("\n").split("\n")
    assert [line.isprintable() for line in lines] == [True] * 3
    assert rows()[0]["args"] == {text: text}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--caller alice", "old a1 a2"),
        (f"--caller {ALICE.address.upper()} --caller bob", "old a1 a2 b1 b2"),
        ("--caller bob --blocked", "b1"),
        ("--blocked", "a2 b1"),
        ("--blocked -n 1", "b1"),
        ("--caller alice -n 2", "a1 a2"),
        ("--since 2h", "a1 a2 b1 b2"),
        ("--since 2020-01-01T00:00:01+01:00 --caller alice", "old a1 a2"),
        ("--since 20200102 --caller alice", "a1 a2"),
        ("--caller carol", ""),
    ],
)
def test_filters(log, log_path, rows, flags, expected):
    run(log, "old")
    log_path.write_text(log_path.read_text().replace(rows()[0]["time"], "2020-01-01T00:00:00.000Z"))
    bob = Caller("0x" + "b" * 64, name="bob")
    for command, caller, allowed in [("a1", ALICE, True), ("a2", ALICE, False), ("b1", bob, False), ("b2", bob, True)]:
        log.decision(Call("bash", {"command": command}, caller), allowed=allowed)
    assert commands(rows(*flags.split())) == expected.split()


@pytest.mark.parametrize(
    "flags", [["--since", "yesterday"], ["--since", "0001-01-01T00:00+09:00"], ["--caller", "0x12"]]
)
def test_a_mistaken_filter_is_a_usage_error(rows, flags):
    with pytest.raises(UsageError, match="is not a"):
        rows(*flags)


def test_a_project_with_no_log(rows, capsys):
    assert rows() == []
    main(["log"])
    assert tuple(capsys.readouterr()) == ("", "No calls yet.\n")


def test_a_later_format_asks_for_an_upgrade(log, log_path, rows):
    log_path.write_text('{"version":2}\n')
    with pytest.raises(UserError, match="newer release"):
        rows()


def test_damage_is_skipped_and_counted(log, log_path, capsys):
    log_path.write_bytes(b'\xff\xfe\n[]\n{"kind":"decision","id":1}\n' + b"[" * 100_000 + b"\n")
    run(log, "ls")
    main(["log"])
    printed = capsys.readouterr()
    assert printed.out.endswith("$ ls\n")
    assert "skipped 4 damaged" in printed.err


@pytest.mark.parametrize("count", [0, 1, 700, 1999, 5000])
def test_the_last_n_across_rotations(rows, tmp_path, count):
    names = [str(number) for number in range(2000)]
    with closing(AuditLog(str(tmp_path), file_bytes=400_000)) as log:
        run(log, *names)
    assert commands(rows("-n", str(count))) == names[max(2000 - count, 0) :]


def test_a_call_that_outlasts_thousands_is_still_joined(log, rows):
    slow, _endless = start(log, "slow"), start(log, "endless")
    run(log, *["quick"] * 2000)
    finish(log, slow, 3)
    found = rows()
    assert len(found) == 2002
    assert {row["args"]["command"]: row["exit_code"] for row in found} == {"slow": 3, "endless": None, "quick": 0}


def test_memory_does_not_grow_with_the_log(log, log_path, tmp_path):
    start(log, "endless")
    run(log, *["x" * 2000] * 4000)
    tracemalloc.start()
    try:
        with closing(LogReader(str(tmp_path))) as reader:
            count = sum(1 for _ in Joiner(events=False).rows(reader.read(), unfinished=True))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 4001
    assert peak < log_path.stat().st_size / 4


def test_follow_goes_on_through_rotations_and_a_deletion(log_path, tmp_path):
    with closing(AuditLog(str(tmp_path), file_bytes=2000, archives=100)) as log:
        run(log, "old", "first")
        command = [sys.executable, "-m", "connectonion", "log", "--json", "--follow", "-n", "1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:

            def next_commands(count):
                return commands(json.loads(follower.stdout.readline()) for _ in range(count))

            try:
                assert next_commands(1) == ["first"]
                slow = start(log, "slow")
                names = [str(number) for number in range(200)]
                run(log, *names)
                assert next_commands(200) == names
                finish(log, slow)
                assert next_commands(1) == ["slow"]
                log_path.unlink()
                run(log, "last")
                assert next_commands(1) == ["last"]
            finally:
                follower.kill()
