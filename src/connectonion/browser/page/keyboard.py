"""The verbs that press keys, wherever the focus is."""

import re

from playwright.async_api import Error

from connectonion.browser.page.document import quoted
from connectonion.browser.page.reading import focused
from connectonion.browser.page.turn import Outcome, Turn, done, verb
from connectonion.core.errors import UsageError, UserError

_MODIFIERS = ("Control", "Meta", "Alt", "Shift")
_KEY_NAMES = {
    **{name.lower(): name for name in (*_MODIFIERS, "Enter", "Tab", "Escape", "Backspace", "Delete", "Space", "End")},
    **{name.lower(): name for name in ("Home", "PageUp", "PageDown", "ControlOrMeta")},
    **{prefix + way.lower(): f"Arrow{way}" for way in ("Up", "Down", "Left", "Right") for prefix in ("", "arrow")},
    "ctrl": "Control",
    "cmd": "Meta",
    "esc": "Escape",
    "return": "Enter",
    "del": "Delete",
}


@verb
async def keyboard_type(turn: Turn, text: str) -> Outcome:
    async with turn.acting():
        await turn.page.keyboard.type(text)
    return done(f"Typed {len(text)} character{'s' * (len(text) != 1)}")


@verb
async def keyboard_press(turn: Turn, key: str, allow_non_editable: bool = False) -> Outcome:
    *held, last = [_KEY_NAMES.get(part.lower(), part) for part in re.split(r"(?<=[^+])\+", key)]
    selects_all = last in ("a", "A", "KeyA") and any(name.startswith(("Control", "Meta")) for name in held)
    destroys = selects_all or last in ("Backspace", "Delete")
    if destroys and not allow_non_editable and not (await focused(turn))["is_editable"]:
        raise UserError(f"{key} was not pressed: no field has the focus. Click one, or add --allow-non-editable.")
    page = turn.page
    async with turn.acting():
        try:
            await page.keyboard.press("+".join([*held, last]))
        except Error as error:
            if "Unknown key" not in error.message:
                raise
            for name in _MODIFIERS:
                await page.keyboard.up(name)
            raise UsageError(f"{quoted(key)} is not a key such as Enter, ArrowDown or Control+a") from None
    return done(f"Pressed {key}" if held or len(last) > 1 else "Pressed a key")
