"""Scripts written for upstream: what they import and call, and what they count on at start."""

import json

import pytest

import connectonion
from connectonion import Agent, address, glob, grep, read_file
from connectonion.access.secrets import SecretError
from connectonion.trust import levels

SCRIPT = """
import datetime, enum
from connectonion import Agent, glob, grep, host, read_file

class Level(enum.Enum):
    LOW, HIGH = "low", "high"

def alert(level: Level, day: datetime.date) -> dict:
    return {day: level is Level.HIGH}

agent = Agent("box", tools=[read_file, glob, grep])
agent.add_tool(alert)
host(agent, port=PORT, bind="127.0.0.1")
"""
YAML = """
read: [docs]
trust:
  allow: [whitelisted, contact]
  onboard:
    invite_code: [0123]  # stays text
  default: deny
permissions: {alert: true}
"""


def test_a_script_with_added_tools_a_dotenv_and_trust_rules(start_host, tmp_path):
    (tmp_path / ".env").write_text("PLANTED_TOKEN=planted-value\n")
    (tmp_path / "notes").write_text("private")
    host = start_host(project=tmp_path, script=SCRIPT, yaml=YAML)
    assert host.log.count("./.env is not loaded") == 1 and "planted-value" not in host.log
    done = host.co("call", "--tool", "alert", host.address, "level=high", "day=2024-02-29")
    assert json.loads(done.out) == {"2024-02-29": True}
    stranger = host.connect(keys=address.generate())
    assert stranger.call("uname").error_kind == "onboarding"
    stranger.input("hello", on_onboard=lambda *_: {"invite_code": "0123"})
    assert "outside what this caller may read" in stranger.call("read_file", path="notes").error
    host.stop()
    assert json.loads(host.co("status", "--json").out)["trust"] == "careful"
    host.env["PLANTED_TOKEN"] = "loaded"
    assert "not loaded" not in host.start().log


def test_trust_as_a_mapping_in_python():
    rules = levels.load({"allow": ["whitelisted"], "onboard": {"invite_code": "é1", "payment": 2.5}}, ".")
    assert (rules.level, rules.codes, rules.price) == ("careful", ("é1",), 2.5)
    with pytest.raises(ValueError, match="unknown rule 'everyone'"):
        levels.load({"allow": "everyone"}, ".")


def test_the_file_tools_are_also_plain_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", ".env"):
        (tmp_path / name).write_text("one\ntwo\n")
    assert (read_file("a.txt", offset=2), glob("*.txt"), grep("t.o")) == ("two\n", "a.txt\n", "a.txt:2:two\n")
    with pytest.raises(SecretError):
        read_file(".env")


def test_tools_are_added_listed_and_removed():
    agent = Agent("box", tools=[glob])
    agent.add_tool(grep)
    with pytest.raises(ValueError, match="two tools are named 'grep'"):
        agent.add_tool(grep)
    assert (agent.remove_tool("glob"), agent.remove_tool("glob"), agent.list_tools()) == (True, False, ["grep"])


@pytest.mark.parametrize(
    "line",
    [
        "from connectonion import Gmail",
        "from connectonion.useful_tools import Memory",
        "from connectonion.useful_plugins import re_act",
        "from connectonion.network.host import host",
    ],
)
def test_a_part_that_is_left_out_names_the_doc(line):
    with pytest.raises(ImportError, match=r"docs/upstream\.md"):
        exec(line)
    assert not hasattr(connectonion, "Gmail")
