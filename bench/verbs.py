"""Each verb from a shell, beside the same work over ssh's ControlMaster."""

import itertools
import os
import shlex
import subprocess
import termios
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from bench.calls import bytes_from, random_file
from bench.contenders import CO, SHARING, UNAME
from bench.measure import Figure, Sampler, check, compare, interleave, output_of, per_second, timed
from support.hosts import Host, wait_for

_SSH = "ssh ControlMaster"
_ROUNDS = 60
_BULK_BYTES = 300_000_000
_YAML = """
write: [.]
limits: {job_output_bytes: 400000000}
permissions:
  write: true
  "Bash(uname)": {allowed: true, tty: true}
  "Bash(cat)": {allowed: true, tty: true}
  "Bash(rsync --server *)": {allowed: true, sandbox: false}
  "Bash(git-upload-pack *)": {allowed: true, sandbox: false}
"""


class Rig:
    """Two hosts, saved as `one` and `two`, and the ssh command that stands beside them."""

    def __init__(self, hosts: Sequence[Host], master: list[str]) -> None:
        self.project, self.master, self.env = hosts[0].project, master, hosts[0].env | SHARING
        self.hosts = hosts
        self.here = self.project.with_name("verbs-here")
        self.here.mkdir(exist_ok=True)
        self.job_names = (f"job-{number}" for number in itertools.count())
        for name, host in zip(("one", "two"), hosts, strict=True):
            output_of([CO, "remote", "add", name, host.address, "--url", host.url], self.env)

    def co(self, *words: object) -> str:
        return output_of([CO, *words], self.env)

    def ssh(self, *words: object) -> str:
        return output_of([*self.master, *words])

    def twice_by_ssh(self) -> str:
        both = [
            subprocess.Popen([*self.master, "uname"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) for _ in "12"
        ]
        return b"".join(each.communicate()[0] for each in both).decode()


@contextmanager
def two_hosts(folder: Path, master: list[str]) -> Iterator[Rig]:
    """Meanwhile this process has their owner's HOME, where the remotes are saved."""
    place = folder / f"verbs-{os.urandom(4).hex()}"
    with ExitStack() as stack, mock.patch.dict(os.environ, HOME=str(place / "home")):
        yield Rig(
            [stack.enter_context(Host(place / name, place / "home", yaml=_YAML)) for name in ("one", "two")], master
        )


def verbs(folder: Path, master: list[str]) -> Iterator[Figure]:
    with two_hosts(folder, master) as rig:
        for part in (_quick, _carried, _keys, _bulk):
            yield from part(rig)


def row(
    work: str, ours: Sampler, theirs: Sampler, target: float | None, rounds: int = _ROUNDS, unit: str = "ms"
) -> list[Figure]:
    return compare(work, unit, interleave({"ours": ours, _SSH: theirs}, rounds), {_SSH: target})


def _quick(rig: Rig) -> Iterator[Figure]:
    """Where ssh has no such verb, it runs `uname`. A copy is set beside `cat`, which is quicker than scp."""
    text, small, saved = "a small file\n" * 80, rig.project / "small", rig.here / "saved"
    small.write_text(text)

    def into_file(*words: object) -> str:
        saved.unlink(missing_ok=True)
        rig.co(*words)
        return saved.read_text()

    uname, cat = timed(lambda: rig.ssh("uname"), UNAME), timed(lambda: rig.ssh("cat", small), text)
    on_terminal = UNAME.replace("\n", "\r\n")
    rows = {
        "`co rsh`": (timed(lambda: rig.co("rsh", "one", "uname"), UNAME), uname, 2),
        "`co cp` of a small file, from the host": (timed(lambda: into_file("cp", "one:small", saved), text), cat, 2),
        "`co cp` of a small file, to the host": (
            timed(lambda: rig.co("cp", saved, "one:sent"), ""),
            timed(lambda: output_of([*rig.master, f"cat > {rig.project}/sent"], None, text), ""),
            2,
        ),
        "`co call --out`": (timed(lambda: into_file("call", "--out", saved, "one", "uname"), UNAME), uname, 2),
        "`co job list`": (timed(lambda: rig.co("job", "list", "--json", "one"), "[]\n"), uname, 2),
        "`co tools`": (timed(lambda: "uname" in rig.co("tools", "one"), True), uname, 2),
        "`co call --job`": (
            timed(lambda: rig.co("call", "--job", next(rig.job_names), "one", "uname"), UNAME),
            uname,
            1,
        ),
        "`co call -t`": (
            timed(lambda: _unread(lambda stdin: _output([CO, "call", "-t", "one", "uname"], rig, stdin)), on_terminal),
            timed(lambda: _unread(lambda stdin: _output([*_with_terminal(rig), "uname"], rig, stdin)), on_terminal),
            1,
        ),
        "`co call` on two hosts": (
            timed(lambda: rig.co("call", "one,two", "uname").count(UNAME), 2),
            timed(rig.twice_by_ssh, 2 * UNAME),
            1,
        ),
        "`co --on HOST status`": (timed(lambda: "running" in rig.co("--on", "one", "status"), True), uname, 1),
    }
    for work, (ours, theirs, target) in rows.items():
        yield from row(work, ours, theirs, target)


def _with_terminal(rig: Rig) -> list[str]:
    return [rig.master[0], "-tt", *rig.master[1:]]


def _output(command: Sequence[object], rig: Rig, stdin: int) -> str:
    return subprocess.run(command, env=rig.env, stdin=stdin, capture_output=True, check=True).stdout.decode()


def _unread(run: Callable[[int], str]) -> str:
    """With a terminal on stdin, on which nobody types."""
    with _terminal() as (_, slave):
        return run(slave)


@contextmanager
def _terminal() -> Iterator[tuple[int, int]]:
    master, slave = os.openpty()
    try:
        yield master, slave
    finally:
        os.close(master)
        os.close(slave)


def _carried(rig: Rig) -> Iterator[Figure]:
    """git and rsync, with each as their remote shell."""
    repository, tree = rig.project / "repository", rig.here / "tree"
    output_of(["git", "init", "-q", "-b", "main", repository])
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.com"]
    output_of(["git", "-C", repository, *identity, "commit", "-q", "--allow-empty", "-m", "first"])
    tree.mkdir()
    for number in range(100):
        (tree / str(number)).write_bytes(os.urandom(1000))
    shells = (f"{CO} rsh", "one"), (shlex.join(rig.master[:-1]), rig.master[-1])

    def ls_remote(shell: str, host: str) -> Sampler:
        command, env = ["git", "ls-remote", f"{host}:{repository}"], rig.env | {"GIT_SSH_COMMAND": shell}
        return timed(lambda: output_of(command, env), output_of(["git", "ls-remote", repository]))

    def rsync(shell: str, host: str) -> Sampler:
        command = ["rsync", "-ai", "-e", shell, f"{tree}/", f"{host}:{rig.project}/tree/"]
        output_of(command, rig.env)
        return timed(lambda: output_of(command, rig.env), "")

    yield from row("`git ls-remote`", *itertools.starmap(ls_remote, shells), 1.3)
    yield from row("`rsync` with nothing to send", *itertools.starmap(rsync, shells), 1, 20)


def _keys(rig: Rig) -> Iterator[Figure]:
    with ExitStack() as stack:

        def echo_of(command: Sequence[object]) -> Sampler:
            master, slave = stack.enter_context(_terminal())
            process = stack.enter_context(
                subprocess.Popen(command, env=rig.env, stdin=slave, stdout=slave, stderr=slave)
            )
            stack.callback(process.terminate)
            wait_for(lambda: not termios.tcgetattr(slave)[3] & termios.ECHO, "raw mode")
            os.write(master, b"ready\n")
            shown = b""
            while shown.count(b"ready\r\n") < 2:  # its echo, and cat's copy
                shown += os.read(master, 100)
            return timed(lambda: os.write(master, b"k") and os.read(master, 100), b"k", 20)

        ours, theirs = echo_of([CO, "call", "-t", "one", "cat"]), echo_of([*_with_terminal(rig), "cat"])
        yield from row("A key's echo in a terminal", ours, theirs, 1, 20)


def _bulk(rig: Rig) -> Iterator[Figure]:
    path = rig.project / "bulk"
    random_file(path, _BULK_BYTES)

    def rate(work: Callable[[], int]) -> Sampler:
        return per_second(timed(work, _BULK_BYTES), _BULK_BYTES / 1e6)

    def counted(*command: object) -> int:
        with path.open("rb") as file:
            return int(_output([*command, "wc -c"], rig, file.fileno()))

    def as_job() -> Sequence[float]:
        name = next(rig.job_names)
        taken = rate(lambda: bytes_from([CO, "call", "--job", name, "one", "cat", path], rig.env))()
        check(rig.co("job", "remove", "one", name), "")
        return taken

    cat = rate(lambda: bytes_from([*rig.master, "cat", path]))
    by_rsh = rate(lambda: bytes_from([CO, "rsh", "one", "cat", path], rig.env))
    yield from row("A job's output, 300 MB", as_job, cat, 1, 3, "MB/s")
    yield from row("`co rsh`'s output, 300 MB", by_rsh, cat, 2, 3, "MB/s")
    stdin = rate(lambda: counted(CO, "call", "one")), rate(lambda: counted(*rig.master))
    yield from row("A call's stdin, 300 MB", *stdin, 2, 3, "MB/s")
    path.unlink()
