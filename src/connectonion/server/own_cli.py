"""`co status` and `co browser` for a remote caller. They run in the host, which alone knows who is calling."""

from collections.abc import Callable, Mapping, Sequence

from connectonion.agent import Agent
from connectonion.errors import USAGE
from connectonion.gate.permit import LinePermit
from connectonion.runner.builtins import Printed, ReadStdin, complaint
from connectonion.server.state import HostState
from connectonion.status import render_status
from connectonion.usage import VERSION, overview


class OwnCli:
    def __init__(self, status: Callable[[], Mapping[str, object]], host: Callable[[], HostState], agent: Agent) -> None:
        self._status, self._host, self._agent = status, host, agent

    async def __call__(self, args: Sequence[str], permit: LinePermit, cwd: str, read_stdin: ReadStdin) -> Printed:
        match args:
            case ["browser", *words]:
                return await self._browser(words, permit, cwd, read_stdin)
            case ["status"] | ["status", "--json"]:
                return Printed(stdout=render_status(self._status(), as_json=len(args) > 1).encode())
            case ["status", *_]:
                return complaint(USAGE, "usage", "co status [--json]")
            case ["--version" | "-V", *_]:
                return Printed(stdout=VERSION.encode())
        return Printed(stdout=overview().encode())

    async def _browser(self, words: Sequence[str], permit: LinePermit, cwd: str, read_stdin: ReadStdin) -> Printed:
        from connectonion.agent.browser_task import configured_runner
        from connectonion.browser.remote import run_remote
        from connectonion.server.task_steps import TaskSteps

        host = self._host()
        steps, do_task = TaskSteps(permit, host.dispatcher.audit), configured_runner(self._agent, host.settings)
        reply = await run_remote(
            words,
            caller=permit.call.caller.address,
            sites=host.settings.browser_sites,
            cwd=cwd,
            read_stdin=read_stdin,
            authorize=steps.authorize,
            is_owner=permit.call.caller.role == "owner",
            do_task=do_task and steps.logged(do_task),
        )
        return Printed(reply.code, reply.stdout, reply.stderr, reply.image)
