"""What the log keeps of a call's arguments: no more than can be read back, and no secret."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from connectonion.core.masking import MASK, is_secret_name, mask, may_hold_a_secret
from connectonion.core.result import SHELL_TOOL
from connectonion.shell.parse import parse
from connectonion.shell.spell import spell_line, spell_word
from connectonion.shell.tree import Command, Line, TooBig, Unsupported

ARGUMENT_CHARS = 128 << 10  # for the command, and as much again for the other arguments together
_ARGUMENTS = 256
_DEPTH = 16
_ITEM_COST = 16  # charged for each value, so that a million empty strings count too

# The tools that take a file's content or type into the browser, and the argument that is logged by its length.
_BY_LENGTH = {
    **dict.fromkeys(("write", "write_file", "upload"), "content"),
    **dict.fromkeys(("fill", "fill_text_by_selector", "type_text_by_selector", "keyboard_type", "dialog"), "text"),
    "cookies": "value",
}


def is_plain_command(args: Mapping[str, Any], chars: int) -> bool:
    """Whether the arguments are only a command line, with nothing to cut or mask. Most are, so this test is quick."""
    line = args.get("command")
    return (
        len(args) == 1
        and type(line) is str
        and len(line) <= chars
        and not ("browser" in line or may_hold_a_secret(line))
    )


def without_contents(tool: str, args: Mapping[str, Any], typed: list[str]) -> Mapping[str, Any]:
    """The arguments, with a file's content and text for the browser given by their length.

    Each text that is taken out of a command line is added to `typed`, since a refusal may quote the line.
    """
    if tool == SHELL_TOOL:
        line = args.get("command")
        if isinstance(line, str) and "browser" in line and len(line) <= ARGUMENT_CHARS:
            return {**args, "command": _without_typed_text(line, typed)}
    elif (name := _BY_LENGTH.get(tool, "content" if "path" in args else "")) and isinstance(args.get(name), str):
        return {**args, name: _length_of(args[name])}
    return args


def masked(value: Any, name: str = "") -> Any:
    """A copy of a value that `bounded` gave, with its logins and passwords masked. `name` is the key that holds it."""
    if isinstance(value, str):
        is_password = name != "command" and is_secret_name(name[-80:]) and value.split() == [value]
        return MASK if is_password else mask(value, plain_words_only=True)
    if isinstance(value, dict):
        return {key: masked(member, key) for key, member in value.items()}
    return [masked(item) for item in value] if isinstance(value, list) else value


def _length_of(text: str) -> str:
    return f"[{len(text)} characters]"


def _without_typed_text(text: str, typed: list[str]) -> str:
    """The line, less what its `co browser` commands type. It is spelt anew only if that changes it."""
    from connectonion.browser_grammar.typed import mask_typed  # most hosts have no browser

    def hide(word: str) -> str:
        typed.append(word)
        return _length_of(word)

    def without(command: Command) -> Command:
        if command.words[:2] != ("co", "browser"):
            return command
        words = command.words[2:]
        hidden = mask_typed([word if isinstance(word, str) else spell_word(word) for word in words], hide)
        # A word that expands is kept, since it names a variable or files, and is not the text itself.
        kept = (new if isinstance(old, str) else old for old, new in zip(words, hidden, strict=True))
        return replace(command, words=("co", "browser", *kept))

    try:
        line = parse(text)
    except (Unsupported, TooBig):
        return text
    changed = Line(tuple(replace(step, pipeline=tuple(map(without, step.pipeline))) for step in line.steps))
    return text if changed == line else spell_line(changed)


def bounded(args: Mapping[str, Any], chars: int = ARGUMENT_CHARS) -> tuple[dict[str, Any], bool]:
    """The arguments, and whether any was cut. Each has its own allowance, so padding one cannot hide another."""
    kept: dict[str, Any] = {}
    cut = len(args) > _ARGUMENTS
    share = chars // (min(len(args), _ARGUMENTS) or 1)
    names = list(itertools.islice(args, _ARGUMENTS))
    if cut and "command" in args:
        names.append("command")
    for name in names:
        value, room = args[name], chars if name == "command" else share
        if type(value) is str and len(value) <= room and len(name) <= share:
            kept[name] = value
        else:
            allowance = _Allowance(room)
            kept[name[:share]] = allowance.copy(value, _DEPTH)
            cut = cut or allowance.exceeded or len(name) > share
    return kept, cut


class _Allowance:
    """Copies a value as plain JSON, until it has used up its room in characters."""

    def __init__(self, room: int) -> None:
        self._room = room
        self.exceeded = False

    def copy(self, value: object, depth: int) -> object:
        self._room -= _ITEM_COST
        if value is None or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, int):
            self._room -= value.bit_length() // 3
            return value if value.bit_length() <= 1024 else self._cut()
        if not isinstance(value, Mapping | list | tuple):
            return self._text(str(value))
        if not depth:
            return self._cut()
        if isinstance(value, Mapping):
            members = {}
            for key, member in value.items():
                if self._spent():
                    break
                members[self._text(str(key))] = self.copy(member, depth - 1)
            return members
        items = []
        for item in value:
            if self._spent():
                break
            items.append(self.copy(item, depth - 1))
        return items

    def _text(self, text: str) -> str:
        room = max(self._room, 0)
        self._room -= len(text)
        return text if len(text) <= room else text[:room] + self._cut()

    def _spent(self) -> bool:
        if self._room <= 0:
            self.exceeded = True
        return self._room <= 0

    def _cut(self) -> str:
        self.exceeded = True
        return "..."
