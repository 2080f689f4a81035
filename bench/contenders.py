"""Start each contender on loopback, with a private HOME."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path

import asyncssh

import mcp
from bench.measure import Sampler, check, output_of
from connectonion import address
from support.hosts import Host, wait_for
from support.relays import free_port

ROOT = Path(__file__).parents[1]
PEERS = Path(__file__).with_name("peers")
CO = ROOT / ".peers" / "ours" / "bin" / "co"  # installed as a user would, with only the `mcp` and `ssh` extras
SHARING = {"CO_SHARE": "1"}  # the default, which the rows that measure `co call`'s own process turn off
UPSTREAM = ROOT / ".peers" / "upstream-1.9.2" / "bin"
UNAME = os.uname().sysname + "\n"
X25519 = ("-o", "KexAlgorithms=curve25519-sha256")
AES_GCM = "aes128-gcm@openssh.com"

_OUR_HOST = """
from connectonion import Agent, host

def noop() -> str:
    return "ok"

async def async_noop() -> str:
    return "ok"

host(Agent("bench", tools=[noop, async_noop]), port=PORT, bind="127.0.0.1")
"""


def our_host(folder: Path, name: str, extra_entries: Sequence[str] = ()) -> Host:
    """On its defaults: gate, sandbox, encryption and audit log."""
    entries = "".join(f'  "{entry}": true\n' for entry in ["noop", "async_noop", *extra_entries])
    return Host(folder / name, folder / "home", yaml=f"permissions:\n{entries}", script=_OUR_HOST)


@contextmanager
def running(command: Sequence[object], port: int | None = None, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, command)), **{"stdout": subprocess.DEVNULL, **options}) as process:
        try:
            wait_for(lambda: port is None or _listens(port), f"{command[1]} to listen", 90)
            yield process
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class OpenSsh:
    """A private sshd with Ed25519 keys, no PAM and an empty HOME, so that no profile slows its shell."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self.port, self._stack = folder, free_port(), stack
        folder.mkdir()
        for name in ("host", "user"):
            output_of(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name])
        (folder / "known").write_text("bench " + (folder / "host.pub").read_text())
        (folder / "config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            f"PidFile none\nUsePAM no\nStrictModes no\nUseDNS no\nPermitUserRC no\nSetEnv HOME={folder}\n"
            "MaxSessions 256\nMaxStartups 256\nLogLevel QUIET\nSubsystem sftp internal-sftp\n"
        )
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        sshd = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
        stack.enter_context(running([sshd, "-D", "-f", folder / "config"], self.port))

    def cold(self, *options: str, port: int | None = None) -> list[str]:
        known = ["-o", f"UserKnownHostsFile={self.folder}/known", "-o", "HostKeyAlias=bench", "-o", "BatchMode=yes"]
        login = ["-i", f"{self.folder}/user", "-p", str(port or self.port)]
        return ["ssh", "-F", "none", *known, *login, *options, "127.0.0.1"]

    def over_master(self, port: int | None = None) -> list[str]:
        control = self.folder / f"control-{os.urandom(4).hex()}"
        self._stack.enter_context(running(self.cold("-MN", "-c", AES_GCM, "-S", str(control), port=port)))
        wait_for(control.exists, "the ssh master")
        return self.cold("-S", str(control), port=port)


class Upstream:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        port, lookup_port = free_port(), free_port()
        self._state = folder / "project" / ".co"
        self.address = address.load_or_create(self._state)["address"]
        (self._state / "contacts.txt").write_text(address.load_or_create(folder / ".co")["address"] + "\n")
        (self._state / "host.yaml").write_text("permissions:\n  noop: {allowed: true, source: config, reason: bench}\n")
        self.lookup = f"ws://127.0.0.1:{lookup_port}"
        nowhere = f"http://127.0.0.1:{free_port()}"  # whatever it might ask of the outside fails at once, here
        self.env = {
            **dict.fromkeys(("CONNECTONION_BACKEND_URL", "OPENONION_BASE_URL", "HTTPS_PROXY"), nowhere),
            "NO_PROXY": "127.0.0.1",
            "HOME": str(folder),
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT / "tests" / "peers"),
        }
        host = [UPSTREAM / "python", PEERS / "upstream_host.py", port, lookup_port]
        options = {"env": self.env, "stderr": stack.enter_context((folder / "log").open("w"))}
        self.process = stack.enter_context(running(host, port, cwd=self._state.parent, **options))
        caller = [UPSTREAM / "python", PEERS / "upstream_caller.py", self.address, self.lookup]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._caller = stack.enter_context(running(caller, cwd=folder, **pipes, **options))
        self.co_call = [UPSTREAM / "co", "call", "--relay", self.lookup, self.address]

    def timed(self, tool: str, args: dict[str, str], expected: str, times: int) -> Sampler:
        def sample() -> list[float]:
            for stored in self._state.glob("*session*.jsonl"):  # it slows as they pile up
                stored.write_text("")
            print(json.dumps([tool, args, times]), file=self._caller.stdin, flush=True)
            results = json.loads(self._caller.stdout.readline())
            check({text for text, _ in results}, {expected.strip()})
            return [milliseconds for _, milliseconds in results]

        return sample


class AsyncPeers:
    """asyncssh and the MCP SDK, each on one warm connection."""

    def __init__(self, ssh: OpenSsh, stack: ExitStack) -> None:
        ssh_port, mcp_port = free_port(), free_port()
        keys = [ssh.folder / "host", ssh.folder / "user.pub"]
        stack.enter_context(running([sys.executable, PEERS / "asyncssh_server.py", ssh_port, *keys], ssh_port))
        stack.enter_context(running([sys.executable, PEERS / "mcp_server.py", mcp_port], mcp_port))
        self.run = stack.enter_context(asyncio.Runner()).run
        connected, finished = asyncio.Event(), asyncio.Event()

        async def hold() -> None:  # the MCP client must be left by the task that entered it
            async with AsyncExitStack() as held:
                options = {"client_keys": [ssh.folder / "user"], "known_hosts": None, "encryption_algs": [AES_GCM]}
                self._ssh = await held.enter_async_context(asyncssh.connect("127.0.0.1", ssh_port, **options))
                self._mcp = await held.enter_async_context(mcp.Client(f"http://127.0.0.1:{mcp_port}/mcp"))
                connected.set()
                await finished.wait()

        async def start() -> None:
            self._holder = asyncio.create_task(hold())
            await asyncio.wait_for(connected.wait(), 30)

        async def finish() -> None:
            finished.set()
            await self._holder

        self.run(start())
        stack.callback(lambda: self.run(finish()))

    async def asyncssh(self, command: str) -> str:
        return (await self._ssh.run(command)).stdout

    async def mcp(self, tool: str, **args: str) -> str:
        return (await self._mcp.call_tool(tool, args)).content[0].text

    def timed(self, work: Callable[[], Awaitable[object]], expected: object, times: int = 1) -> Sampler:
        """Timed inside the loop, so that entering it is not held against them."""

        async def sample() -> list[float]:
            taken = []
            for _ in range(times):
                started = time.perf_counter()
                result = await work()
                taken.append((time.perf_counter() - started) * 1000)
                check(result, expected)
            return taken

        return lambda: self.run(sample())
