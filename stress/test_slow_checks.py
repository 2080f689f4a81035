"""A line whose check is slow, beside another caller's quick calls."""

import statistics
import threading
import time

from stress.rig import figure, script
from support.relays import new_keys


def test_a_glob_over_9000_files_keeps_nobody_waiting(start_capped_host):
    host = start_capped_host(script=script(trust="open"))
    (host.project / "big").mkdir()
    remote, other = host.connect(), host.connect(keys=new_keys())
    line = "wc -c big/*; pwd"
    for _ in range(3):
        remote.call("bash", command=line)  # quick, while the folder is empty
        other.call("bash", command="pwd")
    for number in range(9000):
        (host.project / "big" / str(number)).touch()
    slow_calls, longest_waits = [], []
    for _ in range(3):
        slow = threading.Thread(target=lambda: slow_calls.append(remote.call("bash", command=line)))
        started, waits = time.monotonic(), []
        slow.start()
        while slow.is_alive():
            before = time.monotonic()
            assert other.call("bash", command="pwd").ok
            waits.append(time.monotonic() - before)
        longest_waits.append((max(waits), time.monotonic() - started))
    assert [result.text.count("\n") for result in slow_calls] == [9002] * 3
    wait, whole = map(statistics.median, zip(*longest_waits, strict=True))
    figure(f"the longest wait was {wait * 1000:.0f} ms, in a call of {whole * 1000:.0f} ms")
    assert wait < whole / 5
