"""`co ask`: `input()` from the shell."""

import argparse
import fcntl
import json
import os
import shlex
import sys
import termios
from contextlib import suppress

from connectonion.agent import terminal
from connectonion.cli.common import Parser, note, timeout
from connectonion.cli.reach import add_route_options, connector_for, route_words
from connectonion.client.conversation import Conversation, Response, question_of
from connectonion.client.handlers import Handlers
from connectonion.core.errors import (
    FAILED,
    TIMED_OUT,
    ConnectError,
    TurnError,
    TurnTimeoutError,
    UsageError,
    UserError,
)
from connectonion.core.text import printable, printable_lines
from connectonion.protocol.frames import Frame


def ask_parser() -> Parser:
    parser = Parser(
        "co ask",
        "Hand a task to a remote host's LLM. Its tool calls show on stderr, and its answer on stdout.\n"
        "On a terminal you are asked about unlisted calls, if you may approve them; elsewhere they are refused.\n\n"
        "Exits 0, or 1 (the turn failed, or asks a question), 124 (timed out), 130 (interrupted), 255 (not reached).",
        "co ask box 'why is the disk full?'\nco ask --json box 'list the failing units'",
        usage="co ask [options] ADDRESS PROMPT...",
    )
    parser.add_argument("--timeout", type=timeout, default=600, metavar="SECONDS", help="default 600; 0 for none")
    parser.add_argument("--session", metavar="ID", help="carry on, or begin, this conversation; --json gives an id")
    parser.add_argument("--json", action="store_true", help="print one object with text, done and session_id")
    add_route_options(parser)
    parser.add_argument("address", metavar="ADDRESS", help="an address, or a name")
    parser.add_argument("prompt", nargs="+", metavar="PROMPT", help="the task; a last word - adds stdin to it")
    return parser


def run_ask(argv: list[str]) -> int:
    args = ask_parser().parse_args(argv)
    prompt, takes_stdin = " ".join(args.prompt), args.prompt[-1] == "-"
    if takes_stdin:
        prompt = "\n\n".join(filter(None, (" ".join(args.prompt[:-1]), sys.stdin.read())))
    if not prompt.strip():
        raise UsageError("the prompt is empty. Say what to do, as in: co ask ADDRESS 'why is the disk full?'")
    conversation = Conversation(connector_for(args.address, args))
    if args.session:
        conversation.resume({"session_id": args.session})
    response, session_id = _converse(conversation, prompt, args), conversation.state.session_id
    if args.json:
        print(json.dumps({"text": response.text, "done": response.done, "session_id": session_id}))
    else:
        print(
            printable_lines(response.text) if sys.stdout.isatty() else response.text.encode(errors="replace").decode()
        )
    if not takes_stdin and _has_piped_input():
        note("co: stdin was not sent. To add it to the prompt, make - the last word.")
    if not response.done:
        words = shlex.join(["--session", str(session_id), *route_words(args), args.address])
        note(printable(f"That is a question. Answer with: co ask {words} ANSWER"))
    had_no_turn = (conversation.state.session or {}).get("turn") == 0  # as at a host with no model
    return 0 if response.done and not had_no_turn else FAILED


def _has_piped_input() -> bool:
    """Whether a pipe or a file on stdin has bytes waiting. It is not read unasked, since it may be a loop's."""
    with suppress(OSError):
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def _converse(conversation: Conversation, prompt: str, args: argparse.Namespace) -> Response:
    on_ask = _answer if terminal.is_attended() else None
    try:
        return conversation.input(prompt, Handlers(args.timeout, None, _approve, on_ask, terminal.show_progress))
    except TurnTimeoutError:
        fate = "and the turn was stopped" if conversation.stop(Handlers(5)) else "with no word from the host"
        raise UserError(f"timed out after {args.timeout:g}s, {fate}. Allow more with --timeout.", TIMED_OUT) from None
    except KeyboardInterrupt:
        conversation.stop(Handlers(5))
        raise
    except (ConnectError, TurnError) as error:
        raise UserError(printable(str(error)), error.exit_code) from None


def _approve(request: Frame) -> Frame:
    if not terminal.is_attended():
        return {"approved": False, "feedback": "There is no terminal on which to ask."}
    reason = request.get("description") or ""
    verdict = terminal.approval_prompt(request.get("tool"), request.get("arguments"), reason)()
    return {"approved": False} if verdict == "rejected" else {"approved": True, "scope": verdict}


def _answer(request: Frame) -> str:
    options = request.get("options")
    return terminal.question_prompt(question_of(request), options if isinstance(options, list) else [])()
