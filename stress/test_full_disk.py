"""On a full disk nothing runs unlogged, nothing stored is lost, and all works again once there is room.

The scenario runs as a script, in a mount namespace of its own with a small tmpfs.
"""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from support.hosts import ALLOW_SH, Host, co, wait_for

_ON_A_SMALL_DISK = 'mount -t tmpfs -o size=1m tmpfs "$1" && exec "$2" "$3" "$1"'


def test_a_full_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _ON_A_SMALL_DISK, "sh", disk, sys.executable]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1] / "tests")}
    subprocess.run([*command, __file__], env=environment, check=True, timeout=120)


def fill(disk):
    with suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
        for _ in range(1000):
            filler.write(bytes(4096))


def assert_says_so(done):
    assert done.returncode and "No space left" in done.err and done.err.count("\n") == 1, (done.args, done.err)


def stored(host):
    files = [path for path in (host.project / ".co").rglob("*") if path.is_file() and "audit" not in str(path)]
    return {path: path.read_bytes() for path in files if path.suffix != ".lock"}


def scenario(disk):
    roomy = disk.parent
    host = Host(disk / "project", disk / "home", yaml=ALLOW_SH)
    host.log_path = roomy / "host.log"
    (guest := roomy / "guest").mkdir()
    (newcomer := disk / "newcomer").mkdir()
    (fresh := disk / "fresh").mkdir()
    (roomy / "marks").touch()
    (saved := disk / "saved").write_text("good")
    with host:
        remote, token = host.connect(), host.co("trust", "invite").out.strip()
        before = stored(host)
        fill(disk)
        remote.call("bash", command="uname")  # the sandbox now has a rule for the filler

        results = [remote.call("bash", command=f"sh -c 'echo {n} >> {roomy}/marks'") for n in range(40)]
        assert (results[-1].error_kind, "No space left" in results[-1].error) == ("blocked", True), results[-1]
        for words in (["allow", "Bash(make)"], ["trust", "invite"], ["trust", "block", "0x" + "1" * 64]):
            assert_says_so(host.co(*words))
        assert_says_so(co("init", cwd=fresh, home=host.home))
        assert_says_so(co("call", "--url", host.url, host.address, "pwd", home=newcomer))
        assert co("join", token, home=guest).returncode != 0
        assert stored(host) == before

        (disk / "filler").unlink()
        wait_for(lambda: remote.call("bash", command="pwd").ok, "the host to find room again")
        assert_says_so(host.call("head -c 5000000 /dev/zero", options=["--out", saved]))
        assert saved.read_text() == "good"
        wait_for(lambda: os.statvfs(disk).f_bavail > 100, "the deleted part's room to come back")
        joined = co("join", token, home=guest)
        assert joined.returncode == 0, joined.err
        assert co("init", cwd=fresh, home=host.home).returncode == co("status", home=newcomer).returncode == 0
        ran = (roomy / "marks").read_text().split()
        logged = [row for row in host.audit() if row["decision"] == "allowed" and "marks" in row["args"]["command"]]
        assert len(ran) == len(logged) == sum(result.ok for result in results)


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))
