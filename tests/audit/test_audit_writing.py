import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from audit.sample_calls import ALICE, OWNER, commands, finish, run, start
from connectonion.audit.arguments import bounded
from connectonion.audit.writer import AuditLog, LogLimit
from connectonion.config.settings import Limits, Settings
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UserError


def test_the_log_is_private_versioned_and_out_of_git(log, log_path):
    run(log, "ls")
    assert log_path.stat().st_mode & 0o777 == 0o600
    assert [json.loads(line)["version"] for line in log_path.read_text().splitlines()] == [1, 1]
    assert (log_path.parent / ".gitignore").read_text() == "*\n"


def test_a_decision_survives_kill_9(rows, tmp_path):
    script = (
        "import os; from connectonion.audit.writer import AuditLog; from connectonion.core.calls import Call, Caller;"
        "AuditLog('.').decision(Call('bash', {'command': 'doomed'}, Caller('0x')), allowed=True);"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    with closing(AuditLog(str(tmp_path))) as log:
        run(log, "next")
    assert [(row["args"]["command"], row["exit_code"]) for row in rows()] == [("doomed", None), ("next", 0)]


def test_a_torn_line_costs_only_itself(log, log_path, rows, tmp_path):
    run(log, "before")
    with log_path.open("a") as file:
        file.write('{"version":1,"kind":"deci')
    assert commands(rows()) == ["before"]
    with closing(AuditLog(str(tmp_path))) as restarted:
        run(restarted, "after")
    assert commands(rows()) == ["before", "after"]


@contextmanager
def files_end_at(size):
    """The kernel then cuts writes short, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 50])
def test_a_full_disk_refuses_only_guests_until_there_is_room(log, log_path, rows, room):
    running = start(log, "before")
    with files_end_at(log_path.stat().st_size + room):
        with pytest.raises(UserError, match="the host's disk is full"):
            start(log, "refused")
        finish(log, running)
        finish(log, start(log, "rm app.log", OWNER))
        assert log.problem() == "the host's disk is full"
    assert log.problem() is None
    run(log, "after")
    assert [(row["args"]["command"], row["exit_code"]) for row in rows()] == [
        (command, 0) for command in ("before", "rm app.log", "after")
    ]


@pytest.mark.parametrize(
    "lose",
    [
        os.unlink,
        lambda path: shutil.rmtree(path.parent),
        lambda path: (path.unlink(), path.write_text("junk")),
        lambda path: path.write_text(""),
    ],
    ids=["deleted", "folder deleted", "replaced", "emptied"],
)
def test_a_lost_log_is_begun_again_and_says_so(log, log_path, rows, lose):
    run(log, "before")
    lose(log_path)
    run(log, "after")
    gap, call = rows("--events")
    assert (gap["event"], call["args"]) == ("log_replaced", {"command": "after"})


@pytest.mark.parametrize(
    "spoil",
    [lambda path: path.touch(0o400), os.mkdir, os.mkfifo, lambda path: path.symlink_to(os.devnull)],
    ids=["read-only", "folder", "pipe", "link to nowhere"],
)
def test_an_unwritable_log_refuses_calls_and_a_start(log, log_path, rows, spoil, tmp_path):
    log_path.unlink()
    spoil(log_path)
    for attempt in (lambda: start(log, "refused"), lambda: AuditLog(str(tmp_path))):
        with pytest.raises(UserError, match="cannot write the audit log"):
            attempt()
    log_path.rename(tmp_path / "moved-away")
    run(log, "after")
    assert commands(rows()) == ["after"]


def test_chmod_is_noticed_on_the_open_file(log, log_path, rows):
    log_path.chmod(0o400)
    with pytest.raises(UserError):
        start(log, "refused")
    log_path.chmod(0o600)
    run(log, "after")
    assert commands(rows("--events")) == ["after"]


def test_rotation_keeps_the_newest_files(log_path, rows, tmp_path):
    with closing(AuditLog(str(tmp_path), file_bytes=2000, archives=3)) as log:
        run(log, *map(str, range(100)), caller=OWNER)
    assert len(list(log_path.parent.glob("*.jsonl"))) == 4
    kept = rows("--events")
    assert 12 <= len(kept) < 25
    assert commands(kept) == [str(number) for number in range(100 - len(kept), 100)]
    assert {row["exit_code"] for row in kept} == {0}


@pytest.mark.parametrize("is_stranger", [False, True])
def test_a_guests_calls_push_no_record_out_and_are_bounded(log_path, rows, tmp_path, is_stranger):
    def flood(command):
        for number in range(1000):
            try:
                run(log, command, caller=Caller(f"0x{number if is_stranger else 0:064x}", is_stranger=is_stranger))
            except LogLimit:
                return number
        return None

    with closing(AuditLog(str(tmp_path), file_bytes=10_000, archives=2)) as log:
        log.settings = Settings(limits=Limits(log_bytes_per_day=200_000))
        run(log, "kept", caller=OWNER)
        long, short = flood("x" * 5000), flood("ls")
        run(log, "another guest")
        assert long > 10 and short > 100
        assert commands(rows()) == ["kept", *["x" * 5000] * long, *["ls"] * short, "another guest"]
        assert sum(path.stat().st_size for path in log_path.parent.iterdir()) < 300_000
        for path in log_path.parent.glob("audit.*.jsonl"):
            os.utime(path, (0, time.time() - 31 * 86400))
        run(log, "x" * 10_000, "a month later")
    assert len(list(log_path.parent.glob("*.jsonl"))) == 3


def test_refused_connections_are_logged_within_bounds(log, rows):
    for number in range(500):
        log.refused_connection(Caller(f"0x{number:064x}", is_stranger=True, source="10.0.0.1"), "NOT_TRUSTED")
    log.refused_connection(Caller(ALICE.address, is_stranger=True, source="10.0.0.2"), "NOT_TRUSTED")
    events = rows("--events")
    assert (events[-1]["caller"], events[-1]["source"], len(events) < 25) == (ALICE.address, "10.0.0.2", True)
    assert sum(event["args"].get("count", 1) for event in events) == 501


@pytest.mark.parametrize("is_stranger", [False, True])
def test_one_callers_refusals_push_nothing_out(log, log_path, rows, monkeypatch, is_stranger):
    def refuse(number, command):
        caller = Caller(f"0x{number if is_stranger else 0:064x}", is_stranger=is_stranger)
        log.decision(Call("bash", {"command": command}, caller), allowed=False, reason=command)

    run(log, "kept")
    for number in range(2000):
        refuse(number, "😀" * (128 << 10))
    log.decision(Call("bash", {"command": "x" * 1000}, ALICE), allowed=False)
    assert log_path.stat().st_size < 9 << 20
    later = time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: later)
    refuse(0, "an hour later")
    first, *flood, limited, others, omitted, last = rows("--events")
    assert commands([first, others, last]) == ["kept", "x" * 1000, "an hour later"]
    assert (flood[0]["truncated"], flood[-1]["truncated"], limited["event"]) == (False, True, "refusals_limited")
    assert len(flood) + omitted["args"]["count"] == 2000


def test_requests_for_approval_cannot_flood_the_log_either(log, log_path):
    for _ in range(100):
        log.attempt("approval_requested", ALICE, args={"command": "😀" * (128 << 10)})
    assert log_path.stat().st_size < 6 << 20


def test_a_project_that_was_moved_away_is_not_made_again(tmp_path):
    (tmp_path / "proj/.co").mkdir(parents=True)
    with closing(AuditLog(str(tmp_path / "proj"))) as log:
        (tmp_path / "proj").rename(tmp_path / "proj.old")
        with pytest.raises(UserError, match="cannot write the audit log"):
            start(log, "refused")
    assert os.listdir(tmp_path) == ["proj.old"]


def test_the_longest_command_is_kept_whole(log, rows):
    run(log, "é" * (128 << 10))
    [row] = rows()
    assert (row["args"], row["truncated"]) == ({"command": "é" * (128 << 10)}, False)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "padding",
    [
        {"a": "x" * (8 << 20)},
        {"a": [""] * 1_000_000},
        {"a": dict.fromkeys(map(str, range(100_000)))},
        {"x" * (8 << 20): 1},
        dict.fromkeys(map(str, range(100_000)), "x" * 1000),
        {"a": nested(5000)},
        {"a": 10**5000},
    ],
    ids=["text", "list", "object", "name", "arguments", "depth", "number"],
)
def test_padding_is_cut_and_cannot_hide_the_command(log, log_path, rows, padding):
    log.decision(Call("bash", {**padding, "command": "cat notes"}, ALICE), allowed=False)
    [row] = rows()
    assert (row["args"]["command"], row["truncated"]) == ("cat notes", True)
    assert log_path.stat().st_size < 200_000


def test_values_that_json_lacks_become_text(log, rows):
    log.decision(Call("tool", {"a": float("nan"), "b": b"x", "c": {1: (2.5, True)}}, ALICE), allowed=True)
    assert rows()[0]["args"] == {"a": "nan", "b": "b'x'", "c": {"1": [2.5, True]}}


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@pytest.mark.fuzz
@settings(derandomize=True, deadline=None, database=None, max_examples=100 * int(os.environ.get("FUZZ_SCALE", 1)))
@given(st.dictionaries(st.text(), values, max_size=4))
def test_ordinary_arguments_are_kept_exactly(args):
    assert bounded(args) == (args, False)
