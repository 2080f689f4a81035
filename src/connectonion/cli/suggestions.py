"""What may come next on a `co` command line, read from the verb's own parser."""

import argparse
import shlex
from typing import get_args

from connectonion import address
from connectonion.cli.main import parser_of
from connectonion.core.about import VERBS
from connectonion.state import remotes

Suggestions = dict[str, str] | None  # each word with its meaning; None where a file's name belongs

_OWN_OPTIONS = {"--help": "List the commands", "--version": "Show the version"}
_MANY = (argparse.ZERO_OR_MORE, argparse.ONE_OR_MORE, argparse.REMAINDER)


def suggest(line: str) -> Suggestions:
    """`line` runs from `co` to the cursor."""
    try:
        *earlier, current = shlex.split(f"{line}_")[1:]  # the added character makes a word of an empty one
    except ValueError:  # inside quotes, or still in `co` itself
        return {}
    current = current[:-1]
    found: Suggestions = {}
    if not earlier:
        found = _OWN_OPTIONS if current.startswith("-") else {verb: job for verb, (_, job) in VERBS.items()}
    elif earlier[0] in VERBS:
        found = _within(parser_of(earlier[0]), earlier[1:], current)
    return found and {word: meaning for word, meaning in found.items() if word.startswith(current)}


def _within(parser: argparse.ArgumentParser, earlier: list[str], current: str) -> Suggestions:
    # argparse has no public way to list a parser's arguments.
    options = {flag: action for action in parser._actions for flag in action.option_strings}
    positionals = [action for action in parser._actions if not action.option_strings]
    words = iter(earlier)
    for word in words:
        if word in options and options[word].nargs != 0:
            if next(words, None) is None:
                return _values(parser, options[word])
        elif positionals and not word.startswith("-"):
            action = positionals[0]
            if isinstance(action, argparse._SubParsersAction):
                return _within(action.choices[word], list(words), current) if word in action.choices else {}
            if action.nargs == argparse.REMAINDER:
                return {}  # the rest belongs to the remote
            if action.nargs not in _MANY:
                positionals.pop(0)
    if current.startswith("-") or not positionals:
        shown = {flag: action for flag, action in options.items() if action.help != argparse.SUPPRESS}
        return {flag: (action.help or "") % vars(action) for flag, action in shown.items()}
    return _values(parser, positionals[0])


def _values(parser: argparse.ArgumentParser, action: argparse.Action) -> Suggestions:
    if isinstance(action, argparse._SubParsersAction):
        meanings = {choice.dest: choice.help or "" for choice in action._choices_actions}
        return {name: meanings.get(name, "") for name in action.choices}
    if action.choices:
        return dict.fromkeys(map(str, action.choices), "")
    kind = str(action.metavar).partition(" ")[0]
    if kind in ("FILE", "DIR", "PATH"):
        return None
    if kind == "LEVEL":
        from connectonion.config.settings import TrustLevel

        return dict.fromkeys(get_args(TrustLevel), "")
    if action.dest == "group":
        return _groups("")
    if _names_a_remote(parser, action, kind):
        hosts = {remote.name: address.short(remote.address) for remote in remotes.saved()}
        return hosts | (_groups("@") if parser.prog == "co call" else {})
    return {}


def _names_a_remote(parser: argparse.ArgumentParser, action: argparse.Action, kind: str) -> bool:
    """The ADDRESS of `co trust` is a caller's, and that of `co remote add` is a new one."""
    calls_a_host = any(other.dest == "allow_unsealed" for other in parser._actions)
    return (kind == "ADDRESS" and calls_a_host) or (parser.prog, action.dest) == ("co remote remove", "name")


def _groups(mark: str) -> dict[str, str]:
    names = sorted({group for remote in remotes.saved() for group in remote.groups})
    return {f"{mark}{name}": "group" for name in names}
