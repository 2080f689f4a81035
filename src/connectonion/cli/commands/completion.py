"""`co completion`: scripts that know the verbs, and ask `co` about the rest, so that saved names are always current."""

import argparse
import shlex

from connectonion.cli.common import Parser
from connectonion.core.about import VERBS
from connectonion.core.errors import UsageError

_WANTS_A_FILE = 3  # the exit code by which `--line` hands over to the shell's own completion of file names

_BASH = """\
_co() {
    local line=${COMP_LINE:0:COMP_POINT} found
    if ((COMP_CWORD == 1)) && [[ ${COMP_WORDS[1]} != -* ]]; then
        found=$(compgen -W '<verbs>' -- "${COMP_WORDS[1]}")
    else
        found=$("${COMP_WORDS[0]/#\\~/$HOME}" completion --line="$line" 2>/dev/null)
        (($? == <file>)) && compopt -o default 2>/dev/null
    fi
    local IFS=$'\\n'
    COMPREPLY=($(cut -f1 <<<"$found"))
    # Readline replaces only what follows a word break, and @ is a break that it may or may not keep.
    if [[ $# -gt 1 && ${line##* } == @* && $2 != @* ]]; then
        COMPREPLY=("${COMPREPLY[@]#@}")
    fi
}
complete -F _co co
"""

_ZSH = """\
#compdef co
_co() {
    local -a found
    if ((CURRENT == 2)) && [[ $PREFIX != -* ]]; then
        found=(<verbs>)
    else
        found=(${(f)"$(${~words[1]} completion --line="${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
        (($? == <file>)) && { _files; return }
        found=("${(@)found/$'\\t'/:}")
    fi
    _describe co found
}
if [[ $funcstack[1] == _co ]]; then _co "$@"; else compdef _co co; fi
"""

_FISH = """\
function __co_complete
    co completion --line=(commandline -cp | string collect) 2>/dev/null
    if test $status -eq <file>
        __fish_complete_path (commandline -ct)
    end
end
complete -c co -e
complete -c co -f -a '(__co_complete)'
"""


def completion_parser() -> Parser:
    parser = Parser(
        "co completion",
        "Print a script that completes verbs, options, the names of remotes and @groups.",
        'eval "$(co completion bash)"     # in ~/.bashrc\n'
        'eval "$(co completion zsh)"      # in ~/.zshrc, after compinit\n'
        "co completion fish | source      # in ~/.config/fish/config.fish",
    )
    parser.add_argument("shell", nargs="?", choices=("bash", "zsh", "fish"))
    parser.add_argument("--line", help=argparse.SUPPRESS)  # how the scripts ask: the command, up to the cursor
    return parser


def run_completion(argv: list[str]) -> int:
    args = completion_parser().parse_args(argv)
    if args.line is not None:
        return _answer(args.line)
    if args.shell is None:
        raise UsageError("name your shell, as in: co completion bash (or zsh, or fish)")
    described = (shlex.quote(f"{verb}:{job}") for verb, (_, job) in VERBS.items())
    verbs = " ".join(described if args.shell == "zsh" else VERBS)
    script = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}[args.shell]
    print(script.replace("<verbs>", verbs).replace("<file>", str(_WANTS_A_FILE)), end="")
    return 0


def _answer(line: str) -> int:
    from connectonion.cli.suggestions import suggest

    suggestions = suggest(line)
    for word, meaning in (suggestions or {}).items():
        print(f"{word}\t{meaning}" if meaning else word)
    return _WANTS_A_FILE if suggestions is None else 0
