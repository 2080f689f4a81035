"""Jobs through a faulty network, on a disk that they fill, and in their tens of thousands."""

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

from connectonion import address
from connectonion.core.result import Outcome
from connectonion.state.job_store import JobRecord, JobStore
from stress.rig import figure, scaled, trust
from support.hosts import ALLOW_SH, Host
from support.job_storm import run_storm

_ON_A_SMALL_DISK = 'mount -t tmpfs -o size=8m tmpfs "$1" && exec "$2" "$3" "$1"'


def test_retried_jobs_run_exactly_once(start_host, tmp_path):
    jobs = scaled(500)
    counts = run_storm(start_host, tmp_path / "elsewhere", jobs=jobs, clients=12, seconds_between_kills=5)
    figure(f"{jobs} named jobs each ran once, and every stream was whole: {counts}")


def store_finished_jobs(project, caller, count):
    """As a host leaves them, each with a line of output, but without a wait for the disk."""
    store, now = JobStore(str(project)), time.time()
    for number in range(count):
        job = store.new(JobRecord(caller, f"job-{number}", caller, "", "make", now - count + number))
        os.makedirs(job.folder)
        store.write(job, 1, b"done\n", 1 << 30)
        store.end(job, Outcome(exit_code=0))
        fields = asdict(job.record) | {"version": 2, "outcome": job.record.outcome._asdict()}
        Path(job.folder, "job.json").write_text(json.dumps(fields))


def test_many_finished_jobs_delay_no_other_call(start_host, tmp_path):
    count, keys, limits = scaled(50_000), address.generate(), "limits: {job_output_bytes: 1MiB%s}\n"
    store_finished_jobs(tmp_path, keys["address"], count - 1)
    trust(tmp_path, [keys["address"]])
    host = start_host(project=tmp_path, yaml=ALLOW_SH + limits % "")
    theirs, owner, bystander = host.connect(keys=keys), host.connect(), host.connect()
    # The event loop's own time on a processor, which a busy machine does not inflate.
    schedstat = Path(f"/proc/{host.process.pid}/task/{host.process.pid}/schedstat")
    waits, stop = [], threading.Event()

    def keep_calling():
        while not stop.wait(0.005):
            before = int(schedstat.read_text().split()[0])
            is_ok = bystander.call("bash", command="pwd").ok
            waits.append((int(schedstat.read_text().split()[0]) - before) / 1e6 if is_ok else float("inf"))

    assert all(remote.call("bash", command="pwd").ok for remote in (theirs, owner, bystander))
    (calling := threading.Thread(target=keep_calling)).start()
    try:
        loud = theirs.start("bash", command="sh -c 'head -c 5000000 /dev/zero'", job_name="loud")
        assert loud.wait().exit_code == 0
        assert len(theirs.jobs()) == len(owner.jobs()) == count
        assert owner.job(f"job-{count - 2}").wait().error_kind == "limit"
        assert sum(file.stat().st_size for file in tmp_path.glob(".co/jobs/*/*.out")) <= 1 << 20
        host.write_yaml(ALLOW_SH + limits % ", job_keep_seconds: 1s")
        time.sleep(1)
        assert theirs.jobs() == []
    finally:
        stop.set()
        calling.join()
    figure(
        f"beside {count:,} finished jobs, {len(waits):,} calls each waited at most {max(waits):.0f} ms of the host's"
    )
    assert max(waits) < 100


def test_a_full_disk_under_a_running_job(tmp_path):
    """The scenario runs as a script, in a mount namespace of its own with a small tmpfs."""
    (disk := tmp_path / "disk").mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _ON_A_SMALL_DISK, "sh", disk, sys.executable]
    root = Path(__file__).parents[1]
    environment = {**os.environ, "PYTHONPATH": f"{root}:{root / 'tests'}"}
    subprocess.run([*command, __file__], env=environment, check=True, timeout=120)


def fill_the_disk_with_jobs(disk):
    host = Host(disk / "project", disk.parent / "home", yaml=ALLOW_SH)
    host.log_path = disk.parent / "host.log"
    whole = subprocess.check_output(["seq", "3000000"])
    with host:
        remote = host.connect()
        printer = remote.start("bash", command="sh -c 'seq 3000000'", job_name="prints")
        printer.wait()
        result = printer.wait()
        assert (result.error_kind, result.exit_code) == ("limit", 0), result
        assert len(result.stdout) > 1 << 20 and whole.endswith(result.stdout)
        assert os.statvfs(disk).f_bavail > 0 and remote.call("bash", command="pwd").ok

        line = "sh -c 'echo begun; cat /dev/zero > filler 2>/dev/null; exit 5'"
        assert remote.start("bash", command=line, job_name="writes").wait().exit_code == 5
        assert os.statvfs(disk).f_bavail == 0
        host.process.kill()
        host.process.wait()
        (host.project / "filler").unlink()
        host.start()
        assert [(job.state, job.exit_code) for job in remote.jobs()] == [("done", 0), ("done", 5)]


if __name__ == "__main__":
    fill_the_disk_with_jobs(Path(sys.argv[1]))
