"""A host's own files, under a flood of refusals and under an operator's hands."""

import shutil

import pytest

from stress.rig import figure, scaled, trust
from support.hosts import Host
from support.relays import new_keys


@pytest.mark.timeout(600)
def test_a_flood_of_large_refusals_pushes_no_record_out(start_capped_host):
    host, keys, count = start_capped_host(), new_keys(), max(scaled(1000), 151)
    trust(host.project, [keys["address"]])
    assert host.connect().call("bash", command="echo first").ok
    flooder = host.connect(keys=keys)
    for _ in range(count):
        assert not flooder.call("bash", command="😀" * (128 << 10)).ok
    size = sum(path.stat().st_size for path in (host.project / ".co/audit").glob("*.jsonl"))
    figure(f"{count:,} refusals of 131,072 emoji took {size / 2**20:.1f} MiB of the log")
    assert size < 10 << 20
    assert host.audit()[0]["args"] == {"command": "echo first"}


def test_a_project_is_swapped_under_a_running_host(start_capped_host, tmp_path):
    host = start_capped_host(project=tmp_path / "proj")
    remote = host.connect()
    assert remote.call("bash", command="ls").ok
    shutil.copytree(host.project, tmp_path / "proj.new", symlinks=True)
    host.project.rename(tmp_path / "proj.old")
    for _ in range(scaled(1000)):
        assert not remote.call("bash", command="ls").ok
    assert not host.project.exists()
    (tmp_path / "proj.new").rename(host.project)
    assert remote.call("bash", command="ls").ok
    assert [row["decision"] for row in host.audit()] == ["allowed", "allowed"]


def test_looking_after_a_clean_makes_no_key(start_capped_host):
    host = start_capped_host()
    shutil.rmtree(host.project / ".co/keys")
    assert "has no key" in host.co("status").err
    assert not (host.project / ".co/keys").exists()


def test_the_scratch_folder_is_made_again_after_every_clean(start_capped_host):
    host = start_capped_host()
    remote = host.connect()
    (host.project / "big").write_text("".join(f"{n}\n" for n in range(100_000)))
    for _ in range(scaled(10)):
        assert remote.call("bash", command="sort -S 100K big | wc -l").text == "100000\n"
        shutil.rmtree(host.project / ".co/tmp", ignore_errors=True)


def test_no_second_host_starts_under_any_home(start_capped_host, tmp_path):
    host = start_capped_host()
    remote = host.connect()
    for number in range(scaled(10)):
        second = Host(host.project, tmp_path / str(number)).co("host", "--port", 0, "--bind", "127.0.0.1")
        assert "already runs" in second.err
        assert remote.call("bash", command="sort .co/host.yaml").ok
