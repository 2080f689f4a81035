"""The verbs that read and write cookies and storage."""

import json
from typing import Any

from playwright.async_api import BrowserContext, Cookie, Route

from connectonion.browser.page.network import MASK
from connectonion.browser.page.turn import Outcome, Turn, done, verb
from connectonion.browser_grammar.urls import host_of, scheme_of
from connectonion.core.errors import UserError
from connectonion.state import store

_SET_STORAGE = "items => items.forEach(({name, value}) => localStorage.setItem(name, value))"


@verb
async def cookies(turn: Turn, all: bool = False, raw: bool = False) -> Outcome:
    rows = [{**cookie, "value": cookie["value"] if raw else MASK} for cookie in await _chosen(turn, all)]
    return Outcome("\n".join(f"{one['name']}\t{one['value']}\t{one['domain']}\t{one['path']}" for one in rows), rows)


@verb
async def cookies_set(turn: Turn, name: str, value: str) -> Outcome:
    site = _site(turn)
    await turn.page.context.add_cookies([{"name": name, "value": value, "domain": site, "path": "/"}])
    return done(f"Set the cookie {name} for {site}")


@verb
async def cookies_clear(turn: Turn, all: bool = False) -> Outcome:
    chosen = await _chosen(turn, all)
    for domain in {cookie["domain"] for cookie in chosen}:
        await turn.page.context.clear_cookies(domain=domain)
    return done(f"Cleared {len(chosen)} cookies", count=len(chosen))


@verb
async def cookies_save(turn: Turn, file: str | None = None, all: bool = False, raw: bool = False) -> Outcome:
    """The file holds the real values with or without `raw`: masked ones could not be loaded."""
    chosen = await _chosen(turn, all)
    default = f"{store.user_dir()}/browser_cookies/{'all' if all else _site(turn)}.json"
    path = await turn.save(file, default, json.dumps({"cookies": chosen, "origins": []}, indent=2).encode())
    return done(f"Saved {len(chosen)} cookies to: {path}", path=path, count=len(chosen))


@verb
async def cookies_load(turn: Turn, file: str, all: bool = False) -> Outcome:
    saved = read_state(turn.existing_file(file))["cookies"]
    everything = all or scheme_of(turn.window.url) not in ("http", "https")
    chosen = [cookie for cookie in saved if everything or _is_for(cookie, _site(turn))]
    await turn.page.context.add_cookies(chosen)
    if len(chosen) < len(saved):
        turn.tab.note(f"{len(saved) - len(chosen)} cookies of other sites were left out; --all loads them too")
    return done(f"Loaded {len(chosen)} cookies", count=len(chosen))


@verb
async def save_state(turn: Turn, path: str) -> Outcome:
    state = await turn.page.context.storage_state()
    saved = await turn.save(path, "state.json", json.dumps(state, indent=2).encode())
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


def _site(turn: Turn) -> str:
    if scheme_of(turn.window.url) not in ("http", "https"):
        raise UserError("this tab is on no site. Load one with `co browser go_to URL`, or add --all.")
    return host_of(turn.window.url)


def _is_for(cookie: Cookie, host: str) -> bool:
    domain = cookie["domain"]
    return f".{host}".endswith(domain) if domain.startswith(".") else host == domain


async def _chosen(turn: Turn, everything: bool) -> list[Cookie]:
    site = None if everything else _site(turn)
    return [cookie for cookie in await turn.page.context.cookies() if site is None or _is_for(cookie, site)]
