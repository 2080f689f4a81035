"""`co grants`: see and take back what was granted interactively."""

import json
from dataclasses import asdict

from connectonion import address, store
from connectonion.cli.common import Parser, note, print_listing
from connectonion.gate.grants import Grant, read_grants, revoke


def parser() -> Parser:
    parser = Parser(
        "co grants",
        'The calls that someone answered "always" to. Entries in host.yaml never override them.',
        "co grants list\nco grants revoke 3fa9c1d2",
    )
    parser.set_defaults(json=False)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    listing = actions.add_parser("list", help="show the grants", example="co grants list --json")
    listing.add_argument("--json", action="store_true", help="print a JSON array")
    revoking = actions.add_parser("revoke", help="take one back, at once", example="co grants revoke 3fa9c1d2")
    revoking.add_argument("id", metavar="ID", help="as `co grants list` shows it")
    return parser


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    project = store.require_project()
    if options.action == "revoke":
        revoke(project, options.id.strip())
        note(f"Revoked {options.id.strip()}.")
    else:
        rows = [asdict(grant) if options.json else _row(grant) for grant in read_grants(project)]
        print_listing(rows, ("id", "caller", "time", "tool", "args"), as_json=options.json, empty="No grants.")
    return 0


def _row(grant: Grant) -> dict[str, str]:
    args = grant.args["command"] if grant.tool == "bash" and list(grant.args) == ["command"] else json.dumps(grant.args)
    return {**asdict(grant), "caller": grant.name or address.short(grant.caller), "args": args}
