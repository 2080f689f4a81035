"""Making a draft, calling in it and its verbs, beside `cp -a`, a call in place and git."""

import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from bench.contenders import SHARING, UNAME
from bench.measure import Figure, Sampler, check, compare, interleave, output_of, timed
from connectonion import address
from support.hosts import Host

_YAML = "roles:\n  in-place: {extends: coder, draft: false}\nlimits: {draft_checkpoints: 1000}\n"  # to keep the first
_GIT = ["git", "-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0", "-C"]
_EDIT, _OTHER_EDIT = "package0/module0/file1.py", "package0/module0/file0.py"
_ALSO_ALONE = ("diff", "list", "apply")  # timed with no sharing process too, as a diff on a terminal always runs


def drafts(folder: Path, sizes: tuple[int, ...] = (10_000, 100_000)) -> Iterator[Figure]:
    with _host(folder, 2) as tiny:
        _caller(tiny, "agent", "coder").call("bash", command=f"echo changed >> {_EDIT}")
        for files in sizes:
            with _host(folder, files) as host:
                agent = _caller(host, "agent", "coder")
                yield from _figures(host, agent, tiny, f"on {files:,} files")
                if files == sizes[0]:
                    yield from _other_verbs(host, agent, f"on {files:,} files")
            shutil.rmtree(host.project)
            shutil.rmtree(host.home)


def _host(folder: Path, files: int) -> Host:
    host = Host(folder / f"drafts-{files}", folder / f"drafts-{files}-home", yaml=_YAML)
    for number in range(files):  # each differs, or git would store only one
        path = host.project / f"package{number // 2000}" / f"module{number // 20 % 100}" / f"file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"def handle_{number}(request):\n    return respond(request.user, {number})\n" * 30)
    for words in (["init", "-q"], ["add", "--", ":!.co"], ["commit", "-qm", "Start"], ["repack", "-adq"]):
        output_of([*_GIT, host.project, *words])
    return host


def _caller(host: Host, name: str, role: str):
    keys = address.generate()
    host.co("trust", "add", keys["address"], "--name", name, "--role", role)
    return host.connect(keys=keys)


def _figures(host: Host, agent, tiny: Host, size: str) -> Iterator[Figure]:
    calls = {"ours": agent, "a call in place": _caller(host, "in-place", "in-place")}
    calls = {
        name: timed(lambda r=remote: r.call("bash", command="uname").text, UNAME, 30) for name, remote in calls.items()
    }
    agent.call("bash", command="uname", timeout=600)

    def making() -> list[float]:
        """The first call, with the making of the sandbox and of the first checkpoint."""
        host.co("draft", "discard", "--force", "agent", timeout=600)
        return timed(lambda: agent.call("bash", command="uname", timeout=600).text, UNAME)()

    def copying() -> list[float]:
        shutil.rmtree(host.home / "copy", ignore_errors=True)
        return timed(lambda: output_of(["cp", "-a", host.project, host.home / "copy"]), "")()

    yield from compare(
        f"Making a draft {size}", "ms", interleave({"ours": making, "`cp -a`": copying}, 3), {}, {"`cp -a`": 3}
    )
    yield from compare(f"A call in a draft {size}", "ms", interleave(calls, 20), {}, {"a call in place": 1.1})

    agent.call("bash", command=f"echo changed >> {_EDIT}")
    with open(host.project / _EDIT, "a") as file:
        file.write("changed\n")
    time.sleep(5)  # for the checkpoint
    samplers = {
        "ours": _diff(host),
        "start-up": _diff(tiny),
        "`git diff`": timed(lambda: output_of([*_GIT, host.project, "diff"]).count("+changed"), 1),
    }
    samples = interleave(samplers, 15)
    start_up = statistics.median(samples.pop("start-up"))
    samples["ours"] = [taken - start_up for taken in samples["ours"]]
    yield from compare(f"`co draft diff` {size}, beyond its start-up", "ms", samples, {}, {"`git diff`": 3})


def _other_verbs(host: Host, agent, size: str) -> Iterator[Figure]:
    """Whole processes, on one changed file, each beside the nearest thing that git or the shell does in the project."""
    files, copy = next(host.home.glob(".co/kept/*/*/draft/files")), host.home / "copy"

    def git(*words: object) -> str:
        return output_of([*_GIT, host.project, *words])

    def draft(*words: str, env: dict[str, str] = SHARING) -> str:
        done = host.co("draft", *words, env=env)
        check(done.returncode, 0)
        return done.out + done.err

    def change(path: str = _EDIT) -> None:
        git("checkout", "-q", ".")
        with open(host.project / path, "a") as file:
            file.write("changed\n")

    def stash() -> None:
        change()
        git("stash")

    def change_draft(then: str = "true") -> None:
        host.co("draft", "revert", "agent", env=SHARING)  # it fails unless the last step was an apply
        git("checkout", "-q", ".")
        draft("restore", "agent", "1")
        agent.call("bash", command=f"echo changed >> {_EDIT} && {then}")
        draft("diff", "agent")

    def apply() -> None:
        change_draft()
        draft("apply", "agent")

    def change_both() -> None:
        change_draft()
        change(_OTHER_EDIT)

    def after(prepare: Callable[[], object], work: Callable[[], str], said: str) -> Sampler:
        def sample() -> Sequence[float]:
            prepare()
            return timed(lambda: said in work(), True)()

        return sample

    def ours(prepare: Callable[[], object], words: str, said: str) -> dict[str, Sampler]:
        work = partial(draft, *words.split())
        alone = {"ours, CO_SHARE=0": after(prepare, partial(work, env={}), said)}
        return {"ours": after(prepare, work, said)} | (alone if words.startswith(_ALSO_ALONE) else {})

    def gits(prepare: Callable[[], object], words: str, said: str, *more: object) -> dict[str, Sampler]:
        return {f"`git {words}`": after(prepare, partial(git, *words.split(), *more), said)}

    commit = partial(change_draft, 'git commit -qam "$RANDOM"')
    make, make_copy = partial(agent.call, "bash", command="true"), partial(output_of, ["cp", "-a", host.project, copy])
    shutil.rmtree(copy)
    change_draft()
    rows = {
        "log": ours(bool, "log agent", "was made") | gits(bool, "log", "Start"),
        "diff": ours(bool, "diff agent", "+changed") | gits(change, "diff", "+changed"),
        "list": ours(bool, "list", "agent") | gits(change, "status", _EDIT),
        "apply": ours(change_draft, "apply agent", _EDIT) | gits(stash, "stash pop", _EDIT),
        "revert": ours(apply, "revert agent", _EDIT) | gits(change, "stash", "Saved"),
        "restore": ours(change_draft, "restore agent 1", _EDIT) | gits(change, "reset --hard", "HEAD"),
        "update": ours(change_both, "update agent", _OTHER_EDIT) | gits(stash, "stash pop", _EDIT),
        "fetch": ours(commit, "fetch agent", "has 1 commit") | gits(commit, "fetch", "", "-q", files, "HEAD"),
        "discard": ours(make, "discard --force agent", "Deleted")
        | {"`rm -rf`": after(make_copy, partial(output_of, ["rm", "-rf", copy]), "")},
    }
    for verb, samplers in rows.items():
        yield from compare(f"`co draft {verb}` {size}, whole process", "ms", interleave(samplers, 3), {})
    shutil.rmtree(host.home / ".co" / "share")


def _diff(host: Host) -> Sampler:
    return timed(lambda: host.co("draft", "diff", "agent").out.count("+changed"), 1)
