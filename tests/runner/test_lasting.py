"""A sandbox to spend a day in: what outlasts an edit or a restart, what ends it, and the way out of each limit."""

import json
import os
import platform
import shlex
import subprocess
import tarfile
from pathlib import Path

import pytest

from connectonion import address
from support.confinement import USERS, with_mounts, without
from support.hosts import Host, co, descendants, wait_for

pytestmark = pytest.mark.xdist_group("lasting")

SERVER = "echo kept > /tmp/note; (setsid sleep 600 > /dev/null 2>&1 &)"
STILL_THERE = "pgrep -x sleep > /dev/null && cat /tmp/note"
ROLE = {"extends": "coder", "draft": False, "read": ["."], "write": ["out"]}


def settings(role=(), **more):
    return json.dumps({"roles": {"dev": ROLE | dict(role)}, **more})


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """An ordinary user's host, with the project in the home folder and a kernel from before `mount_setattr`."""
    home = tmp_path_factory.mktemp("lasting")
    home.chmod(0o755)
    project = home / "work/project"
    files = {"work/project/src/app.py": "app", "work/project/src/.env": "CANARY", "data/rows": "rows"}
    files |= {"data/.env": "CANARY", "disk/file": "disk", ".config/git/ignore": ".idea/", "work/project/.idea/a": ""}
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"{text}\n")
    (home / "data/mounted").mkdir()
    subprocess.run(["git", "init", "-q", project], check=True)
    keys = address.generate()
    assert co("init", cwd=project, home=home).returncode == 0
    (project / ".co/host.yaml").write_text(settings())
    assert co("trust", "add", keys["address"], "--name", "ann", "--role", "dev", cwd=project, home=home).returncode == 0
    become = USERS["ordinary"] if os.geteuid() == 0 else ["unshare", "--map-user=1000"]
    wrapper = with_mounts((home / "disk", home / "data/mounted")) + without("mount_setattr") + become
    with Host(project, home, "--trust", "open", env={"PATH": "/usr/sbin:/usr/bin:/bin"}, wrapper=wrapper) as host:
        host.ann = keys
        yield host


@pytest.fixture
def run(host):
    host.write_yaml(settings())
    with host.connect(keys=host.ann) as remote:
        assert remote.call("bash", command="co sandbox restart").ok
        yield lambda line: remote.call("bash", command=line)


def said(result):
    return f"{result.text}{(result.stderr or b'').decode()}{result.error or ''}"


def test_home_is_on_disk_but_not_for_a_stranger(host, run):
    assert run(f"mkdir -p ~/backup out/media && echo film > out/media/a && mv out/media ~/backup/; {SERVER}").ok
    assert host.connect(keys=address.generate()).call("bash", command="co sandbox restart").ok
    assert run(STILL_THERE).text == "kept\n"
    assert run("co sandbox restart").ok
    assert run("cat ~/backup/media/a; ls /tmp/note; pgrep sleep").text == "film\n"
    host.write_yaml(settings(permissions={"bash": {"allowed": True, "sandbox": True}}))
    assert host.connect(keys=address.generate()).call("bash", command="echo mine > ~/a; cat ~/a").text == "mine\n"
    [kept] = host.home.glob(".co/kept/*/*")
    assert (kept / "home/backup/media/a").read_text() == "film\n"
    assert not run("mv ~/work ~/elsewhere").ok  # the project would leave its masks' paths
    assert run("chmod 0 ~/work ~").ok and run("co sandbox restart").ok and run("cat src/app.py").text == "app\n"


@pytest.mark.parametrize(
    ("role", "more", "line"),
    [
        ({"network": ["example.com"]}, {}, 'test -n "$https_proxy"'),
        ({"network": True}, {}, "true"),
        ({}, {"permissions": {"Bash(uptime)": {"allowed": True, "callers": ["bob"]}}}, "true"),
        ({}, {"secrets": ["~/token"]}, "true"),
        ({"read": [".", "~/data"]}, {}, "cd ~/data && cat rows mounted/file && ! cat .env && ! touch a mounted/a"),
        (
            {"read": ["~"]},
            {},
            "cat ../../data/rows && ! cat ../../data/.env && touch ~/new && grep :$HOME: /etc/passwd",
        ),
        ({"write": ["."]}, {}, "touch src/new && ! cat src/.env && ! mv src old && ! touch .git/a && ! touch .co/a"),
        ({}, {"limits": {"sandbox_processes": 2000}}, "test $(ulimit -u) = 2000 && ! ulimit -u 3000"),
        ({}, {"limits": {"sandbox_tmp_bytes": 5 << 30}}, "df --output=size /tmp | grep 5242880"),
    ],
)
def test_an_edit_that_takes_nothing_ends_nothing_and_applies_at_once(host, run, role, more, line):
    assert run(SERVER).ok
    host.write_yaml(settings(role, **more))
    result = run(line)
    assert result.ok and "CANARY" not in result.text, said(result)
    assert run(STILL_THERE).text == "kept\n"


def test_a_process_from_before_a_wider_scope_still_gets_no_new_secret(host, run):
    waits = "until [ -e /tmp/go ]; do sleep 0.02; done; cat app.py .env .env.new > /tmp/part; mv /tmp/part /tmp/seen"
    assert run(f"cd src; ({waits}) > /dev/null 2>&1 &").ok
    host.write_yaml(settings({"write": ["."]}))
    assert run("touch src/new").ok
    (host.project / "src/.env.new").write_text("CANARY")
    assert run("touch /tmp/go; until [ -e /tmp/seen ]; do sleep 0.02; done; cat /tmp/seen").text == "app\n"


@pytest.mark.parametrize(
    ("words", "lost"),
    [
        (["allow", "--remove", "--write", "out", "--role", "dev"], "a path that it could write"),
        (["deny", "bash", "--for", "ann"], "a command"),
        (["policy", "apply", "less.yaml"], "a path that it could read"),
    ],
)
def test_an_edit_that_takes_something_ends_its_processes_and_says_so(host, run, words, lost):
    (host.project / "less.yaml").write_text(settings({"read": ["src"]}))
    assert run(SERVER).ok and host.commands()
    done = host.co(*words)
    assert f"ann lost {lost}, so the processes and terminals in its sandbox are ended" in done.err, done.err
    subprocess.run(["chown", "-R", "--reference", host.project, host.project / ".co"], check=True)
    wait_for(lambda: not host.commands())


def test_an_admins_visit_and_a_slow_line_undo_no_edit(host, run):
    entries = {f"Bash({name} *)": {"allowed": True, "sandbox": True} for name in ("sh", "cat")}
    role = {"extends": "reader", "permissions": entries}
    host.write_yaml(settings(role))
    assert run(f"sh -c '{SERVER}'").ok
    assert host.call("sleep 0.3", options=["--in", "ann"]).returncode == 0
    with host.connect(keys=host.ann) as remote:
        events = remote.stream(
            "bash", command="sh -c 'echo; until [ -e /tmp/go ]; do sleep 0.02; done' && cat /tmp/note"
        )
        next(events)
        host.write_yaml(settings(role | {"read": [".", "~/data"]}))
        assert run("sh -c 'cat ~/data/rows && touch /tmp/go'").ok
        assert b"kept" in b"".join(getattr(event, "data", b"") for event in events)
    assert run(f"sh -c 'sleep 0.5; {STILL_THERE}'").text == "kept\n"


def test_an_idle_sandbox_is_ended_but_not_one_with_a_process(host, run):
    host.write_yaml(settings(limits={"sandbox_idle_seconds": 0.3}))
    sleeper = "(setsid sh -c 'sleep 1 & : > ~/asleep; wait; touch ~/woke' > /dev/null 2>&1 &)"
    assert run(f"echo kept > ~/idle; {sleeper}; until [ -e ~/asleep ]; do sleep 0.01; done").ok
    family = len(descendants(host.process.pid))
    wait_for(lambda: len(descendants(host.process.pid)) <= family - 5)  # with the keeper, bubblewrap and the spawner
    assert run("cat ~/idle ~/woke").text == "kept\n"


def test_the_limit_on_processes_is_named_with_the_way_out(host, run):
    host.write_yaml(settings(limits={"sandbox_processes": 20}))
    fill = "while (defined($pid = fork)) { if (!$pid) { close STDOUT; close STDERR;"
    fill += " while (1) { select undef, undef, undef, 0.2; fork } } } exit 1"
    filling = run(f"exec perl -e {shlex.quote(fill)}")
    refused = wait_for(lambda: None if (result := run("true")).ok else result)
    for result in (filling, refused):
        assert "(limits: sandbox_processes)" in said(result) and "co sandbox restart" in said(result)
    assert run("co sandbox restart").ok and run("ls | wc -l").ok


def test_it_gets_a_part_of_the_owners_inotify_watches(run):
    watch_all = "for (1..$ARGV[0]) { $n++ if syscall($ARGV[1], 0) >= 0 } print $n"
    most = int(Path("/proc/sys/fs/inotify/max_user_instances").read_text())
    number = {"x86_64": 294, "aarch64": 26}[platform.machine()]  # inotify_init1
    assert 0 < int(run(f"perl -e {shlex.quote(watch_all)} {most // 4 + 8} {number}").text) <= most // 4


def test_a_socket_that_it_makes_in_place_is_its_own(run):
    serve = "import socket as s, time; a = s.socket(s.AF_UNIX); a.bind('out/a.sock'); a.listen(); time.sleep(600)"
    connect = "import socket as s; s.socket(s.AF_UNIX).connect('out/a.sock')"
    assert run(
        f'python3 -Sc "{serve}" >&- 2>&- & echo $! >/tmp/p; until [ -e out/a.sock ]; do sleep 0.01; done; sleep 0.05'
    ).ok
    assert run(f'python3 -Sc "{connect}"').ok
    assert run("kill -9 $(cat /tmp/p); while kill -0 $(cat /tmp/p); do sleep 0.01; done").ok
    assert run("co sandbox restart").ok and run("rm out/a.sock").ok


def test_git_ignores_what_the_owners_git_does(run):
    status = run("git status --short").text
    assert "?? src/" in status and ".idea" not in status


def test_threads_cost_only_the_memory_that_they_use(host, run):
    host.write_yaml(settings(limits={"sandbox_memory_bytes": 256 << 20}))
    threads = "import _thread, time\nfor n in range(200): _thread.start_new_thread(time.sleep, (9,))"
    assert run(f"python3 -Sc {shlex.quote(threads)}").ok


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the program is in x86 assembly")
def test_a_32_bit_program_runs_and_is_bound_too(run):
    unshare = "mov $310, %eax; mov $0x10000000, %ebx; int $0x80; neg %eax; mov %eax, %ebx; mov $1, %eax; int $0x80"
    build = f"echo '.globl _start; _start: {unshare}' | gcc -m32 -nostdlib -static -x assembler - -o /tmp/old"
    assert run(f"{build} && /tmp/old; echo $?").text == "1\n"  # EPERM


def test_a_root_host_in_a_linked_worktree_on_a_machine_that_only_dns_names(start_host, tmp_path):
    main, project = tmp_path / "main", tmp_path / "linked"
    git = ["git", "-C", main, "-c", "user.name=a", "-c", "user.email=a@b.c"]
    subprocess.run(["git", "init", "-q", main], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    subprocess.run([*git, "worktree", "add", "-q", project], check=True)
    subprocess.run([*git, "remote", "add", "origin", "https://ann:CANARY@example.com/a"], check=True)
    (main / "notes").write_text("CANARY")
    with tarfile.open(project / "theirs.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("theirs")
        member.uid = member.gid = 1000
        archive.addfile(member)
    (ssl := tmp_path / "ssl").mkdir()
    (tmp_path / "bundle").write_text("trusted\n")
    (ssl / "ca-bundle.pem").symlink_to(tmp_path / "bundle")  # as on openSUSE
    named = ["unshare", "--uts", "sh", "-c", 'hostname known-to-dns && exec "$@"', "sh"]
    yaml = json.dumps({"write": ["."], "permissions": {"bash": {"allowed": True, "sandbox": True}}})
    remote = start_host(project=project, yaml=yaml, wrapper=with_mounts((ssl, "/etc/ssl")) + named).connect()
    line = (
        "git log --format=%s && hostname -f && cat /etc/ssl/*.pem && tar xzf theirs.tar.gz && git remote get-url origin"
    )
    result = remote.call("bash", command=f"{line} && ! git branch new && ! grep -r CANARY {main}")
    assert result.ok and result.text.split() == ["first", "known-to-dns", "trusted", "https://example.com/a"], said(
        result
    )
