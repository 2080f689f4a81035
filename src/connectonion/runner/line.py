"""Walk a permitted line: its chains, pipelines and redirects. Whatever it starts, it ends, on every way out."""

import asyncio
import errno
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from connectonion.config.settings import Settings
from connectonion.core.calls import Call
from connectonion.core.errors import BLOCKED, CLOSED_PIPE, NOT_FOUND, CallError
from connectonion.core.output import Input, Output
from connectonion.gate.permit import Launch, LinePermit, Refusal
from connectonion.gate.secrets import SecretError
from connectonion.protocol.frames import CHUNK_BYTES, IMAGE, STDERR, STDOUT
from connectonion.runner import pipes
from connectonion.runner.builtins import CommandResult, OwnCli, complaint, pwd
from connectonion.runner.spawners import Processes, Spawners
from connectonion.shell.builtins import change_dir, echo
from connectonion.shell.tree import Command

_QUICK_SECONDS = 0.003  # a command that ends sooner has its pipes read once, and its output travels with its result

RunCheck = Callable[[Call, Callable[[], Launch | Refusal]], Awaitable[Launch | Refusal]]


class LineRun:
    """One run of a permitted line."""

    def __init__(
        self,
        permit: LinePermit,
        settings: Settings,
        spawners: Spawners,
        own_cli: OwnCli,
        run_check: RunCheck,
        output: Output,
    ) -> None:
        self._run_check = run_check
        self._permit, self._settings, self._own_cli, self._output = permit, settings, own_cli, output
        self._processes = Processes(spawners, permit.secrets, settings.sandbox)
        self._cwd = permit.cwd
        self._loop, self._tasks = asyncio.get_running_loop(), asyncio.TaskGroup()
        self._watch_timer: asyncio.TimerHandle | None = None
        self._background: list[asyncio.Task[None]] = []  # they move bytes for as long as commands run
        self._fds: set[int] = set()
        self._pipes: dict[int, pipes.OutputPipe] = {}  # by the descriptor that commands write to
        self._stderr: pipes.OutputPipe | None = None
        self.refusal: str | None = None  # why `co browser` refused, if that was in the last step to run

    @property
    def stderr_tail(self) -> bytes:
        return self._stderr.tail if self._stderr else b""

    async def run(self, stdin: Input | None) -> int:
        """The line's exit code. Raises CallError, or OSError if the host is out of descriptors."""
        try:
            stdout = self._output_pipe(STDOUT)
            self._stderr = self._output_pipe(STDERR)
            async with self._tasks:
                code = await self._run_steps([self._input(stdin), stdout.fd, self._stderr.fd])
                for task in self._background:
                    task.cancel()
                if self._watch_timer:
                    self._watch_timer.cancel()
            self._drain()
            return code
        except BaseException as error:
            await self._abort()
            raise error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error from None
        finally:
            self._processes.release()
            for pipe in self._pipes.values():
                pipe.close()
            self._close([*self._fds])

    async def _run_steps(self, fds: list[int]) -> int:
        code = 0
        for step in self._permit.line.steps:
            if step.condition == ";" or (step.condition == "&&") == (code == 0):
                self.refusal = None
                launches = [await self._launch(command) for command in step.pipeline]
                if len(launches) == 1:
                    code = await self._run_command(launches[0], list(fds), [], alone=True)
                else:
                    code = await self._run_pipeline(launches, fds)
        return code

    async def _launch(self, command: Command) -> Launch:
        launch = await self._run_check(self._permit.call, partial(self._permit.launch, command, self._cwd))
        if isinstance(launch, Refusal):
            raise CallError(launch.kind, launch.message)
        return launch

    async def _run_pipeline(self, launches: list[Launch], fds: list[int]) -> int:
        joints = [self._pipe() for _ in launches[1:]]
        sources = [fds[0], *(source for source, _ in joints)]
        sinks = [*(sink for _, sink in joints), fds[1]]
        tasks = [
            self._tasks.create_task(self._run_command(launch, [*ends, fds[2]], [fd for fd in ends if fd not in fds]))
            for launch, *ends in zip(launches, sources, sinks, strict=True)
        ]
        await asyncio.wait(tasks)
        return tasks[-1].result()

    async def _run_command(self, launch: Launch, fds: list[int], owned: list[int], *, alone: bool = False) -> int:
        """`owned` are this command's own descriptors: its neighbours see the end of a pipe only once they close."""
        printed = self._redirect(launch, fds, owned)
        if printed is None and launch.kind == "program" and launch.program:
            exited = self._processes.start(launch, self._cwd, fds)
            self._watch_timer = self._watch_timer or self._loop.call_later(_QUICK_SECONDS, self._watch)
            self._close([fd for fd in owned if fd != fds[2]])  # its stderr may yet have to say why it did not start
            try:
                printed = CommandResult(await exited)
            except OSError as error:
                printed = complaint(
                    NOT_FOUND if error.errno == errno.ENOENT else BLOCKED, launch.argv[0], error.strerror
                )
            owned = [fd for fd in owned if fd == fds[2]]
        printed = printed or await self._run_builtin(launch, fds[0], alone=alone)
        try:
            await self._print(fds[1], printed.stdout, image=printed.image)
            await self._print(fds[2], printed.stderr)
        except BrokenPipeError:
            return CLOSED_PIPE
        finally:
            self._close(owned)
        return printed.code

    def _redirect(self, launch: Launch, fds: list[int], owned: list[int]) -> CommandResult | None:
        for redirect in launch.redirects:
            target = redirect.target
            if isinstance(target, int):
                fds[redirect.fd] = fds[target]
                continue
            try:
                fd = os.open(os.devnull, os.O_RDWR) if target is None else self._permit.secrets.open(target, self._cwd)
            except SecretError as error:
                return complaint(1, target or os.devnull, error)
            except OSError as error:
                return complaint(1, target or os.devnull, error.strerror)
            self._fds.add(fd)
            owned.append(fd)
            fds[redirect.fd] = fd
        return None

    async def _run_builtin(self, launch: Launch, stdin: int, *, alone: bool) -> CommandResult:
        if not launch.argv:
            return CommandResult()
        name, *args = launch.argv
        match launch.kind:
            case "echo":
                return CommandResult(stdout=echo(args))
            case "pwd":
                return pwd(args, self._cwd)
            case "cd":
                return self._cd(args, alone=alone)
            case "co":
                limit = self._settings.limits.request_bytes
                printed = await self._own_cli(args, self._permit, self._cwd, lambda: pipes.read_all(stdin, limit))
                self.refusal = printed.refusal or self.refusal
                return printed
        return complaint(NOT_FOUND, name, "command not found")

    def _cd(self, args: Sequence[str], *, alone: bool) -> CommandResult:
        try:
            cwd = change_dir(args, self._cwd, self._permit.secrets.home)
        except OSError as error:
            return complaint(1, "cd" if error.filename is None else f"cd: {error.filename}", error.strerror)
        if alone:  # in a pipeline, bash's `cd` moves only its own subshell
            self._cwd = cwd
        return CommandResult()

    async def _print(self, fd: int, data: bytes, *, image: bool = False) -> None:
        pipe = self._pipes.get(fd)
        if data and pipe is None:
            await pipes.write_all(fd, data)
        elif data and pipe:
            pipe.drain()  # what earlier commands wrote comes first
            for start in range(0, len(data), CHUNK_BYTES):
                await self._output.wait_ready()
                pipe.forward(data[start : start + CHUNK_BYTES], IMAGE if image and pipe is not self._stderr else None)

    def _output_pipe(self, stream: int) -> pipes.OutputPipe:
        pipe = pipes.OutputPipe(self._output, stream)
        self._pipes[pipe.fd] = pipe
        return pipe

    def _input(self, stdin: Input | None) -> int:
        if stdin is None:
            self._fds.add(source := os.open(os.devnull, os.O_RDONLY))
            return source
        source, sink = self._pipe()

        async def feed() -> None:
            await pipes.feed(stdin, sink)
            self._close([sink])

        self._background.append(self._tasks.create_task(feed()))
        return source

    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        self._fds.update(ends)
        return ends

    def _close(self, fds: Sequence[int]) -> None:
        for fd in fds:
            if fd in self._fds:
                self._fds.remove(fd)
                os.close(fd)

    def _watch(self) -> None:
        with suppress(RuntimeError):  # the line is already being ended
            self._background += [self._tasks.create_task(pipe.pump()) for pipe in self._pipes.values()]

    def _drain(self) -> None:
        for pipe in self._pipes.values():
            pipe.drain()

    async def _abort(self) -> None:
        if self._watch_timer:
            self._watch_timer.cancel()
        await self._processes.end([os.fstat(fd).st_ino for fd in self._pipes])
        with suppress(CallError):
            self._drain()
