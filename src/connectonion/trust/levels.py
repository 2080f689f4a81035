"""What `trust` means: one of the three levels, or upstream's Markdown policy with YAML front matter."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import yaml

from connectonion.config.settings import TrustLevel
from connectonion.core.errors import UsageError
from connectonion.core.store import StrPath
from connectonion.trust.lists import read_text

if TYPE_CHECKING:
    from decimal import Decimal

TrustSetting = StrPath | Mapping[str, Any]  # a level, a policy's path or text, or its rules

WHAT_A_GUEST_GETS = "A caller with no role gets the whitelist, which by default reads this project but not its secrets."

_LISTS = frozenset({"admin", "whitelisted", "contact"})
_UNSET = ("", "~", "null", "none", "false", "no", "off")


@dataclass(frozen=True, slots=True)
class TrustRules:
    """Who gets in, and what a stranger may bring."""

    level: TrustLevel
    admits: frozenset[str]  # the kinds of list file whose addresses are trusted
    codes: tuple[str, ...] = ()  # standing invite codes, good for any number of callers
    price: "Decimal | None" = None


def load(trust: TrustSetting, project: str) -> TrustRules:
    """The rules that a `trust` setting stands for. A policy's path is relative to the project. Raises UsageError."""
    if isinstance(trust, Mapping):
        trust = f"---\n{json.dumps(dict(trust), default=str, ensure_ascii=False)}\n---\n"
    if not isinstance(trust, str | os.PathLike):
        raise UsageError(f"trust must be open, careful, strict or a policy file, not a {type(trust).__name__}")
    text = os.fspath(trust).strip()
    match text.lower():
        case "open":
            return TrustRules("open", _LISTS)
        case "careful":
            code = os.environ.get("CO_INVITE_CODE", "").strip()
            return TrustRules("careful", _LISTS, (code,) if code else (), _price("$CO_PAYMENT", "CO_PAYMENT"))
        case "strict":
            return TrustRules("strict", _LISTS - {"contact"})
    if "\n" in text:
        return _from_markdown(text, "the trust policy")
    path = os.path.join(project, os.path.expanduser(text))
    if not os.path.isfile(path):
        raise UsageError(f"trust must be open, careful, strict or the path of a policy file, not {text[:80]!r}")
    return _from_markdown(read_text(path), path)


def _from_markdown(text: str, origin: str) -> TrustRules:
    rules = _front_matter(text, origin)
    allow, deny = (set(_words(rules.get(key), f"{key} in {origin}")) for key in ("allow", "deny"))
    if unknown := (allow - _LISTS) | (deny - {"blocked"}):
        raise UsageError(
            f"{origin} has the unknown rule {min(unknown)!r}: allow takes admin, whitelisted and contact; deny, blocked"
        )
    default = str(rules.get("default") or "deny").lower()
    if default not in ("allow", "deny", "ask"):  # no model is ever asked, so `ask` denies
        raise UsageError(f"default in {origin} must be allow, deny or ask")
    if default == "allow":
        return TrustRules("open", _LISTS)
    onboard = rules.get("onboard") or {}
    if not isinstance(onboard, dict):
        raise UsageError(f"onboard in {origin} must look like {{invite_code: [CODE], payment: 10}}")
    if onboard:
        allow.add("contact")
    codes = _codes(onboard.get("invite_code"), f"invite_code in {origin}")
    price = _price(str(onboard.get("payment", "")), f"payment in {origin}")
    return TrustRules("careful" if "contact" in allow else "strict", frozenset(allow), codes, price)


def _front_matter(text: str, origin: str) -> dict[str, Any]:
    match = re.match(r"---[ \t\r]*\n(.*?)^[ \t]*---\s*$", text.lstrip(), re.DOTALL | re.MULTILINE)
    if not match:
        raise UsageError(f"{origin} has no rules: put allow, deny, onboard and default between two --- lines")
    try:
        rules = yaml.load(match[1], yaml.BaseLoader)  # every value stays text, so the code 0123 is not a number
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes a line, which may hold a code
        raise UsageError(f"{origin} is not valid YAML" + (f" at line {mark.line + 2}" if mark else "")) from None
    if not isinstance(rules, dict):
        raise UsageError(f"the front matter of {origin} must hold keys such as allow and default")
    return rules


def _words(value: Any, what: str) -> list[str]:
    words = value if isinstance(value, list) else [value or ""]
    if not all(isinstance(word, str) for word in words):
        raise UsageError(f"{what} must be a word or a list of words")
    return [word for word in words if word.lower() not in _UNSET]


def _codes(value: object, what: str) -> tuple[str, ...]:
    words = _words(value, what)
    if any(word.lower() in ("true", "yes", "on") for word in words):
        raise UsageError(f"{what} must be the code itself, or $NAME to take it from the environment")
    return tuple(filter(None, map(_expand, words)))


def _price(value: str, what: str) -> "Decimal | None":
    text = _expand(value)
    if text.lower() in _UNSET:
        return None
    from decimal import Decimal, InvalidOperation  # few hosts take payment

    with suppress(InvalidOperation):
        if 0 <= (price := Decimal(text)) < 10**12:
            return price or None
    raise UsageError(f"{what} must be an amount such as 10 or 2.50, not {text[:40]!r}")


def _expand(value: str) -> str:
    """The value, or for `$NAME` that variable's. An unset variable is empty, so that `$NAME` is never a code."""
    match = re.fullmatch(r"\$\{?([A-Za-z_]\w*)\}?", value.strip())
    return (os.environ.get(match[1], "") if match else value).strip()
