"""`co doctor`: find the first step that fails on the way to a host."""

import json

from connectonion.cli.common import Parser
from connectonion.cli.reach import add_route_options
from connectonion.client.diagnosis import diagnose
from connectonion.core.errors import UNREACHABLE
from connectonion.core.text import printable
from connectonion.core.url import Url


def doctor_parser() -> Parser:
    parser = Parser(
        "co doctor",
        "Check discovery, connection, clock, identity and trust, and name the first that fails, with its fix.\n"
        "Runs nothing on the host. Exits with 0, or 255 if a step failed.",
        "co doctor box\nco doctor --url ws://10.0.0.5:8000 0x3d40...",
    )
    parser.add_argument("address", metavar="ADDRESS", help="an address, or a name")
    parser.add_argument("--json", action="store_true", help="print one JSON object: ok, failed and steps")
    add_route_options(parser)
    return parser


def run_doctor(argv: list[str]) -> int:
    args = doctor_parser().parse_args(argv)
    url, relay = (text and str(Url.parse(text)) for text in (args.url, args.relay))  # a usage error, not a finding
    findings = diagnose(args.address, urls=[url] if url else [], relay_url=relay, allow_unsealed=args.allow_unsealed)
    failed = next((finding for finding in findings if finding.status == "failed"), None)
    if args.json:
        steps = [finding._asdict() for finding in findings]
        print(json.dumps({"ok": not failed, "failed": failed and failed.step, "steps": steps}))
    else:
        for step, status, detail, _ in findings:
            print(f"{step:<11} {status.upper() if status == 'failed' else status:<8} {printable(detail)}")
        if failed:
            print(f"\nFix: {printable(str(failed.fix))}")
    return UNREACHABLE if failed else 0
