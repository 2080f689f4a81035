"""Whether a field holds what was typed into it. A page may format a value, but not turn it into another."""

import re
import unicodedata
from decimal import Decimal

# A number with or without groups of thousands, for each of the two decimal marks.
_NUMBER = r"([-+]?)(\d{{1,3}}(?:[{group}' ]\d{{2,3}})*[{group}' ]\d{{3}}|\d*)(?:[{mark}](\d*))?"
_NUMBERS = [re.compile(_NUMBER.format(group=group, mark=mark), re.ASCII) for group, mark in (",.", ".,")]
_GROUPED_DIGITS = re.compile(r"[\d(+][\d\s()./-]*")  # as in a phone number, a card or a date


def is_same_value(typed: str, held: str) -> bool:
    """`5551234` is the same as `555-1234`, and `1234` as `$1,234.00`. But `1.5` is not `15`, nor `a.b` `ab`."""
    typed, held = (" ".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in (typed, held))
    if typed == held:
        return True
    if (wanted := _readings(typed)) and (found := _readings(held)):
        drops_zeros = re.match(r"0\d", typed) and not held.startswith("0")  # which matter in a postcode
        return bool(wanted & found) and not drops_zeros
    if _letters_and_digits(typed) != _letters_and_digits(held):
        return False
    if _GROUPED_DIGITS.fullmatch(typed):
        return True
    rest = iter(held)
    return all(character in rest for character in typed.replace(" ", ""))  # the page only added punctuation


def _readings(text: str) -> set[Decimal]:
    """The numbers that the text can mean, with any currency or percent sign left out."""
    bare = "".join(one for one in text if one != "%" and unicodedata.category(one) != "Sc").strip()
    matches = (number.fullmatch(bare) for number in _NUMBERS)
    return {
        Decimal(f"{match[1]}0{_letters_and_digits(match[2])}.{match[3] or 0}")
        for match in matches
        if match and (match[2] or match[3])
    }


def _letters_and_digits(text: str) -> str:
    return "".join(filter(str.isalnum, text))
