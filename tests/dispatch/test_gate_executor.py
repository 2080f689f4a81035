"""A check whose work grows with the disk never runs on the event loop, however quick its line once was."""

import asyncio
import threading

import pytest

from connectonion.core.calls import Call
from connectonion.dispatch import gate_executor
from support.gates import ALICE, Project


@pytest.mark.parametrize(
    ("line", "on_the_loop"),
    [
        ("wc -c notes.txt; pwd", True),
        ("wc -c docs/*; pwd", False),
        ("grep -R a docs", False),
        ("diff -r docs src", False),
        ("sha256sum -c notes.txt", False),
        pytest.param("wc -c" + " notes.txt" * 200, False, id="many names"),
    ],
)
def test_where_a_check_ends(tmp_path, monkeypatch, line, on_the_loop):
    monkeypatch.setattr(gate_executor, "_QUICK_SECONDS", 60)
    project, checks, call = Project(tmp_path), gate_executor.GateExecutor(), Call("bash", {"command": line}, ALICE)

    assert project.allows("cat notes.txt")  # the first search for secrets is slow

    async def main():
        await checks.run(call, lambda: None)  # as the check of a line's last command is
        return await checks.run(call, lambda: (project.allows(line), threading.current_thread()))

    allowed, thread = asyncio.run(main())
    checks.close()
    assert allowed and (thread is threading.main_thread()) == on_the_loop
