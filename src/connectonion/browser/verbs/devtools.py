"""The verbs that a browser's developer tools have: the console, requests, cookies and scripts."""

import asyncio
import base64
import json
import math
import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import ParseResult, parse_qsl, urlsplit

from playwright.async_api import BrowserContext, Cookie, Error, Frame, Route

from connectonion import __version__
from connectonion.browser.page_log import Exchange
from connectonion.browser.verbs import targets
from connectonion.browser.verbs.context import VerbContext, VerbResult, as_json, done, polling, stamp, verb
from connectonion.browser_grammar.parser import LEVELS
from connectonion.browser_grammar.urls import host_of, scheme_of
from connectonion.core import store
from connectonion.core.errors import UserError
from connectonion.core.text import printable

MASK = "********"
_SECRET_HEADER = re.compile("auth(?!ority)|cookie|token|secret|passw|session|[cx]srf|key|signature|credential", re.I)
_COLUMNS = ("method", "status", "kind", "size", "took", "url")
_SET_STORAGE = "items => items.forEach(({name, value}) => localStorage.setItem(name, value))"


@verb
async def console(ctx: VerbContext, level: str = "debug", clear: bool = False) -> VerbResult:
    messages = [
        {"level": message.level, "text": message.text}
        for message in ctx.tab.log.messages
        if LEVELS.index(message.level) >= LEVELS.index(level) and ctx.may_see(message.page_url)
    ]
    if clear:
        ctx.tab.log.messages.clear()
    return VerbResult("\n".join(f"{one['level']}\t{printable(one['text'])}" for one in messages), messages)


@verb
async def network_requests(
    ctx: VerbContext, filter: str = "", type: str = "", method: str = "", status: str = ""
) -> VerbResult:
    chosen = [
        exchange
        for exchange in ctx.tab.log.exchanges
        if ctx.may_see(exchange.page_url)
        and filter in exchange.request.url
        and _is_among(exchange.request.resource_type, type)
        and _is_among(exchange.request.method, method)
        and (not status or any(_status_fits(exchange.status, one) for one in status.lower().split(",")))
    ]
    rows = await asyncio.gather(*map(_row, chosen))
    table = [["#", *_COLUMNS], *([_cell(name, row[name]) for name in ("n", *_COLUMNS)] for row in rows)]
    return VerbResult("\n".join("\t".join(line) for line in table), rows)


@verb
async def network_clear(ctx: VerbContext) -> VerbResult:
    ctx.tab.log.exchanges.clear()
    return done("Cleared the tab's requests")


@verb
async def network_request(ctx: VerbContext, number: int, raw: bool = False) -> VerbResult:
    for exchange in ctx.tab.log.exchanges:
        if exchange.number == number and ctx.may_see(exchange.page_url):
            entry = await _har_entry(exchange, raw)
            request, response = entry["request"], entry["response"]
            sent = _message(f"{request['method']} {request['url']}", request["headers"], request.get("postData", {}))
            received = _message(f"{exchange.status} {response['statusText']}", response["headers"], response["content"])
            return VerbResult(f"{sent}\n\n{received}", entry)
    raise UserError(f"this tab has no request {number}. List them with: co browser network requests")


@verb
async def network_har_start(ctx: VerbContext) -> VerbResult:
    if ctx.tab.log.recording is not None:
        raise UserError("this tab is already recording. Save that with: co browser network har stop")
    ctx.tab.log.record()
    return done("Recording the tab's requests")


@verb
async def network_har_stop(ctx: VerbContext, file: str | None = None, raw: bool = False) -> VerbResult:
    recording = ctx.tab.log.recording
    if recording is None:
        raise UserError("this tab is not recording. Start with: co browser network har start")
    entries = await asyncio.gather(*(_har_entry(one, raw) for one in list(recording) if ctx.may_see(one.page_url)))
    log = {"version": "1.2", "creator": {"name": "connectonion-exec", "version": __version__}, "entries": entries}
    path = await ctx.save(file, f"{store.user_dir()}/browser_har/{stamp()}.har", json.dumps({"log": log}).encode())
    ctx.tab.log.recording = None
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
    if value is None:
        return "-"
    return f"{value}ms" if column == "took" else str(value)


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


@verb
async def cookies(ctx: VerbContext, all: bool = False, raw: bool = False) -> VerbResult:
    rows = [{**cookie, "value": cookie["value"] if raw else MASK} for cookie in await _chosen(ctx, all)]
    return VerbResult("\n".join(f"{one['name']}\t{one['value']}\t{one['domain']}\t{one['path']}" for one in rows), rows)


@verb
async def cookies_set(ctx: VerbContext, name: str, value: str) -> VerbResult:
    site = _site(ctx)
    await ctx.page.context.add_cookies([{"name": name, "value": value, "domain": site, "path": "/"}])
    return done(f"Set the cookie {name} for {site}")


@verb
async def cookies_clear(ctx: VerbContext, all: bool = False) -> VerbResult:
    chosen = await _chosen(ctx, all)
    for domain in {cookie["domain"] for cookie in chosen}:
        await ctx.page.context.clear_cookies(domain=domain)
    return done(f"Cleared {len(chosen)} cookies", count=len(chosen))


@verb
async def cookies_save(ctx: VerbContext, file: str | None = None, all: bool = False, raw: bool = False) -> VerbResult:
    """The file holds the real values with or without `raw`: masked ones could not be loaded."""
    chosen = await _chosen(ctx, all)
    default = f"{store.user_dir()}/browser_cookies/{'all' if all else _site(ctx)}.json"
    path = await ctx.save(file, default, json.dumps({"cookies": chosen, "origins": []}, indent=2).encode())
    return done(f"Saved {len(chosen)} cookies to: {path}", path=path, count=len(chosen))


@verb
async def cookies_load(ctx: VerbContext, file: str, all: bool = False) -> VerbResult:
    saved = read_state(ctx.existing_file(file))["cookies"]
    everything = all or scheme_of(ctx.state.url) not in ("http", "https")
    chosen = [cookie for cookie in saved if everything or _is_for(cookie, _site(ctx))]
    if saved and not chosen:
        raise UserError(f"{file} has no cookie for {_site(ctx)}. To load those of other sites, add --all.")
    await ctx.page.context.add_cookies(chosen)
    if len(chosen) < len(saved):
        ctx.tab.note(f"{len(saved) - len(chosen)} cookies of other sites were left out; --all loads them too")
    return done(f"Loaded {len(chosen)} cookies", count=len(chosen))


@verb
async def save_state(ctx: VerbContext, path: str) -> VerbResult:
    state = await ctx.page.context.storage_state()
    saved = await ctx.save(path, "state.json", json.dumps(state, indent=2).encode())
    return done(f"State saved to: {saved}", path=saved)


def read_state(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            state = json.load(file)
        return {
            "cookies": [{**cookie, "domain": str(cookie["domain"])} for cookie in state["cookies"]],
            "origins": {origin["origin"]: origin["localStorage"] for origin in state.get("origins", [])},
        }
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is not a storage state. Make one with: co browser save_state FILE") from None


async def seed(context: BrowserContext, state: dict[str, Any]) -> None:
    """Add to the profile's logins. Playwright's own `set_storage_state` would wipe the rest."""

    async def blank(route: Route) -> None:
        await route.fulfill(body="", content_type="text/html")

    await context.add_cookies(state["cookies"])
    if state["origins"]:
        async with await context.new_page() as page:
            await page.route("**/*", blank)
            for origin, items in state["origins"].items():
                await page.goto(origin)
                await page.evaluate(_SET_STORAGE, items)


def _site(ctx: VerbContext) -> str:
    if scheme_of(ctx.state.url) not in ("http", "https"):
        raise UserError("this tab is on no site. Load one with `co browser go_to URL`, or add --all.")
    return host_of(ctx.state.url)


def _is_for(cookie: Cookie, host: str) -> bool:
    domain = cookie["domain"]
    return f".{host}".endswith(domain) if domain.startswith(".") else host == domain


async def _chosen(ctx: VerbContext, everything: bool) -> list[Cookie]:
    site = None if everything else _site(ctx)
    return [cookie for cookie in await ctx.page.context.cookies() if site is None or _is_for(cookie, site)]


@verb
async def eval_(ctx: VerbContext, js: str) -> VerbResult:
    return await _evaluate(ctx, ctx.page.main_frame, js, None)


@verb
async def run_page_script(ctx: VerbContext, file: str, args_json: str = "{}") -> VerbResult:
    return await run_frame_script(ctx, file, args_json)


@verb
async def run_frame_script(
    ctx: VerbContext,
    file: str,
    args_json: str = "{}",
    frame_url_contains: str | None = None,
    frame_name: str | None = None,
) -> VerbResult:
    with open(ctx.existing_file(file), encoding="utf-8", errors="replace") as source:
        script = source.read()
    async for _ in polling(ctx.find_seconds):
        for frame in targets.frames_like(ctx, frame_url_contains, frame_name):
            return await _evaluate(ctx, frame, script, json.loads(args_json))
    raise targets.no_frame(ctx)


async def _evaluate(ctx: VerbContext, frame: Frame, script: str, argument: object) -> VerbResult:
    state = ctx.state
    async with ctx.acting(is_script=True):
        try:
            result = await frame.evaluate(script, argument)
        except Error as error:
            if state.dead:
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
