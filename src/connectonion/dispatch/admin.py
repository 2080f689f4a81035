"""The kind of call behind `co --on`: one of `co`'s own verbs, run in the project for its owner or an admin.

The whitelist has no say here, in either direction. Only the caller's role does, and nobody can approve an exception.
"""

import asyncio
import os
import sys
import time
from asyncio.subprocess import PIPE
from contextlib import suppress

from connectonion.audit.room import Spare
from connectonion.core.about import ADMIN_VERBS, CHANGING_VERBS, render_status
from connectonion.core.calls import ADMIN_KIND, ADMIN_VARIABLE, FORCE_VARIABLE
from connectonion.core.errors import CallError, UserError
from connectonion.core.output import Output, write_paced
from connectonion.core.result import Outcome
from connectonion.dispatch.kinds import Execution, Kind, PlainPermit
from connectonion.gate.permit import Refusal
from connectonion.protocol.frames import STDERR, STDOUT, too_large
from connectonion.tools.threads import in_thread

_FORCED_STEP_SECONDS = 5
_GRACE_SECONDS = 1


class AdminKind(Kind[PlainPermit]):
    """Takes `argv`, which starts with the verb, and `force`.

    The verb runs as a process of its own, so it is the very code that runs at the host's shell, with the same output.
    Only `status`, which monitors ask for again and again, is answered from here, by that verb's own function.
    """

    needs_policy = False  # mending host.yaml is one of its jobs

    def __init__(self, project: str, spare: Spare) -> None:
        self._project, self._spare = project, spare
        self._forced_until = 0.0

    @property
    def is_forcing(self) -> bool:
        """Whether a verb runs with `--force`. It may revoke its own caller, who should still get the result."""
        return time.monotonic() < self._forced_until

    async def check(self, execution: Execution, *, approved: bool) -> PlainPermit | Refusal:
        call = execution.call
        if not call.caller.may_administer or call.via != "call":
            return Refusal(
                f"blocked: only the owner and admins may administer this host, and your role is {call.caller.role}. "
                f"Its owner can make you one with: co trust add {call.caller.address} --admin"
            )
        argv = call.args.get("argv")
        is_words = isinstance(argv, list) and all(isinstance(word, str) and "\0" not in word for word in argv)
        if call.tool != ADMIN_KIND or not is_words or not argv or argv[0] not in ADMIN_VERBS:
            return Refusal(f"blocked: `co --on` runs only these verbs: {', '.join(ADMIN_VERBS)}")
        return PlainPermit(call.caller.role)

    async def run(self, permit: PlainPermit, execution: Execution) -> Outcome:
        call, stdin = execution.call, await _whole_stdin(execution)
        if call.args["argv"] in (["status"], ["status", "--json"]):
            with suppress(UserError, OSError):  # the verb itself then says why
                return await self._status(execution, as_json="--json" in call.args["argv"])
        if call.args["argv"][0] in CHANGING_VERBS:
            self._spare.use_if_full()
        is_forced = call.args.get("force") is True
        environment = {name: value for name, value in os.environ.items() if name not in ("CO_KEY", FORCE_VARIABLE)}
        environment[ADMIN_VARIABLE] = call.caller.address
        execution.started = time.monotonic()
        if is_forced:
            environment[FORCE_VARIABLE] = "1"
            self._forced_until = execution.started + _FORCED_STEP_SECONDS
        # -P keeps the project, which a caller may be able to write, out of the import path.
        argv = [sys.executable, "-P", "-X", "utf8", "-m", "connectonion", *call.args["argv"]]
        try:
            code = await _run(argv, self._project, environment, stdin, execution.output)
        finally:
            if is_forced:
                self._forced_until = 0
        return Outcome("failed", f"exit code {code}", code) if code else Outcome(exit_code=0)

    async def _status(self, execution: Execution, *, as_json: bool) -> Outcome:
        from connectonion.dispatch.status import project_status

        notes: list[str] = []
        execution.started = time.monotonic()
        status = await in_thread(lambda: project_status(self._project, lambda _: execution.policy, notes.append))
        shown = render_status(status, as_json=as_json)
        for stream, text in [*((STDERR, f"{note}\n") for note in notes), (STDOUT, shown)]:
            await write_paced(execution.output, stream, text.encode(errors="backslashreplace"))
        return Outcome(exit_code=0)


async def _whole_stdin(execution: Execution) -> bytes:
    """Read it before the verb starts, so that a slow caller holds no lock and half a file is never applied."""
    data, limit = bytearray(), execution.policy.settings.limits.request_bytes
    while execution.stdin and (piece := await execution.stdin.read()):
        data += piece
        if len(data) > limit:
            raise CallError("limit", too_large(len(data), limit))
    return bytes(data)


async def _run(argv: list[str], folder: str, environment: dict[str, str], stdin: bytes, output: Output) -> int:
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=folder, env=environment, start_new_session=True
    )
    assert process.stdin and process.stdout and process.stderr
    try:
        process.stdin.write(stdin)
        process.stdin.close()
        await asyncio.gather(_copy(process.stdout, STDOUT, output), _copy(process.stderr, STDERR, output))
        code = await process.wait()
    finally:
        if process.returncode is None:  # cancelled: give a change the time to be finished and logged
            try:
                await asyncio.wait([asyncio.create_task(process.wait())], timeout=_GRACE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
    return code if code >= 0 else 128 - code


async def _copy(pipe: asyncio.StreamReader, stream: int, output: Output) -> None:
    while data := await pipe.read(1 << 16):
        await write_paced(output, stream, data)
