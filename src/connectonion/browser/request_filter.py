"""Hold the pages that a remote caller drives to its `UrlPolicy`.

Requests are stopped in the browser process itself. Playwright's routing would miss redirects, workers and the first
request of a popup.
"""

from contextlib import suppress
from ipaddress import ip_address
from typing import Any, Protocol
from urllib.parse import urlsplit

from playwright.async_api import CDPSession, Error, Page

from connectonion.browser.devtools_pipe import DirectSession
from connectonion.browser.guest_proxy import GuestProxy
from connectonion.browser.page import NEW_PAGE, target_id_of
from connectonion.browser.resolver import Resolver
from connectonion.browser_grammar import url_policy as rules
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.browser_grammar.urls import host_of


class FrameOwner(Protocol):
    """What the filter needs of the tab that a frame belongs to."""

    url_policy: UrlPolicy | None

    def on_blocked(self, reason: str, frame_id: str, *, is_page: bool) -> None: ...

    async def on_popup(self, page: Page, opener_id: str) -> None: ...


class RequestFilter:
    """Pauses each request that Chromium makes, and fails those that the policy of its tab forbids."""

    def __init__(self, devtools: CDPSession, direct: DirectSession, guest_proxy: GuestProxy | None) -> None:
        self.guards_sockets = guest_proxy is None  # a guest's proxy sees WebSockets too
        self._devtools, self._direct = devtools, direct
        self._owners: dict[str, FrameOwner] = {}  # by frame id; a page's id is that of its main frame
        self._pages: set[str] = set()
        # A link that is clicked with Control or Shift opens a page with no opener. Only its URL tells whose it is.
        self._links: dict[str, tuple[FrameOwner, str]] = {}
        self._linked: dict[str, tuple[FrameOwner, str]] = {}  # each such page's owner, and the page that had the link
        self._resolver = guest_proxy.resolver if guest_proxy else Resolver()

    async def start(self) -> None:
        """Intercept from now on, for local tabs too: a page that loaded before would escape the filter."""
        self._devtools.on("Target.targetCreated", self._on_target)
        self._devtools.on("Target.targetDestroyed", self._on_target_gone)
        self._devtools.on("Fetch.requestPaused", self._on_paused)
        await self._devtools.send("Target.setDiscoverTargets", {"discover": True})
        await self._devtools.send("Fetch.enable", {"patterns": [{"urlPattern": "*"}]})

    def watch(self, owner: FrameOwner, page_id: str, devtools: CDPSession) -> None:
        def on_attached(event: dict[str, Any]) -> None:
            self._owners[event["frameId"]] = owner

        def on_detached(event: dict[str, Any]) -> None:
            if event["reason"] == "remove":
                self._owners.pop(event["frameId"], None)

        def on_requested(event: dict[str, Any]) -> None:
            if event["disposition"] in NEW_PAGE:
                self._links[event["url"].partition("#")[0]] = (owner, page_id)

        self._owners[page_id] = owner
        devtools.on("Page.frameRequestedNavigation", on_requested)
        devtools.on("Page.frameAttached", on_attached)
        devtools.on("Page.frameDetached", on_detached)

    async def hand_over(self, page: Page) -> None:
        """Give a new page to the owner of the link that opened it, if one did."""
        if self._linked and (linked := self._linked.pop(await target_id_of(page) or "", None)):
            await linked[0].on_popup(page, linked[1])

    async def release(self, owner: FrameOwner) -> None:
        """Close what is left of the owner's pages, such as a popup that never loaded, and forget its frames."""
        frames = [frame_id for frame_id, one in self._owners.items() if one is owner]
        for frame_id in frames:
            await self.close_page(frame_id)
        for frame_id in frames:
            self._owners.pop(frame_id, None)

    async def close_page(self, frame_id: str) -> None:
        if frame_id in self._pages:
            with suppress(Error):
                await self._devtools.send("Target.closeTarget", {"targetId": frame_id})

    async def objection(self, url_policy: UrlPolicy, url: str) -> str | None:
        return url_policy.objection(url) or url_policy.objection(url, await self._addresses(host_of(url)))

    def _on_target(self, event: dict[str, Any]) -> None:
        target = event["targetInfo"]
        if target["type"] == "page":
            self._pages.add(target["targetId"])
        owner = self._owners.get(target.get("openerId") or target.get("parentFrameId", ""))
        if owner and target["type"] in ("page", "iframe"):
            self._owners[target["targetId"]] = owner

    def _on_target_gone(self, event: dict[str, Any]) -> None:
        if event["targetId"] in self._pages:
            self._pages.remove(event["targetId"])
            self._linked.pop(event["targetId"], None)
            self._owners.pop(event["targetId"], None)

    def _policies_on(self, frame_id: str) -> set[UrlPolicy]:
        """The policy of the frame's tab. A request of no tab, such as a service worker's, must suit them all."""
        owners = [self._owners[frame_id]] if frame_id in self._owners else self._owners.values()
        return {owner.url_policy for owner in owners if owner.url_policy is not None}

    async def _on_paused(self, event: dict[str, Any]) -> None:
        is_response = "responseStatusCode" in event or "responseErrorReason" in event
        with suppress(Error):  # the page may have dropped the request; one left paused goes nowhere
            await (self._on_response(event) if is_response else self._on_request(event))

    async def _on_request(self, event: dict[str, Any]) -> None:
        frame_id, kind = event.get("frameId", ""), event["resourceType"]
        if frame_id in self._pages and frame_id not in self._owners and event["request"]["url"] in self._links:
            self._linked[frame_id] = self._links.pop(event["request"]["url"])
            self._owners[frame_id] = self._linked[frame_id][0]
        policies = self._policies_on(frame_id)
        for one in policies:
            if reason := await self.objection(one, event["request"]["url"]):
                is_page = kind == "Document" and frame_id in self._pages
                if frame_id in self._owners:
                    self._owners[frame_id].on_blocked(reason, frame_id, is_page=is_page)
                # An aborted navigation leaves the page where it was, with no error page.
                await self._send("failRequest", event, errorReason="Aborted" if is_page else "BlockedByClient")
                return
        may_run_scripts = kind in ("Document", "Other")  # a worker's script is "Other"
        has_sites = self.guards_sockets and any(one.sites is not None for one in policies)
        await self._send("continueRequest", event, interceptResponse=has_sites and may_run_scripts)

    async def _on_response(self, event: dict[str, Any]) -> None:
        """Add a Content-Security-Policy to each document and worker, since WebSockets cannot be intercepted."""
        status, headers = event.get("responseStatusCode", 0), event.get("responseHeaders", [])
        known = {header["name"].lower(): header["value"].lower() for header in headers}
        if not status or (300 <= status < 400 and "location" in known):
            await self._send("continueRequest", event)
            return
        for url_policy in self._policies_on(event.get("frameId", "")):
            if url_policy.sites is not None:
                headers.append({"name": "Content-Security-Policy", "value": _connect_policy(url_policy.listed)})
        kind = known.get("content-type", "")
        is_markup = "/" not in kind or any(word in kind for word in ("html", "xml", "unknown", "*/*"))
        if event["resourceType"] == "Document" and is_markup:  # new headers count only with a new body
            await self._keep_local_access(event["request"]["url"])
            body = await self._send("getResponseBody", event)
            await self._send("fulfillRequest", event, responseCode=status, responseHeaders=headers, body=body["body"])
        else:
            await self._send("continueResponse", event, responseCode=status, responseHeaders=headers)

    async def _send(self, method: str, event: dict[str, Any], **params: object) -> dict[str, Any]:
        return dict(await self._direct.send_ahead(f"Fetch.{method}", requestId=event["requestId"], **params))

    async def _keep_local_access(self, url: str) -> None:
        """Let a local page still reach its network. Chromium treats one whose body we replaced as a public site."""
        if any(not ip_address(address).is_global for address in await self._addresses(host_of(url))):
            origin = "{0.scheme}://{0.netloc}".format(urlsplit(url))
            isolated = (await self._devtools.send("Target.getBrowserContexts"))["browserContextIds"]
            contexts = [{}, *({"browserContextId": one} for one in isolated)]
            for name in ("loopback-network", "local-network", "local-network-access"):
                grant = {"permission": {"name": name}, "setting": "granted", "origin": origin}
                for context in contexts:
                    with suppress(Error):  # each version of Chromium knows some of the names
                        await self._devtools.send("Browser.setPermission", grant | context)

    async def _addresses(self, host: str) -> list[str]:
        return await self._resolver.addresses(rules.canonical_host(host))


async def restrict_sockets(devtools: CDPSession, url_policy: UrlPolicy | None) -> None:
    """Take forbidden WebSockets offline in a page, one that has already loaded too. The first rule that fits wins."""
    hosts: list[tuple[str, bool]] = []
    if url_policy is not None:
        hosts = [(f"{pattern}:*", True) for pattern in rules.LINK_LOCAL_PATTERNS]
    if url_policy is not None and url_policy.sites is not None:
        hosts += [*((host, False) for host in _host_patterns(url_policy.listed)), ("*:*", True)]
    unthrottled = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
    conditions = [
        {"urlPattern": f"ws{{s}}?://{_escape_ipv6(host)}/*", "offline": offline, **unthrottled}
        for host, offline in hosts
    ]
    await devtools.send("Network.emulateNetworkConditionsByRule", {"matchedNetworkConditions": conditions})


def _escape_ipv6(authority: str) -> str:
    host, _, port = authority.rpartition(":")
    return host.replace(":", "\\:") + f":{port}"


def _host_patterns(sites: tuple[str, ...]) -> list[str]:
    parts = map(rules.site_parts, sites)
    return [
        f"{'*.' if below else ''}{f'[{host}]' if ':' in host else host}:{port or '*'}" for below, host, port in parts
    ]


def _connect_policy(sites: tuple[str, ...]) -> str:
    sources = [f"{scheme}://{host}" for host in _host_patterns(sites) for scheme in ("http", "https", "ws", "wss")]
    return " ".join(["connect-src 'self' data: blob:", *sources])
