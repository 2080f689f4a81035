"""Hide the passwords and tokens that people put in command lines and URLs."""

import re
from itertools import islice

MASK = "***"

_SECRET = (
    r"passw(?:or)?d|passphrase|(?<!by)(?<!ask)(?<!com)pass|[_.-]pwd?|secret|token|credentials?"
    r"|(?:api|access|secret|private|auth|license|master|encryption|signing)[_.-]?key|authorization|(?<![a-z])auth"
)
_HINTS = "pass|pw|secret|token|credential|key|auth"
_MAY_HOLD_ONE = re.compile(f"{_HINTS}|://|curl")
_SECRET_IN_NAME = re.compile(rf"(?:{_SECRET})(?![a-z])")
_SECRET_ENDS_NAME = re.compile(rf"(?:{_SECRET})$")
# Names that only say where a secret is or how to get it, such as `--password-file`, and switches such as `--no-auth`.
_ABOUT_A_SECRET = re.compile(
    r"^-*(?:no|ask|skip|use|with|without|show|prompt)[_-]"
    r"|(?:file|path|dir|stdin|fd|url|uri|name|user|cmd|command|helper|program|script|sock|env|type|method|mode|ttl)$"
)

_LOGIN = re.compile(
    r"""
    (?:(?<=ssh)|(?<=sftp)) :// [^\s/:@]++ @                    # only a user, which stays
    | :// ( (?: [^\s/?#:@]*+ : (?![0-9]++/) [^\s:@]*+ @        # a password may hold a slash, but a port is none
              | [^\s/?#@]*+ @ )
            (?: [^\s/?#@]*+ @ )*+ )                            # it may hold an @ too
    """,
    re.VERBOSE,
)
# A name and what parts it from its value: `NAME=`, `--name `, or a header's or JSON's `name: `.
_NAME = re.compile(
    rf"(?<![\w.-])(?=[\w.-]{{0,80}}?(?i:{_HINTS}))([\w.-]++)"
    r"""(=|[ \t]++|\\?["']?:[ \t]*+(?:(?:Bearer|Basic|[Tt]oken)[ \t]++)?)"""
)
# curl's options that take `user:password`. Other programs mean something else by them.
_CURL_OPTION = re.compile(r"-[fikLsSv]*[uU]|--(?:proxy-)?user")
_CURL_LOGIN = re.compile(rf"(?<![\w.-])curl (?:(?!curl )[^\n;&|`()]){{0,2000}}?(?<= )(?:{_CURL_OPTION.pattern})[ =]*+")
_WHOLE_NAME = re.compile(r"[\w.-]+")
_MOST_NAMES = 100  # that are looked at in one record, so that a line of nothing else cannot stall the host
_ANY_VALUE = re.compile(r"""(["'])([^\n]{1,256}?)\1(?![^\s,;}])|()(\S+)""")
_PLAIN = r"""[^\s"'`$\\;&|<>(){}*?\[\]]"""
_PLAIN_TEXT = re.compile(rf"{_PLAIN}++")
_WORD_END = r"(?:[\s;&|),}]|$)"
_PLAIN_VALUE = re.compile(
    rf"""(\\?["'])((?:{_PLAIN}|[*?\[\]]){{1,8192}}+)\1(?=["']?{_WORD_END})"""  # in quotes, where no glob expands
    rf"""|()({_PLAIN}{{1,8192}}+)(?=\\?["']{{0,2}}{_WORD_END})"""
)
_EXPANDED = re.compile(r"(?:\$\{?#?|\bprintenv\s+)(\w+|[@*!])")


def mask(text: str, *, plain_words_only: bool = False) -> str:
    """The text with `***` for each login in a URL, and for each value of an option or variable named like a secret.

    `plain_words_only` is for a record of what ran, in which no command may hide. A value is then masked only if it is
    one word with no shell syntax in it, and the text never expands it, as `TOKEN=reboot; $TOKEN` does.
    """
    if not may_hold_a_secret(text):
        return text
    text = mask_logins(text, plain_words_only=plain_words_only)
    expanded = set(_EXPANDED.findall(text)) if plain_words_only else set()
    if any(name in ("@", "*", "!", "_") or name.isdigit() for name in expanded):  # these can stand for any word
        return text
    text = _mask_curl_logins(text, plain_words_only)
    pieces: list[str] = []
    done = 0
    for named in islice(_NAME.finditer(text), _MOST_NAMES if plain_words_only else None):
        if named.start() >= done and named[1] not in expanded and (span := _secret_value(named, plain_words_only)):
            pieces += text[done : span[0]], MASK
            done = span[1]
    return "".join(pieces) + text[done:]


def may_hold_a_secret(text: str) -> bool:
    """A quick test, which is false only for text that `mask` leaves as it is."""
    return _MAY_HOLD_ONE.search(text.lower()) is not None


def mask_words(words: list[str]) -> list[str]:
    """As `mask`, for a program's arguments. Their bounds are known, so a value is masked whole, spaces and all."""
    masked = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        is_login = ":" in word and words[0].rpartition("/")[2] == "curl" and _CURL_OPTION.fullmatch(before)
        if is_login or (_takes_a_secret(before) and not word.startswith("-")):
            masked.append(MASK)
        elif value and _WHOLE_NAME.fullmatch(name) and is_secret_name(name):
            masked.append(name + equals + MASK)
        else:
            masked.append(mask(word))
    return masked


def mask_logins(text: str, *, plain_words_only: bool = False) -> str:
    """The text with `***` for each login in a URL. The user in `ssh://git@host` is no secret, and stays."""

    def masked(url: re.Match[str]) -> str:
        is_secret = url[1] and (not plain_words_only or _PLAIN_TEXT.fullmatch(url[1]))
        return f"://{MASK}@" if is_secret else url[0]

    return _LOGIN.sub(masked, text)


def _mask_curl_logins(text: str, plain_words_only: bool) -> str:
    """The user is masked too, since many services take a token in its place."""
    for option in reversed([*islice(_CURL_LOGIN.finditer(text), _MOST_NAMES)]):
        value = (_PLAIN_VALUE if plain_words_only else _ANY_VALUE).match(text, option.end())
        if value and ":" in value[0]:
            start, end = value.span(2 if value[1] else 4)
            text = text[:start] + MASK + text[end:]
    return text


def is_secret_name(name: str) -> bool:
    """Whether an option, a variable or a parameter is named like one whose value is a password or a token."""
    name = name.lower()
    return bool(_SECRET_IN_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def _takes_a_secret(word: str) -> bool:
    """Whether this is an option whose secret value may be the next word."""
    is_option = word.startswith("-") and _WHOLE_NAME.fullmatch(word)
    return bool(is_option and _SECRET_ENDS_NAME.search(word.lower()) and is_secret_name(word))


def _secret_value(named: re.Match[str], plain_words_only: bool) -> tuple[int, int] | None:
    """Where the value after this name starts and ends, if it is a secret."""
    text, (name, separator) = named.string, named.groups()
    if not (_takes_a_secret if separator.isspace() else is_secret_name)(name):
        return None
    value = (_PLAIN_VALUE if plain_words_only else _ANY_VALUE).match(text, named.end())
    if value is None:
        return None
    start, end = value.span(2 if value[1] else 4)
    if separator.isspace():  # the option may take no value, and then the next word is another option or a file
        others = ("-", "/", "./", "../", "~") if plain_words_only else "-"
        return None if text.startswith(others, start) else (start, end)
    if separator != "=" and plain_words_only:  # only a header, JSON or YAML: in `grep token: FILE` it is a file
        is_quoted = value[1] or text.startswith(("'", '"', '\\"'), end)
        is_whole_line = end == len(text) and not text[: named.start()].strip()
        return (start, end) if is_quoted or is_whole_line else None
    return start, end
