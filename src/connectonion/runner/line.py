"""Run a permitted line: its chains, pipelines and redirects. If it fails or is cancelled, its processes end."""

import asyncio
import errno
import os
import re
import stat
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from connectonion.access.inside import InsideView
from connectonion.access.secrets import SecretError
from connectonion.config.settings import Settings
from connectonion.core.calls import Call
from connectonion.core.command import CommandResult, error_result
from connectonion.core.errors import BLOCKED, CLOSED_PIPE, INTERRUPTED, NOT_FOUND, CallError
from connectonion.core.output import Input, Output
from connectonion.gate.permit import Launch, LinePermit, Refusal
from connectonion.helper import masked
from connectonion.helper.channel import HelperChannel
from connectonion.protocol.frames import IMAGE, STDERR, STDOUT
from connectonion.runner import pipes
from connectonion.runner.landlock import ReadablePaths
from connectonion.runner.processes import CutShort, Leftovers, Processes
from connectonion.runner.spawners import Spawners
from connectonion.runner.terminal import Terminal
from connectonion.shell.builtins import change_dir, echo, pwd
from connectonion.shell.tree import Command

_QUICK_SECONDS = 0.01  # after this a chain starts streaming. A single command does when the spawner reports it.
_LINGER_SECONDS, _LINGER_STEP_SECONDS, _QUIET_STEPS = 1, 0.01, 3
_NO_DESCRIPTORS = "the host has too many open files to read the command's output, so it ended the command"
_GIT_FAILURES = (128, 129)
# The last two also match git's translations.
_NO_REPOSITORY = re.compile(rb"[Nn]ot a git repo|GIT_DISCOVERY_ACROSS|\): \.git\s")

ReadStdin = Callable[[], Awaitable[bytes]]
# `co status` and `co browser` need the host's own state, so the host supplies them: (command, permit, cwd, stdin).
RunOwnCli = Callable[[Launch, LinePermit, str, ReadStdin], Awaitable[CommandResult]]
RunCheck = Callable[[Call, Callable[[], Launch | Refusal]], Awaitable[Launch | Refusal]]


class LineRun:
    """One run of a permitted line, with pipes for its streams or else under `terminal`.

    A quick line has its pipes read once, at its end, and its output travels with its result. A slower one streams, as
    does one that talks with its caller. A lone command with no stdin uses pipes that its spawner has ready, if any.
    """

    def __init__(
        self,
        permit: LinePermit,
        settings: Settings,
        spawners: Spawners,
        own_cli: RunOwnCli,
        run_check: RunCheck,
        output: Output,
        terminal: Terminal | None = None,
    ) -> None:
        self._run_check, self._spawners, self._terminal = run_check, spawners, terminal
        self._permit, self._settings, self._own_cli, self._output = permit, settings, own_cli, output
        self._processes = Processes(spawners)
        self._cwd = permit.cwd
        self._loop, self._tasks = asyncio.get_running_loop(), asyncio.TaskGroup()
        self._stream_timer: asyncio.TimerHandle | None = None
        self._may_start_streaming = True
        self._background: list[asyncio.Task[None]] = []  # they move bytes for as long as commands run
        self._fds: set[int] = set()
        self._pipes: dict[int, pipes.OutputPipe] = {}  # by the descriptor that commands write to
        self._offered: Sequence[int] = ()  # the inodes of the spawner's pipes, if the line uses those
        self._stdin: pipes.InputPipe | None = None
        self._stdin_sink: int | None = None  # until the end of file
        self._stderr: pipes.OutputPipe | None = None
        self._sandboxed: Launch | None = None  # the last command that ran in the sandbox
        self.refusal: str | None = None  # why `co browser` refused, if that was in the last step to run

    @property
    def stderr_tail(self) -> bytes:
        return self._stderr.tail if self._stderr else b""

    @property
    def has_terminal(self) -> bool:
        return self._terminal is not None

    def cut_short(self, why: CutShort) -> None:
        """End its processes, and have `run` raise this."""

        async def fail() -> None:
            raise why

        failing = fail()
        try:
            self._tasks.create_task(failing)
        except RuntimeError:  # the line is already ending
            failing.close()

    async def run(self, stdin: Input | None, keep_leftovers: Callable[[Leftovers], None] | None = None) -> int:
        """The line's exit code. Raises CallError, or OSError if the host is out of descriptors. Then `close` it."""
        try:
            async with self._tasks:
                if self._terminal:
                    streams = await self._open_terminal(self._terminal, stdin)
                else:
                    streams = [] if stdin is None and self._is_lone_program() else self._open_pipes(stdin)
                code = await self._run_steps(streams)
                self._may_start_streaming = False
                for task in self._background:
                    task.cancel()
            await self._collect_output()
            if self._sandboxed and not self._sandboxed.scope.draft:
                await self._explain_hidden_history(self._sandboxed, code)
            if keep_leftovers:
                keep_leftovers(await self._processes.leftovers(self._output_inodes()))
            return code
        except BaseException as error:
            await self._abort()
            raise error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error from None
        finally:
            if self._stream_timer:
                self._stream_timer.cancel()
            if self._stdin:
                self._stdin.settle()

    def close(self) -> None:
        self._processes.release()
        self._close([*self._fds])
        if self._terminal:
            self._terminal.close()

    def _is_lone_program(self) -> bool:
        if len(steps := self._permit.line.steps) != 1 or len(steps[0].pipeline) != 1:
            return False
        launch = self._permit.launches[0]
        return launch.kind == "program" and bool(launch.program) and not (launch.redirects or launch.notice)

    async def _run_steps(self, fds: list[int]) -> int:
        code = 0
        for number, step in enumerate(self._permit.line.steps):
            if step.condition == ";" or (step.condition == "&&") == (code == 0):
                self.refusal = None
                if number == 0:  # nothing has run since the gate checked these
                    launches = list(self._permit.launches[: len(step.pipeline)])
                else:
                    self._stream_timer = self._stream_timer or self._loop.call_later(
                        _QUICK_SECONDS, self._start_streaming
                    )
                    launches = [await self._launch(command) for command in step.pipeline]
                if len(launches) == 1:
                    code = await self._run_command(launches[0], list(fds), [], alone=True)
                else:
                    code = await self._run_pipeline(launches, fds)
                if self._terminal and code == INTERRUPTED:
                    break
        return code

    async def _launch(self, command: Command) -> Launch:
        launch = await self._run_check(self._permit.call, partial(self._permit.launch, command, self._cwd))
        if isinstance(launch, Refusal):
            message = f"{launch.message}\nPart of the line had already run, and is not undone."
            raise CutShort(launch.kind, message, "refused_midway")
        return launch

    async def _run_pipeline(self, launches: list[Launch], fds: list[int]) -> int:
        links = [self._pipe() for _ in launches[1:]]
        sources = [fds[0], *(source for source, _ in links)]
        sinks = [*(sink for _, sink in links), fds[1]]
        tasks = [
            self._tasks.create_task(self._run_command(launch, [*ends, fds[2]], [fd for fd in ends if fd not in fds]))
            for launch, *ends in zip(launches, sources, sinks, strict=True)
        ]
        # Ctrl-C reaches only the last command, which holds the terminal.
        if self._terminal and await asyncio.shield(tasks[-1]) == INTERRUPTED:
            await self._processes.end([])
        await asyncio.wait(tasks)
        return tasks[-1].result()

    async def _run_command(self, launch: Launch, fds: list[int], owned: list[int], *, alone: bool = False) -> int:
        """Run one command, and return its exit code.

        `owned` are the descriptors to close for it. Until they are closed, its neighbours see no end of their pipes.
        """
        result = await self._redirect(launch, fds, owned) if launch.redirects else None
        if result is None and launch.kind == "program" and launch.program:
            result = await self._run_program(launch, fds, owned, is_last=alone or fds[1] in self._pipes)
            owned = [fds[2]] if fds[2] in owned else []
        result = result or await self._run_builtin(launch, fds[0], alone=alone)
        try:
            if result.stdout:
                await self._print(fds[1], result.stdout, image=result.image)
            if result.stderr:
                await self._print(fds[2], result.stderr)
        except BrokenPipeError:
            return CLOSED_PIPE
        finally:
            self._close(owned)
        return result.code

    async def _run_program(self, launch: Launch, fds: list[int], owned: list[int], *, is_last: bool) -> CommandResult:
        spawner, env, grants, _ = await self._spawners.target_for(launch, self._permit.call.caller, self._settings)
        if not fds:  # a lone program. Under Landlock the host may have to add to its stderr as it runs.
            fds += self._take_offer(spawner) if spawner.offer and not grants else self._open_pipes(None)
        if self._terminal:
            env = {**env, **self._terminal.env}
        tty = is_last and bool(self._terminal)
        notice = os.fsencode(f"{launch.notice}\n") if launch.notice else b""
        if launch.prefers_stdin and not stat.S_ISCHR(os.fstat(fds[0]).st_mode):
            notice = b""
        started = _through_masker(launch) if launch.masking else launch
        given = () if self._offered else fds
        exited = self._processes.start(spawner, started, env, self._cwd, given, tty=tty, on_slow=self._on_slow)
        if owned:
            self._close([fd for fd in owned if fd != fds[2]])  # its stderr may yet have to say why it did not start
        try:
            result = await (self._wait_and_explain(exited, grants, launch) if grants else exited)
        except OSError as error:
            why = error.errno == errno.EAGAIN and self._why_no_process(launch)
            return error_result(
                NOT_FOUND if error.errno == errno.ENOENT else BLOCKED, launch.argv[0], why or error.strerror
            )
        if self._offered:  # before any wait, in which a timeout or a cancellation would lose it
            self._pipes[-STDOUT].pass_on(result.stdout)
            self._pipes[-STDERR].pass_on(result.stderr)
        if launch.confinement == "sandbox":
            self._sandboxed = launch
            if launch.scope.in_place:
                await self._spawners.views.after_command(self._permit.call.caller)
        if result.code and (why := self._why_no_process(launch)):
            notice += error_result(result.code, "co", why).stderr
        return CommandResult(result.code or launch.success_code, stderr=notice)

    def _why_no_process(self, launch: Launch) -> str | None:
        view = self._spawners.views.running(self._permit.call.caller) if launch.confinement == "sandbox" else None
        return view.why_no_process() if view else None

    async def _explain_hidden_history(self, launch: Launch, code: int) -> None:
        """If git found no repository because the sandbox hides one that holds a secret, say so, with the fix."""
        git_failed = code in _GIT_FAILURES and any("git" in word for word in launch.argv)
        if git_failed or any(_NO_REPOSITORY.search(pipe.tail) for pipe in self._pipes.values()):
            with suppress(SecretError):
                if self._stderr and (why := await asyncio.to_thread(launch.scope.secrets.why_no_history)):
                    await self._stderr.print(error_result(code, "co", why).stderr)

    async def _wait_and_explain(
        self, exited: Awaitable[CommandResult], grants: ReadablePaths, launch: Launch
    ) -> CommandResult:
        """Await a command under Landlock, and say why if a file that it names is replaced and so closed to it."""
        running = asyncio.ensure_future(exited)
        try:
            while not (await asyncio.wait([running], timeout=0.5))[0] or running.result().code:
                if self._stderr and (reason := grants.explain_miss(launch.argv[1:], self._cwd)):
                    await self._stderr.print(error_result(1, "co", reason).stderr)
                    break
                if running.done():
                    break
            return await running
        finally:
            running.cancel()

    async def _open_input(self, launch: Launch, path: str) -> int:
        """The file after `<`, opened through the view that the command runs in, if it has one."""
        if launch.confinement in ("view", "sandbox"):
            root = (await self._spawners.target_for(launch, self._permit.call.caller, self._settings)).root
            return InsideView(launch.scope, root).open(path, self._cwd)
        return self._permit.secrets.open(path, self._cwd)

    async def _redirect(self, launch: Launch, fds: list[int], owned: list[int]) -> CommandResult | None:
        for redirect in launch.redirects:
            target = redirect.target
            if isinstance(target, int):
                fds[redirect.fd] = fds[target]
                continue
            try:
                fd = os.open(os.devnull, os.O_RDWR) if target is None else await self._open_input(launch, target)
            except SecretError as error:
                return error_result(1, target or os.devnull, error)
            except OSError as error:
                return error_result(1, target or os.devnull, error.strerror)
            self._fds.add(fd)
            owned.append(fd)
            fds[redirect.fd] = fd
            # Ask the kernel which file it opened, since a caller can swap a link after the gate has looked.
            if sys.platform == "linux" and (why := launch.scope.why_unreadable(os.readlink(f"/proc/self/fd/{fd}"))):
                return error_result(1, target or os.devnull, why)
        return None

    async def _run_builtin(self, launch: Launch, stdin: int, *, alone: bool) -> CommandResult:
        if not launch.argv:
            return CommandResult()
        name, *args = launch.argv
        match launch.kind:
            case "echo":
                return CommandResult(stdout=echo(args))
            case "pwd":
                return CommandResult(stdout=pwd(args, self._cwd))
            case "cd":
                return self._cd(args, alone=alone)
            case "co":
                limit = self._settings.limits.request_bytes
                result = await self._own_cli(launch, self._permit, self._cwd, lambda: pipes.read_all(stdin, limit))
                self.refusal = result.refusal or self.refusal
                return result
        return error_result(NOT_FOUND, name, "command not found")

    def _cd(self, args: Sequence[str], *, alone: bool) -> CommandResult:
        try:
            cwd = change_dir(args, self._cwd, self._permit.secrets.home)
        except OSError as error:
            return error_result(1, "cd" if error.filename is None else f"cd: {error.filename}", error.strerror)
        if alone:  # in a pipeline, bash's `cd` moves only its own subshell
            self._cwd = cwd
        return CommandResult()

    async def _print(self, fd: int, data: bytes, *, image: bool = False) -> None:
        if pipe := self._pipes.get(fd):
            await pipe.print(data, IMAGE if image and pipe is not self._stderr else None)
        else:
            await pipes.write_all(fd, data)

    def _open_pipes(self, stdin: Input | None) -> list[int]:
        stdout = self._keep(pipes.OutputPipe(self._output, STDOUT))
        self._stderr = self._keep(pipes.OutputPipe(self._output, STDERR))
        return [self._input(stdin), stdout.fd, self._stderr.fd]

    def _take_offer(self, spawner: HelperChannel) -> list[int]:
        """Use the spawner's pipes. Negative numbers stand for the three streams, which the host does not have."""
        self._offered, spawner.offer = spawner.offer, ()
        self._pipes = {-stream: pipes.OutputPipe(self._output, stream, (-1, -stream)) for stream in (STDOUT, STDERR)}
        self._stderr = self._pipes[-STDERR]
        return [-1, *self._pipes]

    async def _open_terminal(self, terminal: Terminal, stdin: Input | None) -> list[int]:
        """Open the line's terminal, and return it as the three streams.

        If the first program runs in the sandbox, it is opened there, since each sandbox has its own `/dev/pts`.
        """
        spawner, call = self._spawners.plain(), self._permit.call
        for step in self._permit.line.steps:
            launch = await self._run_check(call, partial(self._permit.launch, step.pipeline[-1], self._cwd))
            if isinstance(launch, Launch) and launch.kind == "program":
                if launch.confinement == "sandbox":
                    spawner = (await self._spawners.target_for(launch, call.caller, self._settings)).spawner
                break
        screen = self._stderr = self._keep(terminal.attach(await self._processes.open_terminal(spawner), self._output))
        self._background.append(self._tasks.create_task(terminal.type(stdin)))
        self._start_streaming()
        return [screen.fd] * 3

    def _keep(self, pipe: pipes.OutputPipe) -> pipes.OutputPipe:
        self._fds.update((pipe.source, pipe.fd))
        self._pipes[pipe.fd] = pipe
        return pipe

    def _input(self, stdin: Input | None) -> int:
        if stdin is None:
            self._fds.add(source := os.open(os.devnull, os.O_RDONLY))
            return source
        source, sink = self._pipe()
        pipe = self._stdin = pipes.InputPipe(source, sink)
        self._stdin_sink = sink
        stdin.flows_into(pipe)

        async def feed() -> None:
            if stdin.is_live:
                self._start_streaming()
            await pipe.feed(stdin)
            self._stdin_sink = None
            self._processes.let_go()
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

    def _on_slow(self, sources: Sequence[int]) -> None:
        self._fds.update(sources)
        if self._offered and len(sources) < len(self._pipes):
            self.cut_short(CutShort("failed", _NO_DESCRIPTORS, "spawner_lost"))
        for pipe, source in zip(self._pipes.values(), sources, strict=False):
            pipe.read_from(source)
        if self._stdin_sink in self._fds:
            self._processes.hold(self._stdin_sink)
        self._start_streaming()

    def _start_streaming(self) -> None:
        """Pass output on as it comes, from now on."""
        if self._may_start_streaming:
            self._may_start_streaming = False
            with suppress(RuntimeError):  # the line is already being ended
                self._background += [self._tasks.create_task(pipe.pump()) for pipe in self._pipes.values()]

    def _drain(self) -> bool:
        return sum(map(pipes.OutputPipe.drain, self._pipes.values())) > 0

    async def _collect_output(self) -> None:
        """Pass on the last of the output.

        A child that outlives the commands may hold the pipes. If it is still at work, as `tee` is in a script that logs
        through it, it gets a moment to finish. Then it runs on, and what it prints is dropped.
        """
        self._close([*self._pipes])
        self._drain()
        deadline, quiet_steps = self._loop.time() + _LINGER_SECONDS, 0
        while held := [pipe.source for pipe in self._pipes.values() if not pipe.has_ended]:
            if quiet_steps == _QUIET_STEPS or self._loop.time() > deadline:
                if not self._terminal:
                    self._processes.discard(held)
                return
            await asyncio.sleep(_LINGER_STEP_SECONDS)
            is_busy = await self._processes.are_busy()
            quiet_steps = 0 if self._drain() or is_busy else quiet_steps + 1

    def _output_inodes(self) -> list[int]:
        return [*self._offered] or [os.fstat(pipe.source).st_ino for pipe in self._pipes.values()]

    async def _abort(self) -> None:
        self._may_start_streaming = False
        await self._processes.end(self._output_inodes())
        with suppress(CallError):
            self._drain()


def _through_masker(launch: Launch) -> Launch:
    argv = masked.command_for(launch.masking, str(launch.program), launch.argv[1:])
    return launch._replace(program=argv[0], argv=tuple(argv))
