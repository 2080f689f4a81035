"""One document of one frame, and the refs that name its elements."""

import itertools
import json
from importlib.resources import files
from typing import Any, NamedTuple

from playwright.async_api import ElementHandle, Error, Frame, JSHandle

_SCRIPT = "() => {{\n{}\n{}\n}}".format(
    *(files(__package__).joinpath(name).read_text("utf-8") for name in ("aria.js", "document.js"))
)
_ref_numbers = itertools.count(1)  # one series for all tabs, so that no tab can mistake another's ref for its own


class Document:
    """Playwright's own refs last only until the next snapshot, and its snapshots show passwords: hence this script."""

    def __init__(self, frame: Frame, script: JSHandle) -> None:
        self.frame = frame
        self._script = script
        self._refs: dict[int, str] = {}
        self.numbers: dict[str, int] = {}

    @classmethod
    async def of(cls, frame: Frame) -> "Document":
        return cls(frame, await frame.evaluate_handle(_SCRIPT))

    async def ask(self, question: str, *args: object) -> Any:
        """Call one of the `answers` in document.js. Raises Playwright's `Error` once the document is gone."""
        answer = await self._script.evaluate("(script, [name, args]) => script.ask(name, args)", [question, [*args]])
        return json.loads(answer)

    async def is_alive(self) -> bool:
        try:
            await self._script.evaluate("() => 0")
        except Error:
            return False
        return True

    async def handle(self, number: int) -> ElementHandle | None:
        return (await self._script.evaluate_handle("(script, n) => script.elementAt(n)", number)).as_element()

    async def frame_in(self, number: int) -> Frame | None:
        handle = await self.handle(number)
        return await handle.content_frame() if handle else None

    def ref(self, number: int) -> str:
        if number not in self._refs:
            self._refs[number] = f"e{next(_ref_numbers)}"
            self.numbers[self._refs[number]] = number
        return self._refs[number]


class Element(NamedTuple):
    document: Document
    number: int
    role: str
    name: str

    @classmethod
    def of(cls, document: Document, described: dict[str, Any]) -> "Element":
        return cls(document, described["number"], described["role"], described["name"])

    @property
    def ref(self) -> str:
        return self.document.ref(self.number)

    def __str__(self) -> str:
        return f"{self.role} {quoted(self.name)}" if self.name else self.role


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
