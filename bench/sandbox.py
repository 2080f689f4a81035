"""A sandboxed shell beside other tools' sandboxes, and a busy project root beside a quiet one."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.contenders import ROOT, UNAME, running
from bench.measure import Figure, Sampler, check, compare, interleave, timed
from support.hosts import Host, wait_for

PEERS = ROOT / ".peers" / "sandboxes"
_CODEX_SETTINGS = (
    'sandbox_mode = "workspace-write"\ncheck_for_update_on_startup = false\n[analytics]\nenabled = false\n'
)
_SRT_SETTINGS = {
    "network": {"allowedDomains": [], "deniedDomains": []},
    "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
}
# Runs inside the network namespace, so that making one is not charged to a peer.
_TIMER = """
import json, subprocess, sys, time
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
started = time.perf_counter()
output = subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, capture_output=True, text=True)
print(json.dumps([(time.perf_counter() - started) * 1000, output.stdout or output.stderr]))
"""
_COMMITS = """
import sqlite3, time
database = sqlite3.connect("app.db", isolation_level=None)
database.execute("pragma synchronous = off")
database.execute("create table if not exists ticks (at)")
while True:
    database.execute("insert into ticks values (?)", [time.time()])
    time.sleep(0.01)
"""


def shell(folder: Path) -> list[Figure]:
    def host(name: str, *, sandbox: bool) -> Host:
        settings = {"write": ["."], "permissions": {"bash": {"allowed": True, "sandbox": sandbox}}}
        return Host(folder / name, folder / "home", yaml=json.dumps(settings))

    home = PEERS / "home"  # Codex refuses one under /tmp
    (home / ".codex").mkdir(parents=True, exist_ok=True)
    (home / ".codex" / "config.toml").write_text(_CODEX_SETTINGS)
    (home / ".srt-settings.json").write_text(json.dumps(_SRT_SETTINGS))
    (work := folder / "peers-project").mkdir()

    def offline(program: str, *words: str) -> Sampler:
        isolated = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        command = [*isolated, sys.executable, "-c", _TIMER, PEERS / "node_modules" / ".bin" / program, *words]

        def sample() -> list[float]:
            env = {"HOME": str(home), "PATH": os.environ["PATH"] + ":/usr/sbin"}
            milliseconds, output = json.loads(subprocess.check_output(command, cwd=work, env=env))
            check(output, UNAME)
            return [milliseconds]

        return sample

    with host("sandboxed", sandbox=True) as inside, host("unsandboxed", sandbox=False) as outside:
        samplers = {
            "ours": _calls(inside, "uname", UNAME),
            "codex sandbox": offline("codex", "sandbox", "--", "bash", "-c", "uname"),
            "srt": offline("srt", "--", "bash", "-c", "uname"),
            "our unsandboxed bash": _calls(outside, "uname", UNAME),
        }
        samples = interleave(samplers, 12)
    return compare(
        "Sandboxed `bash -c uname`", "ms", samples, {"codex sandbox": 8, "srt": 8}, {"our unsandboxed bash": 1.3}
    )


def busy_root(folder: Path) -> Iterator[Figure]:
    """SQLite makes and removes its journal in the root a hundred times a second."""
    for entries in (100, 50_000):
        host = Host(folder / f"root-{entries}", folder / "home")
        for number in range(entries):
            (host.project / f"file{number}").write_text("text")
        with host, running([sys.executable, "-c", _COMMITS], cwd=host.project) as writer:
            wait_for((host.project / "app.db").exists)

            def with_writer(number: int, sampler: Sampler, writer: subprocess.Popen = writer) -> Sampler:
                return lambda: writer.send_signal(number) or sampler()

            for line, expected in (("uname", UNAME), ("cat file1", "text")):
                calls = _calls(host, line, expected)
                samplers = {
                    "ours": with_writer(signal.SIGCONT, calls),
                    "quiet root": with_writer(signal.SIGSTOP, calls),
                }
                samples = interleave(samplers, 10)
                writer.send_signal(signal.SIGCONT)
                yield from compare(f"`{line}`, busy root of {entries:,} files", "ms", samples, {}, {"quiet root": 2})


def _calls(host: Host, line: str, expected: str) -> Sampler:
    remote = host.connect()
    return timed(lambda: remote.call("bash", command=line).text, expected, 30)
