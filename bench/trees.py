"""The file tools and `git diff` on a large tree, beside the local commands that do the same work."""

import shutil
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bench.contenders import our_host
from bench.measure import RUNS, Figure, Sampler, compare, interleave, output_of, timed

FILES = 300_000
_FILES_IN_A_FOLDER = 30
_TEXT = "def handle(request):\n    return respond(request.user, request.path)\n" * 15


def make_tree(root: Path) -> None:
    """Source files of 1 KB, three folders deep. One in ten is Markdown, and one in a thousand holds the needle."""
    for number in range(FILES):
        group = number // _FILES_IN_A_FOLDER
        folder = root / f"package{group // 400}" / f"part{group // 20 % 20}" / f"module{group % 20}"
        if number % _FILES_IN_A_FOLDER == 0:
            folder.mkdir(parents=True)
        name = f"file{number}.md" if number % 10 == 0 else f"file{number}.py"
        (folder / name).write_text(_TEXT + "the needle\n" if number % 1000 == 0 else _TEXT)


def _runs(name: str, samplers: Mapping[str, Sampler], floor: str) -> Iterator[Figure]:
    """All the runs share one tree, which is slow to make."""
    for _ in range(RUNS):
        yield from compare(f"`{name}` on {FILES:,} files", "ms", interleave(samplers, 2), {}, {floor: 3})


def _git_diff(remote, tree: Path) -> Iterator[Figure]:
    git = ["git", "-C", tree]
    output_of([*git, "init", "--quiet"])
    output_of([*git, "add", "."])
    next(tree.rglob("*.py")).write_text(_TEXT + "changed\n")
    samplers = {
        "ours": timed(lambda: remote.call("bash", command="git -C tree diff").text.count("+changed"), 1),
        "local `git diff`": timed(lambda: output_of([*git, "diff"]).count("+changed"), 1),
    }
    yield from _runs("git diff", samplers, "local `git diff`")
    # With a secret in the history, each diff gets pathspecs, and the host asks git whether that secret differs.
    (tree / ".env").write_text("TOKEN=committed\n")
    output_of([*git, "add", ".env"])
    output_of([*git, "-c", "user.name=bench", "-c", "user.email=bench", "commit", "--quiet", "--message=First"])
    command = "git -C tree diff HEAD"
    remote.call("bash", command=command, timeout=300)  # the first call reads the history
    samplers = {
        "ours": timed(lambda: remote.call("bash", command=command).text.count("+changed"), 1),
        "local `git diff`": timed(lambda: output_of([*git, "diff", "HEAD"]).count("+changed"), 1),
    }
    yield from _runs("git diff HEAD", samplers, "local `git diff`")


def _grep(remote, tree: Path, files: str, patterns: Sequence[str]) -> Iterator[Figure]:
    for pattern in patterns:
        command = ["rg", "--no-config", "--no-ignore", "--hidden", "--line-number", pattern, tree]
        lines, args = output_of(command).count("\n"), {"pattern": pattern, "path": tree.name}
        samplers = {
            "ours": timed(lambda args=args: remote.call("grep", **args).text.count("\n"), lines),
            "local `rg`": timed(lambda command=command: output_of(command).count("\n"), lines),
        }
        for _ in range(RUNS):
            title = f"`grep` for `{pattern}` in {files}"
            yield from compare(title, "ms", interleave(samplers, 2), {}, {"local `rg`": 3})


def _real_sources(root: Path) -> Path:
    """The Python files of the packages that are installed here, under names that none takes for a secret."""
    for number, source in enumerate(sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))):
        (folder := root / str(number // _FILES_IN_A_FOLDER)).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / f"{number}.py")
    return root


def file_tools(folder: Path) -> Iterator[Figure]:
    with our_host(folder, "tree") as host:
        remote, tree = host.connect(), host.project / "tree"
        make_tree(tree)
        for tool, args, label, command, lines in (
            (
                "search",
                {"query": "the needle"},
                "local `grep -rF`",
                ["grep", "-rFn", "the needle", tree],
                FILES // 1000,
            ),
            ("glob", {"pattern": "**/*.md"}, "local `find`", ["find", tree, "-name", "*.md"], FILES // 10),
        ):
            samplers = {
                "ours": timed(lambda tool=tool, args=args: remote.call(tool, **args).text.count("\n"), lines),
                label: timed(lambda command=command: output_of(command).count("\n"), lines),
            }
            yield from _runs(tool, samplers, label)
        yield from _grep(remote, tree, f"{FILES:,} files", [r"the \w+le$"])
        sources = _real_sources(host.project / "sources")
        yield from _grep(remote, sources, "the installed packages", [r"def \w+_timeout\(", r"\bFIXME\b"])
        shutil.rmtree(sources)
        yield from _git_diff(remote, tree)
        shutil.rmtree(tree)
