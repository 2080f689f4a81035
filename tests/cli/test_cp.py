"""`co cp`, `put` and `get`, against real hosts."""

import asyncio
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from connectonion import address, connect_group
from connectonion.client.call import CallHandle, new_request
from connectonion.protocol import files
from connectonion.protocol.files import END, FileEntry
from support.hosts import CO, Host, wait_for
from support.proxy import Proxy
from support.trees import contents, plant

pytestmark = pytest.mark.xdist_group("cp")

YAML = """
read: [.]
write: [uploads]
permissions:
  read: {allowed: false, when: {path: "uploads/*/private/*"}}
  write: {allowed: false, when: {path: "*.lock"}}
roles:
  login: {permissions: {bash: true}}
  nothing: {defaults: false, write: [uploads]}
  filtered: {write: [uploads], permissions: {write: {allowed: false, when: {content: "*secret*"}}}}
  notes: {defaults: false, permissions: {read: {allowed: true, when: {path: "docs/*"}}}}
"""
TREE = {"run.sh": "#!/bin/sh\n", "empty": "", "a b/é\n.txt": "odd", "hollow": None, "big": os.urandom(3_000_000)}
ENDLESS = 1 << 40  # a sparse file that no test waits for


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("cp")
    plant(
        root, {"outside/key": "outside", "project/uploads": None, "project/.env": "TOKEN=1", "project/docs/a.md": "a"}
    )
    with Host(root / "project", root / "home", yaml=YAML) as host:
        host.co("remote", "add", "box", host.address, "--url", host.url, "--group", "web")
        yield host


@pytest.fixture
def there(host):
    """A new folder in the host's write scope, as its path there and its real one."""
    path = f"uploads/{os.urandom(4).hex()}"
    (host.project / path).mkdir()
    return path, host.project / path


@pytest.fixture
def cp(host, tmp_path):
    return lambda *words: host.co("cp", *words, cwd=tmp_path)


def with_role(host, role):
    keys = address.from_seed(role.encode().ljust(32))
    assert host.co("trust", "add", keys["address"], "--role", role).returncode == 0
    return host.connect(keys=keys)


def partial_files(folder):
    return list(folder.glob(".*.part"))


def test_a_tree_goes_there_and_back_in_one_logged_call_each(host, cp, there, tmp_path):
    path, real = there
    plant(tmp_path / "tree", TREE)
    (tmp_path / "tree/run.sh").chmod(0o755)
    os.utime(tmp_path / "tree/run.sh", (0, 1_500_000_000))
    for words in (["-r", "tree", f"me@box:{path}"], [f"box:{path}/tree", "back", "-r"]):
        done = cp(*words)
        assert (done.returncode, done.out, done.err) == (0, "", "")
    for copied in (real / "tree", tmp_path / "back"):
        assert contents(copied) == contents(tmp_path / "tree")
        assert os.access(copied / "run.sh", os.X_OK) and not os.access(copied / "big", os.X_OK)
        assert (copied / "run.sh").stat().st_mtime == 1_500_000_000
    logged = [(row["tool"], row["decision"]) for row in host.audit() if path in str(row["args"])]
    assert logged == [("write", "allowed"), ("read", "allowed")]


def test_several_sources_and_a_glob(cp, there, tmp_path):
    path, _ = there
    plant(tmp_path, {"a.log": "a", "-b.log": "b", "c[1].txt": "c", ".d.log": "d", "back": None})
    assert cp("--", "a.log", "-b.log", "c[1].txt", ".d.log", f"box:{path}").returncode == 0
    done = cp(f"box:{path}/*.log", f"box:{path}/gone", f"box:{path}/c[1].txt", "back")
    assert (done.returncode, done.err) == (1, f"cannot read `{path}/gone`: No such file or directory\n")
    assert contents(tmp_path / "back") == {"a.log": "a", "-b.log": "b", "c[1].txt": "c"}


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        ("f box:docs/a.md", 126, "`docs/a.md`"),
        ("f box:uploads/../f", 126, "outside what this caller may write"),
        ("f box:uploads/.env", 126, "secret"),
        ("f box:uploads/f.lock", 126, "switched off"),
        ("box:../outside/key f", 126, "outside what this caller may read"),
        ("box:.env f", 126, "is a secret"),
        ("-r box:.co f", 126, "is a secret"),
        ("box:uploads/a/private/x f", 126, "switched off"),
        ("f box:uploads/missing/f", 1, "there is no folder `uploads/missing`"),
        ("box:docs/a.md missing/f", 1, "there is no folder `missing`"),
        ("box:docs/*.md f", 1, "there is no folder `f`"),
        ("box:docs/*.txt .", 1, "nothing matches `docs/*.txt`"),
        ("box:docs f", 1, "Copy it with -r"),
        (". box:uploads", 1, "Copy it with -r"),
        ("f gone box:uploads", 1, "cannot read `gone`"),
        ("/dev/zero box:uploads", 1, "not a file"),
        ("box:/dev/zero f", 1, "not a file"),
        ("f ./f box:uploads", 2, "two sources are named `f`"),
        ("box:docs/a.md box:uploads/a.md .", 2, "two sources are named `a.md`"),
        ("f g", 2, "one side must be HOST:PATH"),
        ("box:f box:g", 2, "one side must be HOST:PATH"),
        ("@web:f .", 2, "a group can only be the target"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(host, cp, tmp_path, words, code, says):
    plant(tmp_path, {"f": "old"})
    before = sorted(os.listdir(host.project / "uploads"))
    done = cp(*words.split())
    assert (done.returncode, len(done.err.splitlines())) == (code, 1), done.err
    assert says in done.err
    assert (contents(tmp_path), contents(host.project / "docs")) == ({"f": "old"}, {"a.md": "a"})
    assert sorted(os.listdir(host.project / "uploads")) == before


def test_two_globs_never_replace_what_the_other_brought(cp, there, tmp_path):
    path, real = there
    plant(real, {"a/x": "first", "b/x": "second"})
    done = cp("-p", f"box:{path}/a/*", f"box:{path}/b/*", ".")
    assert (done.returncode, contents(tmp_path)) == (1, {"x": "first"}) and "two sources are named `x`" in done.err
    plant(real, {"c/y": "third"})
    assert cp("-r", f"box:{path}/a/.", f"box:{path}/c/.", ".").returncode == 0
    assert contents(tmp_path) == {"x": "first", "y": "third"}


def test_a_download_leaves_out_secrets_and_what_is_out_of_bounds(host, cp, there, tmp_path):
    path, real = there
    links = {"out": host.project.parent / "outside", "system": Path("/etc/passwd"), "to-env": host.project / ".env"}
    links |= {"docs": host.project / "docs", "same": Path("plain"), "loop": Path("."), "broken": Path("gone")}
    links |= {"to-private": Path("private/x")}
    plant(real, {"plain": "p", "deep/.env": "TOKEN=2", "private/x": "x", **links})
    os.link(host.project / ".env", real / "hard")
    os.mkfifo(real / "pipe")
    done = cp("-r", f"box:{path}", "got")
    kept = {name: links[name] for name in ("same", "loop", "broken")}
    assert contents(tmp_path / "got") == {"plain": "p", "docs/a.md": "a", "deep": None, **kept}
    *notes, error = done.err.replace(f"{path}/", "").splitlines()
    assert done.returncode == 1 and "--allow-skipped" in error
    assert sorted(notes) == [
        "left out 1 pipe, socket or broken link: pipe",
        "left out 3 secrets: deep/.env, hard, to-env",
        "left out 4 links or paths that are out of bounds: out, private, system, ...",
    ]
    done = cp("-rL", "--allow-skipped", f"box:{path}", "followed")
    assert contents(tmp_path / "followed") == {"plain": "p", "same": "p", "docs/a.md": "a", "deep": None}
    assert done.returncode == 0 and "left out 3 pipes, sockets or broken links" in done.err


@pytest.mark.parametrize(("name", "is_whole"), [(".co/keys/k", True), ("a/.env", False), (".git/HEAD", False)])
def test_only_a_hosts_own_folder_may_be_left_out_unasked(host, there, tmp_path, name, is_whole):
    path, real = there
    remote = host.connect()
    plant(tmp_path / "tree", {"f": "f", name: "x"})
    result = remote.put(tmp_path / "tree", path)
    assert (result.ok, (real / "tree/f").read_text(), (real / "tree" / name).exists()) == (is_whole, "f", False)
    assert name.split("/")[name[0] != "."].encode() in result.stderr
    assert remote.put(tmp_path / "tree", path, allow_skipped=True).ok
    if name != ".git/HEAD":
        plant(real, {name: "x"})
        assert remote.get(path, tmp_path / "back").ok == is_whole
        assert remote.get(path, tmp_path / "back", allow_skipped=True).ok


def test_a_packages_programs_still_run(host, there, tmp_path):
    path, real = there
    script = {"pkg/cli.sh": '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/data"\n', "pkg/data": "ran"}
    plant(tmp_path / "node_modules", {**script, ".bin/pkg": Path("../pkg/cli.sh")})
    (tmp_path / "node_modules/pkg/cli.sh").chmod(0o755)
    remote = host.connect()
    assert remote.put(tmp_path / "node_modules", path).ok and remote.get(f"{path}/node_modules", tmp_path / "back").ok
    for tree in (real / "node_modules", tmp_path / "back"):
        assert subprocess.check_output(tree / ".bin/pkg") == b"ran"
    assert remote.put(tmp_path / "node_modules", path, follow_links=True).ok
    assert contents(real / "node_modules") == {**script, ".bin/pkg": script["pkg/cli.sh"]}


def test_a_stream_works_at_the_local_end(host, there, tmp_path):
    path, real = there
    plant(real, {"a": "A", "b": "B"})
    line = f"""
        {CO} cp box:{path}/a /dev/stdout | cat > got
        {CO} cp box:{path}/b /dev/stdout >> got
        mkfifo pipe; cat pipe >> got & {CO} cp box:{path}/a pipe; wait
        seq 200000 | {CO} cp /dev/stdin box:{path}/piped
        {CO} cp <(echo group) @web:{path}/substituted
        {CO} cp 'box:{path}/?' /dev/null || echo refused
    """
    done = subprocess.run(["bash", "-ec", line], cwd=tmp_path, env=host.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, (tmp_path / "got").read_text()) == (0, "refused\n", "ABA"), done.stderr
    assert (real / "piped").read_text().split() == [str(number) for number in range(1, 200_001)]
    assert (real / "substituted").read_text() == "group\n"


def test_an_upload_leaves_out_secrets_outside_links_and_git(cp, there, tmp_path):
    path, real = there
    plant(tmp_path, {"app/main.py": "m", "app/.env": "TOKEN=3", "app/out": Path("../other"), "other": "o"})
    subprocess.run(["git", "init", "-q", tmp_path / "app"], check=True)
    done = cp("-r", "app", f"box:{path}")
    assert (done.returncode, contents(real)) == (1, {"app/main.py": "m"})
    assert done.err.splitlines()[:-1] == [
        "left out 1 secret: app/.env",
        "left out 1 link or path that is out of bounds: app/out",
        f"left out 1 .git that may not be written: {path}/app/.git",
    ]


@pytest.mark.parametrize("name", ["file-link", "folder-link/key", "deep/x.lock"])
def test_what_lies_inside_an_upload_is_judged_too(host, there, tmp_path, name):
    path, real = there
    outside = host.project.parent / "outside"
    plant(real, {"file-link": outside / "key", "folder-link": outside})
    result = host.connect().put(f"{plant(tmp_path, {name: 'new'})}/.", path)
    assert result.error_kind == "blocked", result
    assert contents(outside) == {"key": "outside"}
    assert "new" not in contents(real).values()


def test_a_dishonest_caller_stays_in_the_scope(host, there):
    path, real = there
    remote = host.connect()

    def upload(stream, tool="write", **args):
        request = new_request(
            tool, {"path": path, "names": ["f"], "recursive": True} | args, 30, kind="copy", stdin=True
        )
        return CallHandle(remote._connector, request, stdin=stream).wait()

    def file(name):
        return FileEntry(name, False, 0o644, 0).record() + b"".join(files.content_records([b"new"]))

    for args in (
        {"names": ["../f"]},
        {"names": []},
        {"path": 1},
        {"path": "\ud800"},
        {"content": ""},
        {"tool": "edit"},
    ):
        assert upload(file("f") + END, **args).error == "wrong arguments for a copy"
    assert "not asked for" in upload(file("g") + END).error
    assert "not a file's name" in upload(file("../../f") + END).error
    assert "cut short" in upload(file("f")[:-1]).error
    assert contents(real) == {}
    hidden = FileEntry("f", True, 0o755, 0).record() + file(".env") + file(".GIT") + END + END
    assert upload(hidden).stderr.count(b"left out 1") == 2
    assert contents(real) == {"f": None}


def test_entries_decide_as_for_the_tools(host, there, tmp_path):
    plant(tmp_path, {"f": "f"})
    nothing, notes = with_role(host, "nothing"), with_role(host, "notes")
    assert nothing.get("docs/a.md", tmp_path).error_kind == "blocked"
    assert nothing.put(tmp_path / "f", there[0]).error_kind == "blocked"
    assert with_role(host, "filtered").put(tmp_path / "f", there[0]).error_kind == "blocked"
    assert notes.get(".", tmp_path).error_kind == "blocked"
    assert notes.get("docs", tmp_path).text == "1 file, 1 byte\n"
    assert contents(tmp_path) == {"f": "f", "docs/a.md": "a"}


def test_a_login_copies_anywhere_but_for_deny_entries(host, tmp_path):
    remote = with_role(host, "login")
    plant(tmp_path, {"here/.env": "TOKEN=4", "here/app/.git/HEAD": "h", "far": None, "back": None})
    assert remote.put(tmp_path / "here/.env", tmp_path / "far").ok
    assert remote.put(tmp_path / "here/app", tmp_path / "far").ok
    assert contents(tmp_path / "far") == contents(tmp_path / "here")
    assert b"left out 1 secret" in remote.get(f"{tmp_path}/far/.", tmp_path / "back").stderr
    assert remote.get(".env", tmp_path / "back").ok
    assert contents(tmp_path / "back") == {".env": "TOKEN=1", "app/.git/HEAD": "h"}
    assert remote.put(tmp_path / "here/.env", tmp_path / "x.lock").error_kind == "blocked"


def test_an_own_tool_named_read_gives_no_download(start_host, tmp_path):
    script = "from connectonion import Agent, host\ndef read(): return 'x'\n"
    script += "host(Agent('box', tools=[read]), port=PORT, bind='127.0.0.1')"
    host = start_host(script=script, yaml="defaults: false\npermissions: {read: true}\n")
    plant(host.project, {"f": "f"})
    assert host.connect().get("f", tmp_path).error_kind == "blocked"


def test_a_dishonest_host(start_host, tmp_path):
    script = "from connectonion import Agent, host\nfrom connectonion.tools.sender import Sender\n"
    script += "Sender.stream = lambda *_, **__: iter([open('stream', 'rb').read()])\n"
    host = start_host(script=script + "host(Agent('box'), port=PORT, bind='127.0.0.1')")
    plant(tmp_path, {"to": None})
    for name in ("../escaped", ".bashrc", "\x1b[2J"):
        entry = FileEntry(name, False, 0o644, 0).record()
        plant(host.project, {"stream": entry + b"".join(files.content_records([b"x"])) + END})
        done = host.co("cp", f"{host.address}:asked", ".", cwd=tmp_path / "to")
        assert (done.returncode, done.err.rstrip().isprintable(), contents(tmp_path)) == (1, True, {"to": None})


def test_a_full_disk_at_either_end(host, start_host, there, tmp_path):
    def on_a_small_disk(folder):
        return ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--size", "1048576", "--tmpfs", str(folder)]

    plant(tmp_path, {"big": bytes(8 << 20), "old": "old", "project/disk": None})
    wrapper = on_a_small_disk(tmp_path / "project/disk")
    small = start_host(project=tmp_path / "project", yaml="write: [disk]\n", wrapper=wrapper).connect()
    assert small.put(tmp_path / "old", "disk/f").ok
    said = "cannot write `disk/f`: No space left on device. It was left as it was."
    assert small.put(tmp_path / "big", "disk/f").error == said
    assert small.call("bash", command="ls -A disk && cat disk/f").text == "f\nold"

    plant(there[1], {"big": bytes(8 << 20)})
    line = f"printf old > disk/f; {CO} cp box:{there[0]}/big disk/f; echo $?; ls -A disk; cat disk/f"
    done = subprocess.run([*wrapper, "sh", "-c", line], cwd=tmp_path / "project", env=host.env, capture_output=True)
    assert (done.stdout, done.stderr) == (b"1\nf\nold", f"{said}\n".encode())


@pytest.mark.parametrize(
    ("is_upload", "ending", "code"),
    [(True, signal.SIGINT, 130), (True, signal.SIGKILL, -9), (False, signal.SIGTERM, 143), (False, "cut", 255)],
)
def test_an_interrupted_copy_leaves_the_old_file_and_no_other(host, there, tmp_path, is_upload, ending, code):
    path, real = there
    source, target = (tmp_path, real) if is_upload else (real, tmp_path)
    os.truncate(plant(source, {"f": ""}) / "f", ENDLESS)
    plant(target, {"f": "old"})
    with Proxy(host.port, delay=0.05) as proxy:
        words = ["f", f"{host.address}:{path}"] if is_upload else [f"{host.address}:{path}/f", "."]
        with subprocess.Popen([CO, "cp", "--url", proxy.url, *words], cwd=tmp_path, env=host.env) as process:
            try:
                wait_for(lambda: partial_files(target), "the partial file")
                proxy.cut() if ending == "cut" else process.send_signal(ending)
                assert process.wait(30) == code
            finally:
                process.kill()
                (source / "f").unlink()
        wait_for(lambda: not partial_files(target), "the partial file to go")
    assert contents(target) == {"f": "old"}


def test_the_async_twins_and_their_ends(host, there, tmp_path):
    path, real = there
    remote = host.connect()
    plant(tmp_path, {"tree/f": "f", "endless": ""})
    os.truncate(tmp_path / "endless", ENDLESS)

    async def cancel(copying, folder):
        task = asyncio.create_task(copying)
        await asyncio.to_thread(wait_for, lambda: partial_files(folder), "the partial file")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(wait_for, lambda: not partial_files(folder), "the partial file to go")

    async def main():
        assert (await remote.put_async(tmp_path / "tree", path)).text == "1 file, 1 byte\n"
        assert (await remote.get_async(f"{path}/tree", tmp_path / "back")).ok
        assert "No such file" in (await remote.put_async(tmp_path / "gone", path)).error
        assert (await remote.put_async(tmp_path / "endless", path, timeout=0.1)).error_kind == "timeout"
        await cancel(remote.put_async(tmp_path / "endless", path), real)
        (tmp_path / "endless").rename(real / "endless")
        await cancel(remote.get_async(f"{path}/endless", tmp_path), tmp_path)
        (real / "endless").unlink()

    asyncio.run(main())
    assert (contents(tmp_path), contents(real)) == ({"tree/f": "f", "back/f": "f"}, {"tree/f": "f"})


def test_a_group_and_a_list(host, start_host, cp, there, tmp_path, monkeypatch):
    path, real = there
    other = start_host(home=host.home, yaml="write: [uploads/open]\n")
    plant(other.project, {"uploads/open": None})
    plant(host.project, {"uploads/open": None})
    host.co("remote", "add", "other", other.address, "--url", other.url, "--group", "web")
    size = (64 << 20) + 1  # over what a group's stdin may hold
    os.truncate(plant(tmp_path, {"big": "", "f": "f"}) / "big", size)
    assert cp("big", "@web:uploads/open").returncode == 0
    assert [(each.project / "uploads/open/big").stat().st_size for each in (host, other)] == [size, size]
    piped = [CO, "cp", "/dev/stdin", "@web:uploads/open/big"]
    subprocess.run(piped, input=TREE["big"], env=host.env, check=True)
    assert {(each.project / "uploads/open/big").read_bytes() for each in (host, other)} == {TREE["big"]}

    done = cp("--fail-fast", "--parallel", "1", "f", f"other,box:{path}")
    assert (done.returncode, done.err.splitlines()[1:]) == (126, ["not started, because a host failed: box"])
    assert (done.err.partition(" command")[0], contents(real)) == ("other: blocked:", {})

    monkeypatch.setenv("HOME", str(host.home))
    with connect_group("other,box") as group:
        for results in (group.put(tmp_path / "f", path), asyncio.run(group.put_async(tmp_path / "f", path))):
            assert [(name, result.error_kind) for name, result in results.items()] == [
                ("other", "blocked"),
                ("box", None),
            ]
    assert contents(real) == {"f": "f"}


@pytest.mark.parametrize("is_upload", [True, False])
def test_a_terminal_gets_a_progress_bar(host, there, tmp_path, is_upload):
    path, real = there
    plant(tmp_path if is_upload else real, {"tree/a": bytes(1_000_000), "tree/b": bytes(500_000)})
    words = ["tree", f"box:{path}"] if is_upload else [f"box:{path}/tree", "."]
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb"):
        subprocess.run(
            [CO, "cp", "-r", *words], cwd=tmp_path, env=host.env | {"TERM": "xterm"}, stderr=terminal, check=True
        )
        assert b"[####################] 100% 1.5 MB" in shown.read(65536)


def test_small_files_share_their_messages(host, there, tmp_path):
    plant(tmp_path, {f"tree/{number}": "x" for number in range(1000)})
    turns = []
    with Proxy(host.port, tamper=lambda data, to_host: turns.append(to_host) or data) as proxy:
        remote = host.connect(url=proxy.url)
        assert remote.put(tmp_path / "tree", there[0]).text == "1000 files, 1000 bytes\n"
        assert remote.get(f"{there[0]}/tree", tmp_path / "back").text == "1000 files, 1000 bytes\n"
    assert len(turns) < 50
