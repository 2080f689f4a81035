"""A large draft's files are looked at by several processes."""

import subprocess
import sys

from connectonion.drafts import parallel
from support.drafts import Owned

# In a process of its own, since a test's may have threads.
FORKS = """
import os, threading, time
from connectonion.drafts.parallel import beside, in_shares

me, os.cpu_count = os.getpid(), lambda: 3
pids, shares = zip(*in_shares(lambda share: (os.getpid(), share), list(range(7)), 10**6))
assert pids[0] == me and len(set(pids)) == 3 and shares == ([0, 1], [2, 3], [4, 5, 6])
assert in_shares(len, range(7), 10) == [7]
for failure in (lambda: 1 / 0, lambda: os.kill(os.getpid(), 9)):
    with beside(lambda: "here" if os.getpid() == me else failure()) as result:
        assert result() == "here"
with beside(lambda: time.sleep(100)):
    pass
assert not open(f"/proc/self/task/{me}/children").read()
threading.Thread(target=time.sleep, args=[100], daemon=True).start()
assert in_shares(lambda share: os.getpid(), range(7), 10**6) == [me] * 3
"""


def test_shares_come_back_in_order_and_what_cannot_be_forked_is_done_here():
    done = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_change_is_found_whichever_share_it_is_in(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "_FILES_WORTH_A_FORK", 1)
    monkeypatch.setattr(parallel.os, "cpu_count", lambda: 3)
    paths = [f"{top}/{inner}/f.txt" for top in ("a", "b", "c") for inner in ("x", "x/deep", "y")]
    owner = Owned(tmp_path / "project", dict.fromkeys(paths, "old\n"))
    agent = owner.coder()
    assert not owner.listed()["agent"]["behind"]
    agent.sh("echo new | tee a/x/deep/f.txt c/y/f.txt c/x/g.txt; mv b/y ../moved; ln -s ../../moved b/y")
    assert owner.changed() == {"a/x/deep/f.txt", "c/y/f.txt", "c/x/g.txt", "b/y", "b/y/f.txt"}
    owner.sh("echo later >> c/y/f.txt")
    assert owner.listed()["agent"]["behind"]
