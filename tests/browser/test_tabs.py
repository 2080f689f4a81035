"""Claims, queues, and tabs that misbehave."""

import asyncio
import time

import pytest

from connectonion.browser.registry import TabRegistry, TabUser
from connectonion.browser.tab import Tab
from connectonion.browser.verbs import perform
from connectonion.browser.verbs.context import VerbContext
from connectonion.browser_grammar.parser import parse
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.core.errors import UserError
from support.hosts import wait_for


def test_a_claim_keeps_others_out(daemon, tab, tab_name):
    assert "tab open" in daemon.fails(3, "-t", "nowhere", "get_text")
    assert daemon("tab", "open", tab_name, "--who", "ada", "--for", "tests", "--needs", "10m") == tab_name
    assert daemon("tab", "open", tab_name, env={"CO_WHO": "ada"}) == tab_name
    error = tab.fails(4, "get_text")
    assert "ada" in error and "tab open" in error and " s left" in error
    tab.fails(4, "get_text", "--who", "bob", env={"CO_WHO": "ada"})
    daemon.fails(4, "close_tab", tab_name)
    tab("get_current_url", "--who", "ada")
    row = daemon.row(tab_name)
    assert (row["who"], row["purpose"], row["last_line"], row["url"]) == (
        "ada",
        "tests",
        "get_current_url",
        "about:blank",
    )
    assert 120 < row["seconds_left"] <= 600


def test_a_race_has_one_winner(tab):
    racers = [tab.start("get_current_url", "--who", f"racer{n}") for n in range(6)]
    assert sorted((racer.communicate(), racer.returncode)[1] for racer in racers) == [0, 4, 4, 4, 4, 4]


async def _use(entry, user, *words):
    with entry.used_by(user, parse(words or ["get_text"])):
        pass


def test_claims_expire_and_spare_the_owner_at_the_keyboard(monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    entry = TabRegistry().find("main")
    asyncio.run(_use(entry, TabUser(None)))
    asyncio.run(_use(entry, TabUser("0xowner", UrlPolicy(), is_owner=True)))
    with pytest.raises(UserError, match="120 s left"):
        asyncio.run(_use(entry, TabUser("0xother", UrlPolicy())))
    asyncio.run(_use(entry, TabUser(None)))
    now += 121
    asyncio.run(_use(entry, TabUser("0xother", UrlPolicy()), "go_to", "a", "--hours", "1"))
    now += 3599
    assert entry.stops(TabUser(None))
    now += 2
    assert entry.holder is None


def test_commands_queue_and_a_client_that_leaves_cancels_its_own(daemon, tab, tab_name, show):
    show("<button id=b disabled onclick='this.remove()'>Go</button>")
    first = tab.start("click", "Go", "--timeout", "60")
    daemon.wait_until_busy(tab_name)
    second = tab.start("eval", "b.disabled = false")
    daemon.wait_until_busy(tab_name, 2)
    first.kill()
    first.communicate()
    assert second.communicate()[0] == "false\n"
    assert tab("batch", "wait 0.7", "get_text").endswith("Go")


def test_time_in_the_queue_counts_against_the_longest_a_command_takes(monkeypatch):
    monkeypatch.setattr(perform, "_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(perform, "_run_checked", lambda *_: asyncio.sleep(30))
    with pytest.raises(UserError, match="timed out"):
        asyncio.run(perform.perform(VerbContext(Tab(None), "/"), parse(["wait", "30"]), waited=perform.LONGEST_SECONDS))


def test_a_hung_tab_blocks_no_other_and_recovers(daemon, tab, tab_name, site, show):
    show("<button onclick='for (;;);'>Hang</button>")
    hung = tab.start("click", "Hang", "--timeout", "100")
    daemon.wait_until_busy(tab_name)
    assert daemon("batch", f"go_to {site.page('fine')}", "get_text").endswith("fine")
    assert tab_name in daemon("status")
    assert hung.poll() is None
    hung.terminate()
    hung.communicate()
    show("back")
    assert "timed out" in tab.fails(1, "eval", "for (;;);", "--timeout", "0.3")
    assert tab("get_text") == "back"


def test_closing_a_tab_ends_its_commands(daemon):
    name = daemon("tab", "open")
    waiting = daemon.on(name).start("wait", "100")
    daemon.wait_until_busy(name)
    daemon("tab", "close", name)
    assert "closed" in waiting.communicate()[1] and waiting.returncode == 1
    daemon.fails(3, "tab", "close", name)
    daemon("tab", "close", "main")
    assert daemon("get_current_url") == "about:blank"


def test_a_crashed_page_says_so_until_go_to(tab, show):
    tab.run("go_to", "chrome://crash")
    wait_for(lambda: "crashed" in tab.run("get_text", "--timeout=1").err, "the crash")
    tab.fails(1, "get_current_url")
    show("back")
    assert tab("get_text") == "back"
    assert len(tab.json("list_pages")) == 1
