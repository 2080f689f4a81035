"""`co status` and `co browser` for a remote caller. They run in the host, which alone knows who is calling."""

from collections.abc import Callable, Mapping, Sequence

from connectonion.agent import Agent
from connectonion.config.settings import Settings
from connectonion.errors import USAGE
from connectonion.gate.permit import LinePermit
from connectonion.runner.builtins import Printed, ReadStdin, complaint
from connectonion.status import render_status
from connectonion.usage import VERSION, overview


class OwnCli:
    def __init__(
        self, status: Callable[[], Mapping[str, object]], settings: Callable[[], Settings], agent: Agent
    ) -> None:
        self._status, self._settings, self._agent = status, settings, agent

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

        def authorize(argv: Sequence[str]) -> str | None:
            refusal = permit.check_own(argv)
            return refusal.message if refusal else None

        reply = await run_remote(
            words,
            caller=permit.call.caller.address,
            sites=self._settings().browser_sites,
            cwd=cwd,
            read_stdin=read_stdin,
            authorize=authorize,
            is_owner=permit.call.caller.role == "owner",
            do_task=configured_runner(self._agent, self._settings()),
        )
        return Printed(reply.code, reply.stdout, reply.stderr, reply.image)
