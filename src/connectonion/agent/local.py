"""`agent.input()` with no host: the same gate, runner and log, and the terminal as the one who approves."""

import asyncio
import os
import sys
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from connectonion import address
from connectonion.agent import terminal
from connectonion.agent.approver import Answer, Approver, refused
from connectonion.agent.chat import Chat, ChatMessage
from connectonion.agent.config import AgentConfig
from connectonion.agent.loop import Loop
from connectonion.agent.models import open_model
from connectonion.agent.toolbox import GatedTools
from connectonion.core import store
from connectonion.core.calls import Call, Caller, current_call
from connectonion.core.command import CommandResult, error_result
from connectonion.core.errors import FAILED, UserError
from connectonion.dispatch.execute import Dispatcher
from connectonion.gate.live import Gate
from connectonion.gate.permit import Refusal
from connectonion.net.readiness import until_ready
from connectonion.tools import builtin
from connectonion.view.probe import probe

T = TypeVar("T")

_NO_MODEL = "this agent has no model. Pass model= or llm= to Agent, or set `model:` in .co/host.yaml"
_NO_PROJECT = "This folder has no whitelist of its own yet, so run `co init` here before that `co allow`."


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, on another thread if this one already runs a loop, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, work).result()
    return asyncio.run(work)


async def local_turn(agent: AgentConfig, chat: Chat, prompt: ChatMessage, max_iterations: int | None) -> str:
    """Run one turn in the project around the working directory, and return its answer."""
    project = store.find_project()
    gate = Gate(root := project or os.getcwd(), partial(probe, root), agent.tools)
    model = await open_model(agent, gate.policy().settings)
    if model is None:
        raise UserError(_NO_MODEL)
    # When a hosted tool prompts an agent, the turn has the rights of that tool's caller, and not the owner's.
    outer = current_call.get()
    caller = outer.caller if outer else Caller(address.load_or_create(store.user_dir())["address"], "owner")
    approver = Approver(project or "", partial(_ask_approval, agent, project), chat.approved)
    builtin.asker.set(_ask_user)
    async with _dispatcher(agent, project, gate) as dispatcher:
        toolbox = GatedTools(dispatcher, lambda: caller, approver, only=agent.tools)
        emit = (lambda _: None) if agent.quiet else terminal.show_progress
        return await Loop(agent, model, toolbox, chat, emit).run(prompt, max_iterations)


def _dispatcher(agent: AgentConfig, project: str | None, gate: Gate) -> Dispatcher:
    """With no project, the log goes to the user's own `~/.co`."""
    folder = project or os.path.dirname(store.user_dir())
    scratch = f"tmp-{os.urandom(4).hex()}"  # the project's host may be using the usual one
    return Dispatcher(folder, gate, agent.tools, _no_own_cli, scratch=scratch)


async def _ask_approval(agent: AgentConfig, project: str | None, call: Call, refusal: Refusal) -> Answer:
    if project is None:
        refusal = Refusal(f"{refusal.message}\n{_NO_PROJECT}")
    if terminal.is_attended():
        prompt = terminal.approval_prompt(call.tool, call.args, refusal.message, lasting=project is not None)
        return Answer(await _await_answer(prompt), call.caller.address)
    error = refused(refusal, "There is no terminal on which to ask for approval.")
    if agent.quiet:  # the model may not pass this on, and nothing else would tell the user
        terminal.show_progress({"type": "tool_result", "result": error})
    raise error


async def _ask_user(question: str, options: list[str]) -> str:
    if not terminal.is_attended():
        raise UserError("there is no terminal on which to ask the user. Go on without an answer.")
    return await _await_answer(terminal.question_prompt(question, options))


async def _await_answer(read_answer: terminal.ReadAnswer[T]) -> T:
    """Wait for the answer on the event loop. A thread that read it would, after Ctrl-C, swallow the next line."""
    await until_ready(sys.stdin.fileno())
    return read_answer()


async def _no_own_cli(*_: object) -> CommandResult:
    return error_result(
        FAILED, "co", "only a host runs `co` for its model. For a browser, use the BrowserAutomation tool"
    )
