"""jq. A filter can read files through its modules, so filters that load one are refused."""

import re

from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.guards.options import Arguments, Syntax
from connectonion.gate.guards.program import Program

# Directives come first in a filter. Versions disagree on where a comment ends, so after one the whole text is searched.
_MAY_HAVE_DIRECTIVES = re.compile(r"\s*(?:#|(?:module|import|include)\b)")
_DIRECTIVE = re.compile(r"""(?<![\w.$"])(import|include)\s*["#@]""")
_READS_A_MODULE = re.compile(r"""(?<![\w$"])(?<!(?<![\d.])\.)(modulemeta)\b""")


def _jq(request: Request, arguments: Arguments) -> None:
    if not arguments.operands:
        return
    text: str | None = arguments.operands[0]
    if arguments.has("--from-file"):
        text = request.contents(arguments.operands[0])
    if text is None:
        raise unsafe(arguments.operands[0], "is a stream, so the filter cannot be checked for imports")
    if loads := (_MAY_HAVE_DIRECTIVES.match(text) and _DIRECTIVE.search(text)) or _READS_A_MODULE.search(text):
        raise unsafe(loads[1], "loads a file that cannot be checked for secrets; use --slurpfile or --rawfile")
    request.reads(*_inputs(arguments))


def _inputs(arguments: Arguments) -> list[str]:
    """The operands after the filter, but for those that --args makes strings."""
    operands: list[tuple[str, bool]] = []
    are_files, separated = True, False
    for item in arguments.in_order:
        if not isinstance(item, str):
            are_files = are_files and item.option.name not in ("--args", "--jsonargs")
        elif item == "--" and not separated:
            are_files = separated = True  # in some versions
        else:
            operands.append((item, are_files))
    return [name for name, is_file in operands[1:] if is_file]


PROGRAMS = {
    "jq": Program(
        Syntax(
            """-n|--null-input -R|--raw-input -s|--slurp -c|--compact-output -r|--raw-output --raw-output0 -0
            -j|--join-output -a|--ascii-output -S|--sort-keys -C|--color-output -M|--monochrome-output --tab --indent=N
            --unbuffered --stream --stream-errors --seq -f|--from-file -L|--library-path=DIR -e|--exit-status
            --arg=NAME,VALUE --argjson=NAME,JSON --slurpfile=NAME,FILE --rawfile=NAME,FILE --argfile=NAME,FILE --args
            --jsonargs -b|--binary -V|--version --build-configuration -h|--help --debug-dump-disasm --debug-trace""",
            {"--run-tests": "runs filters that cannot be checked", "--in-place": "writes a file"},
            abbreviations=False,
            plain=r"-[^-A-Za-z0].*",
        ),
        _jq,
        allows=[
            "jq .env data/config.json",
            "jq -n --arg f .env $f",
            "jq -nc '$ARGS' --args .env",
            "jq -n --rawfile text README.md '$text | length'",
            'jq -n \'{include: 1, text: "import \\"x\\""} | .include\'',
            "jq -n '-1'",
        ],
        refuses=[
            "jq -r .token .env.json",
            "jq -nf .env.local",
            "jq .env.local -n -f",
            "jq -n --rawfile s .env $s",
            "jq -n --slurpfile s .env.json $s",
            "jq . .env.json --args",
            'jq -n \'import ".env" as $e {search: "./"}; $e\'',
            "jq -n -L . '# note\nimport \".env\" as $e; $e'",
            "jq -n -f /dev/stdin",
            "jq --run-tests .env",
            "jq -nL .env.json -R . .env",
        ],
    )
}
