"""The browser of `co browser`, inside this process, as a tool for an `Agent` or for a script."""

import base64
import json
import os
import threading
from contextvars import ContextVar
from hashlib import sha256
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from connectonion.browser.client import CLOSED, DaemonClient, wait_for_enter
from connectonion.browser.protocol import NO_TAB
from connectonion.browser.result import VerbResult
from connectonion.browser_grammar.callers import RemoteCaller, remote_caller
from connectonion.browser_grammar.parser import BrowserCommand, parse
from connectonion.browser_grammar.url_policy import BrowserRefusal, parse_remote
from connectonion.browser_grammar.verbs import family
from connectonion.core.errors import UsageError, UserError, missing_extra

if TYPE_CHECKING:
    from connectonion.browser.embedded import EmbeddedBrowser

__all__ = ["BrowserAutomation"]

# While this is set, as `bind_browser_session` does around each tool, every browser uses that session's own tab.
bound_session: ContextVar[str | None] = ContextVar("bound_session", default=None)


class BrowserAutomation:
    """Starts Chromium on first use. Any thread may call it; a failure raises.

    A `target` is a ref from `snapshot` (`@e7`), `css=SELECTOR`, or words such as `the Sign in button`.
    On a host, a guest's calls go to that guest's own browser, the one that its `co browser` drives.
    """

    def __init__(self, headless: bool = False, seed_state: str | os.PathLike[str] | None = None) -> None:
        self._headless = headless
        self._seed_state = os.path.abspath(seed_state) if seed_state else None
        self._browser: EmbeddedBrowser | None = None
        self._is_registered = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def open_browser(self) -> str:
        """Start the browser. Any other method does so too."""
        if guest := _guest():
            _run_for_guest(guest, parse(["open_browser"]))
        else:
            self._running()
        return "Browser open"

    def close(self) -> str:
        """Close the browser; in a conversation that has its own tab, only that tab."""
        session, browser = bound_session.get(), self._browser
        if guest := _guest():
            _close_for_guest(guest)
        elif session is None:
            self._end()
        elif browser:
            browser.close_tab(session)
        return CLOSED if session is None else "Tab closed."

    def go_to(self, url: str, purpose: str = "", who: str = "", hours: float = 0) -> str:
        """Load a page. The first load in a shared tab must say what it is for (purpose) and for whom (who)."""
        self._register(purpose, who)
        return self._text("go_to", url=url, hours=hours)

    def newtab(self, url: str = "", purpose: str = "", who: str = "", hours: float = 0) -> str:
        """Open another page and drive it. The first load in a shared tab must give purpose and who."""
        self._register(purpose, who)
        return self._text("newtab", url=url or None, hours=hours)

    def go_back(self) -> str:
        """Go back in the history."""
        return self._text("go_back")

    def go_forward(self) -> str:
        """Go forward in the history."""
        return self._text("go_forward")

    def reload(self) -> str:
        """Load the page again."""
        return self._text("reload")

    def get_current_url(self) -> str:
        """The page's URL."""
        return self._text("get_current_url")

    def get_text(self, target: str | None = None, index: int | None = None) -> str:
        """The visible text of the page, or of one element."""
        return self._text("get_text", target=target, index=index)

    def get_links_from_page(self, domain_filter: str = "") -> list[str]:
        """The page's absolute links that contain domain_filter."""
        return list(self._run("get_links_from_page", filter=domain_filter).data)

    def snapshot(
        self, target: str | None = None, interactive: bool = False, find: str | None = None, max_chars: int = 20000
    ) -> str:
        """The accessibility tree, with refs (e7) that other tools take as a target. interactive: controls only."""
        return self._text("snapshot", target=target, interactive=interactive, find=find, max_chars=max_chars)

    def take_screenshot(self, path: str | None = None, full_page: bool = False, element: str | None = None) -> str:
        """A PNG of the viewport, the full page or an element, as a data URL. With a path, it is also saved there."""
        return self._text("take_screenshot", path=path, full_page=full_page, element=element)

    def get_box(self, target: str, index: int | None = None) -> dict[str, float]:
        """An element's x, y, width and height in the viewport."""
        return dict(self._run("get_box", target=target, index=index).data)

    def get_attribute(self, target: str, name: str, index: int | None = None) -> str:
        """An attribute of an element, such as href."""
        return self._text("get_attribute", target=target, name=name, index=index)

    def click(self, description: str, index: int | None = None, modifier: str | None = None) -> str:
        """Click an element, named by its words, its ref or css=SELECTOR. index picks one of several matches.

        modifier is a key to hold, such as Shift or Control+Alt.
        """
        return self._text("click", target=description, index=index, modifier=modifier)

    def double_click(self, description: str, index: int | None = None) -> str:
        """Double-click an element."""
        return self._text("double_click", target=description, index=index)

    def right_click(self, description: str, index: int | None = None) -> str:
        """Right-click an element."""
        return self._text("right_click", target=description, index=index)

    def hover(self, description: str, index: int | None = None) -> str:
        """Move the mouse over an element."""
        return self._text("hover", target=description, index=index)

    def mouse_click(self, x: float, y: float) -> str:
        """Click a point of the viewport."""
        return self._text("mouse_click", x=x, y=y)

    def mouse_move(self, x: float, y: float) -> str:
        """Move the mouse to a point of the viewport."""
        return self._text("mouse_move", x=x, y=y)

    def mouse_down(self, button: str = "left") -> str:
        """Press a mouse button, and hold it."""
        return self._text("mouse_down", button=button)

    def mouse_up(self, button: str = "left") -> str:
        """Release a mouse button."""
        return self._text("mouse_up", button=button)

    def drag(self, source: str, destination: str) -> str:
        """Drag with the mouse. Each end is a target, or a point such as 120,80."""
        return self._text("drag", source, destination)

    def fill(self, target: str, text: str, index: int | None = None, allow_changed: bool = False) -> str:
        """Replace the value of a field, named by its label, its ref or css=SELECTOR.

        It fails if the page makes another value of the text, unless allow_changed is true.
        """
        return self._text("fill", target=target, text=text, index=index, allow_changed=allow_changed)

    def select_option(self, field_description: str, option: str | list[str], index: int | None = None) -> str:
        """Choose an option of a list, or several, by label or value."""
        options = option if isinstance(option, list) else [str(option)]
        return self._text("select_option", *options, target=field_description, index=index)

    def check_checkbox(self, description: str, checked: bool = True, index: int | None = None) -> str:
        """Check or clear a checkbox."""
        return self._text("check_checkbox", target=description, checked=checked, index=index)

    def keyboard_type(self, text: str) -> str:
        """Type into the focused element."""
        return self._text("keyboard_type", text=text)

    def keyboard_press(self, key: str, allow_non_editable: bool = False) -> str:
        """Press a key, such as Enter or Control+a. Outside a field, select-all and deleting need allow_non_editable."""
        return self._text("keyboard_press", key=key, allow_non_editable=allow_non_editable)

    def scroll(self, times: int = 5, description: str | None = None, up: bool = False) -> str:
        """Scroll the page, or the area that holds an element, by screens."""
        return self._text("scroll", times=times, target=description, up=up)

    def set_viewport(self, width: int, height: int) -> str:
        """Resize the viewport."""
        return self._text("set_viewport", width=width, height=height)

    def wait(self, seconds: float) -> str:
        """Do nothing for a while. The wait_for tools are quicker and surer."""
        return self._text("wait", seconds=seconds)

    def wait_for_element(self, description: str, timeout: float = 30, gone: bool = False) -> str:
        """Wait until an element is visible, or gone."""
        return self._text("wait_for_element", target=description, timeout=timeout, gone=gone)

    def wait_for_text(self, text: str, timeout: float = 30, gone: bool = False) -> str:
        """Wait until some text is visible, or gone."""
        return self._text("wait_for_text", text=text, timeout=timeout, gone=gone)

    def wait_for_url(self, glob: str, timeout: float = 30, gone: bool = False) -> str:
        """Wait until the URL matches a pattern such as */done, or no longer does."""
        return self._text("wait_for_url", glob=glob, timeout=timeout, gone=gone)

    def wait_for_idle(self, timeout: float = 30) -> str:
        """Wait until there has been no request for 500 ms."""
        return self._text("wait_for_idle", timeout=timeout)

    def click_element_by_selector(
        self, selector: str, index: int = 0, text: str = "", frame_url_contains: str = "", frame_name: str = ""
    ) -> str:
        """Click a match of a CSS selector, among those with the text, in the page or in a frame."""
        frame = {"frame_url_contains": frame_url_contains, "frame_name": frame_name}
        return self._text("click_element_by_selector", selector=selector, index=index, text=text, **frame)

    def fill_text_by_selector(self, selector: str, text: str, index: int = 0, allow_changed: bool = False) -> str:
        """Replace the value of a match of a CSS selector."""
        return self._text(
            "fill_text_by_selector", selector=selector, text=text, index=index, allow_changed=allow_changed
        )

    def type_text_by_selector(self, selector: str, text: str, index: int = 0, allow_changed: bool = False) -> str:
        """Append to a match of a CSS selector, key by key."""
        return self._text(
            "type_text_by_selector", selector=selector, text=text, index=index, allow_changed=allow_changed
        )

    def get_element_text_by_selector(self, selector: str, index: int = 0) -> str:
        """The text of a match of a CSS selector."""
        return self._text("get_element_text_by_selector", selector=selector, index=index)

    def extract_data(self, selector: str) -> list[str]:
        """The text of each match of a CSS selector."""
        return list(self._run("extract_data", selector=selector).data)

    def count_elements_by_selector(self, selector: str) -> str:
        """How many elements match a CSS selector."""
        return self._text("count_elements_by_selector", selector=selector)

    def get_focused_element(self) -> str:
        """The focused element, as JSON."""
        return self._text("get_focused_element")

    def find_element_by_description(self, description: str, index: int | None = None) -> str:
        """A CSS selector that matches only the element described."""
        return self._text("find_element_by_description", target=description, index=index)

    def get_system_info(self) -> str:
        """The OS, and the key that its shortcuts use."""
        return self._text("get_system_info")

    def list_pages(self) -> str:
        """The tab's page and its popups, each with its index."""
        return self._text("list_pages")

    def switch_page(self, index: int) -> str:
        """Drive another of the tab's pages."""
        return self._text("switch_page", index=index)

    def close_page(self, index: int | None = None) -> str:
        """Close one of the tab's pages, by default the one that it drives."""
        return self._text("close_page", index=index)

    def console(self, level: str = "debug", clear: bool = False) -> str:
        """The tab's console messages and uncaught errors, from a level (debug, log, info, warning, error) up."""
        return self._text("console", level=level, clear=clear)

    def dialog(self, answer: str, text: str | None = None) -> str:
        """Set the answer to the next dialog: accept (with text, for a prompt) or dismiss."""
        return self._text("dialog", answer, text=text)

    def network(
        self,
        action: str = "requests",
        argument: str | None = None,
        filter: str | None = None,
        type: str | None = None,
        method: str | None = None,
        status: str | None = None,
        raw: bool = False,
    ) -> str:
        """The tab's requests. action: requests, clear, request (argument: its number), har start, har stop (a file)."""
        words = [*action.split(), *([] if argument is None else [str(argument)])]
        return self._text("network", *words, filter=filter, type=type, method=method, status=status, raw=raw or None)

    def cookies(
        self, action: str = "", name: str | None = None, value: str | None = None, all: bool = False, raw: bool = False
    ) -> str:
        """List the site's cookies. Or action: set (name, value), clear, save or load (name: the file)."""
        words = [*action.split(), *(word for word in (name, value) if word is not None)]
        return self._text("cookies", *words, all=all or None, raw=raw or None)

    def save_state(self, path: str) -> str:
        """Save all cookies and local storage, in a file that seed_state can load."""
        return self._text("save_state", path=path)

    def eval(self, js: str) -> str:
        """Evaluate JavaScript in the page, and give the result as JSON."""
        return self._text("eval", js=js)

    def run_page_script(self, script_path: str, args_json: str = "{}") -> str:
        """Call the `(args) => ...` in a file, and give the result as JSON."""
        return self._text("run_page_script", file=script_path, args_json=args_json)

    def run_frame_script(
        self, script_path: str, args_json: str = "{}", frame_url_contains: str = "", frame_name: str = ""
    ) -> str:
        """Call the `(args) => ...` in a file inside a frame, and give the result as JSON."""
        frame = {"frame_url_contains": frame_url_contains, "frame_name": frame_name}
        return self._text("run_frame_script", file=script_path, args_json=args_json, **frame)

    def upload_file_by_selector(
        self, selector: str, file_path: str, index: int = 0, frame_url_contains: str = "", frame_name: str = ""
    ) -> str:
        """Give a file to a file input."""
        frame = {"frame_url_contains": frame_url_contains, "frame_name": frame_name}
        return self._text("upload_file_by_selector", selector=selector, file=file_path, index=index, **frame)

    def upload_file_after_click_by_selector(
        self,
        click_selector: str,
        file_path: str,
        index: int = 0,
        text: str = "",
        frame_url_contains: str = "",
        frame_name: str = "",
    ) -> str:
        """Click an element, and give a file to the chooser that opens."""
        which = {"index": index, "text": text, "frame_url_contains": frame_url_contains, "frame_name": frame_name}
        return self._text("upload_file_after_click_by_selector", selector=click_selector, file=file_path, **which)

    def upload(self, target: str, content: str | bytes, name: str, index: int | None = None) -> str:
        """Give the content, as a file of that name, to a file input or to the chooser that an element opens."""
        data = content.encode() if isinstance(content, str) else content
        return self._run("upload", stdin=True, data=data, target=target, name=name, index=index).text

    def download(self, target: str, path: str | None = None, index: int | None = None) -> str | bytes:
        """Click an element, save the download that starts, and give its path. With a path of -, give its bytes."""
        result = self._run("download", target=target, path=path, index=index)
        return result.text if result.file is None else result.file

    def save_page_context(self, name: str = "page") -> str:
        """Save the page's HTML and snapshot under ~/.co, and give the folder."""
        return self._text("save_page_context", name=name)

    def wait_for_manual_login(self, site_name: str = "the site") -> str:
        """Wait until the person at this terminal has signed in by hand and pressed Enter."""
        return wait_for_enter(self._text("wait_for_manual_login", site=site_name), None)

    def _register(self, purpose: str, who: str) -> None:
        if bound_session.get() is None and not self._is_registered and not _guest():
            if not (purpose.strip() and who.strip()):
                raise UsageError(
                    "others may share this tab, so say what it is for: call again with purpose= and who=, "
                    'as in go_to(url, purpose="check the order", who="alice")'
                )
            self._is_registered = True

    def _text(self, *words: str, **args: Any) -> str:
        return self._run(*words, **args).text

    def _run(self, verb: str, *words: str, data: bytes | None = None, **args: object) -> VerbResult:
        """Through the command line's parser, so that both check arguments alike."""
        argv = [*(f"--{name}={value}" for name, value in args.items() if value is not None), "--", verb, *words]
        caller, guest = remote_caller.get(), _guest()
        url_policy = caller.url_policy if caller else None
        argv = [*_tab_option(), *argv] if guest else argv
        command = parse(argv, data) if url_policy is None else parse_remote(argv, data, url_policy)
        if url_policy is not None and command.locked and not all(one.locked for one in family(verb)):
            name = command.verb.name
            raise BrowserRefusal(
                f"listing the tool `{verb}` does not open `{name}`. The host's owner can permit "
                f"`co browser {name}` with: co allow 'Bash(co browser {name} *)'"
            )
        if guest:
            return _run_for_guest(guest, command)
        return self._running().run(bound_session.get(), command, url_policy)

    def _running(self) -> "EmbeddedBrowser":
        if find_spec("playwright") is None:
            raise missing_extra("browser", "BrowserAutomation")
        from connectonion.browser.embedded import EmbeddedBrowser

        with self._lock:
            if self._browser and self._browser.has_ended:
                ended, self._browser = self._browser, None
                ended.close()
            self._browser = self._browser or EmbeddedBrowser(headless=self._headless, seed_state=self._seed_state)
            return self._browser

    def _end(self) -> None:
        with self._lock:
            browser, self._browser, self._is_registered = self._browser, None, False
            if browser:
                browser.close()


def _guest() -> RemoteCaller | None:
    """The remote caller, if it has a browser of its own."""
    caller = remote_caller.get()
    return caller if caller and caller.profile else None


def _tab_option() -> list[str]:
    """The option that names the conversation's tab in a guest's browser. Outside a conversation that is `main`."""
    session = bound_session.get()
    return [f"--tab=chat-{sha256(session.encode(errors='replace')).hexdigest()[:16]}"] if session else []


def _send_for_guest(guest: RemoteCaller, command: BrowserCommand, *, as_tool: bool) -> bytes:
    reply = DaemonClient(command, {"cwd": os.getcwd(), "display": {}, "remote": guest, "as_tool": as_tool}).send()
    if reply.refusal:
        raise BrowserRefusal(reply.refusal)
    if reply.code:
        raise UserError(reply.stderr.decode().strip().removeprefix("co: "), reply.code)
    return reply.stdout


def _run_for_guest(guest: RemoteCaller, command: BrowserCommand) -> VerbResult:
    fields = json.loads(_send_for_guest(guest, command, as_tool=True))
    return VerbResult(**fields | {"file": None if fields["file"] is None else base64.b64decode(fields["file"])})


def _close_for_guest(guest: RemoteCaller) -> None:
    try:
        _send_for_guest(guest, parse([*_tab_option(), "close"]), as_tool=False)
    except UserError as error:
        if error.exit_code != NO_TAB:
            raise
