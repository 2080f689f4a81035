"""The verbs that run the caller's JavaScript."""

import json
import math
from datetime import datetime
from urllib.parse import ParseResult

from playwright.async_api import Error, Frame

from connectonion.browser.page import targets
from connectonion.browser.page.turn import Outcome, Turn, as_json, polling, verb
from connectonion.core.errors import UserError


@verb
async def eval_(turn: Turn, js: str) -> Outcome:
    return await _evaluate(turn, turn.page.main_frame, js, None)


@verb
async def run_page_script(turn: Turn, file: str, args_json: str = "{}") -> Outcome:
    return await run_frame_script(turn, file, args_json)


@verb
async def run_frame_script(
    turn: Turn, file: str, args_json: str = "{}", frame_url_contains: str | None = None, frame_name: str | None = None
) -> Outcome:
    with open(turn.existing_file(file), encoding="utf-8", errors="replace") as source:
        script = source.read()
    async for _ in polling(turn.find_seconds):
        for frame in targets.frames_like(turn, frame_url_contains, frame_name):
            return await _evaluate(turn, frame, script, json.loads(args_json))
    raise targets.no_frame(turn)


async def _evaluate(turn: Turn, frame: Frame, script: str, argument: object) -> Outcome:
    window = turn.window
    async with turn.acting():
        try:
            result = await frame.evaluate(script, argument)
        except Error as error:
            if window.dead:
                raise
            thrown = error.message.partition(": ")[2].partition("\n    at ")[0]
            raise UserError(f"the script failed: {thrown}") from None
    try:
        return as_json(_plain(result))
    except RecursionError:
        raise UserError("the script's result refers to itself, so it has no JSON. Return a plain value.") from None


def _plain(value: object) -> object:
    """What `JSON.stringify` would make of the values that JSON lacks, from Playwright's types for them."""
    match value:
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list():
            return [_plain(item) for item in value]
        case float():
            return value if math.isfinite(value) else None
        case datetime():
            return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        case ParseResult():
            return value.geturl()
    return value if value is None or isinstance(value, str | int) else str(value)
