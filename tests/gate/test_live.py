"""The whitelist and the audit log under a running host."""

import shlex
import time
from unittest import mock

import pytest

from connectonion.config.load import LiveSettings, init_project
from connectonion.core.errors import UserError
from support.hosts import ALLOW_SH


def test_the_line_in_a_refusal_permits_the_very_next_call(start_host):
    host = start_host()
    remote = host.connect()
    line = "ls | rev"
    refusal = remote.call("bash", command=line).error
    assert host.co(*shlex.split(refusal[refusal.index("co allow") :].splitlines()[0])[1:]).returncode == 0
    assert remote.call("bash", command=line).ok
    assert host.co("deny", "Bash(ls *)").returncode == 0
    assert remote.call("bash", command=line).error_kind == "blocked"


@pytest.mark.parametrize("verb", ["allow", "deny"])
def test_an_entry_for_a_tool_that_the_host_lacks_draws_a_warning(start_host, verb):
    done = start_host().co(verb, "misspelt_tool")
    assert done.returncode == 0 and b"the running host has no tool named `misspelt_tool`" in done.stderr


def test_a_broken_emptied_or_missing_file_refuses_everything_until_mended(start_host):
    host = start_host(yaml=ALLOW_SH)
    remote, file = host.connect(), host.project / ".co" / "host.yaml"
    for damage in (lambda: file.write_text("permissions: [\n"), lambda: file.write_text(""), file.unlink):
        damage()
        assert remote.call("bash", command="pwd").error_kind == "blocked"
        host.write_yaml(ALLOW_SH)
        assert remote.call("bash", command="pwd").ok


def test_each_command_is_checked_again_just_before_it_starts(start_host):
    host = start_host(yaml='permissions: ["Bash(ln *)"]\nsandbox: off\n')
    (host.project / ".env").write_text("CANARY")
    result = host.connect().call("bash", command="ln -s .env link; cat link; echo after")
    assert (result.error_kind, result.text) == ("blocked", "")


def test_the_decision_is_logged_before_the_command_starts_and_survives_kill_9(start_host):
    host = start_host(yaml=ALLOW_SH)
    remote = host.connect()
    remote.call("bash", command="touch x")
    events = remote.stream("bash", command="sh -c 'echo; sleep 100'")
    next(events)
    host.process.kill()
    refused, unfinished = host.audit()
    assert (refused["decision"], refused["caller"]) == ("blocked", host.keys["address"])
    assert (unfinished["decision"], unfinished["entry"], unfinished["exit_code"]) == ("allowed", "Bash(sh *)", None)


def test_nothing_runs_if_the_log_cannot_be_written(start_host):
    host = start_host(yaml=ALLOW_SH)
    [log] = (host.project / ".co").rglob("*.jsonl")
    log.unlink()
    log.mkdir()
    result = host.connect().call("bash", command="sh -c 'touch ran'")
    assert "audit log" in result.error and not (host.project / "ran").exists()


def test_co_check_knows_the_browsers_listed_sites(start_host):
    host = start_host(yaml="browser: {sites: [localhost]}\n")
    codes = [host.co("check", f"co browser go_to http://{site}:9").returncode for site in ("localhost", "127.0.0.1")]
    assert codes == [0, 126]


def test_a_read_that_failed_for_a_passing_reason_is_tried_again(tmp_path):
    init_project(str(tmp_path))
    live = LiveSettings(str(tmp_path))
    (tmp_path / ".co" / "host.yaml").write_text("port: 1\n")
    time.sleep(0.1)  # past the moment in which nothing is cached anyway
    with mock.patch("os.open", side_effect=OSError(24, "Too many open files")), pytest.raises(UserError):
        live.get()
    assert live.get().port == 1


def test_what_a_guard_left_out_goes_to_the_commands_own_stderr_and_fails_a_diff(start_host):
    host = start_host()
    for side in "ab":
        (host.project / side).mkdir()
        (host.project / side / ".env").write_text(f"CANARY {side}")
    remote, notice = host.connect(), "co: diff skipped 1 secret: .env\n"
    for line, expected in {
        "diff -r a b": (2, "", notice),
        "diff -r a b 2>/dev/null": (2, "", ""),
        "true; diff -r a b 2>&1 | tr a-z A-Z": (0, notice.upper(), ""),
        "diff -r --exclude .env a b": (0, "", ""),
    }.items():
        result = remote.call("bash", command=line)
        assert (result.exit_code, result.stdout.decode(), result.stderr.decode()) == expected, line
