"""The sandbox with slow toolchains, huge trees and a disk that fills."""

import json
import os
import pwd
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from connectonion import address
from support.confinement import OWN_MOUNTS
from support.hosts import descendants, wait_for
from support.toolchains import INSTALLED, build_and_test, coders_host

ALL = INSTALLED / "all"
IN_PLACE = json.dumps({"write": ["."], "permissions": {"bash": {"allowed": True, "sandbox": True}}})


@pytest.mark.parametrize("name", ["go", "rust", "java", "cmake"])
def test_a_project_builds_and_passes_its_test(tmp_path, name):
    env = {"PATH": f"{ALL}/bin:/usr/bin:/bin", "JAVA_HOME": f"{ALL}/lib/jvm"}
    with coders_host(tmp_path, env) as host:
        build_and_test(host, name)


def test_toolchains_that_were_unpacked_from_their_makers_archives(tmp_path):
    """Each has only its own folder: a JDK with no `jmods`, as Temurin 24 is, Maven and CMake."""
    jdk, maven, cmake = (tmp_path / name for name in ("jdk", "maven", "cmake"))
    shutil.copytree(ALL / "lib/jvm", jdk, ignore=shutil.ignore_patterns("jmods"), ignore_dangling_symlinks=True)
    shutil.copytree((ALL / "bin/mvn").resolve().parents[1], maven)
    for part in (*ALL.glob("bin/c[mt][ae][ks][et]"), *ALL.glob("share/cmake-*")):
        (cmake / part.parent.name).mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "-r", part, cmake / part.parent.name], check=True)
    for prefix in (jdk, cmake):  # conda's builds use its own copies of the C++ library and others
        (prefix / "lib").mkdir(exist_ok=True)
        subprocess.run(["cp", "-an", *ALL.glob("lib/lib*.so*"), prefix / "lib"], check=False)
    with coders_host(tmp_path, {"PATH": f"{jdk}/bin:{maven}/bin:{cmake}/bin:/usr/bin:/bin"}) as host:
        build_and_test(host, "java")
        build_and_test(host, "cmake")


def test_rustup_with_its_home_named(tmp_path):
    home = Path(pwd.getpwuid(os.getuid()).pw_dir)
    if not (home / ".rustup/toolchains").exists():
        pytest.skip("rustup is not installed for this user")
    with coders_host(tmp_path, {"PATH": f"{home}/.cargo/bin:/usr/bin:/bin", "RUSTUP_HOME": f"{home}/.rustup"}) as host:
        build_and_test(host, "rust")


def test_a_shim_of_mise_runs_the_owners_version(tmp_path):
    home = tmp_path / "home"
    env = {"HOME": str(home), "PATH": f"{home}/.local/share/mise/shims:{home}/.local/bin:/usr/bin:/bin"}
    env["MISE_OFFLINE"] = "1"
    version = subprocess.check_output([INSTALLED / "quick/bin/node", "-p", "process.versions.node"], text=True).strip()
    shutil.copytree(INSTALLED / "quick", home / f".local/share/mise/installs/node/{version}", symlinks=True)
    for folder in (".local/bin", ".config/mise"):
        (home / folder).mkdir(parents=True)
    (home / ".local/bin/mise").symlink_to(ALL / "bin/mise")
    (home / ".config/mise/config.toml").write_text(f'[tools]\nnode = "{version}"\n[env]\nTOKEN = "CANARY"\n')
    subprocess.run(["mise", "reshim"], env=env, cwd=home, check=True)
    with coders_host(tmp_path, env) as host:
        result = host.connect(keys=host.coder).call("bash", command="node -p 'process.version + process.env.TOKEN'")
        assert result.text == f"v{version}undefined\n", result.error


def processor_seconds(host):
    stats = (Path(f"/proc/{pid}/stat").read_text() for pid in (host.process.pid, *descendants(host.process.pid)))
    return sum(int(ticks) for stat in stats for ticks in stat.rpartition(")")[2].split()[11:13]) / 100


def test_the_host_is_idle_after_80000_folders_have_come_and_gone(start_host):
    host = start_host(yaml=IN_PLACE)
    remote = host.connect()
    for line in (
        "mkdir big; cd big; echo {1..80}/{1..1000} | xargs mkdir -p",
        "rm -r big",
        "setsid sleep 99 >&- 2>&- &",
    ):
        assert remote.call("bash", command=line, timeout=600).ok
    time.sleep(3)
    before = processor_seconds(host)
    time.sleep(10)
    assert processor_seconds(host) - before < 0.3


def test_the_first_call_grows_with_the_number_of_nested_repositories(start_host, tmp_path):
    subprocess.run(["git", "init", "-q", "--template=", tmp_path / "sample"], check=True)
    costs = []
    for count in (1000, 8000):
        project = tmp_path / str(count)
        for number in range(count):
            shutil.copytree(tmp_path / "sample", project / f"{number // 100}/{number}")
        host = start_host(project=project, yaml=IN_PLACE)
        assert host.connect().call("bash", command="touch 0/7/file && ! touch 0/7/.git/file", timeout=600).ok
        costs.append(processor_seconds(host))
        host.stop()
    print(f"\nprocessor seconds for 1,000 and 8,000: {costs}")
    assert costs[1] < 12 * costs[0]


def test_a_clone_in_place_never_fails(start_host):
    host = start_host(yaml=IN_PLACE)
    git = ["git", "-C", host.project, "-c", "user.name=a", "-c", "user.email=a@b.c"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    remote = host.connect()
    for number in range(20):
        result = remote.call("bash", command=f"git clone -q . sub{number}")
        assert result.ok, result.error


@pytest.mark.parametrize(
    "filler",
    [
        "while head -c 1M /dev/zero >> ~/big; do sleep 0.01; done",
        "exec perl -e 'open F, \">$ENV{HOME}/big\"; select undef, undef, undef, 0.01 while syswrite F, 0 x 2**20'",
    ],
)
def test_the_sandbox_that_fills_the_disk_is_ended_and_no_other(start_host, private_home, filler):
    kept, bystander = private_home / ".co/kept", address.generate()
    kept.mkdir(parents=True)
    small = [*OWN_MOUNTS, "sh", "-c", f'mount -t tmpfs -o size=200M small {kept} && exec "$@"', "sh"]
    yaml = json.dumps({**json.loads(IN_PLACE), "limits": {"disk_free_bytes": 100 << 20}})
    host = start_host(yaml=yaml, wrapper=small)
    assert host.co("trust", "add", bystander["address"]).returncode == 0
    other, remote = host.connect(keys=bystander), host.connect()
    assert other.call("bash", command="setsid sleep 99 >&- 2>&- &").ok
    assert "disk_free_bytes" in remote.call("bash", command=filler).error
    assert 100 << 20 < int(remote.call("bash", command="stat -c %s ~/big").text) < 160 << 20
    assert not remote.call("bash", command="fallocate -l 20M ~/more").ok
    assert remote.call("bash", command="rm ~/big").ok
    assert wait_for(lambda: other.call("bash", command="pgrep sleep").ok, seconds=1)
