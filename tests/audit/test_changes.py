"""Changes of trust and policy, as events in the log."""

import shutil
from pathlib import Path

import pytest

from connectonion import address
from connectonion.audit import changes
from connectonion.cli.main import main
from trust.people import ALICE, BOB


@pytest.fixture
def events(log_path, rows, tmp_path):
    """The events since the last look, after the host's watcher has had its own."""
    main(["init"])
    watcher, seen = changes.Watcher(str(tmp_path)), []

    def look():
        watcher.look()
        new = rows("--events")[len(seen) :]
        seen.extend(new)
        return new

    assert look() == []
    return look


@pytest.mark.parametrize(
    ("command", "kind", "file", "text"),
    [
        ("allow Bash(uptime)", "policy_changed", "host.yaml", "Bash(uptime)"),
        ("deny extract_data", "policy_changed", "host.yaml", "allowed: false"),
        (f"trust add {ALICE} --role coder", "trust_changed", "trust.json", '"named_role": "coder"'),
        (f"trust block {ALICE}", "trust_changed", "trust.json", f'{ALICE} {{"role": "blocked"'),
        ("trust invite --name bob", "trust_changed", "trust.json", '"name": "bob"'),
    ],
)
def test_a_command_is_logged_once_with_its_author(events, private_home, command, kind, file, text):
    own = address.load_or_create(private_home / ".co")["address"]
    main(command.split())
    [event] = events()
    assert (event["event"], event["caller"], event["args"]["file"]) == (kind, own, f".co/{file}")
    assert event["args"]["command"].replace("'", "") == f"co {command}"
    assert text in "\n".join(event["args"]["added"])


@pytest.mark.parametrize("files", ["5", '["a"]', '{".co/host.yaml": 1}', '{".co/host.yaml": [[]]}', "{"])
def test_a_damaged_copy_stops_no_change(events, tmp_path, files):
    (tmp_path / ".co/audit/seen.json").write_text(f'{{"version": 1, "files": {files}}}')
    assert main(["trust", "block", ALICE]) == 0
    assert [event["event"] for event in events()] == ["trust_changed"]


def test_looking_and_mistakes_log_nothing(events):
    main(["trust", "list"])
    with pytest.raises(ValueError, match="not an address"):
        main(["trust", "add", "0x12"])
    assert events() == []


def test_edits_by_hand_are_logged_and_blamed_on_nobody(events, tmp_path, private_home):
    (tmp_path / "friends").write_text(f"{ALICE}\n")
    (tmp_path / ".co/host.yaml").write_text("whitelist: friends\n")
    assert [event["args"]["added"] for event in events()] == [["whitelist: friends"], [ALICE]]
    (tmp_path / "friends").write_text(f"{BOB}\n")
    [event] = events()
    assert (event["caller"], event["args"]) == ("", {"file": "friends", "added": [BOB], "removed": [ALICE]})

    (private_home / ".co").mkdir()
    (private_home / ".co/blocklist.txt").write_text(ALICE)
    main(["trust", "block", BOB])
    by_hand, by_command = events()
    assert by_hand["args"] == {"file": str(private_home / ".co/blocklist.txt"), "added": [ALICE], "removed": []}
    assert by_command["args"]["by"].startswith("user ")
    (private_home / ".co/blocklist.txt").unlink()
    assert [event["args"]["removed"] for event in events()] == [[ALICE]]


def test_a_command_that_is_stuck_holds_up_no_other_for_long(events, tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_LOCK_SECONDS", 0.05)
    with changes.recording(str(tmp_path)):
        assert main(["trust", "block", ALICE]) == 0
        assert events() == []
    assert len(events()) == 1


def test_the_stored_copy_of_release_0_2_opens(events, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "promises/stored/0.2/project/audit/seen.json", tmp_path / ".co/audit")
    (tmp_path / ".co/host.yaml").write_text("port: 9000\n")
    assert [(e["args"]["added"], e["args"]["removed"]) for e in events()] == [(["port: 9000"], ["port: 8000"])]


def test_an_unwritable_log_delays_the_event_and_not_the_change(events, log_path, caplog):
    log_path.unlink()
    log_path.mkdir()
    assert main(["trust", "block", ALICE]) == 0
    assert "not being logged" in caplog.text
    log_path.rmdir()
    assert [ALICE in event["args"]["added"][0] for event in events()] == [True]
