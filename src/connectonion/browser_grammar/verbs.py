"""Every verb, as data: the parser, the help, the gate and the daemon all read this table.

In a signature, `NAME` is required, `[NAME]` is optional, `[--name]` is a flag and `[--name=X]` takes a value.
"""


class Verb:
    """One verb of `co browser`, read from its signature."""

    def __init__(self, signature: str, summary: str, *traits: str) -> None:
        words = signature.split()
        self.name = " ".join(word for word in words if word[0].islower())
        self.signature = signature.replace("=", " ")
        self.summary = summary
        self.required = [word.lower() for word in words if word[0].isupper()]
        optional = [word.strip("[].") for word in words if word[0] == "["]
        self.positional = self.required + [word.lower() for word in optional if word[0] != "-"]
        self.repeats = "..." in signature  # its last positional argument takes any number of words
        named = [word[2:].replace("-", "_") for word in optional if word[0] == "-"]
        self.flags = [word for word in named if "=" not in word]
        self.parameters = self.positional + [word.partition("=")[0] for word in named]
        self.locked = "locked" in traits  # closed to remote callers by default
        self.starts = "starts" in traits  # starts the daemon if none runs
        self.on_tab = "manages" not in traits  # queues on a tab and needs its claim; the rest manage the browser


_INDEX = "[--index=N]"
_FRAME = "[--frame-url-contains=S] [--frame-name=NAME]"
_PURPOSE = "[--purpose=P] [--who=W] [--hours=H]"

_TABLE = (
    Verb(f"go_to URL {_PURPOSE}", "Load a page and wait for its DOM", "starts"),
    Verb("go_back", "Go back in the history"),
    Verb("go_forward", "Go forward in the history"),
    Verb("reload", "Load the page again"),
    Verb("get_current_url", "Print the URL"),
    Verb(f"get_text [TARGET] {_INDEX}", "Print the visible text of the page or of an element"),
    Verb("get_links_from_page [FILTER]", "Print each link that contains FILTER"),
    Verb(
        f"snapshot [TARGET] [--interactive] [--find=TEXT] [--max-chars=20000] {_INDEX}",
        "Print the accessibility tree, with a ref for each element; -i for controls only",
    ),
    Verb(f"get_box TARGET {_INDEX}", "Print an element's x, y, width and height in the viewport, as JSON"),
    Verb(f"get_attribute TARGET NAME {_INDEX}", "Print an attribute of an element"),
    Verb(f"take_screenshot [PATH] [--full-page] [--element=TARGET] {_INDEX}", "Save a PNG"),
    Verb(f"click TARGET [--modifier=KEY] {_INDEX}", "Click an element, holding a KEY such as Shift or Control+Alt"),
    Verb(f"double_click TARGET {_INDEX}", "Double-click an element"),
    Verb(f"right_click TARGET {_INDEX}", "Right-click an element"),
    Verb(f"hover TARGET {_INDEX}", "Move the mouse over an element"),
    Verb("mouse_click X Y", "Click a point of the viewport"),
    Verb("mouse_move X Y", "Move the mouse to a point of the viewport"),
    Verb("mouse_down [--button=left]", "Press a mouse button, and hold it"),
    Verb("mouse_up [--button=left]", "Release a mouse button"),
    Verb("drag FROM TO", "Drag with the mouse; each end is a TARGET or a point such as 120,80"),
    Verb(f"fill TARGET TEXT {_INDEX} [--allow-changed]", "Replace the value of a field, and check that it holds TEXT"),
    Verb(f"select_option TARGET OPTION [MORE...] {_INDEX}", "Choose options by their labels or values"),
    Verb(f"check_checkbox TARGET [CHECKED] {_INDEX}", "Check a box; --checked=false clears it"),
    Verb("keyboard_type TEXT", "Type into the focused element"),
    Verb("keyboard_press KEY [--allow-non-editable]", "Press a key, such as Enter or Control+a"),
    Verb(f"scroll [TIMES] [TARGET] [--up] {_INDEX}", "Scroll by screens (5 unless told) and print the position"),
    Verb("set_viewport WIDTH HEIGHT", "Resize the viewport"),
    Verb("wait SECONDS", "Do nothing for a while"),
    Verb("wait_for_element TARGET [TIMEOUT] [--gone]", "Wait until an element is visible, or gone"),
    Verb("wait_for_text TEXT [TIMEOUT] [--gone]", "Wait until some text is visible, or gone"),
    Verb("wait_for_url GLOB [--gone]", "Wait until the URL matches, or no longer does"),
    Verb("wait_for_idle", "Wait until there has been no request for 500 ms"),
    Verb(f"click_element_by_selector SELECTOR [INDEX] [TEXT] {_FRAME}", "Click a match, among those with TEXT"),
    Verb("fill_text_by_selector SELECTOR TEXT [INDEX] [--allow-changed]", "Replace the value of a match"),
    Verb("type_text_by_selector SELECTOR TEXT [INDEX] [--allow-changed]", "Append to a match, key by key"),
    Verb("get_element_text_by_selector SELECTOR [INDEX]", "Print the text of a match"),
    Verb("extract_data SELECTOR", "Print the text of each match, one a line"),
    Verb("count_elements_by_selector SELECTOR", "Count the matches"),
    Verb("get_focused_element", "Describe the focused element, as JSON"),
    Verb(f"find_element_by_description TARGET {_INDEX}", "Print a selector that matches only this element"),
    Verb("get_system_info", "Print the OS and its shortcut key"),
    Verb("list_pages", "List the tab's page and its popups"),
    Verb("switch_page INDEX", "Drive another of the tab's pages"),
    Verb("close_page [INDEX]", "Close one of the tab's pages, by default the one that it drives"),
    Verb(f"newtab [URL] {_PURPOSE}", "Open another page in the tab, and drive it", "starts"),
    Verb("console [--level=LEVEL] [--clear]", "Print the tab's last 500 messages and uncaught errors"),
    Verb("dialog accept [TEXT]", "Accept this page's next dialog"),
    Verb("dialog dismiss", "Dismiss this page's next dialog"),
    Verb("network requests [--filter=S] [--type=T] [--method=M] [--status=4xx]", "List the tab's last 500 requests"),
    Verb("network clear", "Forget the tab's requests"),
    Verb("network request NUMBER [--raw]", "Print the headers and bodies of a request", "locked"),
    Verb("network har start", "Start recording the tab's requests", "locked"),
    Verb("network har stop [FILE] [--raw]", "Save the recording as a HAR file", "locked"),
    Verb("cookies [--all] [--raw]", "List the cookies of the tab's site, or all", "locked"),
    Verb("cookies set NAME VALUE", "Set a cookie for the tab's site", "locked"),
    Verb("cookies clear [--all]", "Delete cookies", "locked"),
    Verb("cookies save [FILE] [--all] [--raw]", "Save cookies as Playwright storage state", "locked"),
    Verb("cookies load FILE [--all]", "Load the cookies of a saved file", "locked"),
    Verb("save_state PATH", "Save all cookies and local storage", "locked"),
    Verb("eval JS", "Evaluate JavaScript and print the result as JSON", "locked"),
    Verb("run_page_script FILE [ARGS_JSON]", "Call the `(args) => ...` in FILE", "locked"),
    Verb(f"run_frame_script FILE [ARGS_JSON] {_FRAME}", "The same, in a frame", "locked"),
    Verb(f"upload_file_by_selector SELECTOR FILE [INDEX] {_FRAME}", "Give a file to a file input", "locked"),
    Verb(
        f"upload_file_after_click_by_selector SELECTOR FILE [INDEX] [TEXT] {_FRAME}",
        "Click, and give a file to the chooser that opens",
        "locked",
    ),
    Verb(f"upload TARGET [--stdin] [--name=NAME] {_INDEX}", "Give a file input or chooser stdin, as the file NAME"),
    Verb(
        f"download TARGET [PATH] {_INDEX}",
        "Click, and save the download; any caller may print it with the PATH -",
        "locked",
    ),
    Verb("save_page_context [NAME]", "Save the HTML and a snapshot under ~/.co", "locked"),
    Verb("wait_for_manual_login [SITE]", "Wait for Enter while you sign in by hand", "locked"),
    Verb("do TASK", "Let the configured LLM drive the tab", "locked"),
    Verb("batch [STEP...]", "Run several verbs, each quoted or on a line of stdin, with nothing in between"),
    Verb(
        "tab open [NAME] [--who=W] [--for=PURPOSE] [--needs=10m] [--isolated]",
        "Open a tab and print its name; --isolated leaves out the logins",
        "starts",
        "manages",
    ),
    Verb("tab close [NAME]", "Free a tab and close its pages", "manages"),
    Verb("tab ls", "List the tabs and who holds them", "manages"),
    Verb("status", "Show the mode, the pid and the tabs", "manages"),
    Verb("help [VERB]", "Show the verbs, or one of them", "manages"),
    Verb("open_browser", "Start the browser", "starts", "manages"),
    Verb("close", "End the browser and the daemon", "manages"),
)
VERBS = {verb.name: verb for verb in _TABLE}

ALIASES = {
    "screenshot": "take_screenshot",
    "tab_status": "tab ls",
    "close_tab": "tab close",
    "tab list": "tab ls",
    "cookies ls": "cookies",
}
# What other browser tools call our verbs. These are only suggested: their arguments differ.
OTHER_NAMES = {
    **dict.fromkeys(("open", "goto", "navigate", "visit"), "`go_to URL`"),
    **dict.fromkeys(("press", "key"), "`keyboard_press KEY`"),
    "type": "`fill TARGET TEXT`, or `keyboard_type TEXT` for the focused element",
    "select": "`select_option TARGET OPTION`",
    "check": "`check_checkbox TARGET`",
    "uncheck": "`check_checkbox TARGET --checked=false`",
    "dblclick": "`double_click TARGET`",
    "back": "`go_back`",
    "forward": "`go_forward`",
    "get": "`get_text`, `get_attribute`, `get_box` or `get_current_url`",
    "mouse": "`mouse_move X Y`, `mouse_down` or `mouse_up`",
}
LEFT_OUT = (
    "config",
    "install-onion",
    "engine_status",
    "import",
    "extract_items_by_selector",
    "click_element_near_selector",
)


def family(name: str) -> list[Verb]:
    """The verb of that name, and those that start with it, as `tab open` starts with `tab`; all for none."""
    name = ALIASES.get(name, name)
    return [verb for verb in _TABLE if not name or f"{verb.name} ".startswith(f"{name} ")]


def usage(name: str) -> str:
    return "\n".join(f"usage: co browser {verb.signature}" for verb in family(name))


def help_text(name: str | None = None) -> str:
    if name:
        return "\n".join(f"usage: co browser {verb.signature}\n  {_summary(verb)}" for verb in family(name))
    verbs = "\n".join(f"  {verb.signature}\n      {_summary(verb)}" for verb in _TABLE)
    return f"""usage: co browser [--headless] [-t TAB] VERB [ARGS]

Drive a Chromium that a daemon keeps alive.

{verbs}

A TARGET is a ref from `snapshot` (@e7), css=SELECTOR, or words such as 'the Sign in button'.
Every verb takes --json, --timeout SECONDS and --who NAME. --stdin replaces a TEXT or JS argument; -- ends options.
Exit codes: 0 done, 1 failed, 2 bad arguments, 3 no such tab or no browser, 4 tab busy, 5 no LLM, 126 refused.

example:
  co browser go_to example.com
  co browser click 'Learn more'
  co browser take_screenshot page.png"""


def _summary(verb: Verb) -> str:
    return f"{verb.summary}." + (" Closed to remote callers by default." if verb.locked else "")
