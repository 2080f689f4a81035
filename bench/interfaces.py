"""Python, asyncio, MCP and ssh's own tools as ways to a host, each on a small and a large input, beside plain ssh."""

import asyncio
import json
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from bench.calls import bytes_from, random_file
from bench.contenders import CO, UNAME, OpenSsh, running
from bench.mcp_start import HELLO
from bench.measure import Figure, Sampler, compare, interleave, output_of, per_second, timed
from bench.verbs import Rig, row, two_hosts
from connectonion import Chunk, connect, connect_group
from support.hosts import wait_for

_LARGE_BYTES = 120_000_000
_TEXT = "a line of a small file\n" * 150


def interfaces(folder: Path, ssh: OpenSsh, master: list[str]) -> Iterator[Figure]:
    with two_hosts(folder, master) as rig, ExitStack() as stack:
        for host in rig.hosts:
            (host.project / "small").write_text(_TEXT)
        random_file(rig.project / "large", _LARGE_BYTES)
        yield from _python(rig, stack)
        yield from _mcp(rig, stack)
        yield from _ssh_tools(rig, ssh, stack)
        (rig.project / "large").unlink()


def _rate(work: Callable[[], int]) -> Sampler:
    return per_second(timed(work, _LARGE_BYTES), _LARGE_BYTES / 1e6)


def _python(rig: Rig, stack: ExitStack) -> Iterator[Figure]:
    remote = stack.enter_context(connect(rig.hosts[0].address, keys=rig.hosts[0].keys, url=rig.hosts[0].url))
    group = stack.enter_context(connect_group("one,two"))
    run, copy = stack.enter_context(asyncio.Runner()).run, rig.here / "copy"

    def size_of(event: object) -> int:
        return len(event.data) if isinstance(event, Chunk) else 0

    async def streamed() -> int:
        return sum([size_of(event) async for event in remote.stream_async("bash", command="cat large")])

    def fetched(get: Callable[[], object], name: str = "") -> str:
        get()
        return (copy / name).read_text()

    def group_get() -> str:
        shutil.rmtree(copy) if copy.is_dir() else copy.unlink()
        return fetched(lambda: group.get("small", copy), "two/small")

    uname, cat = timed(lambda: rig.ssh("uname"), UNAME), timed(lambda: rig.ssh("cat", rig.project / "small"), _TEXT)
    twice = timed(rig.twice_by_ssh, 2 * UNAME)
    quick = {
        "`call_async()`": (timed(lambda: run(remote.call_async("bash", command="uname")).text, UNAME), uname),
        "`get()` of a small file": (timed(lambda: fetched(lambda: remote.get("small", copy)), _TEXT), cat),
        "`put()` of a small file": (timed(lambda: remote.put(copy, "sent").ok, True), cat),
        "`start()` and `wait()`": (timed(lambda: remote.start("bash", command="uname").wait().text, UNAME), uname),
        "A group's `stream()`, two hosts": (
            timed(lambda: sum(size_of(event) for _, event in group.stream("bash", command="uname")), 2 * len(UNAME)),
            twice,
        ),
        "A group's `get()`, two hosts": (timed(group_get, _TEXT), twice),
        "A group's `start()`, two hosts": (timed(lambda: len(group.start("bash", command="uname")), 2), twice),
    }
    for work, (ours, theirs) in quick.items():
        yield from row(work, ours, theirs, None, 30)
    bulk = _rate(lambda: bytes_from([*rig.master, "cat", rig.project / "large"]))
    for work, ours in {
        "`stream()`, 120 MB": lambda: sum(map(size_of, remote.stream("bash", command="cat large"))),
        "`stream_async()`, 120 MB": lambda: run(streamed()),
    }.items():
        yield from row(work, _rate(ours), bulk, None, 3, "MB/s")


def _mcp(rig: Rig, stack: ExitStack) -> Iterator[Figure]:
    """Beside ssh alone, which is the least that an MCP server on top of ssh could take."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = stack.enter_context(running([CO, "mcp", "one"], env=rig.env, **pipes))

    def send(**message: object) -> None:
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    def ask(method: str, **params: object) -> dict:
        send(id=1, method=method, params=params)
        while "id" not in (reply := json.loads(server.stdout.readline())):
            pass
        return reply["result"]

    def bash(command: str) -> str:
        return ask("tools/call", name="bash", arguments={"command": command})["content"][0]["text"]

    ask("initialize", **HELLO)
    send(method="notifications/initialized")
    yield from row("MCP: `uname`", timed(lambda: bash("uname"), UNAME), timed(lambda: rig.ssh("uname"), UNAME), None)
    (log := rig.project / "log").write_text(text := _TEXT * 1500 + "the end\n")
    ours, theirs = timed(lambda: bash("cat log").endswith("the end\n"), True), timed(lambda: rig.ssh("cat", log), text)
    yield from row("MCP: `cat` of 5 MB", ours, theirs, None, 10)


def _ssh_tools(rig: Rig, ssh: OpenSsh, stack: ExitStack) -> Iterator[Figure]:
    """Each ssh and scp connects for itself, to `co ssh-config`'s proxy or to sshd."""
    (config := rig.here / "ssh_config").write_text(rig.co("ssh-config"))
    copy, (_, *options, port_flag, port, _) = rig.here / "scp", ssh.cold()

    def by_scp(*words: object) -> int:
        output_of(["scp", "-q", *words, copy], rig.env)
        size = copy.stat().st_size
        copy.unlink()
        return size

    logins = {
        "ours": timed(lambda: output_of(["ssh", "-F", config, "one.co", "uname"], rig.env), UNAME),
        "ssh to sshd": timed(lambda: output_of([*ssh.cold(), "uname"]), UNAME),
    }
    yield from compare("`ssh NAME.co uname`", "ms", interleave(logins, 8), {})
    copies = {
        "ours": _rate(lambda: by_scp("-F", config, "one.co:large")),
        "scp to sshd": _rate(lambda: by_scp(*options, port_flag.upper(), port, f"127.0.0.1:{rig.project}/large")),
    }
    yield from compare("`scp NAME.co:FILE`, 120 MB", "MB/s", interleave(copies, 3), {})

    rig.co("remote", "add", "inner", rig.hosts[1].address, "--url", rig.hosts[1].url, "--via", "one")
    jump = shlex.join([*rig.master[:-1], "-W", f"127.0.0.1:{ssh.port}", rig.master[-1]])
    control = rig.here / "jump"
    stack.enter_context(running(ssh.cold("-MN", "-S", str(control), "-o", f"ProxyCommand={jump}")))
    wait_for(control.exists, "the ssh master")
    theirs = timed(lambda: output_of([*ssh.cold("-S", str(control)), "uname"]), UNAME)
    yield from row("`co call` through `--via`", timed(lambda: rig.co("call", "inner", "uname"), UNAME), theirs, None)
