import shlex

import pytest

from connectonion.browser_grammar.typed import mask_typed


@pytest.mark.parametrize(
    ("typed", "logged"),
    [
        ("fill Password hunter2", "fill Password 7"),
        ("-t a fill --text=hunter2 Password --json", "-t a fill --text=7 Password --json"),
        ("type_text_by_selector '#p' --text 'a b' 2", "type_text_by_selector '#p' --text 3 2"),
        ("keyboard_type -- --x", "keyboard_type -- 3"),
        ("dialog accept 1234", "dialog accept 4"),
        ("batch 'go_to a.example' \"fill 'Pass word' 'a b'\"", "batch 'go_to a.example' \"fill 'Pass word' 3\""),
        ("fill Password two words", "fill 8 3 5"),
        ('batch nonsense "fill Pin \'open"', "batch nonsense 'fill Pin 5'"),
        ("fill Password --stdin", "fill Password --stdin"),
        ("wait_for_text fill", "wait_for_text fill"),
        ("eval 'fill x y'", "eval 'fill x y'"),
    ],
)
def test_only_typed_text_is_masked(typed, logged):
    assert mask_typed(shlex.split(typed), lambda text: str(len(text))) == shlex.split(logged)
