"""`co status` and `co browser` for a remote caller. They run in the host, which alone knows who is calling."""

from collections.abc import Callable, Mapping, Sequence

from connectonion.agent import Agent
from connectonion.core.about import VERSION, overview, render_status
from connectonion.core.errors import USAGE
from connectonion.gate.permit import LinePermit
from connectonion.runner.builtins import CommandResult, ReadStdin, complaint
from connectonion.server.state import HostState


class OwnCli:
    def __init__(self, status: Callable[[], Mapping[str, object]], host: Callable[[], HostState], agent: Agent) -> None:
        self._status, self._host, self._agent = status, host, agent

    async def __call__(self, args: Sequence[str], permit: LinePermit, cwd: str, read_stdin: ReadStdin) -> CommandResult:
        match args:
            case ["browser", *words]:
                return await self._browser(words, permit, cwd, read_stdin)
            case ["status"] | ["status", "--json"]:
                return CommandResult(stdout=render_status(self._status(), as_json=len(args) > 1).encode())
            case ["status", *_]:
                return complaint(USAGE, "usage", "co status [--json]")
            case ["--version" | "-V", *_]:
                return CommandResult(stdout=VERSION.encode())
        return CommandResult(stdout=overview().encode())

    async def _browser(
        self, words: Sequence[str], permit: LinePermit, cwd: str, read_stdin: ReadStdin
    ) -> CommandResult:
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
        return CommandResult(reply.code, reply.stdout, reply.stderr, reply.image, reply.refusal)
