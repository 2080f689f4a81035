"""`co cp`: copy files to a host or a group, or from a host."""

import argparse
import os
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple

from connectonion.cli.common import Parser, timeout
from connectonion.cli.output.progress import ProgressBar, has_progress_bar
from connectonion.cli.output.sinks import leave_on_signals
from connectonion.cli.reach import add_group_options, add_inside_option, add_route_options, connector_for
from connectonion.client.files import Download, Upload
from connectonion.client.group import checked_parallel
from connectonion.core.errors import UsageError, UserError
from connectonion.core.result import ExecResult, exit_status
from connectonion.core.text import printable, printable_lines
from connectonion.core.tuning import keep_chunks_on_the_heap
from connectonion.state import remotes
from connectonion.tools.transfer import is_pattern, name_of, require_distinct_names


class _Place(NamedTuple):
    """A source or a target, as it was typed."""

    host: str | None  # None for this machine
    path: str


@cache
def cp_parser() -> Parser:
    parser = Parser(
        "co cp",
        "Copy files to or from a host. One side is HOST:PATH, where a relative path starts in the host's project.\n"
        "Each file arrives whole or not at all. A download is judged as `read`, and an upload as `write`.\n\n"
        "Exits with 0, or 1 (failed or not whole), 124 (timed out), 126 (blocked), 130 (interrupted),\n"
        "255 (not reached).",
        "co cp app.tar.gz box:uploads/\nco cp -r box:logs .\nco cp 'box:logs/*.log' logs/\nco cp -r dist @web:app/",
        usage="co cp [options] SOURCE... TARGET",
    )
    parser.add_argument("-r", "-R", "--recursive", action="store_true", help="copy folders, with all that they hold")
    parser.add_argument("-L", "--dereference", action="store_true", help="copy what each link leads to, and no link")
    parser.add_argument("-p", action="store_true", help="taken as scp takes it, and changes nothing")
    parser.add_argument("--allow-skipped", action="store_true", help="exit with 0 even if something was left out")
    parser.add_argument("--timeout", type=timeout, metavar="SECONDS", help="for each host; by default there is none")
    add_inside_option(parser)
    add_route_options(parser)
    add_group_options(parser, "with @GROUP:PATH or a,b,c:PATH for the target", fold=False)
    parser.add_argument("paths", nargs="*", metavar="SOURCE... TARGET", help="paths here, or HOST:PATH")
    return parser


def run_cp(argv: list[str]) -> int:
    # Options may stand among the paths. But parse_intermixed_args would look for them after `--` too.
    parser = cp_parser()
    is_mixed = "--" not in argv and any(word.startswith("-") for word in argv)
    args = parser.parse_intermixed_args(argv) if is_mixed else parser.parse_args(argv)
    if len(args.paths) < 2:
        raise UsageError("name a source and a target, as in: co cp notes.txt box:uploads/")
    *sources, target = map(_place, args.paths)
    if any((source.host is None) == (target.host is None) for source in sources):
        raise UsageError("one side must be HOST:PATH, and the other on this machine. Write a local a:b as ./a:b")
    if (args.fail_fast or args.parallel is not None) and not remotes.is_group(target.host or ""):
        raise UsageError("--fail-fast and --parallel are for a group, as in: co cp --fail-fast app.py @web:app/")
    keep_chunks_on_the_heap()
    leave_on_signals()
    if target.host is None:
        return _download(sources, target.path, args)
    return _upload([source.path for source in sources], target.host, target.path, args)


def _place(text: str) -> _Place:
    """Split `HOST:PATH`. As with scp, the colon must come before any slash. A leading `USER@` is ignored."""
    host, colon, path = text.partition(":")
    if not text:
        raise UsageError("a path is empty. Write . for this folder")
    if not colon or not host or "/" in host:
        return _Place(None, text)
    return _Place(host if remotes.is_group(host) else host.rpartition("@")[2], path)


def _upload(paths: list[str], host: str, target: str, args: argparse.Namespace) -> int:
    """Send to one host or to a group, and return the highest exit code."""
    is_group = remotes.is_group(host)
    if is_group:
        from connectonion.cli.commands.call_group import group_connectors

        connectors = group_connectors(host, args)
    else:
        connectors = {host: connector_for(host, args)}
    upload = Upload(connectors, paths, target, **_options(args))
    if upload.problem:
        raise upload.problem
    if has_progress_bar():
        upload.measure()
    status, unstarted = 0, dict.fromkeys(connectors)
    results = upload.results(checked_parallel(args.parallel), fail_fast=args.fail_fast)
    with ProgressBar(f"{host}:{target}", upload.progress) as bar, closing(results):
        for name, result in results:
            connectors[name].close()
            del unstarted[name]
            status = max(status, _report(result, bar, f"{name}: " if is_group else ""))
        if unstarted:
            bar.note(f"not started, because a host failed: {','.join(unstarted)}\n")
    return status


def _download(sources: list[_Place], target: str, args: argparse.Namespace) -> int:
    """Fetch each source, and return the highest exit code. As with cp, one that fails does not stop the rest."""
    if any(remotes.is_group(str(source.host)) for source in sources):
        raise UsageError("a group can only be the target. To read a file of each: co call --out DIR @GROUP cat FILE")
    if len(sources) > 1 and not os.path.isdir(target):
        raise UserError(f"there is no folder `{printable(target)}` to copy into. Make it first.")
    require_distinct_names(path for _, path in sources if name_of(path) and not is_pattern(name_of(path)))
    connector, status, taken = cache(lambda host: connector_for(host, args)), 0, set[str]()
    for host, path in sources:
        download = Download(connector(host), path, target, with_total=has_progress_bar(), taken=taken, **_options(args))
        with ProgressBar(f"{host}:{path}", download.progress) as bar:
            status = max(status, _report(download.wait(), bar))
    return status


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords that an upload and a download share."""
    return {
        "recursive": args.recursive,
        "timeout": args.timeout,
        "follow_links": args.dereference,
        "allow_skipped": args.allow_skipped,
    }


def _report(result: ExecResult, bar: ProgressBar, prefix: str = "") -> int:
    """Print what was left out and what went wrong, and return the exit code."""
    lines = result.stderr.decode(errors="replace").splitlines() + ([] if result.ok else [str(result.error)])
    bar.note("".join(f"{prefix}{printable_lines(line)}\n" for line in lines))
    return exit_status(result)
