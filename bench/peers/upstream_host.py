"""Upstream's host at its best: one shared agent, no log, no relay. Run by upstream's Python: PORT LOOKUP_PORT."""

import sys

import uvicorn
from upstream_client import directory_for, loopback_only

from connectonion import LLM, Agent, announce, bash, host


class NoModel(LLM):
    model = "none"

    def complete(self, *_, **__):
        raise NotImplementedError

    structured_complete = complete


def noop() -> str:
    """Do nothing."""
    return "ok"


port, lookup_port = map(int, sys.argv[1:])
sys.addaudithook(loopback_only)
directory_for(f"http://127.0.0.1:{port}", lookup_port)
announce.get_endpoints = lambda port: []
serve = uvicorn.run
uvicorn.run = lambda app, **options: serve(app, **{**options, "host": "127.0.0.1", "log_level": "error"})
agent = Agent("bench", llm=NoModel(), tools=[bash, noop], log=False, quiet=True)
host(lambda: agent, port=port, trust="careful", relay_url="")
