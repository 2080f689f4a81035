"""A program written against the release. Either the release's Python or today's runs it.

Its argument is JSON, [address, options of connect()]. It prints what it saw at that host.
"""

import asyncio
import hashlib
import json
import sys
from contextlib import closing

from connectonion import Chunk, address, connect

BULK = bytes(range(256)) * (20 << 10)  # over two windows


def fields(result):
    return {name: getattr(result, name) for name in ("text", "error", "error_kind", "exit_code")}


async def at_once(remote):
    return [result.text for result in await asyncio.gather(*(remote.call_async("add", a=n, b=1) for n in range(20)))]


def visit(host, route):
    with connect(host, **route) as remote, connect(host, keys=address.generate(), **route) as stranger:

        def run(command, **options):
            return remote.call("bash", command=command, **options)

        seen = {"tool": fields(remote.call("add", a=40, b=2)), "at once": asyncio.run(at_once(remote))}
        seen["failure"] = fields(run("sh -c 'echo out; exit 3'"))
        events = remote.stream("bash", command="sh -c 'echo out; echo err >&2'")
        seen["streams"] = {event.stream: event.data.decode() for event in events if isinstance(event, Chunk)}
        seen["bulk"] = hashlib.sha256(run("cat", stdin=BULK).stdout).hexdigest()
        with closing(remote.stream("bash", command="sh -c 'echo $$; exec sleep 600'")) as events:
            pid = int(next(events).data)
        seen["cancel"] = fields(run(f"sh -c 'while kill -0 {pid}; do sleep 0.05; done'", timeout=30))
        seen["timeout"] = fields(run("sh -c 'sleep 600'", timeout=0.1))
        seen["blocked"] = fields(run("touch x"))
        seen["stranger"] = fields(stranger.call("add", a=1, b=1))
        seen["turn"] = remote.input("add", on_approval=lambda event: event["tool"] == "unlisted").text
    with connect(address.generate()["address"], **route) as absent:
        seen["absent"] = fields(absent.call("add", a=1, b=1))
    return seen


print(json.dumps(visit(*json.loads(sys.argv[1]))))
