"""How the gate reads `co ...`, which a host runs itself."""

from collections.abc import Sequence
from contextlib import suppress

from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.browser_grammar.url_policy import BrowserRefusal, parse_remote
from connectonion.browser_grammar.verbs import ALIASES, VERBS
from connectonion.config.pattern import Pattern
from connectonion.core.errors import UserError

BROWSER = ("co", "browser")
_ABOUT = ((), ("--version",), ("-V",), ("--help",), ("-h",), ("help",))


def is_status(argv: tuple[str, ...]) -> bool:
    return argv[:2] == ("co", "status")


def runs_in_host(argv: tuple[str, ...]) -> bool:
    """Whether the host runs this `co` command itself. These are also all that the shipped `co *` covers."""
    return argv[0] == "co" and (argv[1:] in _ABOUT or is_status(argv) or argv[:2] == BROWSER)


def browser_command(argv: Sequence[str], sites: Sequence[str] | None = None) -> BrowserCommand | None:
    """None for words that do not parse, and so run nothing. Raises `BrowserRefusal` if no entry could permit them."""
    try:
        return parse_remote(argv[2:], sites=sites)
    except BrowserRefusal:
        raise
    except UserError:
        return None


def unlocks(pattern: Pattern) -> bool:
    """Whether a pattern names a locked browser verb. One that matches open verbs too does not unlock it."""
    spelt = list(pattern.words[2:])
    return not any(not verb.locked and name.split()[: len(spelt)] == spelt for name, verb in VERBS.items())


def browser_verb(words: Sequence[str]) -> tuple[str, ...]:
    """The leading words of a canonical step that name its verb."""
    for end in (5, 4):  # after `co browser`, a verb has up to three words
        if " ".join(words[2:end]) in VERBS:
            return tuple(words[:end])
    return tuple(words[:3])


def is_browser_tool(name: str) -> bool:
    return name in VERBS


def respell(pattern: Pattern) -> Pattern:
    """A browser pattern with its verb's canonical name, which is the spelling that steps are matched in."""
    if pattern.words[:2] != BROWSER or len(pattern.words) == 2:
        return pattern
    if not pattern.more:
        with suppress(BrowserRefusal):
            if (command := browser_command(pattern.words)) and len(command.steps) == 1:
                return pattern._replace(words=command.steps[0].words)
    for end in (5, 4, 3):
        if verb := ALIASES.get(" ".join(pattern.words[2:end])):
            return pattern._replace(words=(*BROWSER, *verb.split(), *pattern.words[end:]))
    return pattern
