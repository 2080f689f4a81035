"""The model in front of a real Chromium."""

import json

import pytest

from browser.browsing import Browser, Site
from support.models import plan, results

IN_PROCESS = """
from connectonion import Agent, host
from connectonion.useful_plugins import bind_browser_session
from connectonion.useful_tools.browser_tools import BrowserAutomation

with BrowserAutomation(headless=True) as browser:
    agent = Agent("box", tools=[browser], model="scripted", plugins=[bind_browser_session])
    host(agent, port=PORT, bind="127.0.0.1")
"""


@pytest.fixture
def site():
    with Site() as site:
        yield site


def verbs(*commands):
    return plan(*(("browser", {"command": command}) for command in commands))


def test_each_conversation_has_its_own_tab_and_a_direct_call_has_none(start_host, model, site):
    host = start_host(script=IN_PROCESS, yaml="permissions: {go_to: true, get_text: true}", env=model.environment)
    remotes = {word: host.connect() for word in ("apples", "pears")}
    for word, remote in remotes.items():
        remote.input(plan(("go_to", {"url": site.page(word)})))
    for word, remote in remotes.items():
        assert results(remote.input(plan(("get_text", {})))) == [word]
    assert "purpose=" in remotes["pears"].call("go_to", url=site.url).error
    assert "co allow take_screenshot" in remotes["pears"].call("take_screenshot").error


def test_a_task_in_words_here_and_from_afar(start_host, model, site, private_home):
    page = site.page("<button onclick='this.innerText=`Done`'>Press me</button>")
    task = verbs(f"go_to {page}", "click 'Press me'", "get_text", "take_screenshot", "eval 1+1", "close")
    with Browser(private_home):
        host = start_host(yaml='permissions: {"Bash(co browser do *)": true}\n', env=model.environment)
        assert host.co("browser", "--headless", "do", task).returncode == 5
        host.write_yaml('model: scripted\npermissions: {"Bash(co browser do *)": true}\n')
        *_, text, shot, evaluated, closed = results(host.co("browser", "--headless", "do", task).out)
        assert (text, shot, evaluated) == ("Done\n", "[image attached]\n", "2\n") and "cannot use" in closed
        assert "data:image/png" in json.dumps(model.requests[-1])
        *_, text, _, evaluated, _ = results(host.call("co", "browser", "--headless", "do", task).out)
        assert text == "Done\n" and "closed to remote callers" in evaluated
        steps = [(row["args"]["command"].split()[2], row["decision"], row["exit_code"]) for row in host.audit()[1:]]
        ran = [(verb, "allowed", 0) for verb in ("go_to", "click", "get_text", "take_screenshot")]
        assert steps == [*ran, ("eval", "blocked", None), ("close", "blocked", None)]
