"""The short way to Chromium, beside Playwright's on one pipe."""

import asyncio
import os
import signal
import socket
from pathlib import Path

import pytest
from playwright.async_api import Error

from connectonion.browser.chromium import Chromium
from connectonion.browser.devtools_pipe import DevToolsPipe
from connectonion.browser.page import PageState
from connectonion.browser.profile import Profile


@pytest.fixture
def in_chromium(private_home):
    """Run `test(state, profile)` on a page of a new Chromium."""

    async def run(test):
        profile = Profile("program")
        chromium = await Chromium.start(profile, headless=True, display={})
        try:
            await test(await PageState.of(await chromium.new_page(), chromium.pipe), profile)
        finally:
            await chromium.close()
            profile.release()

    return lambda test: asyncio.run(run(test))


async def evaluate(state, expression):
    answer = await state.direct.send("Runtime.evaluate", expression=expression, awaitPromise=True)
    return answer["result"].get("value")


def driver_of(profile):
    parent = Path(f"/proc/{profile.chromium_pid}/stat").read_text().rpartition(")")[2].split()[1]
    assert "run-driver" in Path(f"/proc/{parent}/cmdline").read_text()
    return int(parent)


def test_an_answer_needs_no_driver_but_never_overtakes_an_event(in_chromium, site):
    async def test(state, profile):
        await state.page.goto(f"{site.url}/me", wait_until="networkidle")
        await asyncio.sleep(1)  # for the load's last events
        await evaluate(state, "0")
        os.kill(driver_of(profile), signal.SIGSTOP)
        try:
            assert await asyncio.wait_for(evaluate(state, "1 + 1"), 20) == 2
            moving = asyncio.create_task(evaluate(state, "history.pushState(0, '', '/moved')"))
            assert not (await asyncio.wait([moving], timeout=0.5))[0]
        finally:
            os.kill(driver_of(profile), signal.SIGCONT)
        await moving
        assert state.url == f"{site.url}/moved"

    in_chromium(test)


def test_the_driver_is_let_go_if_chromium_ended_before_the_pipe_was_joined():
    async def test():
        (chromium, gone), (to_driver, driver), (from_driver, other) = (socket.socketpair() for _ in range(3))
        gone.close()
        async with DevToolsPipe().joining("chromium") as variables:
            with socket.socket(socket.AF_UNIX) as launcher:
                launcher.connect(variables["CO_PIPE_SOCKET"])
                socket.send_fds(launcher, [b"."], [end.fileno() for end in (chromium, to_driver, from_driver)])
            for end in (chromium, to_driver, from_driver):
                end.close()
            for end in (driver, other):
                with end:
                    end.setblocking(False)
                    assert await asyncio.wait_for(asyncio.get_running_loop().sock_recv(end, 1), 10) == b""

    asyncio.run(test())


def test_large_messages_of_both_senders_arrive_whole(in_chromium):
    async def test(state, _):
        texts = [f'{number}\0é\n{{"id":1000000000,"method":"Pipe.echo"' * 50_000 for number in range(6)]
        ours = [state.direct.send("Runtime.evaluate", expression=ascii(text)) for text in texts[:3]]
        theirs = [state.page.evaluate("text => text", text) for text in texts[3:]]
        answers = await asyncio.gather(*ours, *theirs)
        assert [answer["result"]["value"] for answer in answers[:3]] + answers[3:] == texts
        with pytest.raises(Error, match=r"No\.such"):
            await state.direct.send("No.such")

    in_chromium(test)


@pytest.mark.parametrize("fate", ["closes", "crashes", "loses its browser", "loses the driver"])
def test_a_command_fails_when_its_page(in_chromium, fate):
    async def test(state, profile):
        await state.page.context.new_page()  # or Chromium would end with the first
        waiting = asyncio.create_task(evaluate(state, "window.never = new Promise(() => {})"))
        assert await evaluate(state, "1") == 1
        if fate == "closes":
            await state.page.close()
        elif fate == "crashes":
            with pytest.raises(Error):
                await state.direct.send("Page.crash")
        elif fate == "loses its browser":
            os.kill(profile.chromium_pid, signal.SIGKILL)
        else:
            os.kill(driver_of(profile), signal.SIGKILL)
        for command in (waiting, evaluate(state, "1")):
            with pytest.raises(Error):
                await asyncio.wait_for(command, 20)

    in_chromium(test)
