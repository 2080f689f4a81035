"""How the gate reads `co ...`. The browser's grammar is imported only once a line or an entry names it."""

from collections.abc import Sequence
from contextlib import suppress

from connectonion.config.pattern import Pattern
from connectonion.core.errors import ConnectOnionError

BROWSER = ("co", "browser")
_ABOUT = ((), ("--version",), ("-V",), ("--help",), ("-h",), ("help",))


class ClosedToCallers(ConnectOnionError):
    """No entry can permit this browser command."""


def is_status(argv: tuple[str, ...]) -> bool:
    return argv[:2] == ("co", "status")


def runs_in_host(argv: tuple[str, ...]) -> bool:
    """Also all that the shipped `co *` covers."""
    return argv[0] == "co" and (argv[1:] in _ABOUT or is_status(argv) or argv[:2] == BROWSER)


def browser_steps(argv: Sequence[str], sites: Sequence[str] | None = None) -> list[tuple[tuple[str, ...], bool]]:
    """Each step's canonical words, and whether its verb is locked."""
    from connectonion.browser import grammar

    try:
        return [(step.words, step.locked) for step in grammar.gate_steps(argv[2:], sites)]
    except grammar.Refused as refused:
        raise ClosedToCallers(str(refused)) from None


def unlocks(pattern: Pattern) -> bool:
    """Whether a pattern spells out a locked verb, as opposed to sweeping it in with open ones."""
    from connectonion.browser.verbs import VERBS

    spelt = list(pattern.words[2:])
    return not any(not verb.locked and name.split()[: len(spelt)] == spelt for name, verb in VERBS.items())


def browser_verb(words: Sequence[str]) -> tuple[str, ...]:
    """The leading words of a canonical step that name its verb."""
    from connectonion.browser.verbs import VERBS

    return next((tuple(words[:end]) for end in (5, 4) if " ".join(words[2:end]) in VERBS), tuple(words[:3]))


def is_browser_tool(name: str) -> bool:
    from connectonion.browser.verbs import VERBS

    return name in VERBS


def respell(pattern: Pattern) -> Pattern:
    """Steps are matched in their canonical spelling, so an entry that uses an alias must be too."""
    if pattern.words[:2] != BROWSER or len(pattern.words) == 2:
        return pattern
    from connectonion.browser.verbs import ALIASES

    if not pattern.more:
        with suppress(ClosedToCallers, ValueError):
            [(words, _)] = browser_steps(pattern.words)
            return pattern._replace(words=words)
    for end in (5, 4, 3):
        if verb := ALIASES.get(" ".join(pattern.words[2:end])):
            return pattern._replace(words=(*BROWSER, *verb.split(), *pattern.words[end:]))
    return pattern
