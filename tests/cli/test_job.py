"""What `co job` itself prints. `tests/server/test_jobs.py` covers the jobs."""

import signal
import subprocess

from connectonion import address
from support.hosts import CO


def test_the_advice_after_ctrl_c_names_the_same_callers_job(start_host):
    host, alice = start_host(yaml='permissions: ["Bash(sh *)"]\n'), address.generate()
    host.co("trust", "add", alice["address"])
    line = "sh -c 'echo started; exec sleep 600'"
    host.connect().start("bash", command=line, job_name="same")
    host.connect(keys=alice).start("bash", command=f"{line} hers", job_name="same")
    command = [CO, "job", "attach", "--caller", alice["address"], host.address, "same"]
    with subprocess.Popen(command, env=host.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as attach:
        assert attach.stdout.readline() == "started\n"
        attach.send_signal(signal.SIGINT)
        [kill] = [line.split()[1:] for line in attach.stderr if "co job kill" in line]
    assert host.co(*kill).returncode == 0
    assert [job.state for job in host.connect().jobs()] == ["running", "done"]
