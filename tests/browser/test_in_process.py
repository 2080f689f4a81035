import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from connectonion.browser import remote
from connectonion.browser.request_filter import RequestFilter
from connectonion.browser.verbs import actions
from connectonion.browser_grammar import url_policy
from connectonion.browser_grammar.callers import RemoteCaller, remote_caller
from connectonion.browser_grammar.verbs import VERBS
from connectonion.core.errors import UserError
from connectonion.useful_tools.browser_tools import BrowserAutomation, bound_session


def within(values, work):
    def run():
        for variable, value in values.items():
            variable.set(value)
        return work()

    return copy_context().run(run)


def test_its_methods_are_the_page_verbs():
    methods = {name for name in vars(BrowserAutomation) if not name.startswith("_")}
    page_verbs = {name.split()[0] for name, verb in VERBS.items() if verb.on_tab} - {"do", "batch"}
    assert methods == page_verbs | {"open_browser", "close"}
    assert all(getattr(BrowserAutomation, name).__doc__ for name in methods)


def test_the_daemon_holds_the_profile(daemon, monkeypatch):
    monkeypatch.setenv("HOME", str(daemon.home))
    with pytest.raises(UserError, match=f"pid {daemon.json('status')['pid']}.*co browser close"):
        BrowserAutomation().open_browser()


FORGETS_TO_CLOSE = """
import sys
from connectonion.useful_tools.browser_tools import BrowserAutomation
browser = BrowserAutomation(headless=True)
browser.go_to(sys.argv[1], purpose="a test", who="ada")
print(browser.eval("document.cookie"))
browser.eval(f"document.cookie = 'run={sys.argv[2]}; max-age=999'")
"""


def test_a_script_that_ends_without_closing_keeps_its_logins(site):
    seen = []
    for run in range(4):
        seen.append(subprocess.check_output([sys.executable, "-c", FORGETS_TO_CLOSE, f"{site.url}/me", str(run)]))
    assert list(map(json.loads, seen)) == ["", "run=0", "run=1", "run=2"]


def test_a_shared_tab_sessions_and_remote_calls(fresh, site, tmp_path, monkeypatch):
    cookie = {"name": "user", "value": "ada", "domain": "127.0.0.1", "path": "/"}
    origin = {"origin": site.url, "localStorage": [{"name": "theme", "value": "dark"}]}
    (tmp_path / "state.json").write_text(json.dumps({"cookies": [cookie], "origins": [origin]}))
    with BrowserAutomation(seed_state=tmp_path / "state.json") as browser, ThreadPoolExecutor() as threads:
        with pytest.raises(ValueError, match="purpose= and who="):
            browser.go_to(site.url)
        assert browser.go_to(f"{site.url}/me", purpose="a test", who="ada") == f"Navigated to {site.url}/me"
        assert set(threads.map(lambda _: browser.get_text(), range(4))) == {"Cookies: user=ada"}
        assert browser.eval("localStorage.theme") == '"dark"'
        assert browser.take_screenshot().startswith("data:image/png;base64,iVBOR")
        assert "ada" in browser.cookies(raw=True) and "/me" in browser.network(filter="/me")
        browser.go_to(
            site.page("<input type=file id=f><a href=/file>CSV</a><select multiple><option>a<option>b</select>")
        )
        browser.upload("#f", b"\xff\n", "a.bin")
        browser.select_option("select", ["a", "b"])
        assert (browser.eval("f.files[0].size"), browser.get_text("select")) == ("2", "a, b")
        assert browser.download("CSV", "-") == b"a,b\n"
        monkeypatch.setattr(actions, "_PRINTED_BYTES", 3)
        with pytest.raises(UserError, match="Save it to a PATH"):
            browser.download("CSV", "-")
        browser.go_to(site.case("drag"))
        browser.drag("Card A", "Done column")
        assert browser.get_box("dropped")["width"] == 200
        browser.go_to(f"{site.url}/me")
        with pytest.raises(UserError, match="timed out"):
            browser.wait_for_element("--json", timeout=0)
        assert f"pid {os.getpid()}" in fresh.fails(1, "go_to", site.url)

        session = {bound_session: "one"}
        within(session, lambda: browser.go_to(f"{site.url}/login"))
        assert within(session, browser.get_current_url) == f"{site.url}/login"
        within(session, browser.close)
        assert within(session, browser.get_current_url) == "about:blank"
        assert browser.get_current_url() == f"{site.url}/me"

        call = {remote_caller: RemoteCaller("0x1", url_policy.UrlPolicy(("127.0.0.1",)))}
        for url in ("file:///dev/null", f"{site.url}/redirect?to={site.other}/me"):
            with pytest.raises(UserError) as raised:
                within(call, lambda url=url: browser.go_to(url))
            assert raised.value.exit_code == 126
        with pytest.raises(UserError, match="does not open `network har start`"):
            within(call, lambda: browser.network("har start"))
        within(call, lambda: browser.take_screenshot(str(tmp_path / "shot.png")))
        assert not (tmp_path / "shot.png").exists()

        # Loopback stands in for a link-local address, to show that the addresses behind a name are checked.
        monkeypatch.setattr(url_policy, "is_link_local", lambda host: host == "127.0.0.1")
        anywhere = {remote_caller: RemoteCaller("0x1")}
        with pytest.raises(UserError, match="resolves to a link-local"):
            within(anywhere, lambda: browser.go_to(f"{site.other}/me"))
        monkeypatch.setattr(
            RequestFilter, "_addresses", lambda *_: asyncio.sleep(0, [])
        )  # as when a name changes its address
        with pytest.raises(UserError, match="from a link-local"):
            within(anywhere, lambda: browser.go_to(f"{site.other}/me"))
    fresh("tab", "open")


def test_a_task_runs_each_step_on_its_tab_under_the_callers_limits(daemon, tab_name, site, monkeypatch):
    monkeypatch.setenv("HOME", str(daemon.home))
    steps = [["go_to", f"{site.url}/login"], ["go_to", "file:///"], ["eval", "1"], ["-t", "main", "reload"], ["close"]]

    async def do_task(task, run_step):
        return f"{task}: {[(await run_step(step)).code for step in steps]}"

    def authorize(words):
        return "not listed" if words[2] == "eval" else None

    options = {"caller": RemoteCaller("0x1"), "cwd": "/", "read_stdin": None, "authorize": authorize}
    reply = asyncio.run(remote.run_remote(["-t", tab_name, "sign in"], do_task=do_task, **options))
    assert reply.stdout == b"sign in: [0, 126, 126, 2, 2]\n"
    assert daemon.row(tab_name)["url"] == f"{site.url}/login"
