"""A line's output pipe, at the moments that a real command meets only by chance."""

import asyncio
import os

import pytest

from connectonion.core.errors import CallError
from connectonion.core.output import too_much_output
from connectonion.protocol.frames import STDOUT
from connectonion.runner.pipes import OutputPipe


def test_a_refused_chunk_fails_the_line_even_if_the_command_ends_at_that_moment():
    """Otherwise the call would succeed with its last chunk missing."""

    class FullOutput:
        ready = True

        async def wait_ready(self):
            pass

        def write(self, stream, data):
            asyncio.get_running_loop().call_soon(self.pumping.cancel)  # as the line does when its last command ends
            raise too_much_output(1)

    async def run():
        pipe = OutputPipe(output := FullOutput(), STDOUT)
        with open(pipe.source, "rb"), open(pipe.fd, "wb"):
            os.write(pipe.fd, b"last words")
            async with asyncio.TaskGroup() as tasks:
                output.pumping = tasks.create_task(pipe.pump())

    with pytest.RaisesGroup(CallError):
        asyncio.run(run())
