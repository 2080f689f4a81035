"""Run one verb on a tab, within its time and the caller's URL policy, and turn failures into messages."""

import asyncio
import re

from playwright.async_api import Error

from connectonion.browser.verbs import actions, devtools, navigation, reading  # noqa: F401  (they register verbs)
from connectonion.browser.verbs.context import FIND_SECONDS, HANDLERS, LOAD_SECONDS, VerbContext, VerbResult
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.browser_grammar.url_policy import BrowserRefusal
from connectonion.browser_grammar.urls import scheme_of
from connectonion.core.errors import UsageError, UserError

LONGEST_SECONDS = 115
_GRACE_SECONDS = 2  # added to a verb's limit, so that its own, more exact timeout message comes first
_SCRIPTS = ("eval", "run_page_script", "run_frame_script")
_MAY_TAKE_LONG = (*_SCRIPTS, "wait", "download", "upload", "keyboard_type", "type_text_by_selector", "scroll")
_LEAVE_THE_PAGE = ("go_to", "newtab", "list_pages", "switch_page", "close_page")
# A local user who only looks does not lift the URL policy from a page that a remote caller left running.
_LOOKING = re.compile("get_|wait|snapshot|take_|list_|console|network|extract_|count_|find_|save_")
_CLAIM_ARGUMENTS = ("purpose", "hours")  # the registry reads these, and no handler takes them


async def perform(ctx: VerbContext, command: BrowserCommand, waited: float = 0) -> VerbResult:
    """Run the command. Without --timeout, the seconds it `waited` in the tab's queue count against its time."""
    name = command.verb.name
    if command.timeout is not None:
        ctx = ctx._replace(timeout=command.timeout)
    seconds = _seconds_for(name, ctx.timeout)
    if ctx.timeout is None:
        seconds = min(seconds, max(LONGEST_SECONDS - round(waited), _GRACE_SECONDS))
        if name == "wait" and command.args["seconds"] >= LONGEST_SECONDS:
            raise UserError(f"a wait of {LONGEST_SECONDS} s or more needs a --timeout that is longer still")
    try:
        async with asyncio.timeout(seconds):
            return await _run_checked(ctx, command)
    except TimeoutError:
        _clean_up_after(ctx, name)
        hint = "" if name == "wait" else " If the page is hung, `co browser go_to URL` recovers it."
        shown = seconds if ctx.timeout is None else ctx.timeout
        raise UserError(f"{name} timed out after {shown:g} s. --timeout SECONDS allows longer.{hint}") from None
    except asyncio.CancelledError:
        _clean_up_after(ctx, name)
        raise
    except Error as error:
        raise _as_user_error(ctx, error) from None
    except OSError as error:
        raise UserError(f"{name} failed: {error}") from None


def _seconds_for(name: str, timeout: float | None) -> float:
    if timeout is None:
        return LONGEST_SECONDS if name in _MAY_TAKE_LONG else FIND_SECONDS + LOAD_SECONDS + _GRACE_SECONDS
    if name in ("wait", *_SCRIPTS):
        return timeout + 0.1
    if name in ("go_to", "reload"):
        return timeout + 4 * _GRACE_SECONDS  # they may first have to revive a hung page
    return timeout + _GRACE_SECONDS


async def _run_checked(ctx: VerbContext, command: BrowserCommand) -> VerbResult:
    name, tab = command.verb.name, ctx.tab
    tab.leave_closed_page()
    if tab.current is None and name not in ("go_to", "newtab"):
        await tab.open_page()
    if name not in _LEAVE_THE_PAGE:
        _check_page(ctx)
    elif name == "go_to" and tab.current and not ctx.may_see(tab.url):
        await tab.replace_page()  # or the old page could open a dialog as it unloads, and stay in the history
    if ctx.url_policy is not None or not _LOOKING.match(name):
        await tab.set_url_policy(ctx.url_policy)
    if tab.refusal:
        tab.note(f"a navigation was blocked: {tab.refusal}")
        tab.refusal = None
    args = {key: value for key, value in command.args.items() if key not in _CLAIM_ARGUMENTS}
    try:
        result = await HANDLERS[name.replace(" ", "_")](ctx, **args)
    except (Error, UserError):
        _check_refusal(ctx)
        if _LOOKING.match(name) and tab.leave_closed_page():  # an action is not repeated: it was meant for that page
            return await _run_checked(ctx, command)
        raise
    _check_refusal(ctx)
    if name not in ("list_pages", "switch_page", "close_page") and tab.current and not tab.current.dead:
        _check_page(ctx)
    return result


def _check_page(ctx: VerbContext) -> None:
    """Raise if the page has died, or if it or one of its frames is off limits to the caller."""
    state = ctx.state
    if ctx.url_policy is not None:
        subframes = [frame.url for frame in state.page.frames[1:] if scheme_of(frame.url) in ("http", "https", "file")]
        for url in (state.url, *subframes):
            if not url.startswith("chrome-error:") and (reason := ctx.url_policy.hides(url)):
                raise BrowserRefusal(
                    f"this tab shows a page that is off limits: {reason}. Use `co browser go_to URL` first.",
                )


def _check_refusal(ctx: VerbContext) -> None:
    """Raise if a navigation was blocked while a remote caller's command ran."""
    if ctx.url_policy is not None and ctx.tab.refusal:
        reason, ctx.tab.refusal = ctx.tab.refusal, None
        raise BrowserRefusal(reason)


def _clean_up_after(ctx: VerbContext, name: str) -> None:
    """Stop the load or script that a cancelled command started, so that it does not hold up the next one."""

    async def clean_up() -> None:
        if state := ctx.tab.current:
            await (state.revive() if name in _SCRIPTS else state.stop_loading())

    ctx.tab.in_background(clean_up())


def _as_user_error(ctx: VerbContext, error: Error) -> UserError:
    """The error as a message. It keeps only the first line, since the rest is a log that can hold typed text."""
    if ctx.tab.current is None or ctx.tab.current.dead:
        return ctx.page_died()
    reason = re.sub(r"^\w+\.\w+: (Error: )?", "", error.message.partition("\n")[0])
    if "while parsing" in reason or "not a valid selector" in reason:
        return UsageError(f"that is not a CSS selector: {reason}")
    return UserError(f"{reason}. See the page with: co browser snapshot")
