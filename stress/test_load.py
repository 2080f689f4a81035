"""Many clients and many calls: each result is the right one, and the host stays the size it was."""

import asyncio
import os
import random
import subprocess
import time

from stress.rig import YAML, figure, megabytes, scaled, script, trust
from support.hosts import CO, wait_for
from support.relays import new_keys

ROUNDS, CALLS_AT_ONCE, TIMEOUT = 10, 2, 120


def kinds_of_call(token):
    """Each kind's weight, its call, and the error kind, exit code, stdout and stderr that it must give."""
    long = token * 5000
    return [
        (45, "doze", {"value": token}, (None, None, token, "")),
        (28, "same", {"value": token}, (None, None, token, "")),
        (1, "same", {"value": long}, (None, None, long, "")),
        (4, "fail", {"value": token}, ("failed", None, "", "")),
        (4, "bash", {"command": f"rm {token}"}, ("blocked", None, "", "")),
        (10, "bash", {"command": f"echo {token}"}, (None, 0, f"{token}\n", "")),
        (4, "bash", {"command": f"basename /a/{token}"}, (None, 0, f"{token}\n", "")),
        (2, "bash", {"command": "cat | tr a-z A-Z", "stdin": token}, (None, 0, token.upper(), "")),
        (2, "bash", {"command": f"sh -c 'printf {token} >&2; exit 7'"}, ("failed", 7, "", token)),
    ]


async def call_and_check(remote, tokens, rng):
    for token in tokens:
        kinds = kinds_of_call(token)
        [(_, tool, args, expected)] = rng.choices(kinds, [kind[0] for kind in kinds])
        result = await remote.call_async(tool, TIMEOUT, **args)
        assert (result.error_kind, result.exit_code, result.text, result.stderr.decode()) == expected, result.error
        assert result.ok or token in result.error


async def one_round(remotes, number, calls):
    rng, lanes = random.Random(number), remotes * CALLS_AT_ONCE
    tokens = [f"r{number}c{call}." for call in range(calls)]
    await asyncio.gather(*(call_and_check(lane, tokens[n :: len(lanes)], rng) for n, lane in enumerate(lanes)))


def test_1000_clients_make_200000_mixed_calls(start_host):
    host = start_host(yaml=YAML, script=script(trust="strict"))
    identities, calls = [new_keys() for _ in range(scaled(1000))], scaled(200_000 // ROUNDS)
    trust(host.project, [keys["address"] for keys in identities])
    assert host.call("uname; cat .co/host.yaml").returncode == 0  # which starts both confined spawners
    idle, remotes = host.descriptors(), [host.connect(keys=keys) for keys in identities]

    readings, started = [], time.monotonic()
    for number in range(ROUNDS):
        asyncio.run(one_round(remotes, number, calls))
        wait_for(lambda: host.descriptors() <= idle + len(remotes), "one descriptor for each client")
        readings.append((megabytes(host.process.pid), megabytes(os.getpid())))
    seconds = time.monotonic() - started

    (host_early, client_early), (host_late, client_late) = readings[2], readings[-1]
    figure(f"{len(remotes):,} clients, {calls * ROUNDS:,} calls in {seconds:.0f} s")
    figure(f"host MB after each round: {[round(host_size) for host_size, _ in readings]}")
    figure(f"clients' MB after each round: {[round(client_size) for _, client_size in readings]}")
    assert host_late < host_early * 1.15 + 5 and client_late < client_early * 1.15 + 5
    for remote in remotes:
        remote.close()
    wait_for(lambda: host.descriptors() <= idle and not host.commands(), "the host to be idle again")
    with subprocess.Popen([CO, "log", "--json"], cwd=host.project, stdout=subprocess.PIPE) as log:
        assert sum(1 for _ in log.stdout) == calls * ROUNDS + 1
