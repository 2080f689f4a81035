"""One document of one frame, read through document.js, and the refs that name its elements.

Playwright's `aria_snapshot(mode="ai")` would not do: it prints passwords, gives an element a new ref when its name
changes, and takes about three times as long on a table of 500 rows.
"""

import itertools
import json
import os
from importlib.resources import files
from typing import Any, NamedTuple

from playwright.async_api import ElementHandle, Error, Frame, JSHandle

from connectonion.browser.devtools_pipe import DirectSession

_PARTS = ("aria.js", "pointer.js", "fields.js", "document.js")
_SCRIPT = "(() => {{\n{}\n}})()".format(
    "\n".join(files(__package__).joinpath(one).read_text("utf-8") for one in _PARTS)
)
# A main document keeps the script in a global constant. A page cannot list those, nor guess this name.
_GLOBAL = f"co_{os.urandom(16).hex()}"
_ref_numbers = itertools.count(1)  # one series for all tabs, so that no tab can mistake another's ref for its own


class Document:
    """A document that has loaded the script. Once the document is gone, its methods raise Playwright's `Error`."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.numbers: dict[str, int] = {}  # each element's number in the script, by its ref
        self._refs: dict[int, str] = {}
        self._script: JSHandle | None = None

    async def load(self) -> None:
        self._script = await self.frame.evaluate_handle(_SCRIPT)

    async def ask(self, question: str, *args: object) -> Any:
        """Call one of the `answers` in document.js."""
        return json.loads(await self.call("ask", question, list(args)))

    async def call(self, function: str, *args: object) -> Any:
        """Call one of the functions that document.js returns."""
        script = await self._script_handle()
        return await script.evaluate("(script, [name, args]) => script[name](...args)", [function, list(args)])

    async def is_alive(self) -> bool:
        try:
            await self._check_alive()
        except Error:
            return False
        return True

    async def handle(self, number: int) -> ElementHandle | None:
        script = await self._script_handle()
        return (await script.evaluate_handle("(script, n) => script.elementAt(n)", number)).as_element()

    async def frame_in(self, number: int) -> Frame | None:
        handle = await self.handle(number)
        return await handle.content_frame() if handle else None

    def ref(self, number: int) -> str:
        if number not in self._refs:
            self._refs[number] = f"e{next(_ref_numbers)}"
            self.numbers[self._refs[number]] = number
        return self._refs[number]

    async def _check_alive(self) -> None:
        await self.call("elementAt", -1)

    async def _script_handle(self) -> JSHandle:
        assert self._script is not None
        return self._script


class MainDocument(Document):
    """The document of a page's main frame, reached through DevTools unless a Playwright handle is involved.

    Playwright evaluates with `eval`, so each document would compile the script afresh. Sent through DevTools, it is
    compiled once for each process, and its answers arrive in order with the events that `PageState` follows.
    """

    def __init__(self, frame: Frame, devtools: DirectSession) -> None:
        super().__init__(frame)
        self._devtools = devtools
        self._object_id = ""

    async def load(self) -> None:
        try:
            declaration = f"const {_GLOBAL} = {_SCRIPT}; {_GLOBAL}"
            script = await self._send("Runtime.evaluate", expression=declaration, includeCommandLineAPI=True)
        except Error as error:
            if "has already been declared" not in error.message:
                raise
            script = await self._send("Runtime.evaluate", expression=_GLOBAL)
        self._object_id = script["objectId"]

    async def ask(self, question: str, *args: object) -> Any:
        if any(isinstance(one, JSHandle) for one in args):
            return json.loads(await super().call("ask", question, list(args)))
        return await super().ask(question, *args)

    async def call(self, function: str, *args: object) -> Any:
        result = await self._send(
            "Runtime.callFunctionOn",
            objectId=self._object_id,
            functionDeclaration="function (name, args) { return this[name](...args) }",
            arguments=[{"value": function}, {"value": list(args)}],
            awaitPromise=True,
        )
        return result.get("value")

    async def _script_handle(self) -> JSHandle:
        if self._script is None:
            try:
                script = await self.frame.evaluate_handle(_GLOBAL)
            finally:
                await self._check_alive()  # or the handle could be from a later document, with other elements
            self._script = script
        return self._script

    async def _send(self, method: str, **params: object) -> Any:
        answer = await self._devtools.send(method, **params)
        if thrown := answer.get("exceptionDetails"):
            raise Error(thrown.get("exception", {}).get("description", thrown["text"]))
        return answer["result"]


class Element(NamedTuple):
    """An element of a document, with the role and name that messages call it by."""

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
