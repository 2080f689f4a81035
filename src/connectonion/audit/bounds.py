"""Cut a caller's arguments down to plain JSON of bounded size and depth, so that any record can be read back."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

COMMAND_CHARS = 128 << 10
_OTHER_CHARS = 128 << 10
_ARGUMENTS = 256
_DEPTH = 16
_ITEM_COST = 16  # so that a million empty strings do not come free
_CUT = "..."


def bounded(args: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The arguments, and whether any was cut. Each has its own allowance, so padding one cannot hide another."""
    kept: dict[str, Any] = {}
    cut = len(args) > _ARGUMENTS
    share = _OTHER_CHARS // (min(len(args), _ARGUMENTS) or 1)
    names = [*islice(args, _ARGUMENTS), "command"] if cut and "command" in args else islice(args, _ARGUMENTS)
    for name in names:
        value, room = args[name], COMMAND_CHARS if name == "command" else share
        if type(value) is str and len(value) <= room and len(name) <= share:
            kept[name] = value
        else:
            allowance = _Allowance(room)
            kept[name[:share]] = allowance.copy(value, _DEPTH)
            cut = cut or allowance.exceeded or len(name) > share
    return kept, cut


class _Allowance:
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
        return _CUT
