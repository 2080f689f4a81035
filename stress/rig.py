"""The host under stress, and the gauges on it. STRESS_SCALE=0.1 gives a short run."""

import os
import re
from collections import Counter
from pathlib import Path

from connectonion.trust.store import TrustStore

YAML = "permissions:\n" + "".join(
    f'  "{name}": true\n' for name in ("same", "doze", "fail", "mark", "blob", "Bash(sh *)", "Bash(sleep *)")
)
_SCRIPT = """
import asyncio
from connectonion import Agent, host

def same(value: str) -> str:
    return value

async def doze(value: str, seconds: float = 0) -> str:
    await asyncio.sleep(seconds)
    return value

def fail(value: str):
    raise ValueError(value)

def mark(label: str) -> str:
    with open("marks", "a") as marks:
        print(label, file=marks)
    return label

def blob(size: int) -> str:
    return "x" * size

host(Agent("box", tools=[same, doze, fail, mark, blob]), port=PORT, bind="127.0.0.1", **{options!r})
"""


def script(**host_options):
    return _SCRIPT.format(options=host_options)


def scaled(count):
    return max(1, round(count * float(os.environ.get("STRESS_SCALE", 1))))


def figure(text):
    print(f"\n    {text}", end=" ", flush=True)


def megabytes(pid, field="VmRSS"):
    """Resident now, or with VmHWM at its peak."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def trust(project, addresses):
    with TrustStore.edit(str(project)) as book:
        for address in addresses:
            book.put(address, "trusted", "owner")


async def counted_call(remote, label, timeout):
    """Leaves its label in the host's `marks` each time it runs: from a Python tool, or now and then a command."""
    if label.endswith(("0", "4", "8")):
        return await remote.call_async(
            "bash", command=f"sh -c 'echo {label} >> marks; printf {label}'", timeout=timeout
        )
    return await remote.call_async("mark", label=label, timeout=timeout)


def assert_at_most_once(host, results):
    """No label ran twice, and what each result says about its own is true."""
    runs = Counter((host.project / "marks").read_text().split())
    assert max(runs.values()) == 1
    for label, result in results.items():
        if result.ok:
            assert (result.text, runs[label]) == (label, 1)
        elif result.error_kind != "timeout" and "outcome is unknown" not in result.error:
            assert result.error_kind in ("transport", "auth") and not runs[label], result
    failed = [label for label, result in results.items() if not result.ok]
    return f"{len(results):,} calls, {len(failed):,} failed, {sum(runs[label] for label in failed):,} of those had run"
