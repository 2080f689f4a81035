"""`co browser` beside Microsoft's `@playwright/cli`, as whole processes on the same Chromium, viewport and pages.

Also what a warm `call()` through a host adds to the same verb in process. Run it with `python -m bench.browser`.
"""

import base64
import json
import os
import random
import shlex
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from bench.measure import output_of
from connectonion import address, connect
from connectonion.browser.chromium import find_program
from connectonion.state import running
from connectonion.useful_tools.browser_tools import BrowserAutomation

PEER_VERSION = "0.1.22"
PEER_FOLDER = Path(__file__).parent.parent / ".peers" / "playwright-cli"
CO = str(Path(sys.executable).with_name("co"))
VERBS = ("go_to", "click", "get_text", "take_screenshot")
VIEWPORT = (1920, 1200)
COLD_ROUNDS, PROCESS_ROUNDS, WARM_ROUNDS = 3, 5, 15
ROWS = "".join(f"<tr><td>Order {n}<td><a href=/order/{n}>Details {n}</a>" for n in range(50))
PAGE = "<!doctype html><h1>Page PATH</h1><button id=add onclick='n.textContent++'>Add</button><p>Clicks: <b id=n>0</b>"

Driver = Callable[[str, str], str | bytes]  # given a verb and the URL; gives the output, or a screenshot's PNG
Timings = dict[tuple[str, str], list[float]]  # milliseconds, by contender and verb


class Pages(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = f"{PAGE.replace('PATH', self.path)}<table>{ROWS}</table>".encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def install_peer() -> str:
    installed = PEER_FOLDER / "node_modules" / "@playwright" / "cli" / "package.json"
    if not installed.exists() or json.loads(installed.read_text())["version"] != PEER_VERSION:
        PEER_FOLDER.mkdir(parents=True, exist_ok=True)
        output_of(["npm", "install", "--no-audit", "--prefix", str(PEER_FOLDER), f"@playwright/cli@{PEER_VERSION}"])
    return str(PEER_FOLDER / "node_modules" / ".bin" / "playwright-cli")


def our_words(verb: str, url: str) -> list[str]:
    return ["browser", "--headless", verb, *{"go_to": [url], "click": ["css=#add"]}.get(verb, [])]


def ours(verb: str, url: str) -> str | bytes:
    if verb != "take_screenshot":
        return output_of([CO, *our_words(verb, url)])
    output_of([CO, *our_words(verb, url), "ours.png"])
    return take(Path("ours.png"))


def peer_driver(program: str) -> Driver:
    """With a profile on disk, like ours. Its update check is off, as it would add a request to the network."""
    os.environ["NO_UPDATE_NOTIFIER"] = "1"
    launch = {"executablePath": find_program(), "headless": True, "chromiumSandbox": os.geteuid() != 0}
    context = {"viewport": dict(zip(("width", "height"), VIEWPORT, strict=True))}
    browser = {"browserName": "chromium", "launchOptions": launch, "contextOptions": context}
    Path("peer.json").write_text(json.dumps({"browser": browser}))

    def drive(verb: str, url: str) -> str | bytes:
        words = {
            "start": ["open", url, "--persistent", "--config=peer.json"],
            "go_to": ["goto", url],
            "click": ["click", "#add"],
            "get_text": ["eval", "document.body.innerText"],
            "take_screenshot": ["screenshot", "--filename=peer.png"],
            "close": ["close"],
        }
        output = output_of([program, *words[verb]])
        return take(Path("peer.png")) if verb == "take_screenshot" else output

    return drive


def take(path: Path) -> bytes:
    try:
        return path.read_bytes()
    finally:
        path.unlink()


def decoded(verb: str, output: str) -> str | bytes:
    return base64.b64decode(output.partition(",")[2]) if verb == "take_screenshot" else output


@contextmanager
def through_a_host() -> Iterator[Driver]:
    output_of([CO, "init"])
    where = address.load_or_create(".co")["address"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([CO, "host", "--port", "0", "--bind", "127.0.0.1"], **quiet) as host:
        try:
            while not running.find(where):
                assert host.poll() is None, "the host did not start"
                time.sleep(0.05)
            with connect(where) as remote:
                yield lambda verb, url: decoded(
                    verb, remote.call("bash", command=shlex.join(["co", *our_words(verb, url)])).text
                )
        finally:
            host.terminate()


@contextmanager
def in_process() -> Iterator[Driver]:
    os.environ["CO_BROWSER_PROFILE_DIR"] = os.path.abspath("second-profile")
    with BrowserAutomation(headless=True) as browser:
        browser.open_browser()
        del os.environ["CO_BROWSER_PROFILE_DIR"]

        def drive(verb: str, url: str) -> str | bytes:
            args = {"go_to": [url, "a benchmark", "bench"], "click": ["css=#add"]}.get(verb, [])
            return decoded(verb, getattr(browser, verb)(*args))

        yield drive


def check(verb: str, url: str, output: str | bytes) -> None:
    if isinstance(output, bytes):
        assert struct.unpack(">II", output[16:24]) == VIEWPORT
    elif verb == "get_text":  # which also shows that the load and the click before it happened
        assert f"Page /{url.rpartition('/')[2]}" in output and "Clicks: 1" in output, output
    elif verb != "click":
        assert url in output, output


def measure(drivers: Mapping[str, Driver], verbs: tuple[str, ...], site: str, rounds: int) -> Timings:
    """The first round warms up, and is not counted."""
    timings: Timings = {(name, verb): [] for name in drivers for verb in verbs}
    order = random.Random(0)
    for number in range(rounds + 1):
        url = f"{site}/{number}"
        for verb in verbs:
            for name in order.sample(list(drivers), len(drivers)):
                if verb == "start":
                    drivers[name]("close", url)
                time.sleep(0.5 if verb == "start" else 0.05)  # or one would pay for what the last left unfinished
                started = time.perf_counter()
                output = drivers[name](verb, url)
                timings[name, verb] += [(time.perf_counter() - started) * 1000] if number else []
                check(verb, url, output)
    return timings


def report(timings: Timings, first: str, second: str, heading: str, compare: Callable[[float, float], str]) -> None:
    print(f"\n| ms: median (least to most) | {first} | {second} | {heading} |\n|---|--:|--:|--:|")
    for verb in dict.fromkeys(verb for _, verb in timings):
        pair = [timings[name, verb] for name in (first, second)]
        cells = [f"{statistics.median(ms):.0f} ({min(ms):.0f} to {max(ms):.0f})" for ms in pair]
        print(f"| `{verb}`, n={len(pair[0])} | {' | '.join(cells)} | {compare(*map(statistics.median, pair))} |")


def main() -> None:
    program = install_peer()
    with tempfile.TemporaryDirectory() as folder, ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith(("CO_", "XDG_")) and name != "CO_BROWSER_PATH"]:
            del os.environ[name]
        os.environ["HOME"] = folder
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        os.environ["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
        os.mkdir(f"{folder}/project")
        os.chdir(f"{folder}/project")
        peer = peer_driver(program)
        processes: dict[str, Driver] = {
            "co browser": lambda verb, url: ours("go_to" if verb == "start" else verb, url),
            "@playwright/cli": peer,
        }
        chromium = output_of([find_program(), "--version"]).strip()
        print(f"{chromium}; @playwright/cli {PEER_VERSION}; load {os.getloadavg()[0]:.1f}")
        try:
            timings = measure(processes, ("start",), site, COLD_ROUNDS) | measure(
                processes, VERBS, site, PROCESS_ROUNDS
            )
            report(timings, *processes, "times faster", lambda our, their: f"{their / our:.1f}")
            peer("close", site)
            with through_a_host() as called, in_process() as direct:
                warm = {"warm call()": called, "in process": direct}
                report(measure(warm, VERBS, site, WARM_ROUNDS), *warm, "added", lambda far, near: f"{far - near:+.0f}")
        finally:
            output_of([CO, "browser", "close"])
            peer("close", site)


if __name__ == "__main__":
    main()
