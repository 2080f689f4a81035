"""Read one of git's config files, and find or take out the logins in it.

`git config` could list the settings, but it would cost every git command a second process.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from connectonion.access.paths import real_path
from connectonion.core.errors import ConnectOnionError
from connectonion.core.masking import MASK, is_secret_name, mask, mask_logins
from connectonion.core.text import printable

# One piece of a config file (see git-config): blanks or a comment, a section's header, or a key with its value.
_PIECE = re.compile(
    r"""[ \t\r\n]+ | [#;][^\n]*
    | \[ (?P<section>[A-Za-z0-9.-]*) (?: [ \t\r]+ "(?P<subsection>(?:[^"\\\n]|\\[^\n])*+)" )? \]
    | (?P<key>[A-Za-z][A-Za-z0-9-]*) [ \t]*
      (?: = [ \t\r]* (?P<value>(?: [^"\\\n#;] | \\. | "(?:[^"\\\n]|\\.)*+" )*+) | (?=\n) )""",
    re.VERBOSE | re.DOTALL,
)
_IN_VALUE = re.compile(r'\\(.)|"|(?<![ \t\r])[ \t\r]++\Z', re.DOTALL)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}
_SWITCH = re.compile(r"|true|false|yes|no|on|off|0|1|none|basic|ntlm|negotiate|auto", re.IGNORECASE)


class SettingsError(ConnectOnionError):
    """A config file that git would not read either, or might read otherwise."""


class Setting(NamedTuple):
    """One assignment in a git config file."""

    section: str
    subsection: str | None
    key: str
    value: str
    origin: str  # the file that it is in

    @property
    def name(self) -> str:
        return ".".join(part for part in self[:3] if part is not None)

    @property
    def holds_login(self) -> bool:
        return self.value_is_login or _shows_login(f"{self.subsection} {self.value}")

    @property
    def value_is_login(self) -> bool:
        """Whether the whole value must go: a header, a script that answers for a password, or a password."""
        if self.key == "extraheader":
            return bool(self.value)
        if (self.section, self.key) == ("credential", "helper") and re.search("password|echo|printf", self.value):
            return True
        return is_secret_name(self.key) and not _SWITCH.fullmatch(self.value)


def _shows_login(text: str) -> bool:
    return mask(text) != text


def without_logins(text: str) -> str:
    """Text with no password or token in it. A URL loses its whole login, so that it still leads to the same place."""
    return mask(mask_logins(text).replace(f"://{MASK}@", "://"))


def read_text(path: str) -> str:
    """The text of one of git's small files, or nothing if it is not a regular file that can be read."""
    if not (os.access(path, os.R_OK) and os.path.isfile(path)):
        return ""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


@lru_cache(maxsize=64)
def parse_settings(text: str, origin: str) -> tuple[Setting, ...]:
    """The settings in one file. Raises SettingsError."""
    return tuple(setting for _, setting in _pieces(text, origin) if setting)


def included_file(setting: Setting, home: str) -> str | None:
    """The file that a setting includes, whatever its condition, or None for any other setting."""
    if setting.section not in ("include", "includeif") or setting.key != "path":
        return None
    named = os.path.expanduser(re.sub("^~(?=/)", lambda _: home, setting.value))
    folder, name = os.path.split(os.path.join(os.path.dirname(setting.origin), named))
    return os.path.join(real_path(folder), name)


def cleaned_settings(text: str, origin: str) -> str | None:
    """A config file that git reads the same but for its logins, or None if it holds none. Raises SettingsError."""
    pieces = [(piece, _cleaned_piece(piece, setting)) for piece, setting in _pieces(text, origin)]
    return "".join(new for _, new in pieces)[:-1] if any(old != new for old, new in pieces) else None


def _cleaned_piece(piece: str, setting: Setting | None) -> str:
    if setting is None:
        if not piece.startswith("["):
            return piece if piece.isspace() else without_logins(piece)
        name, quote, rest = piece.partition('"')
        return f'{name}"{without_logins(rest[:-2])}"]' if quote else piece
    if setting.value_is_login:
        return ""
    value = without_logins(setting.value)
    if value == setting.value:
        return piece
    escaped = re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", r"\n")
    return f'{setting.key} = "{escaped}"'


def _pieces(text: str, origin: str) -> Iterator[tuple[str, Setting | None]]:
    """Each piece of a file's text, with its setting if it is one."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n") + "\n"
    header, position = "", 0
    while position < len(text):
        piece = _PIECE.match(text, position)
        if piece is None or "\0" in piece[0]:
            line = text.count("\n", 0, position) + 1
            raise SettingsError(f"line {line} of git's settings in `{printable(origin)}` cannot be understood")
        position, setting = piece.end(), None
        if piece["section"] is not None:
            header = piece["section"].lower()
            if piece["subsection"] is not None:
                header += "." + re.sub(r"\\(.)", r"\1", piece["subsection"])
        elif piece["key"]:
            section, dot, subsection = header.partition(".")
            value = _IN_VALUE.sub(lambda part: _ESCAPES.get(part[1], part[1] or ""), piece["value"] or "")
            setting = Setting(section, subsection if dot else None, piece["key"].lower(), value, origin)
        yield piece[0], setting
