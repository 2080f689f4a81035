import asyncio
import gc
import json
import os
import threading

import pytest

from connectonion import connect_group
from connectonion.core.result import Chunk
from connectonion.state import remotes
from support.hosts import co, is_alive, wait_for
from support.trees import contents


def call(remote, *args, **options):
    return remote.call(*args, **options)


def call_async(remote, *args, **options):
    return asyncio.run(remote.call_async(*args, **options))


either_way = pytest.mark.parametrize("run", [call, call_async])


def connection_threads():
    return {thread for thread in threading.enumerate() if thread.name == "co-connection"}


@either_way
def test_each_host_has_its_own_result_in_order_of_name(group, hosts, run):
    with connect_group(group("slow", "refusing", "dead", "a")) as remote:
        results = run(remote, "bash", command="sh -c 'cat name; sleep $(cat delay)'", timeout=1.5)
    assert [(name, result.error_kind, result.text) for name, result in results.items()] == [
        ("a", None, "a\n"),
        ("dead", "transport", ""),
        ("refusing", "blocked", ""),
        ("slow", "timeout", "slow\n"),
    ]
    assert remote.addresses["a"] == hosts["a"].address


@either_way
def test_arguments_stdin_and_parallel(group, run, tmp_path):
    group("a", "b")
    with connect_group("web", parallel=1) as remote:
        assert [result.text for result in run(remote, "add", a=1, tool_args={"b": 2}).values()] == ["3", "3"]
        assert [result.text for result in run(remote, "bash", command="cat", stdin="é").values()] == ["é", "é"]
        run(remote, "bash", command=f"sh -c 'echo start >> {tmp_path}/log; sleep 0.1; echo end >> {tmp_path}/log'")
        with pytest.raises(ValueError, match="bytes or text"), open(os.devnull) as file:
            run(remote, "bash", command="cat", stdin=file)
    assert (tmp_path / "log").read_text().split() == ["start", "end", "start", "end"]


def test_a_list_of_names_may_have_one_host_but_not_none(group):
    group("a", "b")
    with connect_group(["b"]) as remote:
        assert list(remote.call("bash", command="pwd")) == ["b"]
    with pytest.raises(ValueError, match="empty"):
        connect_group([])


def test_connections_stay_warm_until_the_group_is_dropped(group):
    before, remote = connection_threads(), connect_group(group("a", "b"))
    assert connection_threads() <= before
    remote.call("bash", command="pwd")
    opened = connection_threads() - before
    call_async(remote, "bash", command="pwd")
    assert len(opened) == 2
    assert connection_threads() - before == opened
    del remote
    gc.collect()
    wait_for(lambda: not opened & connection_threads(), "the connections to close")


def test_cancelling_the_task_ends_every_command(group, hosts):
    async def scenario(remote):
        with pytest.raises(RuntimeError, match="call_async"):
            remote.call("bash", command="pwd")
        task = asyncio.create_task(remote.call_async("bash", command="sh -c 'sleep 600'"))
        await asyncio.to_thread(wait_for, lambda: hosts["a"].commands() and hosts["b"].commands())
        task.cancel()
        await asyncio.to_thread(wait_for, lambda: not hosts["a"].commands() and not hosts["b"].commands())

    with connect_group(group("a", "b")) as remote:
        asyncio.run(scenario(remote))


def stream(remote, *args, **options):
    return list(remote.stream(*args, **options))


def stream_async(remote, *args, **options):
    async def gather():
        return [event async for event in remote.stream_async(*args, **options)]

    return asyncio.run(gather())


def twins(method):
    return pytest.mark.parametrize(
        "run",
        [
            lambda remote, *args, **options: getattr(remote, method)(*args, **options),
            lambda remote, *args, **options: asyncio.run(getattr(remote, f"{method}_async")(*args, **options)),
        ],
    )


@pytest.mark.parametrize("run", [stream, stream_async])
def test_a_stream_names_each_host_and_ends_with_its_result(group, run):
    with connect_group(group("a", "b", "dead"), parallel=1) as remote:
        events = run(remote, "bash", command="cat name")
    told = [(name, event.data if isinstance(event, Chunk) else event.ok) for name, event in events]
    assert told == [("a", b"a\n"), ("a", True), ("b", b"b\n"), ("b", True), ("dead", False)]


def test_leaving_a_stream_ends_the_commands(group, hosts):
    with connect_group(group("slow")) as remote:
        events = remote.stream("bash", command="sh -c 'echo $$; exec sleep 600'")
        pid = int(next(events)[1].data)
        events.close()
        wait_for(lambda: not is_alive(pid), "the command to end")


@twins("get")
def test_each_host_s_files_come_to_a_folder_of_its_own(group, run, tmp_path):
    (tmp_path / "got").mkdir()
    (tmp_path / "got/slow").write_text("in the way")
    with connect_group(group("a", "b", "dead", "slow"), parallel=2) as remote:
        results = run(remote, "name", tmp_path / "got")
    assert {name: result.ok for name, result in results.items()} == {"a": True, "b": True, "dead": False, "slow": False}
    assert contents(tmp_path / "got") == {"a/name": "a\n", "b/name": "b\n", "slow": "in the way"}


@twins("start")
def test_jobs_start_under_one_id_and_a_refusal_raises_nothing(group, run):
    with connect_group(group("a", "b", "dead", "refusing")) as remote:
        jobs = run(remote, "bash", command="sh -c 'cat name'")
        assert [job.state for job in jobs.values()] == ["running", "running", "refused", "refused"]
        assert [job.wait().text for job in jobs.values()] == ["a\n", "b\n", "", ""]
        [name] = {job.id for job in jobs.values()}
        again = run(remote, "bash", command="sh -c true", job_name=name)["a"]
        assert again.state == "refused" and name in again.wait().error


def test_all_is_every_remote_unless_the_user_made_that_group(group):
    group("a", "b")
    assert list(connect_group("@all").addresses) == list(connect_group("a,@all").addresses) == ["a", "b"]
    remotes.save(remotes.find("b")._replace(groups=("all",)))
    assert list(connect_group("all").addresses) == ["b"]


def test_job_list_shows_a_group_in_one_table(group):
    group("a", "b", "dead")
    with connect_group("a,b") as remote:
        assert all(job.wait().ok for job in remote.start("bash", command="sh -c true", job_name="listed").values())
    done = co("job", "list", "@all")
    assert [line.split()[:3] for line in done.out.splitlines()] == [
        ["HOST", "ID", "STATE"],
        ["a", "listed", "done"],
        ["b", "listed", "done"],
    ]
    assert done.returncode == 255 and done.err.startswith("dead: ")
    done = co("job", "list", "--json", "b,a")
    assert (done.returncode, [row["host"] for row in json.loads(done.out)]) == (0, ["b", "a"])
