"""A coder drives a REPL and full-screen programs, and looks at a picture, through the official MCP client."""

import asyncio
import base64
import subprocess
import time
from contextlib import asynccontextmanager

import pytest

from mcp import Client, StdioServerParameters
from support.hosts import CO, Host, co

pytestmark = pytest.mark.xdist_group("mcp-terminals")

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
MENU = """
import curses

def choose(screen):
    fruit, at = ["apple", "pear", "plum"], 0
    while True:
        for row, name in enumerate(fruit):
            screen.addstr(row + 1, 4, f"{'>' if row == at else ' '} {name}")
        if (key := screen.getch()) == 10:
            return fruit[at]
        at += key == curses.KEY_DOWN

print("chose", curses.wrapper(choose))
"""
ASKS_THE_TERMINAL = r"printf 'abc\033[6n'; read -rs -d R answer; echo; echo at ${answer#??}; stty size; exit 3"


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    """The HOME of a coder, who knows the host as `box`."""
    project, laptop = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("laptop")
    (project / "menu.py").write_text(MENU)
    (project / "screenshot.png").write_bytes(base64.b64decode(PIXEL))
    (project / ".gitignore").write_text("*.log\n")
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    with Host(project, tmp_path_factory.mktemp("home")) as host:
        invite = host.co("trust", "invite", "--name", "agent", "--role", "coder")
        assert co("join", invite.out.split()[-1], "--name", "box", "--new-key", home=laptop).returncode == 0
        yield laptop


class Model:
    def __init__(self, client):
        self.client = client

    async def use(self, tool, *, fails=False, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error == fails, result.content[0].text
        return result.content[0].text

    async def start(self, command):
        return (await self.use("bash", command=command, background=True, tty=True)).strip()

    async def until(self, words, job, keys=None):
        """All that the model is shown, from typing these keys until the words appear."""
        tool, arguments = ("job_input", {"text": keys}) if keys else ("job_output", {})
        seen, deadline = "", time.monotonic() + 60
        while words not in seen:
            assert time.monotonic() < deadline, seen
            seen += (await self.client.call_tool(tool, {"id": job, "wait": 5, **arguments})).content[0].text
            tool, arguments = "job_output", {}
        return seen


@asynccontextmanager
async def model_on(laptop):
    async with Client(StdioServerParameters(command=CO, args=["mcp", "box"], env={"HOME": str(laptop)})) as client:
        yield Model(client)


def test_a_repl_which_a_later_server_takes_up(laptop):
    async def scenario():
        async with model_on(laptop) as model:
            job = await model.start("python3 -i")
            await model.until(">>>", job)
            assert ">>> word = 'é' * 3; 6 * 7\n42\n" in await model.until("\n42\n", job, "word = 'é' * 3; 6 * 7\n")

            # Lines that scroll off the screen are shown once.
            seen = await model.until("\n2999\n>>>", job, "print(*range(1000, 3000), sep='\\n')\n")
            assert all(f"\n{number}\n" in seen for number in range(1000, 3000))
            again = await model.use("job_output", id=job, wait=0)
            assert "\n1000\n" not in again and again.endswith("the cursor is at row 40, column 5]")

            await model.until("asleep\n", job, "import time; print('asleep'); time.sleep(600)\n")
            await model.until("KeyboardInterrupt", job, "\x03")

        async with model_on(laptop) as model:
            assert f"{job}  running  " in await model.use("job_list")
            await model.until("KeyboardInterrupt", job)
            await model.until("\nÉÉÉ\n", job, "print(word.upper())\n")
            await model.until("[the job has ended, with success]", job, "\x04")
            assert "nothing was typed: the job has ended" in await model.use("job_input", id=job, text="1", fails=True)

    asyncio.run(scenario())


def test_full_screen_programs_and_a_screenshot(laptop):
    async def scenario():
        async with model_on(laptop) as model:
            job = await model.start("echo before; python3 menu.py")
            await model.until("plum", job)
            await model.until("> plum", job, "\x1b[B\x1b[B")
            screen = await model.use("job_output", id=job, wait=0)
            assert screen.startswith("\n      apple\n      pear\n    > plum\n[")
            await model.until("with success", job, "\n")
            assert await model.use("job_output", id=job) == "before\nchose plum\n[the job has ended, with success]"

            job = await model.start("seq 500 | less")
            assert "\n40\n" not in await model.until("\n39\n:", job)
            await model.until("500\n(END)", job, "G")
            await model.use("job_kill", id=job)
            await model.until("[exit code 143]", job)

            job = await model.start("seq 30000")
            assert "[earlier lines may be lost" in await model.until("\n30000\n", job)

            job = await model.start(ASKS_THE_TERMINAL)
            assert "abc\nat 1;4\n40 120\n" in await model.until("[exit code 3]", job)
            assert "no job named" in await model.use("job_input", id="nothing", text="y", fails=True)

            image = (await model.client.call_tool("read", {"path": "screenshot.png"})).content[-1]
            assert (image.type, image.mime_type, image.data) == ("image", "image/png", PIXEL)
            assert await model.use("read", path="menu.py", offset=0, limit=2) == "\nimport curses\n"
            await model.use("bash", command="echo curses > build.log")
            found, _, notes = (await model.use("grep", pattern="curses")).partition("[stderr]")
            assert "build.log" not in found and "ignored=true" in notes

    asyncio.run(scenario())


def test_a_program_cannot_have_the_emulator_open_the_callers_files():
    """The kitty graphics protocol can name a file, or shared memory, for the terminal to read."""
    import pyghostty

    with pyghostty.Terminal() as emulator:
        assert not emulator.get("kitty_image_medium_file", "bool")
        assert not emulator.get("kitty_image_medium_shared_mem", "bool")
        assert not emulator.get("kitty_image_medium_temp_file", "GhosttyString").len
