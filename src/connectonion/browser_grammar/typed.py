"""Find the text that a `co browser` command types into a page. It is often a password, so logs leave it out."""

import shlex
from collections.abc import Callable, Sequence

from connectonion.browser_grammar.parser import parse
from connectonion.core.errors import UserError

# Each verb that types, and the argument that it types.
TYPING_VERBS = {
    **dict.fromkeys(("fill", "fill_text_by_selector", "type_text_by_selector", "keyboard_type"), "text"),
    "dialog accept": "text",
    "cookies set": "value",
}
_FIRST_WORDS = {"type", *(name.split()[0] for name in TYPING_VERBS)}  # `type` is other tools' name for `fill`


def mask_typed(args: Sequence[str], mask: Callable[[str], str]) -> list[str]:
    """The words after `co browser`, with each typed text replaced by `mask(text)`. No other word changes."""
    try:
        command = parse(args)
    except UserError:
        return _mask_unparsed(args, mask)
    if command.verb.name == "batch":
        return [_mask_step(word, mask) for word in args]
    name = TYPING_VERBS.get(command.verb.name, "")
    text = command.args.get(name)
    if not text:
        return list(args)
    masked = {text: mask(text), f"--{name}={text}": f"--{name}={mask(text)}"}
    return [masked.get(word, word) for word in args]


def _mask_step(line: str, mask: Callable[[str], str]) -> str:
    try:
        words = shlex.split(line)
    except ValueError:
        words = line.split()
    if len(words) < 2:
        return line
    masked = mask_typed(words, mask)
    return line if masked == words else shlex.join(masked)


def _mask_unparsed(args: Sequence[str], mask: Callable[[str], str]) -> list[str]:
    """A mistyped command runs nothing, but may still hold a password. So mask all that follows a verb that types."""
    for position, word in enumerate(args):
        if word in _FIRST_WORDS:
            return [*args[: position + 1], *map(mask, args[position + 1 :])]
        if word == "batch":
            return [*args[: position + 1], *(_mask_step(line, mask) for line in args[position + 1 :])]
    return list(args)
