"""`co allow`: add a pattern to the whitelist."""

from connectonion.cli.common import Parser
from connectonion.cli.entries import add_entry_arguments, write_entry


def parser() -> Parser:
    parser = Parser(
        "co allow",
        "Add a pattern to .co/host.yaml. A running host applies it to the next call.",
        "co allow 'Bash(git fetch)'\nco allow 'kubectl get *' --for alice --ttl 1h\nco allow extract_data",
    )
    add_entry_arguments(parser)
    parser.add_argument("--any-args", action="store_true", help="lift the read-only guard of a shipped pattern")
    return parser


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    return write_entry(options, allowed=True, any_args=options.any_args)
