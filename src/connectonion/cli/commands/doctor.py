"""`co doctor`: find the first step that fails on the way to a host."""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from connectonion.cli.common import Parser, print_listing
from connectonion.cli.reach import add_route_options
from connectonion.client.diagnosis import Finding, diagnose
from connectonion.client.group import PARALLEL
from connectonion.core.errors import UNREACHABLE, UsageError
from connectonion.core.text import printable
from connectonion.core.tuning import raise_descriptor_limit
from connectonion.core.url import Url
from connectonion.state import remotes

_STEPS_THAT_REACH_THE_HOST = ("clock", "trust", "host", "sandbox")  # a host that fails one of these is still online
_LAUNCHERS = {"native": "native", "python": "Python (install again with a C compiler for a quicker one)"}


def doctor_parser() -> Parser:
    parser = Parser(
        "co doctor",
        "Check discovery, connection, clock, identity and trust, and name the first that fails, with its fix.\n"
        "Runs nothing on the host. Exits with 0, or 255 if a step failed.",
        "co doctor box\nco doctor @web\nco doctor --url ws://10.0.0.5:8000 0x3d40...",
    )
    parser.add_argument("address", metavar="ADDRESS", help="an address, a name, @GROUP or a,b,c")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each host: ok, failed and steps")
    add_route_options(parser)
    return parser


def run_doctor(argv: list[str]) -> int:
    args = doctor_parser().parse_args(argv)
    url, relay = (text and str(Url.parse(text)) for text in (args.url, args.relay))  # a usage error, not a finding
    if remotes.is_group(args.address):
        return _examine_group(args, relay)
    findings = diagnose(args.address, urls=[url] if url else [], relay_url=relay, allow_unsealed=args.allow_unsealed)
    failed = _failure(findings)
    if args.json:
        print(json.dumps({**_report(findings), "launcher": _launcher()}))
    else:
        for step, status, detail, *_ in findings:
            print(f"{step:<11} {status.upper() if status == 'failed' else status:<8} {printable(detail)}")
        print(f"\nLauncher: {_LAUNCHERS[_launcher()]}")
        if failed:
            print(f"Fix: {printable(str(failed.fix))}")
    return UNREACHABLE if failed else 0


def _examine_group(args: argparse.Namespace, relay: str | None) -> int:
    """One row for each host: whether it is online, at what version, and what is wrong."""
    if args.url:
        raise UsageError("--url is one host's. Save each host's own with: co remote add NAME ADDRESS --url URL")
    members = remotes.group(args.address)
    raise_descriptor_limit()
    examine = partial(diagnose, urls=[], relay_url=relay, allow_unsealed=args.allow_unsealed)
    with ThreadPoolExecutor(PARALLEL) as pool:
        reports = list(pool.map(examine, [member.name for member in members]))
    rows = []
    for member, findings in zip(members, reports, strict=True):
        report = {"name": member.name, "address": member.address, **_report(findings)}
        failed = _failure(findings)
        if args.json:
            print(json.dumps(report))
        state = "online" if report["online"] else "offline"
        rows.append({**report, "state": state, "problem": failed and f"{failed.step}: {failed.detail}"})
    failing = [row["name"] for row in rows if not row["ok"]]
    if not args.json:
        print_listing(rows, ("name", "state", "version", "problem"), as_json=False, empty="")
        if failing:
            print(f"\nFor the fix, ask about one host: co doctor {failing[0]}")
    return UNREACHABLE if failing else 0


def _failure(findings: list[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.status == "failed"), None)


def _report(findings: list[Finding]) -> dict[str, Any]:
    """One host's object for `--json`."""
    failed = _failure(findings)
    return {
        "ok": not failed,
        "failed": failed and failed.step,
        "steps": [
            {"step": step, "status": status, "detail": detail, "fix": fix} for step, status, detail, fix, _ in findings
        ],
        "online": failed is None or failed.step in _STEPS_THAT_REACH_THE_HOST,
        "version": next((finding.version for finding in findings if finding.version), None),
    }


def _launcher() -> str:
    """Which launcher this installation's `co` is: `native` or `python`."""
    program = Path(sys.argv[0]).resolve().with_name("co")
    return "native" if program.is_file() and program.read_bytes().startswith(b"\x7fELF") else "python"
