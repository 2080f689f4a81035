"""`kill -9` at random moments: every stored file opens whole, and nothing that was acknowledged is lost."""

import asyncio
import itertools
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from browser.browsing import Browser, Site
from connectonion import address
from connectonion.gate.grants import read_grants
from connectonion.trust import manage
from connectonion.trust.store import TrustStore
from stress.rig import YAML, assert_at_most_once, counted_call, figure, scaled, script
from support.hosts import co, descendants, is_alive, wait_for
from support.models import ModelServer, plan, run
from support.relays import RelayProcess, new_keys

MAX_STEPS = 100_000
EDITOR = """
import itertools, os, sys
from connectonion.cli.main import main
for number in range(10_000):
    pattern, caller = f"Bash(tool{os.getpid()}-{number})", "0x" + os.urandom(32).hex()
    assert not main(["allow", pattern]) and not main(["trust", "add", caller])
    print("done", pattern, caller, flush=True)
"""


@contextmanager
def repeating(*steps):
    """Each step runs again and again on a thread of its own, with a number that no other run gets."""
    stop, numbers = threading.Event(), itertools.count()

    def repeat(step):
        while not stop.wait(0.005) and (number := next(numbers)) < MAX_STEPS:
            step(number)

    with ThreadPoolExecutor(len(steps)) as pool:
        workers = [pool.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            stop.set()
    for worker in workers:
        worker.result()


def counting(remote, results, prefix):
    def step(number):
        label = f"{prefix}-{number}"
        results[label] = asyncio.run(counted_call(remote, label, 20))

    return step


def assert_state_opens(host):
    assert address.load(host.project / ".co")["address"] == host.address
    for words in (["check", "pwd"], ["trust", "list"], ["grants", "list"]):
        done = host.co(*words)
        assert done.returncode == 0, done.err


def test_killing_the_host(start_host):
    rng, kills = random.Random(1), scaled(10)
    results, joined, granted = {}, [], []
    with ModelServer() as model:
        host = start_host(yaml=YAML + "model: scripted\n", script=script(), env=model.environment)
        project = str(host.project)

        def join(_):
            keys, code = new_keys(), manage.invite(project, name=None, seconds=600)
            with host.connect(keys=keys) as remote, suppress(ConnectionError, TimeoutError):
                remote.input("hello", 2, on_onboard=lambda *_: {"invite_code": code})
                joined.append(keys["address"])

        def grant(_):
            line = f"touch {os.urandom(4).hex()}"
            with host.connect() as remote, suppress(ConnectionError, TimeoutError):
                remote.input(plan(run(line)), 2, on_approval=lambda _: {"approved": True, "scope": "always"})
                granted.append(line)

        for kill in range(kills):
            assert host.connect().input("load the model's SDK").text
            with repeating(join, grant, *(counting(host.connect(), results, kill) for _ in range(3))):
                wait_for(lambda: joined and granted, "a join and a grant")
                time.sleep(rng.uniform(0.2, 1))
                family = descendants(host.process.pid)
                host.process.kill()
                host.process.wait()
            wait_for(lambda family=family: not any(map(is_alive, family)), "its children to end")
            assert "Traceback" not in host.log, host.log
            assert_state_opens(host)
            host.start()

    assert joined and set(joined) <= set(TrustStore.read(project).callers)
    assert granted and set(granted) <= {grant.args["command"] for grant in read_grants(project)}
    with closing(sqlite3.connect(host.project / ".co/conversations.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        chats = [
            (caller, json.loads(state)) for caller, state in database.execute("SELECT caller, state FROM conversations")
        ]
    assert set(joined) <= {caller for caller, state in chats if state["messages"]}
    logged = {row["args"].get("label") or row["args"].get("command", "").split()[-1].strip("'") for row in host.audit()}
    assert set((host.project / "marks").read_text().split()) <= logged
    figure(f"{kills} kills; {assert_at_most_once(host, results)}; {len(joined)} joins and {len(granted)} grants kept")


def test_killing_those_who_edit_its_files(start_host):
    host, rng, kills, done = start_host(yaml=YAML, script=script()), random.Random(2), scaled(24), []
    remote = host.connect()

    def call(number):
        assert remote.call("same", value=str(number)).text == str(number)

    def edit_until_killed(seconds):
        options = {"cwd": host.project, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen([sys.executable, "-c", EDITOR], **options) as editor:
            lines = [editor.stdout.readline()]
            time.sleep(seconds)
            editor.kill()
            done.extend(line.split()[1:] for line in [*lines, *editor.stdout] if line.startswith("done"))
        assert editor.returncode == -signal.SIGKILL

    with repeating(call), ThreadPoolExecutor(2) as pool:
        list(pool.map(edit_until_killed, [rng.uniform(0.05, 0.4) for _ in range(kills)]))
    assert_state_opens(host)
    text, callers = (host.project / ".co/host.yaml").read_text(), TrustStore.read(str(host.project)).callers
    assert done and all(pattern in text and caller in callers for pattern, caller in done)
    figure(f"{kills} kills; {2 * len(done)} finished edits kept")


def test_killing_the_relay(start_host, tmp_path):
    rng, kills, results = random.Random(3), scaled(8), {}
    with RelayProcess() as relay:
        host = start_host(yaml=YAML, script=script(relay_url=relay.url, relay_only=True), home=tmp_path / "elsewhere")
        remotes = [host.connect(relay_url=relay.url) for _ in range(4)]
        relay.wait_until_listed(host.address)
        idle = host.descriptors()
        for kill in range(kills):
            assert all(remote.call("same", value="back").ok for remote in remotes)
            with repeating(*(counting(remote, results, kill) for remote in remotes)):
                time.sleep(rng.uniform(0.05, 0.6))
                relay.kill()
            assert "Traceback" not in relay.log, relay.log
            relay.start()
            relay.wait_until_listed(host.address, seconds=90)
        wait_for(lambda: host.descriptors() <= idle and not host.commands(), "the host to be idle again")
    assert_state_opens(host)
    figure(f"{kills} kills; {assert_at_most_once(host, results)}")


def test_killing_the_browser_daemon(start_host):
    host, rng, kills = start_host(), random.Random(4), scaled(5)
    remote = host.connect()
    with Site() as site, Browser(host.home, "--headless") as browser:
        browser("go_to", site.page("<script>document.cookie = 'user=ada; max-age=3600; path=/'</script>"))
        browser("close")

        def browse(_):
            result = remote.call("bash", command="co browser take_screenshot", timeout=30)
            assert result.images if result.ok else result.error_kind == "failed", result

        for kill in range(kills + 1):
            assert browser("batch", f"go_to {site.url}/me", "get_text").endswith("Cookies: user=ada")
            if kill == kills:
                break
            daemon = browser.json("status")["pid"]
            family = [daemon, *descendants(daemon)]
            with repeating(browse):
                time.sleep(rng.uniform(0.05, 0.8))
                os.kill(daemon, signal.SIGKILL)
            wait_for(lambda family=family: not any(map(is_alive, family)), "Chromium to end")
    assert_state_opens(host)
    assert co("status", home=host.home).returncode == 0 and host.audit()
    figure(f"{kills} kills; the profile's cookie outlived each")
