"""Run one verb on a tab: within its time, under the caller's limits, and with failures in words."""

import asyncio
import re
from dataclasses import replace

from playwright.async_api import Error

from connectonion.browser.page import (  # noqa: F401  (they register verbs)
    actions,
    files,
    keyboard,
    logins,
    navigation,
    network,
    reading,
    screenshot,
    scripts,
    snapshot,
    waiting,
)
from connectonion.browser.page.turn import FIND_SECONDS, HANDLERS, LOAD_SECONDS, Outcome, Turn
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.browser_grammar.url_policy import BrowserRefusal
from connectonion.browser_grammar.urls import scheme_of
from connectonion.core.errors import UsageError, UserError

LONGEST_SECONDS = 115
_GRACE_SECONDS = 2  # lets the step that ran out of time say which it was
_SCRIPTS = ("eval", "run_page_script", "run_frame_script")
_MAY_TAKE_LONG = (*_SCRIPTS, "wait", "download", "keyboard_type", "type_text_by_selector", "scroll")
_LEAVE_THE_PAGE = ("go_to", "newtab", "list_pages", "switch_page")
# A local user who only looks does not lift the limits from a page that a remote caller left running.
_LOOKING = re.compile("get_|wait|snapshot|take_|list_|console|network|extract_|count_|find_|save_")
_FOR_THE_CLAIM = ("purpose", "hours")


async def perform(turn: Turn, command: BrowserCommand, waited: float = 0) -> Outcome:
    """What it has `waited` for its turn counts against the longest that a command with no --timeout takes."""
    name = command.verb.name
    turn = replace(turn, timeout=turn.timeout if command.timeout is None else command.timeout)
    seconds = _seconds_for(name, turn.timeout)
    if turn.timeout is None:
        seconds = min(seconds, max(LONGEST_SECONDS - round(waited), _GRACE_SECONDS))
        if name == "wait" and command.args["seconds"] >= LONGEST_SECONDS:
            raise UserError(f"a wait of {LONGEST_SECONDS} s or more needs a --timeout that is longer still")
    try:
        async with asyncio.timeout(seconds):
            return await _within_limits(turn, command)
    except TimeoutError:
        _clean_up_after(turn, name)
        hint = "" if name == "wait" else " If the page is hung, `co browser go_to URL` recovers it."
        shown = seconds if turn.timeout is None else turn.timeout
        raise UserError(f"{name} timed out after {shown:g} s. --timeout SECONDS allows longer.{hint}") from None
    except asyncio.CancelledError:
        _clean_up_after(turn, name)
        raise
    except Error as error:
        raise _in_words(turn, error) from None
    except OSError as error:
        raise UserError(f"{name} failed: {error}") from None


def _seconds_for(name: str, timeout: float | None) -> float:
    if timeout is None:
        return LONGEST_SECONDS if name in _MAY_TAKE_LONG else FIND_SECONDS + LOAD_SECONDS + _GRACE_SECONDS
    if name in ("wait", *_SCRIPTS):
        return timeout + 0.1
    return timeout + _GRACE_SECONDS * (4 if name in ("go_to", "reload") else 1)  # these first revive a hung page


async def _within_limits(turn: Turn, command: BrowserCommand) -> Outcome:
    name, tab = command.verb.name, turn.tab
    if tab.current is None and name not in ("go_to", "newtab"):
        await tab.open_window()
    if name not in _LEAVE_THE_PAGE:
        _check_page(turn)
    elif name == "go_to" and tab.current and not turn.may_see(tab.url):
        await tab.replace_window()  # or the old page could speak as it unloads, and stay in the history
    if turn.limits is not None or not _LOOKING.match(name):
        await tab.set_limits(turn.limits)
    if tab.refusal:
        tab.note(f"a navigation was blocked: {tab.refusal}")
        tab.refusal = None
    args = {key: value for key, value in command.args.items() if key not in _FOR_THE_CLAIM}
    try:
        outcome = await HANDLERS[name.replace(" ", "_")](turn, **args)
    except (Error, UserError):
        _check_refusal(turn)
        raise
    _check_refusal(turn)
    if name not in ("list_pages", "switch_page") and tab.current and not tab.current.dead:
        _check_page(turn)
    return outcome


def _check_page(turn: Turn) -> None:
    window = turn.window
    if turn.limits is not None:
        subframes = [frame.url for frame in window.page.frames[1:] if scheme_of(frame.url) in ("http", "https", "file")]
        for url in (window.url, *subframes):
            if not url.startswith("chrome-error:") and (reason := turn.limits.hides(url)):
                raise BrowserRefusal(
                    f"this tab shows a page that is off limits: {reason}. Use `co browser go_to URL` first.",
                )


def _check_refusal(turn: Turn) -> None:
    if turn.limits is not None and turn.tab.refusal:
        reason, turn.tab.refusal = turn.tab.refusal, None
        raise BrowserRefusal(reason)


def _clean_up_after(turn: Turn, name: str) -> None:
    """What a command that was cut short set going must not hold up the next one."""

    async def clean_up() -> None:
        if window := turn.tab.current:
            await (window.revive() if name in _SCRIPTS else window.stop_loading())

    turn.tab.start_chore(clean_up())


def _in_words(turn: Turn, error: Error) -> UserError:
    """Only the first line: the rest is Playwright's log, which can hold typed text."""
    if turn.tab.current is None or turn.tab.current.dead:
        return turn.page_died()
    reason = re.sub(r"^\w+\.\w+: (Error: )?", "", error.message.partition("\n")[0])
    if "while parsing" in reason or "not a valid selector" in reason:
        return UsageError(f"that is not a CSS selector: {reason}")
    return UserError(f"{reason}. See the page with: co browser snapshot")
