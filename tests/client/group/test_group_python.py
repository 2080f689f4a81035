import asyncio
import gc
import os
import threading

import pytest

from connectonion import connect_group
from support.hosts import wait_for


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
