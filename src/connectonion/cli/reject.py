"""`co reject`: refuse a waiting request."""

from connectonion import store
from connectonion.cli.common import Parser, note
from connectonion.server.approvals import tray


def parser() -> Parser:
    parser = Parser("co reject", "Refuse a request from `co approvals`.", "co reject 3f9a01bc")
    parser.add_argument("id", metavar="ID")
    return parser


def main(argv: list[str]) -> int:
    args = parser().parse_args(argv)
    note(f"Rejected {tray.answer(store.require_project(), args.id, 'rejected')['id']}.")
    return 0
