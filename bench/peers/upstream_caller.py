"""Upstream's client, kept warm: ADDRESS LOOKUP_URL. Reads [tool, args, times] lines; prints texts and timings."""

import json
import sys
import time

from upstream_client import loopback_only

from connectonion import connect

sys.addaudithook(loopback_only)
answers, sys.stdout = sys.stdout, sys.stderr  # it chats on stdout
remote = connect(sys.argv[1], relay_url=sys.argv[2])
for line in sys.stdin:
    tool, args, times = json.loads(line)
    results = []
    for _ in range(times):
        started = time.perf_counter()
        result = remote.call(tool, **args)
        results.append([result.text or result.error, (time.perf_counter() - started) * 1000])
    print(json.dumps(results), file=answers, flush=True)
