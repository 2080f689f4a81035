"""A caller's own process: many hosts, and many connections."""

import json
import socket
import subprocess
import sys

import pytest

from connectonion.state import remotes
from stress.rig import YAML, figure, script
from support.relays import new_keys

pytestmark = pytest.mark.timeout(120)

GROUP = """
import json, connectonion
results = connectonion.connect_group("fleet").call("same", value="here", timeout=1)
print(json.dumps({name: result.text or result.error for name, result in results.items()}))
"""
IDLE = """
import os, sys, connectonion

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

remotes = [connectonion.connect(sys.argv[1]) for _ in range(300)]
assert all(remote.call("blob", size=1).ok for remote in remotes)
before = resident()
assert all(len(remote.call("blob", size=900_000).stdout) == 900_000 for remote in remotes)
print(resident() - before)
"""


def output_of(program, *words, descriptors):
    limits = ["prlimit", f"--nofile={descriptors}", "--data=4000000000"]
    return subprocess.run([*limits, sys.executable, "-c", program, *words], check=True, stdout=subprocess.PIPE).stdout


def test_silent_hosts_do_not_crowd_live_ones_out_of_a_group(start_host):
    live = {name: start_host(yaml=YAML, script=script()) for name in ("host-250", "host-499")}
    with socket.create_server(("127.0.0.1", 0), backlog=100) as silent:  # some connect and hear nothing; most cannot
        for name in (f"host-{number:03}" for number in range(500)):
            where = (new_keys()["address"], (f"ws://127.0.0.1:{silent.getsockname()[1]}",))
            if name in live:
                where = live[name].address, (live[name].url,)
            remotes.save(remotes.SavedRemote(name, *where, groups=("fleet",)))
        answers = json.loads(output_of(GROUP, descriptors=1024))
    assert [answers.pop(name) for name in live] == ["here", "here"]
    assert all("could not be reached in that time" in answer for answer in answers.values())


def test_the_library_leaves_its_process_allocator_alone(start_host):
    host = start_host(yaml=YAML, script=script())
    tuning = "from connectonion.core.tuning import keep_chunks_on_the_heap as tune; tune()"
    kept, tuned = (float(output_of(first + IDLE, host.address, descriptors=4096)) for first in ("", tuning))
    figure(f"300 idle connections kept {kept:.1f} MB of the 270 that they carried; {tuned:.1f} with `co`'s allocator")
    assert kept < 0.8 * tuned
