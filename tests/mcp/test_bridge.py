"""The official MCP client, through `co mcp`, to a real host."""

import asyncio
import base64
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from browser.browsing import Browser, Site, first_pixel
from mcp import Client, StdioServerParameters, types
from support.hosts import CO, Host, co, is_alive, wait_for

pytestmark = pytest.mark.xdist_group("bridge")

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
SCRIPT = f'''
from connectonion import Agent, host

def snapshot(page: int, caption: str = "") -> str:
    """Photograph a page."""
    return caption + "data:image/png;base64,{PIXEL}"

def wipe() -> str:
    return "wiped"

host(Agent("box", tools=[snapshot, wipe]), port=PORT, bind="127.0.0.1")
'''
YAML = 'defaults: false\npermissions:\n  "Bash(sh *)": true\n  "Bash(echo *)": true\n  snapshot: true\n'
SHELL_TOOLS = {"bash", "job_output", "job_input", "job_kill", "job_list"}
TOOLS = {*SHELL_TOOLS, "snapshot"}
SAVED_LISTING = Path(__file__).parents[1] / "promises/stored/0.2/user/mcp-listing.json"

# `auto` agrees on the newest protocol, and `legacy` on the one with an initialize handshake.
both_protocols = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture(scope="module")
def running_host(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("home"), yaml=YAML, script=SCRIPT) as host:
        yield host


@pytest.fixture
def host(running_host):
    running_host.write_yaml(YAML)
    return running_host


def client_of(host, *options, **client_options):
    words = ["mcp", "--url", host.url, *options, host.address]
    return Client(StdioServerParameters(command=CO, args=words, env={"HOME": str(host.home)}), **client_options)


@asynccontextmanager
async def watching_client(host, mode):
    """A client, and a function that waits until it is told that the tools have changed."""
    changes = asyncio.Queue()

    async def notice(message):
        if isinstance(message, types.ToolListChangedNotification):
            changes.put_nowait(message)

    async with client_of(host, mode=mode, message_handler=notice) as client:
        assert client.server_capabilities.tools.list_changed
        if mode == "legacy":
            yield client, lambda: asyncio.wait_for(changes.get(), 30)
        else:
            async with client.listen(tools_list_changed=True) as events:
                yield client, lambda: asyncio.wait_for(anext(aiter(events)), 30)


async def tools_of(client):
    return {tool.name: tool for tool in (await client.list_tools()).tools}


async def use(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    [block] = result.content
    return result.is_error, block.text


async def bash(client, command, **arguments):
    return await use(client, "bash", command=command, **arguments)


@both_protocols
def test_list_run_refusal_image_progress_and_cancel(host, mode):
    async def scenario():
        async with client_of(host, mode=mode) as client:
            tools = await tools_of(client)
            listed = json.loads(host.co("tools", "--json", host.address).out)["tools"]
            assert tools["snapshot"].input_schema == listed[-1]["parameters"]
            assert set(tools) == TOOLS
            assert tools["snapshot"].description == "Photograph a page."
            assert tools["bash"].description.endswith("Patterns: sh *, echo *")

            assert await bash(client, "echo hello") == (False, "hello\n")
            is_error, text = await bash(client, "rm notes.txt")
            assert is_error
            assert text.startswith("blocked: command not in the permission whitelist.")
            assert "co allow" in text

            words, image = (await client.call_tool("snapshot", {"page": 1, "caption": "Home: "})).content
            assert (words.text, image.type, image.mime_type, image.data) == (
                "Home: [image 1]",
                "image",
                "image/png",
                PIXEL,
            )

            lines = asyncio.Queue()

            async def progress(_seconds, _total, message):
                lines.put_nowait(message)

            long = {"command": "sh -c 'echo $$; exec sleep 600'"}
            call = asyncio.create_task(client.call_tool("bash", long, progress_callback=progress))
            while not (pid := await asyncio.wait_for(lines.get(), 30)):
                pass
            assert await bash(client, "echo meanwhile") == (False, "meanwhile\n")
            assert is_alive(pid)
            call.cancel()
            await asyncio.to_thread(wait_for, lambda: not is_alive(pid), "the command to end")
            assert await bash(client, "echo after") == (False, "after\n")

    asyncio.run(scenario())


def test_what_the_model_is_told_of_failures_and_long_output(host):
    async def scenario():
        async with client_of(host, "--timeout", "2") as client:
            failing = "sh -c 'printf out; echo err >&2; exit 3'"
            assert await bash(client, failing) == (True, "out\n[stderr]\nerr\n[exit code 3]")
            assert await bash(client, "echo warning >&2") == (False, "[stderr]\nwarning\n")
            assert await bash(client, "sh -c true") == (False, "[no output]")
            url = f"data:image/png;base64,{PIXEL}"
            assert await bash(client, f"echo '{url}'") == (False, f"{url}\n")
            slow = "sh -c 'echo so far; exec sleep 600'"
            assert await bash(client, slow) == (True, "so far\nexec timed out after 2s")

            is_error, text = await bash(client, "sh -c 'seq 1000000'")
            assert (is_error, text[:4], text[-8:]) == (False, "1\n2\n", "1000000\n")
            assert len(text) < 33_000
            assert "of 6,888,896 bytes are left out" in text

            for name, arguments, complaint in [
                ("wipe", {}, "blocked"),
                ("snapshot", {}, "page"),
                ("nil", {}, "no tool"),
            ]:
                result = await client.call_tool(name, arguments)
                assert result.is_error
                assert complaint in result.content[0].text

    asyncio.run(scenario())


@both_protocols
def test_the_list_follows_the_whitelist(host, mode):
    async def scenario():
        async with watching_client(host, mode) as (client, changed):
            assert set(await tools_of(client)) == TOOLS
            host.write_yaml("defaults: false\npermissions:\n  wipe: true\n")
            await changed()
            assert set(await tools_of(client)) == {"wipe"}

    asyncio.run(scenario())


@pytest.mark.parametrize("is_known", [False, True])
def test_tools_are_listed_while_the_host_is_down(host, is_known):
    """With the last listing that was saved, or else the built-in tools."""
    shutil.rmtree(host.home / ".co/mcp", ignore_errors=True)
    if is_known:
        (host.home / ".co/mcp").mkdir()
        shutil.copy(SAVED_LISTING, host.home / f".co/mcp/{host.address}-{host.keys['address']}.json")

    async def scenario():
        async with watching_client(host, "legacy") as (client, changed):
            names = set(await tools_of(client))
            assert names == {*SHELL_TOOLS, "deploy"} if is_known else {"bash", "read", "edit"} < names
            is_error, text = await bash(client, "echo hello")
            assert is_error
            assert "cannot reach" in text
            await asyncio.to_thread(host.start)
            await changed()
            assert set(await tools_of(client)) == TOOLS
            assert await bash(client, "echo hello") == (False, "hello\n")
        [saved] = (host.home / ".co/mcp").iterdir()
        assert json.loads(saved.read_text())["listing"]["tools"][-1]["name"] == "snapshot"

    host.stop()
    try:
        asyncio.run(scenario())
    finally:
        if host.process.poll() is not None:
            host.start()


def test_a_host_that_hangs_does_not_hold_up_the_first_list(host):
    shutil.rmtree(host.home / ".co/mcp", ignore_errors=True)
    (host.home / ".co/mcp").mkdir()
    shutil.copy(SAVED_LISTING, host.home / f".co/mcp/{host.address}-{host.keys['address']}.json")

    async def scenario():
        async with watching_client(host, "legacy") as (client, changed):
            assert "deploy" in await tools_of(client)
            host.process.send_signal(signal.SIGCONT)
            await changed()
            assert set(await tools_of(client)) == TOOLS

    host.process.send_signal(signal.SIGSTOP)
    try:
        asyncio.run(scenario())
    finally:
        host.process.send_signal(signal.SIGCONT)


def test_the_start_leaves_slow_imports_for_later():
    program = """
import sys
from connectonion.mcp.sdk import quick_imports
with quick_imports():
    import connectonion.mcp.bridge
print({"mcp.client", "mcp.server.mcpserver", "uvicorn", "connectonion.tools.builtin", "pyghostty"} & set(sys.modules))
from mcp import Client
from mcp.server import MCPServer
print(MCPServer("whole").name)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\nwhole\n"


def test_stdin_a_timeout_and_jobs(host):
    async def scenario():
        async with client_of(host) as client:
            assert await bash(client, "sh -c 'tr a-z A-Z'", stdin="é ab\n" * 3) == (False, "é AB\n" * 3)
            is_error, text = await bash(client, "sh -c 'sleep 600'", timeout=0.3)
            assert is_error and "after 0.3s" in text
            late = "exec timed out after 1s"
            note = "[`timeout` was taken as milliseconds: 1 s]"
            assert await bash(client, "sh -c 'sleep 600'", timeout=1000) == (True, f"{note}\n{late}")
            assert (await bash(client, "echo", background=True, timeout=120_000))[1].endswith("milliseconds: 120 s]")
            assert "[" not in (await bash(client, "echo", background=True, timeout=3600))[1]
            for wrong in ({"timeout": "soon"}, {"timeout": -1}, {"stdin": 1}, {"stdin": "a", "background": True}):
                is_error, text = await bash(client, "echo ran", **wrong)
                assert is_error and next(iter(wrong)) in text
            is_error, text = await bash(client, "echo ran", run_in_background=True)
            assert is_error and text.endswith("background, tty")
            is_error, text = await bash(client, "sh -c true", background=True, tty=True)
            assert is_error and text.startswith("blocked") and "--tty" in text
            assert (await bash(client, "rm x", background=True))[1].startswith("blocked")

            os.mkfifo(host.project / "go-on")
            job = (await bash(client, "sh -c 'echo one; cat go-on; exit 3'", background=True))[1].strip()
            assert await use(client, "job_output", id=job, wait=1.5) == (False, "one\n[the job is still running]")
            assert await use(client, "job_output", id=job) == (False, "[the job is still running]")
            (host.project / "go-on").write_text("two\n")
            ended = (True, "two\n[the job has ended]\n[exit code 3]")
            assert await use(client, "job_output", id=job, wait=30) == ended

            job = (await bash(client, "sh -c 'exec sleep 600'", background=True))[1].strip()
            *_, failed, running = (await use(client, "job_list"))[1].splitlines()
            assert "  exit code 3  " in failed and running.startswith(f"{job}  running  ")
            is_error, text = await use(client, "job_input", id=job, text="y\n")
            assert is_error and "tty=true" in text
            assert not (await use(client, "job_kill", id=job))[0]
            assert "has ended" in (await use(client, "job_output", id=job, wait=30))[1] and not host.commands()
            assert (await use(client, "job_output", id="no-such-job"))[0] and (await use(client, "job_kill"))[0]

    asyncio.run(scenario())


def test_no_character_is_split_between_two_reads_of_a_job_or_where_output_is_shortened(host):
    os.mkfifo(host.project / "rest")
    (host.project / "halves.sh").write_text(
        r"printf 'caf\303'; printf 'x\360\237\230' >&2; cat rest; printf '\251'; printf '\200 \303' >&2"
    )
    (host.project / "long").write_text("€" * 20_000)

    async def scenario():
        async with client_of(host) as client:
            job = (await bash(client, "sh halves.sh", background=True))[1].strip()
            with await asyncio.to_thread(open, host.project / "rest", "w"):
                first = await use(client, "job_output", id=job, wait=0.5)
                assert first == (False, "caf\n[stderr]\nx\n[the job is still running]")
                assert await use(client, "job_output", id=job) == (False, "[the job is still running]")
            last = await use(client, "job_output", id=job, wait=30)
            assert last == (False, "é\n[stderr]\n😀 \ufffd\n[the job has ended, with success]")
            start, note, end = (await bash(client, "sh -c 'cat long'"))[1].split("\n")
            assert start == end == "€" * 5333 and "28,002 of 60,000 bytes" in note

    asyncio.run(scenario())


def test_descriptions_and_annotations(host):
    def hints(tool):
        return tool.annotations.read_only_hint, tool.annotations.open_world_hint

    async def scenario():
        async with client_of(host) as client:
            host.write_yaml("permissions: {snapshot: true}\n")
            tools = await tools_of(client)
            assert "ask_user" not in tools and "write" not in tools
            assert [hints(tools[name]) for name in ("read", "bash", "snapshot")] == [
                (True, False),
                *[(False, True)] * 2,
            ]
            for words in (str(host.project), os.uname().sysname, "role is owner", "write nothing", "git log *", "rg *"):
                assert words in tools["bash"].description
            assert tools["bash"].meta == {"anthropic/alwaysLoad": True} and hints(tools["job_input"]) == (False, True)
            assert "goes on" not in tools["bash"].description

            host.write_yaml('defaults: false\npermissions: ["Bash(cat *)"]\n')
            assert hints((await tools_of(client))["bash"]) == (True, False)

            patterns = [f"prögram{number} *" for number in range(300)]
            host.write_yaml(f"permissions: {json.dumps([f'Bash({pattern})' for pattern in patterns])}\n")
            long = (await tools_of(client))["bash"]
            told = long.description + long.input_schema["properties"]["command"]["description"]
            assert len(long.description.encode()) <= 2000 and all(pattern[:-2] in told for pattern in patterns)

    asyncio.run(scenario())


def test_a_browser_screenshot_is_an_image(start_host, private_home, monkeypatch):
    async def screenshot(url):
        async with client_of(start_host()) as client:
            assert not (await bash(client, f"co browser go_to {url}"))[0]
            return await client.call_tool("bash", {"command": "co browser take_screenshot"})

    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with Site() as site, Browser(private_home):
        image = asyncio.run(screenshot(site.page("<body style='background:#f00'>"))).content[-1]
    assert (image.type, image.mime_type) == ("image", "image/png")
    assert first_pixel(base64.b64decode(image.data)) == (255, 0, 0)


def test_with_ask_an_unlisted_command_waits_for_the_owner(host):
    async def scenario():
        async with client_of(host, "--ask") as client:
            assert "owner approves" in (await tools_of(client))["bash"].description
            call = asyncio.create_task(bash(client, "uname"))
            [request] = await asyncio.to_thread(wait_for, lambda: json.loads(host.co("approvals", "--json").out))
            host.co("approve", request["id"])
            return await call

    host.write_yaml("defaults: false\n")
    is_error, text = asyncio.run(scenario())
    assert (is_error, text.splitlines()[0]) == (False, os.uname().sysname)


def test_stdout_is_only_protocol_and_closing_stdin_ends_the_calls(host):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    long = {"name": "bash", "arguments": {"command": "sh -c 'echo $$; exec sleep 600'"}, "_meta": {"progressToken": 1}}
    command, environment = [CO, "mcp", host.address], {**os.environ, "HOME": str(host.home)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)

        send(id=1, method="initialize", params=hello)
        assert json.loads(process.stdout.readline())["result"]["serverInfo"]["name"] == "connectonion-exec"
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params=long)
        pid = wait_for(lambda: json.loads(process.stdout.readline())["params"].get("message"))
        rest, errors = process.communicate(timeout=30)
    assert (process.returncode, errors) == (0, "")
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in rest.splitlines())
    wait_for(lambda: not is_alive(pid), "the command to end")


def test_an_unknown_name_is_a_usage_error():
    done = co("mcp", "nobody")
    assert (done.returncode, done.out) == (2, "")
    assert "co remote list" in done.err
