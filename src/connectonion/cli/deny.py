"""`co deny`: refuse a pattern, whatever else would allow it."""

from connectonion.cli.common import Parser
from connectonion.cli.entries import add_entry_arguments, write_entry


def parser() -> Parser:
    parser = Parser(
        "co deny",
        "Refuse a pattern in .co/host.yaml. It wins over every shipped or project entry that also matches.",
        "co deny 'Bash(ps *)'\nco deny 'co browser *' --for alice",
    )
    add_entry_arguments(parser)
    return parser


def main(argv: list[str]) -> int:
    return write_entry(parser().parse_args(argv), allowed=False)
