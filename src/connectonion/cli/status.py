"""`co status`: this project's address and whether its host runs, or the user's own address."""

import os
import sys

from connectonion import address, running, store
from connectonion.cli.common import Parser, note
from connectonion.config.load import load_settings
from connectonion.errors import UserError
from connectonion.runner import landlock
from connectonion.status import describe_sandbox, render_status


def parser() -> Parser:
    parser = Parser(
        "co status",
        "Show this project's address, its trust level and whether its host runs; outside a project, your address.",
        "co status --json",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main(argv: list[str]) -> int:
    args = parser().parse_args(argv)
    project = store.find_project()
    status = _of_project(project) if project else {"address": address.load_or_create(store.user_dir())["address"]}
    sys.stdout.write(render_status(status, as_json=args.json))
    return 0


def _of_project(project: str) -> dict[str, object]:
    own = address.load_or_create(os.path.join(project, ".co"))["address"]
    status: dict[str, object] = {"address": own, "project": project}
    host = running.find(own)
    try:
        settings = load_settings(project)
    except UserError as error:
        if host is None:
            raise
        note(f"co: the host refuses every call until this is mended: {error}")
    if host:
        details = {"url": host.url, "relay": host.relay, "pid": host.pid, "sandbox": host.sandbox}
        return {**status, "trust": host.trust, "running": True, **details}
    sandbox = describe_sandbox(settings.sandbox, landlock.version())
    return {**status, "trust": settings.trust, "running": False, "sandbox": sandbox}
