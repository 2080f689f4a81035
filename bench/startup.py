"""The verbs that an owner runs in a project, as whole processes, beside a Python that does nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from bench.contenders import CO, SHARING
from bench.measure import Figure, Sampler, compare, interleave, output_of, timed
from support.hosts import Host

_BARE = "`python -c pass`"
_CALLS = 1000  # in the log
_VERBS = {
    "co check": (["check", "git log | head"], "allowed by"),
    "co status": (["status"], "address"),
    "co log": (["log", "-n", "20"], "$ uname"),
}
# These are never shared, and have no target.
_OTHER_VERBS = {
    "co trust list": (["trust", "list", "--json"], "["),
    "co approvals": (["approvals", "--json"], "[]"),
    "co allow": (["allow", "make test"], "allowed: "),
}


def startup(folder: Path) -> Iterator[Figure]:
    """With no host to ask, `co check` and `co status` also try out a sandbox."""
    place = folder / f"startup-{os.urandom(4).hex()}"
    with Host(place / "project", place / "home") as host:
        remote = host.connect()
        for _ in range(_CALLS):
            remote.call("bash", command="uname")
        for verb in _VERBS | _OTHER_VERBS:
            yield from _row(f"`{verb}`", verb, host)
    for verb in ("co check", "co status"):
        yield from _row(f"`{verb}`, with no host running", verb, host)
    shutil.rmtree(host.home / ".co" / "share")


def _row(work: str, verb: str, host: Host) -> list[Figure]:
    words, said = (_VERBS | _OTHER_VERBS)[verb]

    def ours(env: dict[str, str]) -> Sampler:
        return timed(lambda: said in output_of([CO, *words], host.env | env), True)

    samplers = {
        "ours": ours(SHARING),
        "ours, CO_SHARE=0": ours({}),
        _BARE: timed(lambda: output_of([CO.with_name("python"), "-c", "pass"], host.env), ""),
    }
    if verb in _OTHER_VERBS:
        del samplers["ours, CO_SHARE=0"]
    with chdir(host.project):
        return compare(work, "ms", interleave(samplers, 15), {}, {_BARE: 6 if verb in _VERBS else None})
