"""`co browser` beside `@playwright/cli` and agent-browser, as whole processes on the same Chromium, viewport and pages.

Also what a warm `call()` through a host adds to the same verb in process, and what a guest's own browser adds.
`python -m bench.browser` runs all the comparisons, and `python -m bench.browser agent-browser` runs that one.
"""

import argparse
import base64
import json
import os
import platform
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
from typing import Any

from bench.measure import output_of
from connectonion import address, connect
from connectonion.browser.installed import find_program
from connectonion.state import running
from connectonion.useful_tools.browser_tools import BrowserAutomation

PEER_VERSIONS = {"@playwright/cli": "0.1.22", "agent-browser": "0.41.2"}
PEERS = Path(__file__).parent.parent / ".peers"
CO = str(Path(sys.executable).with_name("co"))
VERBS = ("go_to", "click", "get_text", "take_screenshot")
MORE_VERBS = ("go_to", "click", "fill", "get_text", "snapshot", "take_screenshot")
ARGUMENTS = {"click": ["css=#add"], "fill": ["css=#note", "filled"]}
VIEWPORT = (1920, 1200)
COLD_ROUNDS, PROCESS_ROUNDS, WARM_ROUNDS = 3, 5, 15
CLOSE_ROUNDS = 120  # against agent-browser, where some medians are under a millisecond apart
ROWS = "".join(f"<tr><td>Order {n}<td><a href=/order/{n}>Details {n}</a>" for n in range(50))
PAGE = """<!doctype html><h1>Page PATH</h1><button id=add onclick='n.textContent++'>Add</button><p>Clicks: <b id=n>0</b>
    <input id=note>"""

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


def install_peer(name: str) -> Path:
    folder = PEERS / name.lstrip("@").replace("/", "-")
    package = folder / "node_modules" / name
    manifest = package / "package.json"
    if not manifest.exists() or json.loads(manifest.read_text())["version"] != PEER_VERSIONS[name]:
        folder.mkdir(parents=True, exist_ok=True)
        wanted = f"{name}@{PEER_VERSIONS[name]}"
        output_of(["npm", "install", "--no-audit", "--ignore-scripts", "--prefix", str(folder), wanted])
    return package


def our_words(verb: str, url: str) -> list[str]:
    return ["browser", "--headless", verb, *{"go_to": [url], **ARGUMENTS}.get(verb, [])]


def ours(verb: str, url: str) -> str | bytes:
    if verb != "take_screenshot":
        return output_of([CO, *our_words(verb, url)])
    output_of([CO, *our_words(verb, url), "ours.png"])
    return take(Path("ours.png"))


def playwright_driver(package: Path) -> Driver:
    """With a profile on disk, like ours."""
    program = package.parent.parent / ".bin" / "playwright-cli"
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


def agent_browser_driver(package: Path) -> Driver:
    """Its native program, which is faster than its Node wrapper, with a profile on disk."""
    processor = "x64" if platform.machine() == "x86_64" else "arm64"
    program = package / "bin" / f"agent-browser-{sys.platform}-{processor}"
    program.chmod(0o755)
    os.environ["AGENT_BROWSER_EXECUTABLE_PATH"] = find_program()
    os.environ["AGENT_BROWSER_PROFILE"] = os.path.abspath("agent-profile")
    os.environ["AGENT_BROWSER_ARGS"] = "--disable-background-networking"

    def drive(verb: str, url: str) -> str | bytes:
        words = {
            "start": ["set", "viewport", *map(str, VIEWPORT)],
            "go_to": ["open", url],
            "click": ["click", "#add"],
            "fill": ["fill", "#note", "filled"],
            "get_text": ["get", "text", "body"],
            "take_screenshot": ["screenshot", os.path.abspath("peer.png")],
        }
        output = output_of([program, *words.get(verb, [verb])])
        return take(Path("peer.png")) if verb == "take_screenshot" else output

    return drive


def by_co_call(where: str) -> Driver:
    def drive(verb: str, url: str) -> str | bytes:
        output = output_of([CO, "call", where, "co", *our_words(verb, url)])
        return take(Path("screenshot.png")) if verb == "take_screenshot" else output

    return drive


def by_warm_call(remote: Any) -> Driver:
    return lambda verb, url: decoded(verb, remote.call("bash", command=shlex.join(["co", *our_words(verb, url)])).text)


def take(path: Path) -> bytes:
    try:
        return path.read_bytes()
    finally:
        path.unlink()


def decoded(verb: str, output: str) -> str | bytes:
    return base64.b64decode(output.partition(",")[2]) if verb == "take_screenshot" else output


@contextmanager
def our_host() -> Iterator[str]:
    where = address.load_or_create(".co")["address"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([CO, "host", "--port", "0", "--bind", "127.0.0.1"], **quiet) as host:
        try:
            while not running.find(where):
                assert host.poll() is None, "the host did not start"
                time.sleep(0.05)
            yield where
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
    elif verb == "snapshot":  # which also shows that the fill happened
        assert "Details 49" in output and "filled" in output, output
    elif verb not in ARGUMENTS:
        assert url in output, output


def measure(drivers: Mapping[str, Driver], verbs: tuple[str, ...], site: str, rounds: int) -> Timings:
    """The contenders go first in alternate rounds. The first round warms up, and is not counted."""
    timings: Timings = {(name, verb): [] for name in drivers for verb in verbs}
    for number in range(rounds + 1):
        url = f"{site}/{number}"
        for verb in verbs:
            for name in reversed(list(drivers)) if number % 2 else drivers:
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
        cells = [f"{statistics.median(ms):.1f} ({min(ms):.0f} to {max(ms):.0f})" for ms in pair]
        print(f"| `{verb}`, n={len(pair[0])} | {' | '.join(cells)} | {compare(*map(statistics.median, pair))} |")


def times_faster(our: float, their: float) -> str:
    return f"{their / our:.2f}"


def compare_playwright(site: str) -> None:
    peer = playwright_driver(install_peer("@playwright/cli"))
    processes: dict[str, Driver] = {
        "co browser": lambda verb, url: ours("go_to" if verb == "start" else verb, url),
        "@playwright/cli": peer,
    }
    try:
        timings = measure(processes, ("start",), site, COLD_ROUNDS) | measure(processes, VERBS, site, PROCESS_ROUNDS)
    finally:
        peer("close", site)
    report(timings, *processes, "times faster", times_faster)


def compare_agent_browser(site: str) -> None:
    peer = agent_browser_driver(install_peer("agent-browser"))
    with our_host() as where:
        rivals = {"co call ADDRESS co browser": by_co_call(where), "agent-browser": peer}
        try:
            peer("start", site)
            timings = measure(rivals, MORE_VERBS, site, CLOSE_ROUNDS)
        finally:
            peer("close", site)
    report(timings, *rivals, "times faster", times_faster)


def compare_in_process(site: str) -> None:
    with our_host() as where, connect(where) as remote, in_process() as direct:
        warm = {"warm call()": by_warm_call(remote), "in process": direct}
        report(measure(warm, VERBS, site, WARM_ROUNDS), *warm, "added", lambda far, near: f"{far - near:+.1f}")


def compare_guest(site: str) -> None:
    keys = address.generate()
    with open(".co/host.yaml", "a") as settings:
        settings.write(f"\nbrowser: {{local: ['{site}']}}\n")
    output_of([CO, "trust", "add", keys["address"]])
    with our_host() as where, connect(where, keys=keys) as guest, connect(where) as owner:
        warm = {"a guest's call()": by_warm_call(guest), "the owner's": by_warm_call(owner)}
        report(measure(warm, MORE_VERBS, site, WARM_ROUNDS), *warm, "times faster", times_faster)


COMPARISONS = {
    "playwright": compare_playwright,
    "agent-browser": compare_agent_browser,
    "in-process": compare_in_process,
    "guest": compare_guest,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=COMPARISONS)
    only = parser.parse_args().only
    for name in PEER_VERSIONS:
        install_peer(name)  # now, while npm can find its settings in the real HOME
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
        os.environ["NO_UPDATE_NOTIFIER"] = "1"  # an update check would add a request to the network
        chromium = output_of([find_program(), "--version"]).strip()
        versions = "; ".join(map(" ".join, PEER_VERSIONS.items()))
        print(f"{chromium}; {versions}; load {os.getloadavg()[0]:.1f}")
        try:
            output_of([CO, "init"])
            for name in [only] if only else COMPARISONS:
                COMPARISONS[name](site)
        finally:
            output_of([CO, "browser", "close"])


if __name__ == "__main__":
    main()
