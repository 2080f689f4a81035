"""Named jobs, from Python and from `co`."""

import asyncio
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from connectonion import UsageError, address
from connectonion.client.call import CallHandle, new_request
from support import toolbox
from support.hosts import ALLOW_SH, CO, Host, is_alive, wait_for
from support.job_storm import run_storm
from support.proxy import Proxy

pytestmark = pytest.mark.xdist_group("jobs")
FOR_EVER = "sh -c 'echo $$; exec sleep 600'"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    yaml = toolbox.YAML + "limits: {jobs_per_caller: 3, running_calls: 1, job_output_bytes: 1MiB}\n"
    with Host(tmp_path_factory.mktemp("jobs"), tmp_path_factory.mktemp("home"), yaml=yaml, script=toolbox.SCRIPT) as it:
        yield it


def newcomer(host, *options):
    keys = address.generate()
    assert host.co("trust", "add", keys["address"], *options).returncode == 0
    return host.connect(keys=keys), keys["address"]


@pytest.fixture
def remote(host):
    return newcomer(host)[0]


def marking(name, then="true"):
    return f"sh -c 'echo ran >> {name}; {then}'"


def pid_of(job):
    events = job.stream()
    pid = int(next(events).data)
    events.close()
    return pid


def test_a_detached_job_runs_on_and_replays_both_streams(host):
    started = host.call(
        "sh -c 'echo one; until [ -e go ]; do sleep 0.02; done; echo two >&2; exit 3'", options=["--detach"]
    )
    job_id = started.out.strip()
    assert (started.returncode, started.err) == (0, "")

    def listed():
        [row] = [row for row in json.loads(host.co("job", "list", "--json", host.address).out) if row["id"] == job_id]
        return row["state"], row["exit_code"]

    assert listed() == ("running", None)
    (host.project / "go").touch()
    for _ in range(2):
        attached = host.co("job", "attach", host.address, job_id)
        assert (attached.returncode, attached.out, attached.err) == (3, "one\n", "two\n")
    assert listed() == ("done", 3)
    assert job_id in host.co("job", "list", host.address).out


def test_a_name_runs_once_and_is_not_another_commands(host):
    for _ in range(2):
        done = host.call(marking("once", "echo out"), options=["--job", "release/1.0 ü"])
        assert (done.returncode, done.out) == (0, "out\n")
    other = host.call(marking("once"), options=["--job", "release/1.0 ü"])
    assert (other.returncode, "another command" in other.err) == (2, True)
    with pytest.raises(UsageError, match="another command"):
        host.connect().start("bash", command="uname", job_name="release/1.0 ü")
    assert (host.project / "once").read_text() == "ran\n"
    assert [row["args"]["command"] for row in host.audit()].count(marking("once", "echo out")) == 1


def test_clients_that_race_for_a_name_start_one_job(host):
    remotes = [host.connect() for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda remote: remote.call("add", a=1).ok, remotes))
        jobs = pool.map(
            lambda remote: remote.start("bash", command=marking("race", "echo $$"), job_name="race"), remotes
        )
    assert len({job.wait().text for job in jobs}) == 1
    assert (host.project / "race").read_text() == "ran\n"


def test_a_refused_job_is_refused_at_once_and_keeps_no_name(host, remote):
    job = remote.start("bash", command="rm x", job_name="clean")
    assert (job.state, job.wait().error_kind, remote.jobs()) == ("refused", "blocked", [])
    assert remote.start("add", a=2, job_name="clean").wait().text == "3"
    refused = host.call("rm x", options=["--detach"])
    assert (refused.returncode, refused.out) == (126, "")


def test_an_action_of_a_later_release_is_refused_and_not_taken_for_another(host, remote):
    assert remote.start("bash", command="uname", job_name="known").wait().ok
    result = CallHandle(remote._connector, new_request("pause", {"id": "known"}, 30, kind="job")).wait()
    assert result.error == "this host cannot 'pause' a job. Upgrade it."


def test_jobs_have_a_limit_of_their_own_and_can_be_killed(remote):
    jobs = [remote.start("bash", command=FOR_EVER) for _ in range(4)]
    assert "jobs_per_caller" in jobs.pop().wait().error
    assert remote.call("add", a=1).ok
    assert jobs[0].wait(0.2).error_kind == "timeout"
    for job in jobs:
        pid = pid_of(job)
        assert job.kill().ok
        assert not is_alive(pid)
        assert (job.wait().exit_code, job.state) == (143, "done")
    assert jobs[0].kill().ok


def test_a_job_takes_a_timeout_of_its_own_and_has_async_twins(remote):
    async def main():
        job = await remote.start_async("bash", 0.2, command="sleep 600")
        result = await job.wait_async()
        return result.error_kind, [(each.id == job.id, each.exit_code) for each in await remote.jobs_async()]

    assert asyncio.run(main()) == ("timeout", [(True, 124)])
    job = remote.start("bash", command="sleep 600")
    assert asyncio.run(job.kill_async()).ok and not job.wait().ok


def test_only_its_caller_and_admins_see_a_job_and_revoking_ends_it(host, remote):
    alice, key = newcomer(host)
    pid = pid_of(alice.start("bash", command=FOR_EVER, job_name="hers"))
    assert remote.jobs() == []
    assert "no job named" in remote.job("hers").wait().error
    assert not remote.job("hers").kill().ok
    assert pid_of(newcomer(host, "--admin")[0].job("hers")) == pid
    assert remote.start("add", a=1, job_name="hers").wait().text == "2"
    assert "--caller" in host.co("job", "attach", host.address, "hers").err
    alice.close()
    host.co("trust", "remove", key)
    wait_for(lambda: not is_alive(pid), "the job to end")
    assert host.co("job", "attach", "--caller", key, host.address, "hers").returncode == 255
    assert [job.state for job in host.connect().jobs() if job.id == "hers"] == ["lost", "done"]


def test_past_its_limit_a_job_loses_its_oldest_output_says_so_and_runs_on(remote):
    earlier = remote.start("add", a=1)
    earlier.wait()
    job = remote.start("bash", command="sh -c 'seq 500000'")
    job.wait()
    result, whole = job.wait(), "".join(f"{n}\n" for n in range(1, 500001)).encode()
    assert 500_000 < len(result.stdout) <= 1 << 20 and whole.endswith(result.stdout)
    assert (result.error_kind, result.exit_code, job.state, job.exit_code) == ("limit", 0, "done", 0)
    assert f"{len(whole) - len(result.stdout)} bytes".encode() in result.stderr
    assert (earlier.wait().error_kind, b"dropped" in earlier.wait().stderr) == ("limit", True)


def test_in_the_shell_dropped_output_is_never_a_success(host, tmp_path):
    for code, shown in ((0, 1), (7, 7)):
        line, options = f"sh -c 'seq 500000; exit {code}'", ["--job", f"loud-{code}"]
        host.call(line, options=options)
        assert host.call(line, options=[*options, "--out", "kept"], cwd=tmp_path).returncode == shown
        assert [path.name for path in tmp_path.iterdir()] == ["kept.partial"]


def test_a_name_and_command_run_once_for_all_callers_outside_a_sandbox(host, remote):
    assert remote.start("bash", command=marking("deployed"), job_name="deploy-7").wait().ok
    again = host.call(marking("deployed"), options=["--job", "deploy-7"])
    assert (again.returncode, "another caller" in again.err) == (2, True)
    assert host.call("uname", options=["--job", "deploy-7"]).returncode == 0
    assert remote.start("add", a=1, job_name="sum").wait().ok
    with pytest.raises(UsageError, match="another caller"):
        host.connect().start("add", a=1, job_name="sum")
    assert (host.project / "deployed").read_text() == "ran\n"


def test_callers_in_sandboxes_each_have_their_own_names(host):
    coders = [newcomer(host, "--role", "coder")[0] for _ in range(2)]
    assert [coder.start("bash", command="echo $((6 * 7))", job_name="test").wait().text for coder in coders] == [
        "42\n"
    ] * 2
    assert coders[0].start("bash", command="sleep 641 & echo", job_name="server").wait().ok
    running = "grep -las '^sleep.641' /proc/*/cmdline"
    wait_for(lambda: coders[0].call("bash", command=running).text)
    assert coders[0].job("server").kill().ok and not coders[0].call("bash", command=running).text


def test_a_name_is_not_spent_on_a_host_with_no_room_for_another_sandbox(start_host):
    host = start_host(script=f"from connectonion.view import pool; pool._MAX_SANDBOXES = 1\n{toolbox.SCRIPT}")
    first, second = (newcomer(host, "--role", "coder")[0] for _ in range(2))
    busy = first.start("bash", command="echo $$; sleep 600")
    pid_of(busy)
    assert (second.start("bash", command="echo $((6 * 7))", job_name="a").wait().error_kind, second.jobs()) == (
        "limit",
        [],
    )
    assert busy.kill().ok and second.start("bash", command="echo $((6 * 7))", job_name="a").wait().text == "42\n"


def test_names_follow_a_replaced_key(host):
    (before, old), keys = newcomer(host), address.generate()
    assert before.start("bash", command=marking("rotated", "echo once"), job_name="rotate").wait().ok
    assert host.co("trust", "replace", old, keys["address"]).returncode == 0
    after = host.connect(keys=keys)
    assert after.start("bash", command=marking("rotated", "echo once"), job_name="rotate").wait().text == "once\n"
    assert ([job.wait().text for job in after.jobs()], (host.project / "rotated").read_text()) == (["once\n"], "ran\n")


def test_removing_a_finished_job_deletes_it_and_frees_its_name(host, remote):
    job = remote.start("bash", command=FOR_EVER, job_name="old")
    assert "still running" in job.remove().error
    folders = len([*(host.project / ".co" / "jobs").iterdir()])
    assert job.kill().ok and host.co("job", "remove", host.address, "old").returncode == 0
    assert (remote.jobs(), len([*(host.project / ".co" / "jobs").iterdir()])) == ([], folders - 1)
    assert remote.start("add", a=1, job_name="old").wait().text == "2"


@pytest.mark.parametrize("child", ["sleep 641", "sleep 641 >/dev/null 2>&1", "setsid sleep 641"])
def test_killing_a_finished_job_ends_what_it_left_in_the_background(remote, child):
    job = remote.start("bash", command=f"sh -c '{child} & echo $!'")
    pid = int(job.wait().text)
    assert is_alive(pid)
    assert (job.kill().ok, is_alive(pid)) == (True, False)


def feeding(host, name, line, *options):
    command = [CO, "call", "--job", name, *options, host.address, line]
    return subprocess.Popen(command, env=host.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def test_a_job_gets_all_of_its_stdin_and_a_retry_says_that_its_own_was_not_used(host):
    data = os.urandom(3 << 20)
    first, again = (
        host.call("sh -c 'cat > fed; wc -c < fed'", options=["--job", "feed"], input=each) for each in (data, b"x")
    )
    assert (first.out, first.err, again.out, "not used" in again.err) == ("3145728\n", "", first.out, True)
    assert (host.project / "fed").read_bytes() == data


def test_a_jobs_stdin_resumes_across_cuts_with_no_byte_lost_or_repeated(host):
    with Proxy(host.port) as proxy, feeding(host, "resumed", "sh -c 'echo; cksum'", "--url", proxy.url) as call:
        call.stdout.readline()
        pieces = [os.urandom(size) for size in (10, 20_000, 900_000, 3_000_000, 5)]
        for piece in pieces:
            call.stdin.write(piece)
            proxy.cut()
        assert call.communicate()[0] == subprocess.check_output("cksum", input=b"".join(pieces))
        assert proxy.connections > 1


@pytest.mark.parametrize(
    ("ending", "sent"), [(signal.SIGKILL, b"part\n"), (signal.SIGINT, b"part\n"), (signal.SIGTERM, b"")]
)
def test_a_job_whose_input_is_cut_off_is_lost_and_sees_no_end_of_file(host, ending, sent):
    with feeding(host, f"cut-{ending}", "sh -c 'echo; cat; echo > committed'") as call:
        call.stdin.write(sent)
        assert call.stdout.readline() == b"\n" and (not sent or call.stdout.readline() == sent)
        call.send_signal(ending)
        call.wait()
    job = host.connect().job(f"cut-{ending}")
    assert ("input was cut off" in job.wait(30).error, job.state) == (True, "lost")
    assert not (host.project / "committed").exists()


def test_a_job_that_never_reads_its_stdin_outlives_its_caller(host):
    with feeding(host, "deaf", "sh -c 'echo; sleep 0.7; echo on'") as call:
        call.stdin.write(b"for the next program\n")
        call.stdout.readline()
        call.terminate()
        call.wait()
    assert host.connect().job("deaf").wait().text == "\non\n"


def test_an_edit_ends_only_what_needed_the_entry_that_it_took_away(host, remote):
    host.co("allow", "Bash(timeout *)", "Bash(nice *)")
    cut, kept = (remote.start("bash", command=f"{start} {FOR_EVER}") for start in ("timeout 600", "nice"))
    pids = [pid_of(cut), pid_of(kept)]
    removed = host.co("allow", "--remove", "Bash(timeout *)")
    assert ("took away" in cut.wait(30).error, cut.state, "ended" in removed.err) == (True, "lost", True)
    assert [is_alive(pid) for pid in pids] == [False, True]
    host.co("deny", "Bash(nice *)")
    assert (kept.wait(30).error_kind, is_alive(pids[1])) == ("transport", False)


def test_ctrl_c_detaches_and_says_how_to_come_back(host):
    command = [CO, "call", "--job", "stay", host.address, FOR_EVER]
    with subprocess.Popen(command, env=host.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as call:
        pid = int(call.stdout.readline())
        call.send_signal(signal.SIGINT)
        assert (call.wait(), is_alive(pid)) == (130, True)
        [kill] = [line.split()[1:] for line in call.stderr if "co job kill" in line]
    assert (host.co(*kill).returncode, is_alive(pid)) == (0, False)


def test_a_stream_resumes_across_cuts_with_no_byte_lost_or_repeated(host):
    with Proxy(host.port) as proxy:
        job = host.connect(url=proxy.url).start(
            "bash", command="sh -c 'for n in 1 2 3 4; do seq 20000; sleep 0.1; done'"
        )
        pieces = []
        for event in job.stream():
            pieces.append(getattr(event, "data", b""))
            proxy.cut()
        assert event.ok and proxy.connections > 1
    assert b"".join(pieces).decode() == "".join(f"{n}\n" for n in range(1, 20001)) * 4


def test_a_group_runs_a_named_job_once_on_each_host(host):
    host.co("remote", "add", "solo", host.address, "--group", "all")
    for _ in range(2):
        done = host.co("call", "--json", "--job", "rollout", "@all", marking("rolled", "echo hi"))
        assert json.loads(done.out)["stdout"] == "hi\n"
    assert (host.project / "rolled").read_text() == "ran\n"


@pytest.mark.parametrize("options", [["--detach", "-i"], ["--job", ""], ["--job", "a\nb"], ["--job", "x" * 129]])
def test_what_cannot_be_a_job_is_a_usage_error(host, options):
    assert host.call("uname", options=options).returncode == 2


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_keeps_finished_jobs_and_never_repeats_one_that_it_cut(start_host, ending):
    host = start_host(yaml=ALLOW_SH + "limits: {drain_seconds: 0.1}\n")
    remote, commands = (
        host.connect(),
        {"done": marking("done", "echo kept"), "cut": marking("cut", "echo $$; sleep 600")},
    )
    assert remote.start("bash", command=commands["done"], job_name="done").wait().ok
    events = remote.start("bash", command=commands["cut"], job_name="cut").stream()
    pid = int(next(events).data)
    left = int(remote.start("bash", command="sh -c 'sleep 641 & echo $!'", job_name="left").wait().text)
    with feeding(host, "fed", "sh -c 'trap \"\" TERM; echo; sleep 0.05; echo; cat; echo > committed'") as fed:
        assert fed.stdout.readline() + fed.stdout.readline() == b"\n\n"
        host.process.send_signal(ending)
        host.process.wait()
        host.start()
        assert (fed.wait(), (host.project / "committed").exists()) == (255, False)
    assert (is_alive(left), remote.job("left").kill().ok, is_alive(left)) == (True, True, False)
    assert "lost" in next(events).error
    again = {name: host.call(command, options=["--job", name]) for name, command in commands.items()}
    assert [(done.returncode, done.out) for done in again.values()] == [(0, "kept\n"), (255, f"{pid}\n")]
    assert [(job.state, job.exit_code) for job in remote.jobs()] == [("done", 0), ("lost", 255)] * 2
    assert [(host.project / name).read_text() for name in commands] == ["ran\n"] * 2
    host.write_yaml(ALLOW_SH + "limits: {job_keep_seconds: 0.01}\n")
    time.sleep(0.02)
    assert remote.start("bash", command="uname", job_name="cut").wait().ok


def test_retried_jobs_run_once_through_faults_and_a_relays_restart(start_host, tmp_path):
    assert run_storm(start_host, tmp_path / "elsewhere", jobs=16, clients=4, seconds_between_kills=60)["streams"] >= 16
