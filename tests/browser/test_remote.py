"""Through a real host."""

import base64

from browser.browsing import first_pixel, png_size
from connectonion import address
from connectonion.core.result import BLOCKED_PREFIX
from support.hosts import is_alive, wait_for

SITES = "browser: {sites: [127.0.0.1]}\n"


def test_a_host_starts_a_daemon_that_outlives_it(fresh, start_host, site, tmp_path):
    host = start_host()
    call = host.connect().call
    assert call("bash", command="co browser get_text").exit_code == 3
    assert call("bash", command=f"co browser go_to {site.url}/login").text == f"Navigated to {site.url}/login\n"
    chain = "co browser fill Email ada && echo hunter2 | co browser fill Password --stdin && co browser click 'Sign in'"
    assert call("bash", command=f"{chain} && co browser get_text | tr a-z A-Z").text.endswith("COOKIES: USER=ADA\n")
    red = site.page("<body style='background:#f00'>")
    [image] = call("bash", command=f"co browser go_to {red} && co browser take_screenshot").images
    assert first_pixel(base64.b64decode(image.partition(",")[2])) == (255, 0, 0)
    host.call("co", "browser", "take_screenshot", options=["--out", tmp_path / "shot.png"])
    assert png_size((tmp_path / "shot.png").read_bytes()) == (1920, 1200)
    pid = fresh.json("status")["pid"]
    host.stop()
    assert is_alive(pid) and fresh.row("main")["url"] == red
    host.start()  # on the same port, which the daemon would hold had it inherited the socket
    assert host.call("co", "browser", "close").out == "Browser closed.\n"
    wait_for(lambda: not is_alive(pid))


def test_a_caller_is_its_address(host, remote, daemon, tab_name):
    remote("get_current_url", "--who", "somebody")
    assert daemon.row(tab_name)["who"] == host.keys["address"]
    assert daemon.on(tab_name)("get_current_url") == "about:blank"  # the owner's claim stops no local caller
    keys = address.generate()
    host.write_yaml(f"browser: {{shared: ['{keys['address']}']}}\n")
    sharer = host.connect(keys=keys)
    for words in (f"-t {tab_name} get_text --who {host.keys['address']}", f"tab close {tab_name}", "close"):
        assert sharer.call("bash", command=f"co browser {words}").exit_code == 4


def test_a_timeout_reaches_the_page(remote, daemon, tab_name, site):
    remote("go_to", site.page("still here"))
    assert remote("go_to", f"{site.url}/me?delay=100", code=None, timeout=1).error_kind == "timeout"
    daemon.wait_until_busy(tab_name, 0)
    assert remote("get_text").text == "still here\n"


def test_locked_verbs_need_an_entry_that_spells_them(host, remote, site, tab_name):
    remote("go_to", site.page("<a href=/file>Report</a><button onclick='this.remove()'>Go</button>"))
    assert "co allow" in remote("eval", "1", code=126).error
    piped = f"echo -e 'click Go\\ncookies' | co browser -t {tab_name} batch"
    refused = host.connect().call("bash", command=piped)
    assert (refused.error_kind, refused.error.count(BLOCKED_PREFIX)) == ("blocked", 1)
    assert host.call(piped).returncode == 126
    assert host.connect().call("bash", command=f"{piped} || ls nothing").error_kind == "failed"
    assert "Go" in remote("get_text").text
    assert b"writes no file" in remote("take_screenshot", "shot.png").stderr
    assert not list(host.project.glob("*.png")) and not (host.project / ".tmp").exists()
    notes = remote("batch", "click Report", "wait_for_idle").stderr
    assert b"cancelled" in notes and not (host.home / ".co" / "downloads").exists()
    host.write_yaml('permissions:\n  "Bash(co browser eval *)": true\n  "Bash(co browser do *)": true\n')
    assert remote("eval", "1 + 1").text == "2\n"
    remote("do", "something", code=5)


def test_a_local_page_on_another_scheme_is_out_of_reach(remote, tab, site, tmp_path):
    (tmp_path / "a.html").write_text("private<script>console.log('private')</script>")
    web = site.page("<button onclick='history.back()'>Back</button>")
    for url in (f"file://{tmp_path}/a.html", "data:text/html,private"):
        remote("go_to", url, code=126)
        tab("go_to", url)
        for words in (["get_text"], ["take_screenshot"], ["keyboard_type", "x"], ["reload"], ["get_current_url"]):
            remote(*words, code=126)
        assert url not in remote("batch", "tab ls", "list_pages").text
        tab("go_to", web)
        remote("go_back", code=126)
        assert "private" not in remote("console").text
        went_back = remote("batch", "click Back", "wait 0.5", "get_text", code=126)
        assert "private" not in went_back.text
        assert url not in tab("get_current_url")
    remote("go_to", f"{site.url}/redirect?to=file://{tmp_path}/a.html", code=126)


def test_a_script_cannot_lead_a_page_or_a_popup_to_another_scheme(remote, site):
    blob = "window.URL.createObjectURL(new Blob(['made up'], {type: 'text/html'}))"
    page = site.page(
        f'<button onclick="window.open({blob})">Open</button><button onclick="location = {blob}">Go</button>'
    )
    for button in ("Open", "Go"):
        done = remote("batch", f"go_to {page}", f"click {button}", "wait_for_text 'made up'", code=126)
        assert "blob:" in done.error


def test_sites_bind_every_kind_of_request(host, remote, tab, site):
    host.write_yaml(SITES)
    far, socket_far, socket_near = site.other, site.other.replace("http", "ws"), site.url.replace("http", "ws")
    worker = site.page(
        f"new WebSocket('{socket_far}/worker'); fetch('{far}/worker'); fetch('/worker-ran')", "text/javascript"
    )
    busy = f"""<img src={far}/img><iframe src={far}/frame></iframe><img src='/redirect?to={far}/hop'>
        <script type=speculationrules>{{"prefetch": [{{"urls": ["{far}/prefetch"]}}]}}</script>
        <script>fetch('{far}/fetch'); navigator.sendBeacon('{far}/beacon'); new Worker('{worker}');
        new WebSocket('{socket_far}/socket'); new WebSocket('{socket_near}/socket-near')</script>"""
    popup = site.page(f"<script>new WebSocket('{socket_far}/popup-socket'); fetch('/popup-ran')</script>")
    page = site.page(f"""{busy}<a href={far}/link>Link</a><a target=_blank href={far}/popup>Far</a>
        <a target=_blank href={popup}>Near</a>""")
    remote("go_to", far, code=126)
    remote("go_to", f"{site.url}/redirect?to={far}/redirected", code=126)
    remote("go_to", page)
    remote("click", "Link", code=126)
    remote("click", "Far", code=126)
    remote("click", "Near")
    wait_for(lambda: all(map(site.saw, ("/worker-ran", "/popup-ran", "/socket-near"))), "the allowed requests")
    assert remote("batch", "wait_for_idle", "get_current_url").text.endswith(f"{page}\n")
    assert [hit for hit in site.hits if hit.startswith("localhost")] == []
    assert remote("list_pages").text.count("\n") == 2
    assert "Cookies" in tab("batch", f"go_to {far}/me", "get_text")
    remote("get_text", code=126)


def test_sites_bind_a_page_that_was_already_open_and_no_other_tab(host, remote, tab, daemon, site):
    host.write_yaml(SITES)
    near, far = (url.replace("http", "ws") for url in (site.url, site.other))
    sends = f"fetch('{site.other}/fetch'); new WebSocket('{far}/socket'); new WebSocket('{near}/near')"
    tab("go_to", site.page(f'<button onclick="{sends}">Send</button>'))
    remote("batch", "click Send", "wait_for_idle")
    wait_for(lambda: site.saw("/near"))
    assert [hit for hit in site.hits if hit.startswith("localhost")] == []
    assert "Cookies" in daemon("batch", f"go_to {site.other}/me", "get_text")


def test_a_login_works_under_sites(host, remote, site):
    host.write_yaml(SITES)
    steps = [f"go_to {site.url}/login", "fill Email bob", "fill Password hunter2", "click 'Sign in'", "get_text"]
    assert "user=bob" in remote("batch", *steps).text
