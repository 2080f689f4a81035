import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from connectonion.cli.main import main
from connectonion.core.errors import UserError
from connectonion.state import remotes
from connectonion.state.remotes import SavedRemote

WEB, DB = "0x" + "a" * 64, "0x" + "b" * 64


def co_remote(*words):
    assert main(["remote", *words]) == 0


def test_add_list_and_remove(capsys):
    co_remote("add", "web", WEB.upper(), "--url", "127.0.0.1:8000", "--group", "prod", "--group", "@eu")
    expected = SavedRemote("web", WEB, ("ws://127.0.0.1:8000",), None, ("eu", "prod"))
    assert remotes.find("web") == remotes.find(f" {WEB.upper()} ") == expected
    co_remote("list", "--json")
    assert json.loads(capsys.readouterr().out) == [json.loads(json.dumps(expected._asdict()))]
    co_remote("list")
    assert capsys.readouterr().out.splitlines()[1].split() == ["web", WEB, "ws://127.0.0.1:8000", "-", "eu,prod"]
    co_remote("remove", "web")
    assert remotes.find("web") is None


def test_adding_again_keeps_what_is_not_given():
    co_remote("add", "web", WEB, "--url", "ws://a", "--relay", "WSS://r", "--group", "prod")
    co_remote("add", "web", WEB, "--group", "eu")
    assert remotes.find("web") == SavedRemote("web", WEB, ("ws://a",), "wss://r", ("eu", "prod"))
    co_remote("add", "web", WEB, "--url", "ws://b")
    assert remotes.find("web").urls == ("ws://b",)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["add", "web", DB], "already names"),
        (["add", "db", "0x12"], "not an address"),
        (["add", DB, "db"], "cannot be a name"),
        (["add", "@db", DB], "cannot be a name"),
        (["add", "db\n", DB], "cannot be a name"),
        (["add", "db", DB, "--group", "a b"], "cannot be a name"),
        (["add", "db", DB, "--url", "ws://a:99999"], "not a URL"),
        (["add", "db", DB, "--url", "ws://me:secret@a"], "not a URL"),
        (["add", "db", DB, "--url", "ws://a/\nb"], "not a URL"),
        (["add", "db", DB, "--relay", ""], "not a URL"),
        (["remove", "db"], "no remote is named"),
        (["relay", "ftp://a"], "not a URL"),
    ],
)
def test_a_mistake_changes_nothing(words, message):
    co_remote("add", "web", WEB)
    with pytest.raises(UserError, match=message):
        co_remote(*words)
    assert remotes.saved() == [SavedRemote("web", WEB)]


def test_a_group_holds_each_host_once():
    for name, address in [("web", WEB), ("www", WEB), ("db", DB)]:
        remotes.save(SavedRemote(name, address, groups=("prod",)))
    assert [remote.name for remote in remotes.group("@prod")] == ["db", "web"]
    with pytest.raises(UserError, match="no remote is in the group 'test'"):
        remotes.group("test")


def test_an_address_finds_the_name_that_knows_a_route():
    remotes.save(SavedRemote("a", WEB))
    remotes.save(SavedRemote("b", WEB, ("ws://b",)))
    assert remotes.find(WEB).name == "b"


@pytest.mark.parametrize(
    ("wanted", "address", "name"),
    [
        ("db", DB, "db"),
        ("web", DB, "web-2"),
        ("--my box; rm\n", DB, "my-box-rm"),
        ("@prod", DB, "prod"),
        (WEB, DB, "host-bbbbbb"),
        (None, DB, "host-bbbbbb"),
        ("x" * 500, DB, "x" * 40),
    ],
)
def test_a_suggested_name_never_displaces_another_host(wanted, address, name):
    remotes.save(SavedRemote("web", WEB))
    assert remotes.free_name(wanted, address) == name


def test_saves_at_the_same_time_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(remotes.save, [SavedRemote(f"host{number}", WEB) for number in range(16)]))
    assert len(remotes.saved()) == 16


@pytest.mark.parametrize("content", ["{", '{"version": 1, "remotes": []}', '{"version": 1, "remotes": {"a": {}}}'])
def test_a_damaged_file_is_named_and_left_alone(private_home, content):
    path = private_home / ".co/remotes.json"
    path.parent.mkdir()
    path.write_text(content)
    with pytest.raises(UserError, match=r"remotes\.json is damaged"):
        co_remote("add", "web", WEB)
    assert path.read_text() == content


def test_the_default_relay(monkeypatch, capsys):
    assert remotes.default_relay() is None
    co_remote("relay", "wss://relay.example")
    co_remote("relay")
    assert capsys.readouterr().out == "wss://relay.example\n"
    monkeypatch.setenv("CO_RELAY", "ws://other.example")
    assert remotes.default_relay() == "ws://other.example"
    monkeypatch.setenv("CO_RELAY", "")
    co_remote("relay", "--unset")
    assert remotes.default_relay() is None


def test_finding_a_remote_imports_nothing_slow():
    script = (
        "import sys; before = set(sys.modules); from connectonion.state import remotes; remotes.find('web');"
        "print(*set(sys.modules) - before)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "connectonion.state.remotes" in loaded
    assert not loaded & {"dataclasses", "pathlib", "yaml"}
