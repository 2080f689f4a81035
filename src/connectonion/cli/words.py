"""Turn the words after a verb into a command line, or into a tool's arguments."""

import json

from connectonion.core.errors import UsageError

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def command_line(words: list[str]) -> str:
    """One word is a whole command line. Several are quoted, so that they arrive as exactly those arguments."""
    if len(words) == 1:
        return words[0]
    import shlex

    return shlex.join(words)


def tool_arguments(words: list[str]) -> tuple[dict[str, object], dict[str, str]]:
    """The values of `key=value` words, and their text as it was typed, which a parameter that takes text gets."""
    typed = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not name or not equals or name in typed:
            raise UsageError(f"with --tool, each argument is given once as key=value, and {word[:80]!r} is not")
        typed[name] = text
    return {name: _json_or_text(text) for name, text in typed.items()}, typed


def _json_or_text(text: str) -> object:
    try:
        return json.loads(_PYTHON_WORDS.get(text, text), parse_constant=str)
    except (ValueError, RecursionError):
        return text
