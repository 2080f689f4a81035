"""How the gate reads `co ...`, which a host runs itself."""

from collections.abc import Sequence
from contextlib import suppress

from connectonion.browser_grammar.callers import RemoteCaller, guest_profile
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.browser_grammar.url_policy import BrowserRefusal, UrlPolicy, parse_remote
from connectonion.browser_grammar.verbs import ALIASES, VERBS
from connectonion.config.pattern import Pattern
from connectonion.config.settings import BrowserSettings
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError

BROWSER, SANDBOX = ("co", "browser"), ("co", "sandbox")
_ABOUT = ((), ("--version",), ("-V",), ("--help",), ("-h",), ("help",))


def is_status(argv: tuple[str, ...]) -> bool:
    return argv[:2] == ("co", "status")


def runs_in_host(argv: tuple[str, ...]) -> bool:
    """Whether the host runs this `co` command itself. These are also all that the shipped `co *` covers."""
    return argv[0] == "co" and (
        argv[1:] in _ABOUT or is_status(argv) or argv[:2] in (BROWSER, SANDBOX, ("co", "draft"))
    )


def browser_caller(caller: Caller, settings: BrowserSettings, project: str, sandbox: str | None) -> RemoteCaller:
    """Whose browser the caller drives, and what it may load there. `sandbox` goes to the `UrlPolicy`."""
    local = settings.local if isinstance(settings.local, tuple) else ()
    if caller.may_administer or _shares_browser(caller, settings.shared):
        return RemoteCaller(caller.address, UrlPolicy(settings.sites, local), is_owner=caller.role == "owner")
    url_policy = UrlPolicy(settings.sites, local, public_only=settings.local is not True, sandbox=sandbox)
    profile = guest_profile(project, caller.address)
    return RemoteCaller(caller.address, url_policy, profile, is_stranger=caller.is_stranger)


def _shares_browser(caller: Caller, shared: tuple[str, ...]) -> bool:
    """Whether `browser.shared` names the caller or its role.

    A stranger under `trust: open` has the role `trusted` too, but nobody gave it that, so it does not count.
    """
    name = caller.name if caller.name and not caller.name.startswith("0x") else None  # it must not pass for an address
    return caller.address in shared or name in shared or (caller.role in shared and not caller.is_stranger)


def browser_command(argv: Sequence[str], url_policy: UrlPolicy) -> BrowserCommand | None:
    """The parsed `co browser` command, or None for words that do not parse and so run nothing.

    Raises `BrowserRefusal` if no entry could permit them.
    """
    try:
        return parse_remote(argv[2:], None, url_policy)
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
            if (command := browser_command(pattern.words, UrlPolicy())) and len(command.steps) == 1:
                return pattern._replace(words=command.steps[0].words)
    for end in (5, 4, 3):
        if verb := ALIASES.get(" ".join(pattern.words[2:end])):
            return pattern._replace(words=(*BROWSER, *verb.split(), *pattern.words[end:]))
    return pattern
