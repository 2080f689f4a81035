"""Each guest has a browser of its own. One host and one daemon serve these tests, since a Chromium is slow to start."""

import base64
import fcntl
import json
import os
import shlex
import shutil
import socket
import time
from pathlib import Path

import pytest

from browser.browsing import Browser, Site, first_pixel
from connectonion import address
from connectonion.browser import guest_data
from connectonion.browser.daemon import MAX_GUESTS
from connectonion.browser_grammar.callers import guest_profile
from connectonion.trust import manage
from support.hosts import Host, is_alive, wait_for
from support.models import ModelServer, plan, results, run

pytestmark = pytest.mark.xdist_group("guests")

STORED = Path(__file__).parents[1] / "promises" / "stored" / "0.3" / "guest_browser"
SCRIPT = """
from connectonion import Agent, after_user_input, host
from connectonion.useful_plugins import bind_browser_session
from connectonion.useful_tools.browser_tools import BrowserAutomation

browser = BrowserAutomation(headless=True)

def peek(agent):
    print("a hook sees", browser.get_current_url(), flush=True)

agent = Agent("box", tools=[browser], model="scripted", plugins=[bind_browser_session, [after_user_input(peek)]])
host(agent, port=PORT, bind="127.0.0.1", trust="open")
"""
ENTRIES = "permissions: [go_to, get_text, download, close, 'Bash(co browser do *)', 'Bash(co browser eval *)']\n"


class Guest:
    """`guest(*words, code=0)` calls `co browser` with a key of its own."""

    def __init__(self, host, name=None, *options):
        keys = address.generate()
        self.address, self.remote = keys["address"], host.connect(keys=keys)
        if name:
            assert host.co("trust", "add", self.address, "--name", name, *options).returncode == 0

    def __call__(self, *words, code=0):
        result = self.remote.call("bash", command=shlex.join(["co", "browser", *words]))
        assert (126 if result.error_kind == "blocked" else result.exit_code) == code, result
        return result.error if code == 126 else result.text.removesuffix("\n")


def sign_in(browser, site, user):
    steps = [f"fill Email {user}", "fill Password hunter2", "click 'Sign in'", "get_text"]
    assert browser("batch", f"go_to {site.url}/login", *steps).endswith(f"Cookies: user={user}")


def cookies_of(browser, site, *options):
    return browser(*options, "batch", f"go_to {site.url}/me", "get_text").rpartition("Cookies: ")[2]


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="module")
def owner(tmp_path_factory, site):
    with Browser(tmp_path_factory.mktemp("owner")) as browser:
        sign_in(browser, site, "owner")
        yield browser


@pytest.fixture(scope="module")
def running_host(owner, tmp_path_factory):
    with (
        ModelServer() as model,
        Host(tmp_path_factory.mktemp("project"), owner.home, script=SCRIPT, yaml="", env=model.environment) as host,
    ):
        yield host


@pytest.fixture
def host(running_host, site):
    """`host.configure(**keys)` sets `browser:`. To begin with, guests may reach the site and no other local one."""

    def configure(**keys):
        running_host.write_yaml(f"{ENTRIES}browser: {json.dumps(keys)}\n")

    running_host.configure = configure
    configure(local=[site.url])
    return running_host


@pytest.fixture(scope="module")
def alice(running_host):
    """Her browser begins with a login that a release stored."""
    guest = Guest(running_host, "alice")
    shutil.copytree(STORED, running_host.project / ".co" / "browsers" / guest.address)
    return guest


def test_a_guest_has_its_own_tabs_and_cookies(host, owner, alice, site):
    owner("tab", "open", "payroll", "--for", "salaries")
    assert (alice("get_text"), alice("get_current_url")) == ("", "about:blank")
    assert cookies_of(alice, site) == "user=ada"
    sign_in(alice, site, "alice")
    alice("go_to", site.page("<body onclick='style.background=`red`'><button>Paint</button>"))
    alice("click", "Paint")
    assert first_pixel(base64.b64decode(alice("take_screenshot").partition(",")[2])) == (255, 0, 0)
    assert "payroll" not in alice("tab", "ls") + alice("status")
    alice("-t", "payroll", "get_text", code=3)
    assert owner("get_text") == "Cookies: user=owner"
    assert owner.row("main")["who"] is None


def test_a_guest_cannot_paste_what_the_owner_copied(host, owner, alice, site):
    field = site.page("<input aria-label=Note>")
    copy, paste = (
        ["keyboard_press Control+a", "keyboard_press Control+x"],
        ["keyboard_press Control+v", "get_text Note"],
    )
    assert owner("batch", f"go_to {field}", "fill Note canary", *copy, *paste).endswith("canary")
    assert "canary" not in alice("batch", f"go_to {field}", "click Note", *paste)


def test_every_route_leads_to_the_guests_browser(host, alice, site):
    sign_in(alice, site, "alice")
    me, call = f"{site.url}/me", alice.remote.call
    assert call("go_to", url=me).ok and call("get_text").text == "Cookies: user=alice"
    steps = [("go_to", {"url": me}), ("get_text", {}), run("co browser get_text")]
    assert [text.strip() for text in results(alice.remote.input(plan(*steps)))[1:]] == ["Cookies: user=alice"] * 2
    assert "a hook sees about:blank" in host.log  # the owner's profile is the daemon's, so any other would have failed
    task = plan(("browser", {"command": "get_text"}))
    assert results(alice("do", task))[0] == "Cookies: user=alice\n"
    with Site() as private:
        refusals = [
            call("go_to", url=private.url).error,
            results(alice.remote.input(plan(("go_to", {"url": private.url}))))[0],
            results(alice("do", plan(("browser", {"command": f"go_to {private.url}"}))))[0],
        ]
    assert all("loopback or private" in refusal for refusal in refusals) and not private.hits


def test_a_guest_reaches_no_private_address_that_is_not_listed(host, alice, site):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        port = tcp.getsockname()[1]
        udp.bind(("127.0.0.1", port))
        hosts = [f"{name}:{port}" for name in ("127.0.0.1", "localhost", "a.localhost.", "0x7f.1", "[::ffff:7f00:1]")]
        for one in hosts:
            assert "browser: {local:" in alice("go_to", f"http://{one}", code=126)
        alice("go_to", f"{site.url}/redirect?to=http://{hosts[1]}", code=126)
        tries = f"""Promise.allSettled({json.dumps(hosts[::4])}.flatMap(host => [
            fetch(`http://${{host}}`, {{mode: 'no-cors'}}),
            new Promise(end => new WebSocket(`ws://${{host}}`).onclose = end),
            new WebTransport(`https://${{host}}`).ready]))"""
        worker = site.page(f"{tries}.then(() => postMessage(0))", "text/javascript")
        page = site.page(f"""<img src=http://{hosts[0]}><iframe src=http://{hosts[1]}></iframe>
            <link rel=preconnect href=http://{hosts[0]}><a target=_blank href=http://{hosts[0]}>Popup</a><script>
            const call = new RTCPeerConnection({{iceServers: [{{username: 'a', credential: 'b',
                urls: ['stun:{hosts[0]}', 'turn:{hosts[0]}?transport=tcp']}}]}});
            call.createDataChannel('a'); call.setLocalDescription();
            Promise.all([{tries}, new Promise(end => new Worker('{worker}').onmessage = end),
                new Promise(end => call.onicecandidate = event => event.candidate || end())])
                .then(() => document.body.append('Tried all'));
            new WebSocket('{site.url.replace("http", "ws")}/listed-socket')</script>""")
        for tab in ("main", alice("tab", "open", "--isolated")):
            alice("-t", tab, "batch", f"go_to {page}", "wait_for_text 'Tried all'")
            alice("-t", tab, "click", "Popup", code=126)
        assert site.saw("/listed-socket")
        for listener, receive in ((tcp, tcp.accept), (udp, lambda: udp.recv(9))):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


def test_the_owner_chooses_what_is_reached_and_who_shares(host, owner, alice, site):
    sign_in(alice, site, "alice")
    for keys in ({"sites": ["127.0.0.1"]}, {"local": True}, {"sites": ["shop.example"], "local": [site.url]}):
        host.configure(**keys)
        assert cookies_of(alice, site) == "user=alice"
    host.configure()
    alice("get_text", code=126)
    for shared in ("alice", alice.address, "trusted"):
        host.configure(shared=[shared])
        assert cookies_of(alice, site, "-t", alice("tab", "open", "visit")) == "user=owner"
    alice("tab", "close", "visit")
    Guest(host)("go_to", site.url, code=126)  # a stranger is not one of `trusted`
    host.configure()
    admin = Guest(host, "laptop", "--admin")
    assert cookies_of(admin, site, "-t", admin("tab", "open")) == "user=owner"


def test_strangers_displace_only_each_other(host, alice, site):
    sign_in(alice, site, "alice")
    first, *others = [Guest(host) for _ in range(MAX_GUESTS)]
    for stranger in (first, *others):
        stranger("tab", "open", "mine")
    first("get_text", code=3)
    assert "mine" in others[0]("tab", "ls") and alice("get_text") == "Cookies: user=alice"
    for stranger in others:
        stranger("close")


def test_logins_outlast_the_daemon_follow_a_new_key_and_can_be_deleted(host, owner, alice, site):
    sign_in(alice, site, "alice")
    alice("eval", "localStorage.theme = 'dark'")
    owner("close")
    successor = Guest(host)
    assert host.co("trust", "replace", "alice", successor.address).returncode == 0
    assert cookies_of(successor, site) == "user=alice" and successor("eval", "localStorage.theme") == '"dark"'
    assert not owner.json("status")["running"]
    status = json.loads(successor("status", "--json"))
    assert host.co("trust", "remove", "alice").returncode == 0 and not is_alive(status["chromium_pid"])
    assert not guest_data.delete(str(host.project), alice.address)
    assert not (host.project / guest_profile("", successor.address)).exists()
    wait_for(lambda: not (owner.home / ".co/browser/daemon.sock").exists(), "the daemon to end with its last browser")


def test_the_profiles_of_former_guests_and_of_strangers_do_not_pile_up(tmp_path):
    host = Host(tmp_path / "project", tmp_path / "home", "--trust", "open")
    project = str(host.project)
    current, expired, just_expired, in_use, *strangers = (f"0x{number:064x}" for number in range(74))
    days = {current: 30, expired: 8, just_expired: 0, in_use: 30} | {
        each: 1 + n / 99 for n, each in enumerate(strangers)
    }
    for each, age in days.items():
        os.makedirs(folder := guest_profile(project, each))
        open(f"{folder}/co.lock", "w").close()
        os.utime(f"{folder}/co.lock", (0, time.time() - age * 86400))
    manage.add(project, current)
    for each in (expired, just_expired):
        manage.add(project, each, expires=time.time())
    with open(f"{guest_profile(project, in_use)}/co.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with host:
            kept = {current, just_expired, in_use, *strangers[:63]}
            wait_for(lambda: {*guest_data.addresses(project)} == kept, "the others to be deleted")


def test_sharing_follows_a_new_key(host):
    old, new = Guest(host, "bob").address, address.generate()["address"]
    host.configure(shared=[old, "coder"])
    assert host.co("trust", "replace", "bob", new).returncode == 0
    written = (host.project / ".co" / "host.yaml").read_text()
    assert old not in written and '["bob", "coder"]' in written
