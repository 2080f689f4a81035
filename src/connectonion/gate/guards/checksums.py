"""Checksum programs. A secret's checksum is kept back too, since a short secret can be found from it."""

import re
from collections.abc import Iterator

from connectonion.gate.guards.base import Request
from connectonion.gate.guards.options import Arguments, Syntax
from connectonion.gate.guards.program import Program

_COMMON = "-b|--binary -c|--check --tag -t|--text --ignore-missing --strict -w|--warn"
_GNU = f"{_COMMON} -z|--zero --quiet --status --help --version"
_ESCAPES = {"n": "\n", "r": "\r"}


def _named_in(listing: str) -> Iterator[str]:
    """The file that each line names, as `SUM  NAME`, `SUM *NAME`, `SUM NAME` or `ALGORITHM (NAME) = SUM`."""
    for line in listing.split("\n"):
        line = line.removesuffix("\r").lstrip(" \t")
        if line.startswith("\\"):
            line = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), line[1:])
        if tagged := re.match(r"[\w/-]+ ?\((.*)\)", line, re.DOTALL):
            yield tagged[1]
        elif plain := re.match(r"\S+[ \t][ *?^U]?(.+)", line, re.DOTALL):
            yield plain[1]


def _checksum(request: Request, arguments: Arguments) -> None:
    request.reads(*arguments.operands)
    if arguments.has("--check"):
        for name in arguments.operands:  # a list on stdin passes: only OK or FAILED comes out
            request.reads_listed(_named_in(request.contents(name) or ""))


PROGRAMS = {
    "md5sum": Program(Syntax(_GNU), _checksum, allows=["md5sum --tag README.md"], refuses=["md5sum -b .env"]),
    "sha256sum": Program(
        Syntax(_GNU),
        _checksum,
        allows=["sha256sum -c SHA256SUMS", "sha256sum --quiet --check SHA256SUMS"],
        refuses=["sha256sum env-link", "sha256sum -cw .env"],
    ),
    "shasum": Program(
        Syntax(f"{_COMMON} -a|--algorithm=BITS -U|--UNIVERSAL -0|--01 -q|--quiet -s|--status -h|--help -v|--version"),
        _checksum,
        allows=["shasum -a 256 README.md", "shasum -a256 -c SHA256SUMS"],
        refuses=["shasum -a 1 .env"],
    ),
    "cksum": Program(
        Syntax(f"{_GNU} -a|--algorithm=TYPE -l|--length=BITS --untagged --base64 --raw --debug"),
        _checksum,
        allows=["cksum README.md"],
        refuses=["cksum .env"],
    ),
}
