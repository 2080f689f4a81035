"""File tools and copies on a real host, for callers who see its files through different views."""

import errno
import os
from pathlib import Path

import pytest

from connectonion import address
from connectonion.access import root
from support.hosts import Host
from support.trees import contents, plant

pytestmark = pytest.mark.xdist_group("through_views")

YAML = """
write: [uploads]
roles:
  writer: {extends: coder, draft: false}
  drafter: {extends: coder, draft: true}
  scribe: {permissions: {"Bash(sh *)": {allowed: true, sandbox: true}}}
"""
KEY = "-----BEGIN PRIVATE KEY-----\nplanted\n-----END PRIVATE KEY-----\n"
CERTIFICATE = KEY.replace("PRIVATE KEY", "CERTIFICATE")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    top = tmp_path_factory.mktemp("views")
    plant(top, {"project/.env": "TOKEN=planted", "project/uploads": None, "project/notes.txt": "notes\n"})
    plant(top, {"elsewhere/deep/report.txt": "planted", "home/diary.txt": "planted"})
    with Host(top / "project", top / "home", yaml=YAML) as host:
        yield host


def joined(host, role):
    keys = address.from_seed(role.encode().ljust(32))
    assert host.co("trust", "add", keys["address"], role).returncode == 0
    return host.connect(keys=keys)


@pytest.fixture(scope="module")
def writer(host):
    return joined(host, "--role=writer")


@pytest.fixture(scope="module")
def guest(host):
    return joined(host, "--no-role")


def shell(remote, line):
    result = remote.call("bash", command=line)
    assert result.ok, result
    return result.text


@pytest.mark.parametrize("folder", ["/tmp", "~", "/var/tmp/deep"])
def test_the_tools_and_the_shell_share_its_own_folders(host, writer, tmp_path, folder):
    shell(writer, f"mkdir -p {folder}/out && cd {folder}/out && echo failed > test.log && echo MINE=1 > .env")
    assert writer.call("read", path=f"{folder}/out/test.log").text == "failed\n"
    assert writer.call("list_files", path=f"{folder}/out").text == ".env\ntest.log\n"
    assert writer.call("grep", pattern="MINE", path=f"{folder}/out").text == f"{folder}/out/.env:1:MINE=1\n"
    assert writer.get(f"{folder}/out", tmp_path / "got").ok
    assert contents(tmp_path / "got") == {"test.log": "failed\n", ".env": "MINE=1\n"}

    assert writer.call("write", path=f"{folder}/in/new/a.pem", content=KEY).ok
    assert writer.call("edit", path=f"{folder}/out/.env", old="1", new="2").ok
    assert writer.put(plant(tmp_path / "tree", {"f": "sent\n", "link": Path("f")}), f"{folder}/in").ok
    assert shell(writer, f"cd {folder} && cat in/new/a.pem out/.env in/tree/link") == f"{KEY}MINE=2\nsent\n"
    assert contents(host.home).keys().isdisjoint(["in/new/a.pem", "out/.env"])


def test_a_link_leads_where_it_does_for_the_shell(host, writer):
    report = host.project.parent / "elsewhere/deep/report.txt"
    links = {"env": host.project / ".env", "notes": host.project / "notes.txt", "report": report, "up": "../../../.."}
    shell(writer, "mkdir /tmp/links; " + "; ".join(f"ln -s {to} /tmp/links/{name}" for name, to in links.items()))
    shell(writer, "echo own > /tmp/own; ln -s /tmp/own uploads/to-own")
    assert writer.call("read", path="uploads/to-own").text == "own\n"
    assert writer.call("read", path="/tmp/links/notes").text == "notes\n"
    assert writer.call("read", path="/proc/meminfo").text.startswith("MemTotal")
    hidden = ["/tmp/links/env", "/tmp/links/report", f"/tmp/links/up{report}", str(report), "~/diary.txt"]
    for path in (*hidden, "/proc/1/environ", f"/proc/1/root{report}", "/proc/1/maps", "/dev/.keeper", "/etc/shadow"):
        result = writer.call("read", path=path)
        assert not result.ok and not result.text, path
    assert "planted" not in writer.call("grep", pattern="planted", path="/tmp").text.replace("a.pem:2:planted", "")
    for path in ("/tmp/links/env", "/etc/new", "/proc/sys/kernel/hostname", ".co/host.yaml"):
        assert writer.call("write", path=path, content="x").error_kind == "blocked", path
    assert "co allow --read PATH --role writer" in writer.call("read", path="/srv/data.txt").error


def test_in_a_draft_every_lookup_meets_the_drafts_files(host, tmp_path):
    plant(host.project, {"swap/was-a-file": "owner's", "swap/was-a-link": Path("../.env"), "swap/gone": "owner's"})
    before, drafter = contents(host.project / "swap"), joined(host, "--role=drafter")
    shell(drafter, "echo MINE=1 > .env; cd swap; rm -f *; ln -s ../.env was-a-file; echo mine > was-a-link")
    assert [drafter.call("read", path=f"swap/was-a-{kind}").text for kind in ("file", "link")] == ["MINE=1\n", "mine\n"]
    assert "No such file" in drafter.call("read", path="swap/gone").error
    assert drafter.call("search", query="MINE", ignored=True).text == ".env:1:MINE=1\n"
    assert drafter.call("write", path="swap/deep/id_rsa", content=KEY).ok
    assert drafter.call("edit", path="swap/was-a-file", old="1", new="2").ok
    assert drafter.put(plant(tmp_path / "sent", {".git/HEAD": "h", "link": Path("f"), "f": "f"}), "swap").ok
    assert shell(drafter, "cat .env swap/sent/link swap/sent/.git/HEAD swap/deep/id_rsa") == f"MINE=2\nfh{KEY}"
    assert drafter.get("swap/deep", tmp_path / "got").ok and contents(tmp_path / "got") == {"id_rsa": KEY}
    assert (contents(host.project / "swap"), (host.project / ".env").read_text()) == (before, "TOKEN=planted")

    shell(drafter, "git init -q repo; cd repo; echo '*.log' > .gitignore; touch a.log b.log; git add -f a.log")
    assert drafter.call("glob", pattern="repo/*.log").text == "repo/a.log\n"


@pytest.mark.parametrize("name", ["env.py", "env.d.ts"])
def test_a_written_file_is_not_masked(writer, name):
    for number in range(5):
        assert writer.call("write", path=name, content=str(number)).ok
        assert shell(writer, f"cat {name}") == writer.call("read", path=name).text == str(number)


def test_a_guest_sees_names_outside_the_project_and_no_contents(host, guest, tmp_path):
    elsewhere = host.project.parent / "elsewhere"
    assert guest.call("list_files", path=str(elsewhere)).text == "deep/\n"
    assert guest.call("glob", pattern="**/*.txt", path=str(elsewhere)).text == f"{elsewhere}/deep/report.txt\n"
    assert guest.call("read", path=f"{elsewhere}/deep/report.txt").error_kind == "blocked"
    assert guest.call("grep", pattern="planted", path=str(elsewhere)).error_kind == "blocked"
    assert guest.get(elsewhere, tmp_path).error_kind == "blocked" and not contents(tmp_path)


def test_a_key_file_is_judged_as_it_will_be(host, guest, writer, tmp_path):
    for remote, folder in ((guest, "uploads/guest"), (writer, "uploads/writer")):
        assert remote.call("write", path=f"{folder}/a.pem", content=CERTIFICATE).ok
        assert remote.call("write", path=f"{folder}/b.key", content=KEY).error_kind == "blocked"
        edit = {"old": "CERTIFICATE", "new": "PRIVATE KEY", "replace_all": True}
        assert remote.call("edit", path=f"{folder}/a.pem", **edit).error_kind == "blocked"
        assert remote.put(plant(tmp_path, {"key.txt": KEY}) / "key.txt", f"{folder}/a.pem").error_kind == "blocked"
        assert contents(host.project / folder) == {"a.pem": CERTIFICATE}


def test_a_commands_input_comes_through_its_view(host, guest):
    assert shell(guest, "cat < notes.txt") == "notes\n"
    assert shell(joined(host, "--role=scribe"), "sh -c 'cat; echo changed > /dev/stdin; true' < notes.txt") == "notes\n"
    assert (host.project / "notes.txt").read_text() == "notes\n"


@pytest.mark.parametrize("has_openat2", [True, False])
def test_a_root_opens_nothing_through_a_link_or_above_itself(tmp_path, monkeypatch, has_openat2):
    plant(
        tmp_path, {"inside/folder/f": "inside", "inside/out": tmp_path, "inside/link": Path("folder/f"), "f": "outside"}
    )
    if not has_openat2:
        monkeypatch.setattr(root, "_openat2", lambda: lambda *_: -errno.ENOSYS)
    view = root.Root(os.open(tmp_path / "inside", os.O_PATH))
    try:
        with open(view.open("/folder/f", os.O_RDONLY)) as file:
            assert file.read() == "inside"
        assert (view.look("/link")[1], view.look("/out/f")) == ("folder/f", (None, None))
        for path in ("/out/f", "/link"):
            with pytest.raises(OSError):
                view.open(path, os.O_RDONLY)
    finally:
        os.close(view.fd)
