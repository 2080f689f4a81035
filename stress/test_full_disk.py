"""On a full disk nothing runs unlogged, nothing stored is lost, the host says so, and an admin can mend it.

The scenario runs as a script, in a mount namespace of its own with a small tmpfs.
"""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from connectonion import address
from support.hosts import ALLOW_SH, Host, co, wait_for

_ON_A_SMALL_DISK = 'mount -t tmpfs -o size=2m tmpfs "$1" && exec "$2" "$3" "$1"'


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


def health(host):
    try:
        answer = urllib.request.urlopen(f"http{host.url[2:]}/health")
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, json.load(answer)["status"]


def add_caller(host, *options):
    keys = address.from_seed(os.urandom(32))
    assert host.co("trust", "add", keys["address"], *options).returncode == 0
    return keys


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
        remote, admin_keys = host.connect(keys=add_caller(host)), add_caller(host, "--admin")
        admin, as_admin = host.connect(keys=admin_keys), {"env": {"CO_KEY": address.to_text(admin_keys)}}
        token = host.co("trust", "invite").out.strip()
        before = stored(host)
        assert (host.project / ".co/tmp").is_dir(), "on a full ext4, unlike here, it could not be made later"
        fill(disk)
        remote.call("bash", command="uname")  # the sandbox now has a rule for the filler

        results = [remote.call("bash", command=f"sh -c 'echo {n} >> {roomy}/marks'") for n in range(120)]
        assert results[-1].error.startswith("blocked: the host's disk is full"), results[-1]
        assert health(host) == (503, "the host's disk is full")
        doctor = host.co("doctor", host.address, **as_admin)
        assert (doctor.returncode, "disk is full" in doctor.out) == (255, True), doctor.out
        assert admin.call("bash", command="df .").ok
        assert host.audit()[-1]["args"] == {"command": "df ."}, "it is on the disk while that is still full"
        assert all(admin.call("bash", command=f"echo {n}").ok for n in range(500)), "more than the reserve holds"
        for words in (["allow", "Bash(make)"], ["trust", "invite"], ["trust", "block", "0x" + "1" * 64]):
            assert_says_so(host.co(*words))
        assert_says_so(co("init", cwd=fresh, home=host.home))
        assert_says_so(co("call", "--url", host.url, host.address, "pwd", home=newcomer))
        assert co("join", token, home=guest).returncode != 0
        assert stored(host) == before

        allowed = host.co("--on", host.address, "allow", "Bash(rm ../filler)", **as_admin)
        assert allowed.returncode == 0, allowed.err
        fill(disk)  # whatever filled it has not stopped
        assert admin.call("bash", command="rm ../filler").ok
        wait_for(lambda: remote.call("bash", command="pwd").ok, "the host to find room again")
        assert health(host) == (200, "healthy")
        commands = [row["args"].get("command") for row in host.audit() if row["exit_code"] == 0]
        assert {"rm ../filler", *(f"echo {n}" for n in range(500))} <= set(commands)
        assert_says_so(host.call("head -c 5000000 /dev/zero", options=["--out", saved]))
        assert saved.read_text() == "good"
        wait_for(lambda: os.statvfs(disk).f_bavail > 100, "the deleted part's room to come back")
        joined = co("join", token, home=guest)
        assert joined.returncode == 0, joined.err
        assert co("init", cwd=fresh, home=host.home).returncode == co("status", home=newcomer).returncode == 0
        ran = (roomy / "marks").read_text().split()
        logged = [row for row in host.audit() if row["decision"] == "allowed" and "marks" in str(row["args"])]
        assert len(ran) == len(logged) == sum(result.ok for result in results)

        wait_for((host.project / ".co/audit/spare").exists, "the spare room to be set aside again")
        host.stop()
        fill(disk)
        host.start()
        assert host.connect().call("bash", command="rm ../filler").ok, "a host starts on a full disk too"


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))
