"""What the dispatcher makes of a kind that fails, and of a reader that is behind."""

import asyncio
import errno

from connectonion.config.load import init_project
from connectonion.core.calls import Call, Caller
from connectonion.core.output import HeldOutput
from connectonion.dispatch.execute import Dispatcher
from connectonion.dispatch.kinds import Kind, PlainPermit
from connectonion.gate.confinement import Support
from connectonion.gate.live import Gate
from connectonion.protocol.frames import STDERR, STDOUT


class StalledMount(Kind):
    async def check(self, execution, *, approved):
        return PlainPermit("any")

    async def run(self, permit, execution):
        raise OSError(errno.ETIMEDOUT, "Connection timed out")


def test_the_systems_timeout_is_not_taken_for_the_calls_deadline(tmp_path):
    async def execute():
        async with Dispatcher(str(tmp_path), Gate(str(tmp_path), Support), {}, None) as dispatcher:
            dispatcher.kinds["mount"] = StalledMount()
            return await dispatcher.execute(Call("read", {}, Caller("0x01"), kind="mount"), HeldOutput(100))

    init_project(str(tmp_path))
    outcome = asyncio.run(execute())
    assert (outcome.error_kind, "Connection timed out" in outcome.error) == ("failed", True)


class BusyConnection(HeldOutput):
    """A caller that is behind with another call's output."""

    ready = False

    async def wait_ready(self):
        await asyncio.Event().wait()


def test_a_quick_command_does_not_time_out_while_its_reader_is_behind(tmp_path):
    async def execute():
        async with Dispatcher(str(tmp_path), Gate(str(tmp_path), Support), {}, None) as dispatcher:
            for command, code, said in [("ls", 0, "here.txt"), ("ls absent", 2, "absent")] * 5:
                output, call = BusyConnection(1000), Call("bash", {"command": command}, Caller("0x01"))
                outcome = await dispatcher.execute(call, output, timeout=10)
                assert (outcome.exit_code, said in output.text(STDERR if code else STDOUT)) == (code, True), outcome

    init_project(str(tmp_path))
    (tmp_path / "here.txt").touch()
    asyncio.run(execute())
