"""`make bench` runs every part and rewrites the docs' figures. `python -m bench PART...` runs those parts once."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from bench import calls, files, load, network, report, sandbox, trees
from bench.asking import asking
from bench.contenders import AsyncPeers, OpenSsh, Upstream, our_host
from bench.distance import distance
from bench.drafts import drafts
from bench.interfaces import interfaces
from bench.mcp_start import mcp_start
from bench.measure import RUNS, merge_runs
from bench.ports import ports
from bench.startup import startup
from bench.verbs import verbs

# These run several times. `trees` repeats itself.
_HEADLINES = ["warm", "shared", "verbs", "cold", "startup", "burst", "bulk", "large", "ports", "distance"]
_ENVIRONMENT = dict(os.environ)


def main(wanted: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        os.environ["HOME"] = str(folder / "home")
        os.environ["PYTHONWARNINGS"] = "ignore"  # the peers' deprecation notices
        os.environ.pop("CO_RELAY", None)
        os.environ.pop("PYTHONPATH", None)  # a host that imports from its project lets nobody write there
        os.environ["CO_SHARE"] = "0"
        host = stack.enter_context(our_host(folder, "box"))
        upstream = cache(lambda: Upstream(folder / "upstream", stack))
        ssh = cache(lambda: OpenSsh(folder / "ssh", stack))
        master = cache(lambda: ssh().over_master())
        peers = cache(lambda: AsyncPeers(ssh(), stack))
        parts = {
            "memory": lambda: calls.idle_memory(host, upstream()),
            "warm": lambda: calls.warm(host, upstream(), master(), peers()),
            "shared": lambda: calls.shared(host, master()),
            "verbs": lambda: verbs(folder, master()),
            "interfaces": lambda: interfaces(folder, ssh(), master()),
            "ask": lambda: asking(folder, master()),
            "cold": lambda: calls.cold(host, upstream(), ssh()),
            "startup": lambda: startup(folder),
            "mcp": lambda: mcp_start(host),
            "burst": lambda: calls.in_flight(host, master(), peers()),
            "bulk": lambda: calls.bulk(host, master()),
            "ageing": lambda: load.ageing(folder),
            "beside": lambda: load.beside_bulk(host),
            "gigabyte": lambda: load.gigabyte(folder),
            "trees": lambda: trees.file_tools(folder),
            "large": lambda: files.large_copy(folder, master()),
            "files": lambda: files.copying(folder, ssh(), master()),
            "fleet": lambda: load.fleet(folder, ssh()),
            "sandbox": lambda: sandbox.shell(folder),
            "network": lambda: network.download(folder),
            "drafts": lambda: drafts(folder),
            "busy": lambda: sandbox.busy_root(folder),
            "ports": lambda: ports(folder, ssh()),
            "distance": lambda: distance(host, ssh()),
        }
        if set(wanted) - set(parts):
            raise SystemExit(f"the parts are: {' '.join(parts)}")
        figures = []
        print(report.HEADER)
        for part in wanted or [*parts, *_HEADLINES * (RUNS - 1)]:
            for figure in parts[part]():
                figures.append(figure)
                print(report.row(figure), flush=True)
    if not wanted:
        report.publish(merge_runs(figures), {title: _output_of(title.lower()) for title in ("Relay", "Browser")})


def _output_of(module: str) -> str:
    text = subprocess.check_output([sys.executable, "-m", f"bench.{module}"], env=_ENVIRONMENT, text=True)
    print(f"\n{text}")
    return text


if __name__ == "__main__":
    main(sys.argv[1:])
