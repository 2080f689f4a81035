"""`co approve`: let a waiting request run."""

from connectonion import store
from connectonion.cli.approvals import describe
from connectonion.cli.common import Parser, note
from connectonion.server.approvals import tray


def parser() -> Parser:
    parser = Parser(
        "co approve",
        "Let a request from `co approvals` run, exactly as it was shown.",
        "co approve 3f9a01bc\nco approve 3f9a01bc --always",
    )
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--always", action="store_true", help="and let that caller make this exact call from now on")
    return parser


def main(argv: list[str]) -> int:
    args = parser().parse_args(argv)
    request = tray.answer(store.require_project(), args.id, "always" if args.always else "once")
    note(
        f"Approved {describe(request)}" + "\nTake it back with: co grants list, then co grants revoke ID" * args.always
    )
    return 0
