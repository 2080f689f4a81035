"""What the dispatcher makes of a kind that fails."""

import asyncio
import errno

from connectonion.config.load import init_project
from connectonion.core.calls import Call, Caller
from connectonion.core.output import HeldOutput
from connectonion.dispatch.execute import Dispatcher
from connectonion.dispatch.kinds import Kind, PlainPermit
from connectonion.gate.confinement import Support
from connectonion.gate.live import Gate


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
