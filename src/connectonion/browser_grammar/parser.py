"""The one parser of `co browser` arguments. The daemon is sent the very command that the gate or the client parsed."""

import json
import re
from collections.abc import Callable, Sequence

from connectonion.browser_grammar import urls
from connectonion.browser_grammar.verbs import ALIASES, LEFT_OUT, OTHER_NAMES, VERBS, Verb, family, help_text, usage
from connectonion.core.errors import UsageError, UserError
from connectonion.core.text import parse_duration

TYPE_CHECKING = False  # importing `typing` for this would slow every command
if TYPE_CHECKING:
    from typing import Any

LEVELS = ("debug", "log", "info", "warning", "error")
MODIFIERS = {
    **{name.lower(): name for name in ("Shift", "Control", "Alt", "Meta", "ControlOrMeta")},
    "ctrl": "Control",
    "cmd": "Meta",
}
_SHORT = {"-t": "--tab", "-i": "--interactive", "-h": "--help"}
_COMMON_FLAGS = ("headless", "no_headless", "json", "stdin", "help")
_COMMON_VALUES = ("tab", "timeout", "who", "engine")
_FLAGS = {*_COMMON_FLAGS, "checked", *(flag for verb in VERBS.values() for flag in verb.flags)}
_NOT_FOR_THE_GATE = ("tab", "headless", "no_headless", "engine")
# Other names for an argument: short ones, and the long ones that scripts for upstream use.
SYNONYMS = {
    "description": "target",
    "field_description": "target",
    "sel": "selector",
    "click_selector": "selector",
    "domain_filter": "filter",
    "script_path": "file",
    "file_path": "file",
    "site_name": "site",
    "w": "width",
    "h": "height",
    "n": "number",
    "for": "purpose",
}


class BrowserCommand:
    """A verb with checked arguments. `words` is its canonical spelling, which parses to the same command."""

    def __init__(self, verb: Verb, args: "dict[str, Any]", options: "dict[str, Any]", words: Sequence[str]) -> None:
        self.verb = verb
        self.args, self.options = args, options
        self.words = ("co", "browser", *words)
        self.tab: str | None = options.get("tab")
        self.who: str | None = options.get("who")
        self.timeout: float | None = options.get("timeout")
        self.json: bool = options.get("json", False)
        self.headless: bool | None = False if options.get("no_headless") else options.get("headless")
        self.wants_stdin: bool = options.get("stdin", False)
        self.prints_file = verb.name == "download" and args.get("path") == "-"
        self.locked = verb.locked and not self.prints_file  # printing touches none of the host's files
        self.steps = [self]  # a batch has its own


def parse(args: Sequence[str], stdin: bytes | None = None) -> BrowserCommand:
    """Without `stdin`, a command that needs it comes back incomplete and says `wants_stdin`: parse it again."""
    plain, named = _split(args)
    if not plain or any(name == "help" for name, _, _ in named):
        plain, named = ["help", *plain[:1]], []
    verb, plain = _find_verb(plain)
    if verb.name == "batch":
        return _batch(plain, named, stdin)
    return _bind_or_show_usage(
        verb, [" ".join(plain)] if plain and verb.name in ("do", "help") else plain, named, stdin
    )


_Named = list[tuple[str, str, list[str]]]  # each option's name, its value, and its words as typed


def _split(args: Sequence[str]) -> tuple[list[str], _Named]:
    """Separate the positional words from the options."""
    plain: list[str] = []
    named: _Named = []
    rest = list(reversed(args))
    while rest:
        typed = [rest.pop()]
        word = _SHORT.get(typed[0], typed[0])
        if word == "--":
            return plain + rest[::-1], named
        if not word.startswith("--"):
            if not plain and word in LEFT_OUT:
                raise UsageError(f"`{word}` is left out of this implementation. `co browser help` lists the verbs.")
            if not plain and word in OTHER_NAMES:
                raise _unknown_verb(word)  # now, since its options would be unknown too
            plain.append(word)
            continue
        option, equals, value = word.partition("=")
        name = option[2:].replace("-", "_")
        has_boolean = name == "checked" and rest and rest[-1].lower() in ("true", "false")
        if not equals and name in _FLAGS and not has_boolean:
            value = "true"
        elif not equals:
            if not rest:
                about = usage(plain[0]) if plain and family(plain[0]) else usage("help")
                raise UsageError(f"{option!r} is no option, or lacks its value (put -- before such text)\n{about}")
            value = rest.pop()
            typed.append(value)
        named.append((SYNONYMS.get(name, name), value, typed))
    return plain, named


def _find_verb(plain: list[str]) -> tuple[Verb, list[str]]:
    first = plain[0]
    if len(first.split()) > 1:
        return VERBS["do"], plain
    for length in (3, 2, 1):
        name = " ".join(plain[:length])
        if len(name.split()) == length <= len(plain) and (verb := VERBS.get(ALIASES.get(name, name))):
            return verb, plain[length:]
    if family(first):
        raise UsageError(f"`{first}` needs one of its subcommands\n{usage(first)}")
    raise _unknown_verb(first)


def _unknown_verb(name: str) -> UserError:
    from difflib import get_close_matches

    if name in OTHER_NAMES:
        return UserError(f"unknown verb {name!r}. Here that is {OTHER_NAMES[name]}.")
    guess = "".join(f" Did you mean `{near}`?" for near in get_close_matches(name, VERBS, 1))
    return UserError(f"unknown verb {name!r}.{guess} `co browser help` lists them all.")


def show_help(command: BrowserCommand) -> str:
    name = command.args.get("verb")
    if name and not family(name):
        raise _unknown_verb(name)
    if command.json:
        verbs = family(name or "")
        return json.dumps(
            [{"verb": v.name, "usage": v.signature, "does": v.summary, "locked": v.locked} for v in verbs]
        )
    return help_text(name)


def _bind(verb: Verb, plain: list[str], named: _Named, stdin: bytes | None) -> BrowserCommand:
    """Give each of the verb's parameters its value, from an option, a position or stdin."""
    parameters = [SYNONYMS.get(name, name) for name in verb.parameters]
    given: dict[str, str] = {}
    for name, value, typed in named:
        if name not in (*parameters, *_COMMON_FLAGS, *_COMMON_VALUES):
            raise UsageError(f"{verb.name} has no option {typed[0].partition('=')[0]!r}")
        if name == "modifier" and name in given:
            given[name] += f"+{value}"
        elif given.setdefault(name, value) != value:
            raise UsageError(f"{typed[0].partition('=')[0]} is given twice")
    piped = _piped_parameter(verb, given) if _read("stdin", given.get("stdin", "false")) else None
    if verb.name == "upload" and not (piped and "name" in given):
        raise UsageError(
            "upload reads the file from stdin, as in: co browser upload Photo --stdin --name a.png < a.png"
        )
    free = [name for name in verb.positional if name not in given and name != piped]
    more: list[str] = []
    if verb.repeats and free and len(plain) >= len(free):
        free.pop()
        plain, more = plain[: len(free)], plain[len(free) :]
    if len(plain) > len(free):
        raise UsageError(f"too many arguments for {verb.name} (quote an argument that has spaces)")
    given.update(zip(free, plain, strict=False))
    if missing := [name for name in verb.required if name not in given and name != piped]:
        raise UsageError(f"{verb.name} needs {' and '.join(missing).upper()}")
    words = _spell(verb, given, free[: len(plain)], more, named)
    if piped in verb.positional and stdin is not None:
        given[piped] = stdin.decode(errors="replace").removesuffix("\n")
    options = {name: _read(name, text) for name, text in given.items()}
    args = {name: options[name] for name in parameters if name in options and name not in (*_COMMON_VALUES, "stdin")}
    if more:
        args["more"] = more
    if piped == "content":
        args["content"] = stdin
    common = {name: value for name, value in options.items() if name in (*_COMMON_FLAGS, *_COMMON_VALUES)}
    return BrowserCommand(verb, args, common, words)


def _read(name: str, text: str) -> object:
    if name not in _FLAGS:
        return convert(name, text)
    try:
        return _boolean(text)
    except ValueError as error:
        raise UsageError(f"--{name.replace('_', '-')} must be {error}") from None


def _piped_parameter(verb: Verb, given: dict[str, str]) -> str:
    if verb.name == "upload":
        return "content"
    for name in ("text", "js", "task"):
        if name in verb.positional and name not in given:
            return name
    raise UsageError(f"--stdin replaces a TEXT or JS argument, and {verb.name} lacks none here")


def _spell(verb: Verb, given: dict[str, str], by_position: list[str], more: list[str], named: _Named) -> list[str]:
    """The canonical words. Required arguments come first even if named, or they could slip past a pattern."""
    plain = [given[name] for name in verb.positional if name in given and name in (*verb.required, *by_position)]
    plain += more
    options = [word for name, _, typed in named if name not in (*verb.required, *_NOT_FOR_THE_GATE) for word in typed]
    if any(word.startswith("--") or word in _SHORT for word in plain):
        return [*verb.name.split(), *options, "--", *plain]
    return [*verb.name.split(), *plain, *options]


def _bind_or_show_usage(verb: Verb, plain: list[str], named: _Named, stdin: bytes | None) -> BrowserCommand:
    try:
        return _bind(verb, plain, named, stdin)
    except UsageError as error:
        raise type(error)(f"{error}\n{usage(verb.name)}") from None


def _bad_batch(problem: str) -> UsageError:
    return UsageError(f"{problem}\n{usage('batch')}")


def _batch(lines: list[str], named: _Named, stdin: bytes | None) -> BrowserCommand:
    import shlex

    batch = _bind_or_show_usage(VERBS["batch"], [], [option for option in named if option[0] != "stdin"], None)
    if batch.args:
        raise _bad_batch("give each step as a quoted argument")
    batch.wants_stdin = not lines
    if not lines and stdin is None:
        return batch
    batch.steps = []
    for number, line in enumerate(lines or (stdin or b"").decode(errors="replace").split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            step = parse(shlex.split(line))
        except UserError as error:
            error.args = (f"step {number}: {error}",)
            raise
        except ValueError as error:
            raise _bad_batch(f"step {number}: {str(error).lower()}") from None
        if (
            step.tab not in (None, batch.tab or "main")
            or step.wants_stdin
            or step.prints_file
            or step.verb.name == "do"
        ):
            raise _bad_batch(
                f"step {number}: a step cannot change tabs, read stdin, print a file or be a task in words"
            )
        batch.steps += step.steps
    if not batch.steps:
        raise _bad_batch("batch has no steps")
    return batch


def convert(name: str, text: str) -> object:
    """An argument's value. An argument of one name is read in the same way by every verb."""
    try:
        return _READERS.get(name, str)(text)
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name.upper()} must be {error}, not {text!r}") from None


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "yes", "on", "1")


def _whole(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch("[0-9]{1,12}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return read


def _number(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]*)?|\.[0-9]+", text):
        raise ValueError("a number, 0 or more")
    return float(text)


def _duration(text: str) -> float:
    seconds = parse_duration(text)
    if not seconds:
        raise ValueError("a duration such as 30s, 10m or 2h")
    return seconds


def _matching(pattern: str, meaning: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text, re.IGNORECASE | re.DOTALL):
            raise ValueError(meaning)
        return text

    return read


def _json(text: str) -> str:
    try:
        json.loads(text)
    except ValueError:
        raise ValueError("JSON") from None
    return text


def _label(text: str) -> str:
    if not text.strip() or not text.isprintable() or len(text) > 200:
        raise ValueError("printable text of up to 200 characters")
    return text


def _level(text: str) -> str:
    level = "warning" if text.lower() == "warn" else text.lower()
    if level not in LEVELS:
        raise ValueError(f"one of {', '.join(LEVELS)}")
    return level


def _modifiers(text: str) -> list[str]:
    keys = [MODIFIERS.get(key.strip().lower(), "") for key in re.split("[+,]", text)]
    if not all(keys):
        raise ValueError("Shift, Control, Alt or Meta, or several joined by +")
    return keys


_READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("index", "number", "max_chars"), _whole(0, 10**9)),
    **dict.fromkeys(("width", "height"), _whole(1, 16384)),
    **dict.fromkeys(("timeout", "seconds", "hours", "x", "y"), _number),
    **dict.fromkeys(
        ("target", "element", "selector", "task", "js", "glob", "from", "to"), _matching(r".*\S.*", "some text")
    ),
    **dict.fromkeys(("path", "file"), _matching("[^\0]+", "the name of a file")),
    **dict.fromkeys(("tab", "who", "name"), _label),
    "more": lambda text: [text],
    "modifier": _modifiers,
    "button": lambda text: _matching("left|right|middle", "left, right or middle")(text.lower()),
    "times": _whole(0, 1000),
    "needs": _duration,
    "checked": _boolean,
    "url": urls.normalize,
    "args_json": _json,
    "level": _level,
    "key": _matching(".+", "a key such as Enter or Control+a"),
    "status": _matching(r"([1-5][0-9x]{2}(-[1-5][0-9]{2})?,?)+|failed", "like 404, 4xx, 400-499 or failed"),
    "engine": _matching("system|auto", "system or auto (the paid engine is left out of this implementation)"),
}
