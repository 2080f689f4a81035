"""Tools that yield, through a real host: output arrives as it is made, in flat memory, and stops with its caller."""

import asyncio
import base64
import os
import re
from pathlib import Path

import pytest

from support.hosts import Host, wait_for

pytestmark = pytest.mark.xdist_group("streaming")

SCRIPT = """
import asyncio, os, time
from connectonion import Agent, host

def rows():
    yield "first"
    yield {"n": 2}
    yield "third\\n"
    yield b"\\xff"
    raise ValueError("planned failure")

async def async_rows():
    for row in rows():
        yield row

async def returned_rows():
    return rows()

def wrapped_rows():
    return returned_rows()

def ticks():
    try:
        while True:
            yield "tick"
    finally:
        open("ticks.closed", "w").close()

async def async_ticks():
    try:
        while True:
            yield "tick"
    finally:
        open("async_ticks.closed", "w").close()

tools = [rows, async_rows, returned_rows, wrapped_rows, ticks, async_ticks]
host(Agent("box", tools=tools), port=PORT, bind="127.0.0.1")
"""
YAML = """
write: [out]
limits: {running_calls: 24}
permissions:
  {rows: true, async_rows: true, returned_rows: true, wrapped_rows: true, ticks: true, async_ticks: true, write: true}
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    with Host(project, tmp_path_factory.mktemp("home"), yaml=YAML, script=SCRIPT, env={"PYTHONSAFEPATH": "1"}) as host:
        yield host


def peak_megabytes(host):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{host.process.pid}/status").read_text())[1]) / 1024


@pytest.mark.parametrize("tool", ["rows", "async_rows", "returned_rows", "wrapped_rows"])
def test_items_are_lines_and_a_late_failure_keeps_them(host, tool):
    result = host.connect().call(tool)
    assert (result.stdout, result.error) == (b'first\n{"n": 2}\nthird\n\xff', "ValueError: planned failure")


@pytest.mark.parametrize("tool", ["ticks", "async_ticks"])
def test_an_endless_tool_streams_and_is_closed_when_its_caller_goes(host, tool):
    with host.connect() as remote:
        assert next(iter(remote.stream(tool))).data.startswith(b"tick\n")
    wait_for((host.project / f"{tool}.closed").exists, "the generator to be closed")


def test_large_reads_side_by_side_take_little_memory(host):
    (host.project / "large").write_bytes(b"0123456789abcde\n" * (1 << 20))
    remote, before = host.connect(), peak_megabytes(host)

    async def read_all():
        return await asyncio.gather(*(remote.call_async("read", path="large") for _ in range(12)))

    assert [len(result.stdout) for result in asyncio.run(read_all())] == [16 << 20] * 12
    assert peak_megabytes(host) - before < 50


def test_searches_that_time_out_stop(host):
    (host.project / "slow").mkdir()
    (host.project / "slow/0").write_text(("a" * 100 + "!\n") * 100_000)
    for number in range(1, 2000):
        os.link(host.project / "slow/0", host.project / f"slow/{number}")
    (host.project / "endless").write_text("\n" * 300_000)
    with open(host.project / "endless", "ab") as file:
        file.truncate(1 << 40)
    remote = host.connect()
    regex = remote.call("grep", pattern="(a+)+$", path="slow", timeout=0.5)
    skipping = remote.call("read", path="endless", offset=10**9, timeout=0.3)
    assert (regex.error_kind, skipping.error_kind) == ("timeout", "timeout")
    assert "still" not in regex.error + skipping.error and not host.commands()


IMAGES = {
    "png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(400_000),
    "jpeg": b"\xff\xd8\xff\xe0\0\x10JFIF",
    "gif": b"GIF89a\x01\0\x01\0\0\0\0;",
    "webp": b"RIFF\x1a\0\0\0WEBPVP8L",
}


def test_an_image_is_read_as_one_and_text_never_is(host):
    remote = host.connect()
    for kind, data in IMAGES.items():
        (host.project / "picture").write_bytes(data)
        *chunks, _ = remote.stream("read", path="picture")
        assert b"".join(chunk.data for chunk in chunks) == f"data:image/{kind};base64,".encode() + base64.b64encode(
            data
        )
        assert all(chunk.image for chunk in chunks)
    for text in (b"data:image/png;base64,AAAA", b"GIF89a is a format"):
        (host.project / "text.png").write_bytes(text)
        chunk, _ = remote.stream("read", path="text.png")
        assert (chunk.data, chunk.image) == (text, False)


def test_a_search_says_on_stderr_what_it_skipped(host):
    (host.project / "app").mkdir()
    for name in (".env", "main.py"):
        (host.project / "app" / name).write_text("TOKEN\n")
    result = host.connect().call("grep", pattern="TOKEN", path="app")
    assert (result.ok, result.text, result.stderr) == (True, "app/main.py:1:TOKEN\n", b"skipped 1 secret: app/.env\n")


def test_a_write_outside_the_scope_is_blocked(host):
    remote = host.connect()
    assert remote.call("write", path="out/note", content="hi").ok and remote.call("read", path="out/note").text == "hi"
    assert remote.call("write", path="note", content="hi").error_kind == "blocked"
