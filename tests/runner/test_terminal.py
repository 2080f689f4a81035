"""A line under a pseudo-terminal, outside the sandbox and inside it."""

import asyncio
import json

import pytest

from connectonion.core.calls import Call, Caller
from connectonion.core.output import HeldOutput
from connectonion.gate.check import check
from connectonion.gate.live import Gate
from connectonion.protocol.frames import STDOUT
from connectonion.runner.line import LineRun
from connectonion.runner.spawners import Spawners
from connectonion.runner.terminal import Terminal
from connectonion.view.probe import probe

SCRIPT = """trap 'stty size' WINCH; trap 'echo interrupted; exit 7' INT
echo "$TERM $(stty size) $(tty | cut -c1-9)"; stty -echo; echo password: > /dev/tty; read word < /dev/tty
echo "length ${#word}" >&2; while sleep 0.02; do :; done"""


class Session:
    """A caller at a terminal."""

    def __init__(self, gate, spawners, line):
        self.output, self.keys, self.terminal = HeldOutput(1 << 20), asyncio.Queue(), Terminal("vt100", 24, 80)
        self.read = self.keys.get
        permit = check(Call("bash", {"command": line}, Caller("0x1")), gate.policy())

        async def run_check(_, function):
            return function()

        run = LineRun(permit, gate.policy().settings, spawners, None, run_check, self.output, self.terminal)
        self.exit_code = asyncio.create_task(run.run(self))
        self.exit_code.add_done_callback(lambda _: run.close())

    async def shows(self, text):
        while text not in self.output.text(STDOUT):
            assert not self.exit_code.done(), (self.exit_code, self.output.text(STDOUT))
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("sandbox", [False, True])
def test_a_terminal(tmp_path, sandbox):
    (tmp_path / ".co").mkdir()
    entries = {f"Bash({name} *)": {"allowed": True, "sandbox": sandbox, "tty": True} for name in ("sh", "sleep")}
    (tmp_path / ".co/host.yaml").write_text(json.dumps({"permissions": entries}))
    (tmp_path / "script").write_text(SCRIPT)

    async def main(gate, spawners):
        await spawners.start(gate.policy())
        session = Session(gate, spawners, "echo first; sh script")
        await session.shows("first\r\nvt100 24 80 /dev/pts/\r\npassword:\r\n")
        session.keys.put_nowait(b"hidden\r")
        await session.shows("length 6\r\n")
        session.terminal.resize(50, 132)
        await session.shows("50 132")
        session.keys.put_nowait(b"\x03")
        assert await session.exit_code == 7
        assert session.output.text(STDOUT).endswith("interrupted\r\n") and "hidden" not in session.output.text(STDOUT)

        session = Session(gate, spawners, "sleep 100 | sh -c 'echo ready; exec cat'; echo after")
        await session.shows("ready")
        session.keys.put_nowait(b"\x03")
        assert await session.exit_code == 130 and "after" not in session.output.text(STDOUT)

        session = Session(gate, spawners, "sh -c 'wc -l'")
        for keys in (b"one\rtwo\r", b""):
            session.keys.put_nowait(keys)
        assert await session.exit_code == 0 and session.output.text(STDOUT).endswith("2\r\n")

    async def with_spawners():
        spawners = Spawners(str(tmp_path / ".co/tmp"), None, None, lambda caller: None)
        try:
            await asyncio.wait_for(main(Gate(str(tmp_path), lambda: probe("/")), spawners), 60)
        finally:
            spawners.close()

    asyncio.run(with_spawners())
