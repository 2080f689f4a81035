"""A terminal's state, which both ends follow: the settings of its line, and the modes that programs switch."""

import re
import termios
from collections.abc import Mapping

# Settings travel by name, since their numbers differ between systems. These say how keys are read and echoed.
_KEYS = "VINTR VQUIT VERASE VKILL VEOF VEOL VSTART VSTOP VSUSP VREPRINT VWERASE VLNEXT VDISCARD"
_FLAGS = {0: "IUTF8 IXON IXANY IXOFF IMAXBEL", 3: "ECHOE ECHOK ECHOKE ECHOCTL NOFLSH TOSTOP"}  # by field of tcgetattr
_IUTF8 = 0x4000  # on Linux and macOS alike; Python's termios lacks it

_SWITCH = re.compile(rb"\x1b\[\?([\d;]{1,40})([hl])")
_FULL_SCREEN = (b"47", b"1047", b"1049")
# The modes that full-screen programs switch, each with the letter that puts it back: the cursor, the arrow keys, the
# alternate screen, the mouse and bracketed paste.
_MODES = {b"25": b"h"} | dict.fromkeys((b"1", *_FULL_SCREEN, *b"1000 1002 1003 1004 1006 2004".split()), b"l")


def line_settings(fd: int) -> dict[str, int]:
    """A terminal's special keys and flags, by name. Raises termios.error."""
    fields = termios.tcgetattr(fd)
    keys = {name: ord(fields[6][getattr(termios, name)]) for name in _KEYS.split()}
    flags = {name: int(bool(fields[field] & _bit(name))) for field, names in _FLAGS.items() for name in names.split()}
    return keys | flags


def apply_line_settings(fd: int, settings: Mapping[str, object]) -> None:
    """Set what `line_settings` gave on another machine. Whatever makes no sense is left as it is."""
    fields = termios.tcgetattr(fd)
    for name in _KEYS.split():
        if isinstance(key := settings.get(name), int) and 0 <= key <= 255:
            fields[6][getattr(termios, name)] = bytes([key % 255])  # 255 turns a key off on macOS, as 0 does here
    for field, names in _FLAGS.items():
        for name in filter(settings.__contains__, names.split()):
            fields[field] = fields[field] | _bit(name) if settings[name] else fields[field] & ~_bit(name)
    termios.tcsetattr(fd, termios.TCSANOW, fields)


def _bit(name: str) -> int:
    return _IUTF8 if name == "IUTF8" else int(getattr(termios, name))


class ScreenModes:
    """Follows the modes that a program's output switches."""

    def __init__(self) -> None:
        self._now = dict(_MODES)
        self._tail = b""  # a switch may be cut in two by the end of a chunk

    @property
    def is_full_screen(self) -> bool:
        return any(self._now[number] == b"h" for number in _FULL_SCREEN)

    def watch(self, data: bytes) -> None:
        data = self._tail + data
        for numbers, letter in _SWITCH.findall(data):
            self._now |= {number: letter for number in numbers.split(b";") if number in _MODES}
        self._tail = data[-48:]

    def switches(self, *, back: bool = False) -> bytes:
        """The output that takes a plain terminal to these modes, or from them `back` again."""
        letters = _MODES if back else self._now
        return b"".join(b"\x1b[?" + mode + letters[mode] for mode in _MODES if self._now[mode] != _MODES[mode])
