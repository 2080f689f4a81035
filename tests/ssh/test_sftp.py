"""Real scp and sftp, within the bounds of each kind of caller."""

import os
import shlex
import struct
from contextlib import contextmanager

import paramiko
import pytest

from connectonion.client.call import CallHandle, new_request
from connectonion.dispatch.sftp import OPEN_FILES
from support.confinement import USERS
from support.hosts import Host
from support.relays import new_keys
from support.ssh import SshUser
from support.trees import contents, plant

pytestmark = pytest.mark.xdist_group("ssh")

TREE = {"a b.txt": "a", "deep/big": os.urandom(1_500_000), "deep/é": "", "-rf": "dash"}


@contextmanager
def paramiko_sftp(user):
    """For the requests that OpenSSH's own client never makes. It speaks through `ssh -s`."""
    pipe = paramiko.ProxyCommand(shlex.join(["env", f"HOME={user.home}", *user.argv("ssh", "-s", "box.co", "sftp")]))
    pipe.get_name = lambda: "sftp"
    with pipe.process, paramiko.SFTPClient(pipe) as client:
        yield client


def test_a_read_only_file_reaches_a_host_that_is_not_root(tmp_path):
    project = tmp_path / "project"
    plant(tmp_path, {"kept": "text", "project/README": ""})
    (tmp_path / "kept").chmod(0o444)
    user_home, yaml = tmp_path / "user", "trust: open\npermissions: {bash: true}"
    with Host(project, project / ".home", yaml=yaml, wrapper=USERS["ordinary"]) as host:
        done = SshUser(user_home, host).run("scp", "kept", "box.co:", cwd=tmp_path)
    assert (done.returncode, done.stderr, (project / "kept").read_text()) == (0, "", "text")


@pytest.mark.parametrize("role", ["login", "uploader", "coder"])
def test_a_tree_goes_there_and_back(host, caller, role, tmp_path):
    user, there = caller(role), f"uploads/{role} tree"
    plant(tmp_path / "tree", TREE)
    (tmp_path / "tree/a b.txt").chmod(0o755)
    os.utime(tmp_path / "tree/a b.txt", (10**9, 10**9))
    for source, target in (("tree", f"box.co:{there}"), (f"box.co:{there}", "back")):
        done = user.run("scp", "-rp", source, target, cwd=tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
    assert contents(tmp_path / "back") == contents(tmp_path / "tree")
    back = (tmp_path / "back/a b.txt").stat()
    assert (back.st_mode & 0o777, back.st_mtime) == (0o755, 10**9)
    assert (host.project / there).exists() == (role != "coder")  # a coder writes its draft, which its shell sees
    assert user.run("ssh", "box.co", f"cat '{there}/a b.txt'").stdout == "a"
    assert user.run("scp", "tree/deep/é", f"box.co:{there}/a b.txt", cwd=tmp_path).returncode == 0
    assert user.run("ssh", "box.co", f"wc -c < '{there}/a b.txt'").stdout == "0\n"


@pytest.mark.parametrize("role", ["login", "guest", "uploader", "coder", "inplace"])
def test_nobody_is_shown_a_secret(host, caller, role, tmp_path):
    names = [".env", "to-secret", "docs/../.env", f"{host.project}/.co/keys/agent.key", "-r docs"]
    done = caller(role).sftp(*(f"-get {name}" for name in names), "get README", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path) == {"README": "hello\n", "docs/a.md": "a\n"}
    assert role == "coder" or "secret" in done.stderr  # a draft has none
    assert caller(role).run("scp", "-r", "box.co:docs", tmp_path).returncode == (role != "coder")


@pytest.mark.parametrize("role", ["guest", "uploader", "coder", "inplace"])
def test_nothing_outside_the_scope_is_read_or_changed(host, caller, role, tmp_path):
    outside = host.project.parent / "outside.txt"
    before = outside.stat()
    plant(tmp_path, {"new": "new"})
    reads = [f"-get {path} got" for path in (outside, "to-outside", "../outside.txt")]
    writes = ["-put new to-outside", "-chmod 777 to-outside", f"-rm {outside}", "-ln ../outside.txt uploads/hard"]
    done = caller(role).sftp(*reads, *writes, "-get uploads/hard got", cwd=tmp_path)
    assert done.returncode == 0 and contents(tmp_path) == {"new": "new"}
    assert role in ("coder", "inplace") or "is outside what this caller may read" in done.stderr  # their /tmp is empty
    assert (outside.read_text(), outside.stat().st_mode, outside.stat().st_nlink) == ("canary\n", before.st_mode, 1)


def test_a_guest_who_may_only_read(host, caller, tmp_path):
    plant(tmp_path, {"new": "new"})
    before = contents(host.project / "docs")
    changes = ["put new docs/a.md", "mkdir docs/d", "rm docs/a.md", "rename docs/a.md docs/b", "ln -s a docs/l"]
    done = caller("guest").sftp(*(f"-{line}" for line in changes), "ls -1 docs", "get docs/*.md", cwd=tmp_path)
    assert done.returncode == 0 and done.stderr.count("Permission denied") == len(changes)
    assert "co allow" in done.stderr and "docs/a.md" in done.stdout.split()
    assert contents(host.project / "docs") == before and (tmp_path / "a.md").read_text() == "a\n"
    logged = [(each["tool"], each["decision"]) for each in host.audit() if each.get("name") == "guest"]
    assert logged[-6:] == [("write", "blocked")] * 2 + [("bash", "blocked")] * 3 + [("read", "allowed")]


def test_a_caller_with_no_shell_does_no_more_than_a_copy_and_its_entries(host, caller, tmp_path):
    key = "-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----\n"
    plant(tmp_path, {"new": "new", "key": key})
    lines = ["put new uploads/mine", "chmod 4777 uploads/mine", "-rm uploads/mine", "rm uploads/old.txt"]
    lines += ["-put new README", "-put new uploads/.env", "-put key uploads/k.pem", "-get private/plan", "-ls private"]
    done = caller("uploader").sftp(*lines, cwd=tmp_path)
    uploads = host.project / "uploads"
    assert done.returncode == 0, done.stderr
    assert (uploads / "mine").stat().st_mode & 0o7777 == 0o755 and not (uploads / "old.txt").exists()
    assert (host.project / "README").read_text() == "hello\n" and not (uploads / ".env").exists()
    assert (uploads / "k.pem").read_text() == "" and not (tmp_path / "plan").exists()
    assert "private/plan" not in done.stdout.replace("-get private/plan", "")


def test_a_caller_with_no_file_tool_is_told_so(host):
    keys = new_keys()
    host.co("trust", "add", keys["address"], "--role", "nothing")
    assert "need the tool `read` or `write`" in session(host, b"", keys=keys).error


@pytest.mark.parametrize("role", ["login", "coder", "inplace"])
def test_a_caller_with_a_shell_renames_links_and_removes(caller, role, tmp_path):
    plant(tmp_path, {"new": "new"})
    lines = [f"mkdir {role}", f"cd {role}", "put new a", "put new gone", "rename a ./-b", "ln -s ./-b link", "rm gone"]
    lines += ["mkdir d", "rmdir d", "chmod 640 link", "df"]
    done = caller(role).sftp(*lines, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    listing = caller(role).run("ssh", "box.co", f"cd {role} && stat -c '%a %N' -- * | sort").stdout
    assert listing == "640 '-b'\n777 'link' -> './-b'\n"


def test_what_a_sandbox_keeps_in_place_stays_there(host, caller, tmp_path):
    plant(tmp_path, {"new": "new"})
    lines = ["-rename .env shown", "-get shown", "-rename .git moved", "-put new .git/config", "-put new .co/host.yaml"]
    done = caller("inplace").sftp(*lines, "-rm .env", "put new /tmp/own", cwd=tmp_path)
    assert done.returncode == 0 and not (tmp_path / "shown").exists()
    assert "canary" in (host.project / ".env").read_text() and "[core]" in (host.project / ".git/config").read_text()
    assert caller("inplace").run("ssh", "box.co", "cat /tmp/own").stdout == "new"


def test_a_file_is_written_in_any_order_and_an_edit_takes_it_away(host, caller):
    yaml = (host.project / ".co/host.yaml").read_text()
    with paramiko_sftp(caller("uploader")) as client:
        with pytest.raises(PermissionError):
            client.open("README", "r+")
        with client.open("uploads/parts", "w") as file:
            file.seek(2)
            file.write("cd")
            file.seek(0)
            file.write("ab")
        with client.open("uploads/parts", "a") as file:
            file.write("e")
        with pytest.raises(OSError, match="exists"):
            client.open("uploads/parts", "wx")
        with client.open("uploads/parts", bufsize=0) as file:
            assert file.read(5) == b"abcde"
            host.write_yaml(yaml.replace('"private/*"', '"uploads/*"'))
            try:
                with pytest.raises(PermissionError):
                    file.read()
            finally:
                host.write_yaml(yaml)


def session(host, sent, **options):
    request = new_request("sftp", {}, 60, kind="sftp", stdin=True)
    return CallHandle(host.connect(**options)._connector, request, stdin=sent).wait()


def test_open_files_are_bounded_and_closed_with_the_session(host):
    opening = struct.pack(">IBII6sII", 23, 3, 7, 6, b"README", 1, 0)
    assert session(host, opening).ok
    before = host.descriptors()
    result = session(host, opening * (OPEN_FILES + 1))
    assert result.stdout.count(struct.pack(">BI", 102, 7)) == OPEN_FILES and b"files open" in result.stderr
    assert host.descriptors() < before + 10 and not session(host, opening).stderr


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"SSH-2.0-not-sftp\r\n", None),
        (struct.pack(">IBI", 5, 3, 7), 5),  # an `open` with no fields
        (struct.pack(">IBII", 12, 17, 7, 3) + b"a\0b", 4),
        (struct.pack(">IBII", 10, 5, 7, 1) + b"9", 4),  # a handle that was never given
        (struct.pack(">IBI", 5, 99, 7), 8),
    ],
)
def test_bad_requests_get_an_error(host, sent, answer):
    result = session(host, sent)
    if answer is None:
        assert "not SFTP" in result.error
    else:
        assert result.ok and struct.unpack(">BII", result.stdout[4:13]) == (101, 7, answer)
