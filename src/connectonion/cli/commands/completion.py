"""`co completion`: print argcomplete's script for a shell, and answer that script at each Tab."""

import argparse
import os
from collections.abc import Iterable
from typing import Any, get_args

import argcomplete
from argcomplete.completers import BaseCompleter, FilesCompleter

from connectonion import address
from connectonion.cli.commands.on import on_parser
from connectonion.cli.common import Parser
from connectonion.cli.main import parser_of
from connectonion.core.about import ADMIN_VERBS, VERBS
from connectonion.core.errors import UsageError
from connectonion.state import remotes

_WORD_BREAKS = "_ARGCOMPLETE_COMP_WORDBREAKS"


def completion_parser() -> Parser:
    parser = Parser(
        "co completion",
        "Print a script that completes verbs, options, the names of remotes and @groups.",
        'eval "$(co completion bash)"     # in ~/.bashrc\n'
        'eval "$(co completion zsh)"      # in ~/.zshrc, after compinit\n'
        "co completion fish | source      # in ~/.config/fish/config.fish",
    )
    parser.add_argument("shell", nargs="?", choices=("bash", "zsh", "fish"))
    return parser


def run_completion(argv: list[str]) -> int:
    if "_ARGCOMPLETE" in os.environ:
        _answer_tab()
    shell = completion_parser().parse_args(argv).shell
    if shell is None:
        raise UsageError("name your shell, as in: co completion bash (or zsh, or fish)")
    print(argcomplete.shellcode(["co"], use_defaults=False, shell=shell), end="")
    return 0


def _answer_tab() -> None:
    """Complete the line with its verb's own parser, and exit."""
    words = argcomplete.split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))[3]
    if len(words) > 1 and words[1] in VERBS:
        parser = parser_of(words[1])
        os.environ["_ARGCOMPLETE"] = "2"  # the parser's own words start after the verb
    elif words[1:2] == ["--on"]:
        parser = on_parser()
    else:
        parser = Parser("co")
        parser.add_argument("--version", action="store_true", help="show the version")
        parser.add_argument("verb")
    # Bash lists @ among its word breaks, yet keeps it in the word that it replaces.
    os.environ[_WORD_BREAKS] = os.environ.get(_WORD_BREAKS, "").replace("@", "")
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=_Values())


class _Values(BaseCompleter):
    """Completes an argument that has no `choices`, by what its metavar or its name says that it is."""

    def __call__(self, *, action: argparse.Action, parser: argparse.ArgumentParser, **context: Any) -> Iterable[str]:
        kind = str(action.metavar).partition(" ")[0]
        if kind in ("FILE", "DIR", "PATH"):
            return FilesCompleter()(action=action, parser=parser, **context)
        if kind == "LEVEL":
            from connectonion.config.settings import TrustLevel

            return get_args(TrustLevel)
        if (parser.prog, action.dest) == ("co", "verb"):
            return {verb: summary for verb, (_, summary) in VERBS.items()}
        if kind == "VERB...":
            return ADMIN_VERBS
        groups = sorted({group for remote in remotes.saved() for group in remote.groups})
        if action.dest == "group":
            return groups
        # The ADDRESS of `co trust` is a caller's, and that of `co remote add` is a new one.
        calls_a_host = kind in ("ADDRESS", "HOST") and parser.get_default("allow_unsealed") is not None
        if calls_a_host or (parser.prog, action.dest) == ("co remote remove", "name"):
            hosts = {remote.name: address.short(remote.address) for remote in remotes.saved()}
            if hosts and parser.prog in ("co call", "co doctor", "co --on", "co job list"):
                hosts |= {f"@{group}": "group" for group in sorted({*groups, remotes.EVERY_REMOTE})}
            return hosts
        return ()
