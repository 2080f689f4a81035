"""The verbs that show a tab's console and its requests."""

import asyncio
import base64
import json
import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from connectonion import __version__
from connectonion.browser.page.journal import Exchange
from connectonion.browser.page.turn import Outcome, Turn, done, stamp, verb
from connectonion.browser_grammar.parser import LEVELS
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.state import store

MASK = "********"
_SECRET_HEADER = re.compile("auth(?!ority)|cookie|token|secret|passw|session|[cx]srf|key|signature|credential", re.I)
_COLUMNS = ("method", "status", "kind", "size", "took", "url")


@verb
async def console(turn: Turn, level: str = "debug", clear: bool = False) -> Outcome:
    messages = [
        {"level": message.level, "text": message.text}
        for message in turn.tab.journal.messages
        if LEVELS.index(message.level) >= LEVELS.index(level) and turn.may_see(message.page_url)
    ]
    if clear:
        turn.tab.journal.messages.clear()
    return Outcome("\n".join(f"{one['level']}\t{printable(one['text'])}" for one in messages), messages)


@verb
async def network_requests(turn: Turn, filter: str = "", type: str = "", method: str = "", status: str = "") -> Outcome:
    chosen = [
        exchange
        for exchange in turn.tab.journal.exchanges
        if turn.may_see(exchange.page_url)
        and filter in exchange.request.url
        and _is_among(exchange.request.resource_type, type)
        and _is_among(exchange.request.method, method)
        and (not status or any(_status_fits(exchange.status, one) for one in status.lower().split(",")))
    ]
    rows = await asyncio.gather(*map(_row, chosen))
    table = [["#", *_COLUMNS], *([_cell(name, row[name]) for name in ("n", *_COLUMNS)] for row in rows)]
    return Outcome("\n".join("\t".join(line) for line in table), rows)


@verb
async def network_clear(turn: Turn) -> Outcome:
    turn.tab.journal.exchanges.clear()
    return done("Cleared the tab's requests")


@verb
async def network_request(turn: Turn, number: int, raw: bool = False) -> Outcome:
    for exchange in turn.tab.journal.exchanges:
        if exchange.number == number and turn.may_see(exchange.page_url):
            entry = await _har_entry(exchange, raw)
            request, response = entry["request"], entry["response"]
            sent = _message(f"{request['method']} {request['url']}", request["headers"], request.get("postData", {}))
            received = _message(f"{exchange.status} {response['statusText']}", response["headers"], response["content"])
            return Outcome(f"{sent}\n\n{received}", entry)
    raise UserError(f"this tab has no request {number}. List them with: co browser network requests")


@verb
async def network_har_start(turn: Turn) -> Outcome:
    if turn.tab.journal.recording is not None:
        raise UserError("this tab is already recording. Save that with: co browser network har stop")
    turn.tab.journal.record()
    return done("Recording the tab's requests")


@verb
async def network_har_stop(turn: Turn, file: str | None = None, raw: bool = False) -> Outcome:
    recording = turn.tab.journal.recording
    if recording is None:
        raise UserError("this tab is not recording. Start with: co browser network har start")
    entries = await asyncio.gather(*(_har_entry(one, raw) for one in list(recording) if turn.may_see(one.page_url)))
    log = {"version": "1.2", "creator": {"name": "connectonion-exec", "version": __version__}, "entries": entries}
    path = await turn.save(file, f"{store.user_dir()}/browser_har/{stamp()}.har", json.dumps({"log": log}).encode())
    turn.tab.journal.recording = None
    return done(f"HAR saved to: {path}", path=path, entries=len(entries))


def _is_among(value: str, choices: str) -> bool:
    return not choices or value.lower() in choices.lower().split(",")


def _status_fits(status: str, wanted: str) -> bool:
    low, _, high = wanted.partition("-")
    return low <= status <= high if high else re.fullmatch(wanted.replace("x", r"\d"), status) is not None


async def _row(exchange: Exchange) -> dict[str, Any]:
    request = exchange.request
    return {
        "n": exchange.number,
        "method": request.method,
        "status": exchange.response.status if exchange.response else exchange.status,
        "kind": request.resource_type,
        "size": await exchange.size(),
        "took": None if exchange.seconds is None else round(exchange.seconds * 1000),
        "url": request.url,
    }


def _cell(column: str, value: object) -> str:
    return "-" if value is None else f"{value}{'ms' * (column == 'took')}"


def _message(first_line: str, headers: list[dict[str, str]], content: dict[str, Any]) -> str:
    body = f"({content['size']} bytes, not text)" if content.get("encoding") else content.get("text", "")
    return "\n".join([first_line, *(f"{one['name']}: {one['value']}" for one in headers), "", body]).rstrip()


async def _har_entry(exchange: Exchange, raw: bool) -> dict[str, Any]:
    request, response = exchange.request, exchange.response
    sent, received = await exchange.headers()
    common = {"httpVersion": "HTTP/1.1", "cookies": [], "headersSize": -1, "bodySize": -1}
    took = (exchange.seconds or 0) * 1000
    posted = request.post_data_buffer
    return {
        "startedDateTime": datetime.fromtimestamp(exchange.started, UTC).isoformat(),
        "time": took,
        "timings": {"send": 0, "wait": took, "receive": 0},
        "cache": {},
        "request": {
            **common,
            "method": request.method,
            "url": request.url,
            "queryString": [{"name": name, "value": value} for name, value in parse_qsl(urlsplit(request.url).query)],
            "headers": _headers(sent, raw),
            **({"postData": _content(posted, sent)} if posted else {}),
        },
        "response": {
            **common,
            "status": response.status if response else 0,
            "statusText": response.status_text if response else request.failure or "",
            "redirectURL": received.get("location", ""),
            "headers": _headers(received, raw),
            "content": _content(await exchange.body() or b"", received),
        },
    }


def _headers(headers: dict[str, str], raw: bool) -> list[dict[str, str]]:
    return [
        {"name": name, "value": value if raw or not _SECRET_HEADER.search(name) else MASK}
        for name, values in headers.items()
        for value in values.split("\n")
    ]


def _content(body: bytes, headers: dict[str, str]) -> dict[str, Any]:
    content = {"size": len(body), "mimeType": headers.get("content-type", "")}
    try:
        return {**content, "text": body.decode()}
    except UnicodeDecodeError:
        return {**content, "text": base64.b64encode(body).decode(), "encoding": "base64"}
