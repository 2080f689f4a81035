"""Named jobs that are asked for again and again, through a faulty network and a relay that is killed and restarted."""

import asyncio
import random
from collections import Counter

from support.proxy import Faults, Proxy
from support.relays import RelayProcess

YAML = 'permissions: {"Bash(sh *)": true}\nlimits: {keepalive_seconds: 1}\n'


def command(number):
    """It leaves a mark, and writes to both streams in several steps."""
    steps = f"for n in 1 2 3; do seq {number}00 {number + 9 * number % 40}99; echo $n >&2; sleep 0.1; done"
    return f"sh -c 'echo {number} >> marks; {steps}; exit {number % 3}'"


def stdout_of(number):
    return "".join(f"{n}\n" for n in range(number * 100, (number + 9 * number % 40) * 100 + 100)).encode() * 3


def run_storm(start_host, elsewhere, *, jobs, clients, seconds_between_kills):
    """Checks that each job ran once and that each stream was whole, and returns what happened, for a report."""
    rng, counts = random.Random(16), Counter()
    with RelayProcess() as relay, Proxy(relay.port) as proxy:
        host = start_host("--relay", relay.url, "--relay-only", yaml=YAML, home=elsewhere)
        relay.wait_until_listed(host.address)
        remotes = [host.connect(relay_url=proxy.url) for _ in range(clients)]
        proxy.tamper = faults = Faults(0.01, longest_stall=0.3)

        async def ask_for(number):
            remote = rng.choice(remotes)
            while (
                job := await remote.start_async("bash", command=command(number), job_name=f"job-{number}")
            ).state == "refused":
                assert (await job.wait_async()).error_kind in ("transport", "auth")  # a corrupt handshake proves no key
                counts["starts that failed"] += 1
                await asyncio.sleep(0.2)
            result = await job.wait_async()
            assert (result.exit_code, result.stderr) == (number % 3, b"1\n2\n3\n"), result
            assert result.stdout == stdout_of(number)
            counts["streams"] += 1

        async def lane(numbers):
            for number in numbers:
                await asyncio.gather(*(ask_for(number) for _ in range(rng.randint(1, 3))))

        async def kill_the_relay():
            while True:
                await asyncio.sleep(0.3)
                relay.kill()
                await asyncio.to_thread(relay.start)
                counts["relay restarts"] += 1
                await asyncio.sleep(seconds_between_kills)

        async def main():
            killing = asyncio.create_task(kill_the_relay())
            await asyncio.gather(*(lane(range(first, jobs + 1, clients)) for first in range(1, clients + 1)))
            killing.cancel()

        asyncio.run(main())
    assert sorted(map(int, (host.project / "marks").read_text().split())) == list(range(1, jobs + 1))
    assert counts["relay restarts"]
    return dict(counts + faults.struck)
