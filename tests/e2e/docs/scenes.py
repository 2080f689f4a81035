"""What a page takes for granted, beyond a host named `box`."""

import json
import subprocess

from browser.browsing import Browser, Site
from connectonion import address
from support.hosts import CO, wait_for
from support.models import ModelServer
from support.relays import NatsProcess

SLOW_TOOL = """
import time
from connectonion import Agent, host

def extract_data(page: int):
    time.sleep(600)

host(Agent("box", tools=[extract_data]), port=PORT, bind="127.0.0.1")
"""


def plain(reader):
    reader.start_box()


def with_alice(reader, **options):
    box, alice = reader.start_box(**options), address.load_or_create(reader.folder / "alice" / ".co")
    box.co("trust", "add", alice["address"], "--name", "alice")
    return box, alice


def _in_background(reader, *words, **env):
    process = reader.enter_context(subprocess.Popen([CO, *words], env=reader.env | env))
    reader.callback(process.terminate)


def approvals(reader):
    box, _ = with_alice(reader)
    alice = str(reader.folder / "alice")
    _in_background(reader, "call", "--ask", "--url", box.url, box.address, "git fetch", HOME=alice)
    [request] = wait_for(lambda: json.loads(box.co("approvals", "--json").out))
    reader.stand_ins["3f9a01bc"] = request["id"]


def audit(reader):
    box, alice = with_alice(reader, script=SLOW_TOOL)
    for command in ("git status", "git push"):
        box.connect(keys=alice).call("bash", command=command)
    _in_background(reader, "call", "--tool", "extract_data", "box", "page=2")
    wait_for(lambda: len(box.audit()) == 3)


def browser(reader):
    site = reader.enter_context(Site())
    page = site.page(f"<a href={site.url}/login>Learn more</a>")
    reader.stand_ins |= {"example.com": page, "shop.example": page}
    box = reader.start_box()
    (box.project / "state.json").write_text('{"cookies": [], "origins": []}')
    reader.enter_context(Browser(box.home))


def files(reader):
    reader.stand_ins["/srv/box"] = str(reader.start_box().project)


def fleet(reader):
    reader.start_box()
    reader.start_host("web2", "0x91be...", "ws://10.0.0.6:8000")
    behind = reader.start_host("web3", "0x07aa...", "ws://10.0.0.7:8000")
    (behind.project / "VERSION").write_text("1.3\n")


def with_a_model(reader):
    reader.env |= reader.enter_context(ModelServer()).environment
    reader.start_box()


def with_the_host_down(reader):
    reader.start_box().stop()


def relay(reader):
    nats = reader.enter_context(NatsProcess())
    reader.stand_ins |= {"nats://10.0.0.2:4222": nats.url, "relay.example.com": "127.0.0.1:443"}
    reader.start_box()


SCENES = {
    "approvals": approvals,
    "audit": audit,
    "browser": browser,
    "files": files,
    "fleet": fleet,
    "input": with_a_model,
    "operations": with_the_host_down,
    "relay": relay,
    "whitelist": with_alice,
}
