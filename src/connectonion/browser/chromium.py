"""Find, start and end a Chromium."""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from urllib.parse import SplitResult, unquote, urlsplit

from playwright.async_api import (
    BrowserContext,
    Dialog,
    Error,
    Page,
    Playwright,
    ProxySettings,
    ViewportSize,
    async_playwright,
)

from connectonion.browser.devtools_pipe import LAUNCHER, LONG_TMPDIR, DevToolsPipe
from connectonion.browser.guest_proxy import GuestProxy
from connectonion.browser.installed import find_program
from connectonion.browser.page import target_id_of
from connectonion.browser.profile import Profile
from connectonion.browser.request_filter import RequestFilter
from connectonion.core.errors import UserError

# Chromium reads one --disable-features only, so this repeats those of Playwright's list that apply.
_FEATURES_OFF = (
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup"),  # half of the work of starting
    "RenderDocument",  # it rebuilds a page's compositor at each load
    *("OptimizationHints", "NetworkTimeServiceQuerying", "AimEnabled", "PreconnectToSearch", "MediaRouter"),
    *("AutofillServerCommunication", "Translate", "LensOverlay", "HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable"),
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "AvoidCorsURLLoaderRestartOnRedirect", "DestroyProfileOnBrowserClose"),
    *("PaintHolding", "SuppressFullscreenFromUnfocusedView", "ThirdPartyStoragePartitioning"),
)
_ARGS = (
    f"--disable-features={','.join(_FEATURES_OFF)}",
    "--disable-background-networking",
    "--disable-domain-reliability",
    "--no-pings",
    "--renderer-process-limit=1000",  # past the limit tabs share a process, and one that hangs would hang the others
)
_GUEST_ARGS = (
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",  # UDP would not pass the guest's proxy
    "--disable-quic",
    f"--disk-cache-size={64 << 20}",
)
_VIEWPORT = ViewportSize(width=1920, height=1200)
_CLOSE_SECONDS = 3
_OPEN_SECONDS = 30


def has_display(env: Mapping[str, str]) -> bool:
    if sys.platform == "darwin":
        return "SSH_CONNECTION" not in env
    return bool(env.get("DISPLAY") or env.get("WAYLAND_DISPLAY"))


def sandbox_state() -> str:
    if os.geteuid() == 0:
        return "off (running as root)"
    return "off (CO_BROWSER_NO_SANDBOX=1)" if os.environ.get("CO_BROWSER_NO_SANDBOX") == "1" else "on"


class Chromium:
    """A running Chromium on one profile: the user's, or a guest's."""

    def __init__(
        self,
        driver: Playwright,
        context: BrowserContext,
        pipe: DevToolsPipe,
        request_filter: RequestFilter,
        profile: Profile,
        headless: bool,
        proxy: ProxySettings | None,
        guest_proxy: GuestProxy | None,
    ):
        self.context = context
        self.pipe = pipe
        self.request_filter = request_filter
        self.headless = headless
        self.dialog_answers: dict[Page, Callable[[Dialog], str | None]] = {}
        self.guest_proxy = guest_proxy
        self._proxy = proxy
        assert pipe.browser_session
        self._devtools = pipe.browser_session
        self._driver = driver
        self._profile = profile
        self._spare = context.pages[:1]
        self._closed = asyncio.Event()
        context.on("close", lambda _: self._closed.set())
        self._watch(context)

    @property
    def has_ended(self) -> bool:
        return self._closed.is_set() or self._profile.chromium_is_gone()

    @classmethod
    async def start(
        cls, profile: Profile, *, headless: bool, display: Mapping[str, str], guest_proxy: GuestProxy | None = None
    ) -> "Chromium":
        program, pipe = find_program(), DevToolsPipe()
        # By itself Chromium would reach loopback addresses without its proxy.
        proxy = ProxySettings(server=await guest_proxy.start(), bypass="<-loopback>") if guest_proxy else _own_proxy()
        await asyncio.to_thread(profile.prepare)
        driver = await async_playwright().start()
        try:
            async with pipe.joining(program) as for_launcher:
                context = await driver.chromium.launch_persistent_context(
                    profile.folder,
                    executable_path=LAUNCHER,
                    headless=headless,
                    args=_ARGS + _GUEST_ARGS if guest_proxy else _ARGS,
                    chromium_sandbox=sandbox_state() == "on",
                    env={**os.environ, **display, **for_launcher},
                    proxy=proxy,
                    viewport=_VIEWPORT,
                    timeout=60_000,
                )
            assert context.browser is not None
            devtools = pipe.browser_session = await context.browser.new_browser_cdp_session()
            processes = (await devtools.send("SystemInfo.getProcessInfo"))["processInfo"]
            profile.record_chromium(next(one["id"] for one in processes if one["type"] == "browser"))
            request_filter = RequestFilter(devtools, await pipe.direct(devtools), guest_proxy)
            await request_filter.start()
            if cookies := profile.take_session_cookies():
                with suppress(Error):
                    await context.add_cookies(cookies)
        except BaseException as error:
            await driver.stop()
            if isinstance(error, Error):
                raise _launch_failure(program, error) from error
            raise
        return cls(driver, context, pipe, request_filter, profile, headless, proxy, guest_proxy)

    async def new_page(self) -> Page:
        """A page in a window of its own.

        Playwright would put it in front of the others in one window. A page that is behind another gets one frame a
        second, and clicks and screenshots wait for frames.
        """
        if self._spare and not (page := self._spare.pop()).is_closed():
            return page
        opened: asyncio.Queue[Page] = asyncio.Queue()  # popups and other tabs' pages may open meanwhile

        def on_page(page: Page) -> None:
            opened.put_nowait(page)

        self.context.on("page", on_page)
        try:
            made = await self._devtools.send("Target.createTarget", {"url": "about:blank", "newWindow": True})
            async with asyncio.timeout(_OPEN_SECONDS):
                while await target_id_of(page := await opened.get()) != made["targetId"]:
                    pass
            return page
        finally:
            self.context.remove_listener("page", on_page)

    async def new_context(self) -> BrowserContext:
        """Cookies and storage that share nothing with the profile, and are kept only in memory."""
        assert self.context.browser is not None
        context = await self.context.browser.new_context(viewport=_VIEWPORT, proxy=self._proxy)
        self._watch(context)
        return context

    async def close_page(self, page: Page) -> None:
        with suppress(Error, TimeoutError):
            if self.context.pages == [page]:  # Chromium would end with its last window
                self._spare = [await self.context.new_page()]
            await asyncio.wait_for(page.close(), _CLOSE_SECONDS)

    async def close(self) -> None:
        with suppress(Error, TimeoutError, UserError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                cookies = await self.context.cookies()
                self._profile.keep_session_cookies([cookie for cookie in cookies if cookie["expires"] < 0])
                await self.context.close()
        await asyncio.to_thread(self._profile.end_chromium, grace_seconds=2)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._driver.stop(), 1)

    def _watch(self, context: BrowserContext) -> None:
        context.on("dialog", self._on_dialog)
        context.on("page", self.request_filter.hand_over)

    async def _on_dialog(self, dialog: Dialog) -> None:
        """Every dialog is answered at once, even one of a popup that no tab has adopted yet."""
        choose = self.dialog_answers.get(dialog.page) if dialog.page else None
        answer = choose(dialog) if choose else None
        with suppress(Error):
            await (dialog.dismiss() if answer is None else dialog.accept(answer))


def chosen_proxy() -> SplitResult | None:
    given = os.environ.get("BROWSER_PROXY", "").strip()
    if not given:
        return None
    try:
        url = urlsplit(given if "://" in given else f"http://{given}")
        if not url.hostname or url.port == 0:
            raise ValueError(given)
    except ValueError:
        raise UserError("BROWSER_PROXY is not a URL such as http://user:password@host:3128") from None
    return url


def _own_proxy() -> ProxySettings | None:
    if not (url := chosen_proxy()):
        return None
    proxy = ProxySettings(server=f"{url.scheme}://{url.netloc.rpartition('@')[2]}")
    if url.username:
        proxy.update({"username": unquote(url.username), "password": unquote(url.password or "")})
    return proxy


def _launch_failure(program: str, error: Error) -> UserError:
    if "No usable sandbox" in error.message or "sandboxing failed" in error.message:
        return UserError("Chromium's sandbox does not work here. To run without it, set CO_BROWSER_NO_SANDBOX=1")
    if "X server" in error.message or "XServer" in error.message:
        return UserError("Chromium cannot open a window on this display. Run it without one: co browser --headless ...")
    if "Socket path too long" in error.message:
        return UserError(LONG_TMPDIR)
    reason = error.message.partition("\n")[0].partition(": ")[2]
    return UserError(f"{program} did not start ({reason}). Set CO_BROWSER_PATH to a working Chrome or Chromium.")
