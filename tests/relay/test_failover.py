"""Kill either of two nodes, or NATS, under a stream of calls: clean errors, recovery, and nothing runs twice."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from support.hosts import wait_for
from support.relayed_hosts import RelayedHost
from support.relays import NatsProcess, RelayProcess


class Traffic:
    """Calls with a label each, from several threads on one remote."""

    def __init__(self, remote):
        self._remote, self._labels = remote, itertools.count()
        self.results = {}
        self.stop = threading.Event()

    def run(self):
        while not self.stop.wait(0.02):
            label = f"call-{next(self._labels)}"
            self.results[label] = self._remote.call("mark", label=label, seconds=0.01)

    def wait_for_successes(self):
        start = len(self.results)
        wait_for(lambda: sum(result.ok for result in list(self.results.values())[start:]) >= 10, "calls to succeed")


def test_killing_a_node_or_nats(tmp_path):
    with ExitStack() as stack:
        nats = stack.enter_context(NatsProcess())
        hosts_node, clients_node = (stack.enter_context(RelayProcess("--nats", nats.url)) for _ in range(2))
        host = stack.enter_context(RelayedHost(tmp_path, hosts_node.url))
        remote = host.connect(relay_url=clients_node.url)
        traffic, pool = Traffic(remote), stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(traffic.stop.set)
        callers = [pool.submit(traffic.run) for _ in range(3)]
        traffic.wait_for_successes()

        for number, victim in enumerate((hosts_node, clients_node, nats)):
            label = f"in-flight-{number}"
            command = f"sh -c 'echo {label} >> marks; exec sleep 100'"
            in_flight = pool.submit(remote.call, "bash", command=command)
            wait_for(lambda label=label: host.marks(label), "the call to start")
            victim.kill()
            assert in_flight.result().error_kind == "transport"
            assert "outcome is unknown" in in_flight.result().error
            wait_for(lambda: not host.commands(), "its process to end")
            victim.start()
            traffic.wait_for_successes()

        traffic.stop.set()
        for caller in callers:
            caller.result()
        runs = Counter(host.marks())
        assert set(runs.values()) == {1}
        for label, result in traffic.results.items():
            if result.ok:
                assert (result.text, runs[label]) == (label, 1)
            else:
                assert result.error_kind == "transport"
                assert "outcome is unknown" in result.error or not runs[label]
