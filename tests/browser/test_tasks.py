"""What real applications ask of the verbs, through a host with the shipped whitelist."""

import base64
import hashlib
import json
import re
import shlex

import pytest

from browser.browsing import SAYS
from connectonion import address
from support.hosts import wait_for

EVERY_BYTE = bytes(range(256)) * 1000 + b"\r\n"


def controls(remote):
    return [re.sub(r" \[ref=\w+\]", "", line[2:]) for line in remote("snapshot", "-i").text.splitlines()]


def test_part_of_a_name_never_clicks_the_wrong_thing(remote, run, load, site):
    remote("go_to", site.case("partial"))
    for words in ("OK", "Subscribe", "Delete", "ook now"):
        assert b"nearest names" in remote("click", words, "--timeout=0", code=1).stderr
    remote("click_element_by_selector", "button", "--text=OK", "--timeout=0", code=1)
    assert run("click 'Discard draft'", "click Delete", "get_text #o") == "log: draft deleted"
    assert run("click Book --timeout=0", "get_text #o").endswith("BOOKED")

    load("""<body onclick=say(event.target.textContent)><button>Don’t save</button><button>Un-follow</button>
        <button><b>Remove</b> all</button><select><option>x</select><button>提交订单</button>
        <button>Send to all</button>
        <button hidden id=s>Send</button><button onclick="setTimeout(() => s.hidden = false, 300)">Next</button>""")
    for words in ("Save", "follow", "Remove", "Select"):
        remote("click", words, "--timeout=0", code=1)
    assert run("click Next", "click Send", "click 提交 --timeout=0", "get_text #said") == "Next;Send;提交订单;"


def test_a_click_that_would_land_on_something_else_is_held_back(remote, run, load):
    load("""<button onclick="say('meant')" onmouseover="veil.hidden = false">Go</button>
        <div id=veil hidden style='position:fixed;inset:0' onmousedown="say('wrong')" onclick="say('wrong')"></div>""")
    assert b"veil" in remote("click", "Go", "--timeout=1", code=1).stderr
    assert remote("get_text").text.split() == ["Go"]


def test_text_that_would_go_to_another_field_is_held_back(remote, run, load):
    load("""<input aria-label=Name id=a><input aria-label=Other id=b>
        <script>a.addEventListener('focus', () => setTimeout(() => b.focus()), {once: true})</script>""")
    assert run("fill Name ada", "get_text Name") == "ada"
    assert remote("get_text", "Other").text == ""


def test_a_click_waits_for_the_navigation_that_it_starts(remote, load, site):
    slow = "/me?delay=0.2"
    form, go = "<form id=f action=/me><input type=hidden name=delay value=0.2>", f"location = `{slow}`"
    for html in (
        f"<a href='{slow}'>Go</a>",
        f"{form}<button>Go</button></form>",
        f"{form}</form><button form=f>Go</button>",
        f"{form}</form><button onclick=f.submit()>Go</button>",
        f"<button onclick='{go}'>Go</button>",
        f"<button onclick='setTimeout(() => {go})'>Go</button>",
        f"<button onclick='event.stopPropagation(); {go}'>Go</button>",
        f"<button onmousedown='this.remove(); {go}'>Go</button>",
        f"<button>Go</button><script>addEventListener('click', async () => {{ await 0; {go} }})</script>",
        f"<a id=a href='{slow}' hidden></a><button onclick=a.click()>Go</button>",
    ):
        load(html)
        assert remote("click", "Go").stderr.decode() == f"note: the page is now at {site.url}{slow}\n", html


def test_a_click_straight_after_a_load_is_sent_once(run, site):
    page = site.page(f"{SAYS}<button onclick=say(1)>Go</button>")
    for pause in (0, 0.003, 0.006, 0.01, 0.02):
        assert run(f"go_to {page}", f"wait {pause}", "click Go", "get_text #said") == "1;"


def test_a_fill_waits_for_the_navigation_that_it_starts(remote, load, site):
    load("<input aria-label=Code oninput='location = `/me?delay=0.2`'>")
    assert b"/me?delay=0.2" in remote("fill", "Code", "1").stderr


def test_a_page_that_may_run_no_script_is_clicked_once(run, site):
    assert "[checked]" in run(f"go_to {site.url}/sandboxed", "click Agree", "snapshot")


def test_styled_controls(remote, run, load, site):
    remote("go_to", site.case("styled-checkbox"))
    assert "[checked]" in run("check_checkbox 'Accept terms'", "check_checkbox 'Accept terms'", "snapshot -i")
    assert "[checked]" not in run("click 'Accept terms'", "snapshot -i")
    assert run(f"go_to {site.case('covered-select')}", "select_option Height 6ft", "get_text #o") == "6ft"
    load("""<input type=checkbox id=c hidden><label for=c>I <a href=/me>accept the long terms</a> too</label>
        <label><input type=radio checked>Only</label>""")
    remote("check_checkbox", "I accept the long terms too")
    assert controls(remote)[0] == 'checkbox "I accept the long terms too" [checked]'
    assert b"did not change" in remote("check_checkbox", "Only", "false", code=1).stderr


def test_names(remote, run, site):
    remote("go_to", site.case("names"))
    assert run('click "Yes, I\'m sure"', "fill Search x", "click 'Choose a Date'") == 'Clicked link "Choose a Date"'
    assert re.findall(r"(\w+)header", remote("snapshot").text) == ["column", "column", "row"]
    for words in (["get_text", "Code"], ["get_element_text_by_selector", "textarea"]):
        assert remote(*words).text == "def f():\n    return 1\n"
    assert run("select_option Chosen editors ops", "get_text Chosen") == "editors, ops"
    remote("select_option", "Chosen", "editors", "nobody", "--timeout=0", code=1)
    assert run("get_text Chosen") == "editors, ops"


def test_the_list_of_controls_has_what_a_mouse_can_reach(remote, run, load, site):
    remote("go_to", site.case("clickable"))
    listed = ["generic: Reply", "generic: Forward", "generic: #star", "listitem: Cold Bay (suggestion)"]
    assert controls(remote)[1:] == [*listed, 'generic "Prev"']
    behind = "<button>OK</button><iframe srcdoc='<a href=x>Framed</a>'></iframe><p style=height:3000px></p><input>"
    inside = "<button onclick=say(1)>OK</button>"
    for modal in (
        f"<dialog id=d>{inside}</dialog><script>d.showModal()</script>",
        f"<div style='position:fixed;inset:0'></div><div role=dialog style='position:fixed;top:50%'>{inside}</div>",
    ):
        load(behind + modal)
        assert controls(remote) == ['button "OK"']
        assert run("click OK", "get_text #said") == "1;"
    load(f"<input><div role=dialog aria-modal=true style='position:fixed;bottom:0'>{inside}</div>")
    assert controls(remote) == ["textbox", 'button "OK"']


def test_pages_that_close(remote, run, site):
    opener = site.case("popup-close")
    remote("batch", f"go_to {opener}", "fill Draft kept", "click 'Log in with SSO'", "switch_page 1", "click Allow")
    assert run("wait_for_text SSO", "get_text Draft") == "kept"
    assert run("click 'Log in with SSO'", "close_page 1", "list_pages") == f"0\t{opener}\t(active)"
    assert run(f"newtab {site.url}/me", "close_page", "get_text Draft") == "kept"
    remote("close_page", "1", code=1)
    assert run("close_page", "list_pages") == "0\tabout:blank\t(active)"


def test_scrolling_waits_for_more_rows(run, site):
    assert run("set_viewport 800 600", f"go_to {site.case('infinite')}", "scroll 10").startswith("Scrolled to 6000 ")


def test_an_answer_to_a_dialog_stays_with_its_page(remote, run, site):
    page = site.case("confirm")
    for move in (f"go_to {page}", "reload", f"newtab {page}"):
        remote("batch", f"go_to {page}", "dialog accept", move, "click Wipe", code=1)
        assert run("get_text #o") == "log: false"
    assert run("dialog accept", f"go_to {site.page(SAYS + '<script>say(confirm())</script>')}", "get_text") == "false;"


def test_dragging(remote, run, load, site):
    remote("go_to", site.case("drag"))
    assert controls(remote) == ["generic: Card A", "generic: Done column"]
    assert run("drag 'Card A' 'Done column'", "get_text #z") == "dropped"
    assert run("reload", "mouse_move 50 30", "mouse_down", "mouse_move 90 150", "mouse_up", "get_text #z") == "dropped"
    assert run("reload", "set_viewport 300 90", "drag 'Card A' 'Done column'", "get_text #z") == "dropped"
    remote("set_viewport", "800", "600")
    load("""<div id=b style='position:fixed;left:10px;top:10px;width:40px;height:20px' onmousedown='held = 1'>Box</div>
        <script>held = 0; onmouseup = () => held = 0
        onmousemove = e => held && Object.assign(b.style, {left: e.x + 'px', top: e.y + 'px'})</script>""")
    assert json.loads(run("drag Box 200,100", "get_box Box")) == {"x": 200, "y": 100, "width": 40, "height": 20}
    assert json.loads(run("drag 210,110 5,6", "mouse_move 300 300", "get_box Box"))["y"] == 6
    assert b"outside the viewport" in remote("drag", "Box", "900,1", code=1).stderr


def test_clicks_with_keys_held(remote, run, load, site):
    load("<button onclick='say([event.shiftKey, event.altKey])'>Go</button><a href=/me>Account</a>")
    assert run("click Go --modifier shift+alt", "click Go", "get_text #said") == "true,true;false,false;"
    assert run("click Account --modifier Control", "switch_page 1", "get_current_url") == f"{site.url}/me"


def test_attributes_show_no_password(remote, run, load):
    load("""<input aria-label=Secret type=password value=hunter2 id=p><i data-form='a=hunter2'>Copy</i>
        <button onclick="p.type = 'text'">Show</button><a href='http://ada:pw@localhost/x' rel=next>Next</a>""")
    assert run("get_attribute Next rel") == "next"
    steps = [
        "get_attribute Secret value",
        "get_attribute Copy data-form",
        "get_attribute Next href",
        "extract_data input",
    ]
    shown = remote("batch", "click Show", *steps).text
    assert shown.count("********") == 4 and "hunter2" not in shown and ":pw@" not in shown
    assert b"no attribute" in remote("get_attribute", "Next", "title", code=1).stderr


def test_files_go_between_the_caller_and_the_page(host, remote, run, load, site, tab_name, tmp_path):
    load(f"""<input type=file id=f hidden><button onclick=f.click()>Attach</button><label for=f>Photo</label>
        <a href={site.page(EVERY_BYTE, "application/octet-stream")}>Export</a>
        <script>f.onchange = async () => {{
            const [file] = f.files, sum = await crypto.subtle.digest('SHA-256', await file.arrayBuffer());
            say([file.name, file.type, new Uint8Array(sum).toHex()]) }}</script>""")
    browser = ["co", "browser", "-t", tab_name]
    for number, target in enumerate(("Attach", "Photo", "#f")):
        line = shlex.join([*browser, "upload", target, "--stdin", "--name", f"é {number}.png"])
        assert host.call(line, options=["-i"], input=EVERY_BYTE).returncode == 0
        run(f"wait_for_text 'é {number}.png,image/png,{hashlib.sha256(EVERY_BYTE).hexdigest()}'")
    assert remote("download", "Export", "-").stdout == EVERY_BYTE
    assert base64.b64decode(json.loads(remote("download", "Export", "-", "--json").text)["base64"]) == EVERY_BYTE
    remote("download", "Export", "here.bin", code=126)
    assert "download TARGET -" in remote("download", "Export", code=126).error
    host.write_yaml('permissions: {"Bash(co browser download *)": true}')
    host.call(*browser, "download", "Export", options=["--out", tmp_path / "saved"])
    assert (tmp_path / "saved").read_bytes() == EVERY_BYTE
    assert not [path for path in host.project.iterdir() if path.is_file()]


def test_an_isolated_tab_has_its_own_cookies(host, remote, run, tab_name, site):
    def sign_in(user):
        return [f"go_to {site.url}/login", f"fill Email {user}", "fill Password hunter2", "click 'Sign in'"]

    def isolated(*words):
        return connection.call("bash", command=shlex.join(["co", "browser", "-t", "guest", *words]))

    connection = host.connect()
    remote("batch", *sign_in("owner"))
    assert b"already open" in remote("tab", "open", "--isolated", code=1).stderr
    for _ in range(2):
        assert isolated("tab", "open", "--isolated").ok
        assert isolated("batch", f"go_to {site.url}/me", "get_text").text.endswith("Cookies: none\n")
        assert isolated("batch", *sign_in("guest"), "get_text").text.endswith("user=guest\n")
        host.write_yaml("browser: {sites: [127.0.0.1]}")
        assert isolated("go_to", f"{site.url}/redirect?to={site.other}/me").error_kind == "blocked"
        isolated(
            "go_to", site.page(f"<script>confirm(); new WebSocket('{site.url.replace('http', 'ws')}/near')</script>")
        )
        wait_for(lambda: site.saw("/near"))
        assert isolated("close").ok
    assert "user=owner" in run("reload", "get_text")


def test_a_listing_hides_the_secrets_in_anothers_url(host, remote, daemon, tab_name, site):
    url = f"http://ada:hunter2@127.0.0.1:{site.server_port}/reset/s3cret?token=s3cret#s3cret"
    remote("go_to", url)
    assert "token=s3cret" in remote("tab", "ls").text
    keys = address.generate()
    host.write_yaml(f"browser: {{shared: ['{keys['address']}']}}\n")
    listed = host.connect(keys=keys).call("bash", command="co browser batch 'tab ls' 'status --json'").text
    assert site.url in listed and "hunter2" not in listed and "s3cret" not in listed
    row = daemon.row(tab_name)
    assert (row["url"], row["last_line"]) == (f"{site.url}/reset/s3cret", f"go_to {site.url}/reset/s3cret")


def test_a_fill_gives_the_events_of_typing_whether_or_not_the_page_watches_for_it(run, load):
    note = "for (const type of TYPES) WHERE.addEventListener(type, e => say([type, e.isTrusted, e.inputType]), true)"
    after = "input,true,insertText;change,true,;"
    for where, types, before in (
        ("f", [], ""),
        ("f", ["beforeinput"], "beforeinput,true,insertText;"),
        ("window", ["beforeinput"], "beforeinput,true,insertText;"),
        ("document", ["textInput"], "textInput,true,;"),
    ):
        script = note.replace("WHERE", where).replace("TYPES", json.dumps([*types, "input", "change"]))
        load(f"<form><input id=f aria-label=Name value=old maxlength=4></form><input><script>{script}</script>")
        assert run("fill Name 'é <b>' --allow-changed", "keyboard_press Tab", "get_text #said") == before + after
        assert run("get_text Name") == "é <b"


@pytest.mark.parametrize("frame", ["", "<iframe></iframe>"])  # with a frame, Playwright does the filling
@pytest.mark.parametrize(
    "reaction",
    [
        "f.value = ''",
        "f.value = '12'",
        "const next = f.cloneNode(); f.onfocus = null; f.replaceWith(next); next.focus()",
    ],
)
def test_a_fill_replaces_the_value_of_a_field_that_reacts_to_focus(run, load, reaction, frame):
    script = f"f.onfocus = async () => {{ await 0; {reaction} }}"
    load(f"<input id=f aria-label=Price value=$12>{frame}<script>{script}</script>")
    assert run("fill Price 250", "get_text Price") == "250"


def test_a_page_may_have_its_own_function_with_a_name_from_devtools(remote, run, load):
    load("<script>function getEventListeners() { say('called') }</script><input aria-label=Name><p>Text</p>")
    assert run("fill Name ada", "snapshot", "get_text Name") == "ada"
    assert "called" not in remote("get_text").text


def test_the_mouse_stays_where_a_click_left_it(run, load):
    load("""<style>button { position: fixed; top: 0; width: 100px; height: 20px }</style>
        <button style=left:100px>A</button><button style=left:300px>B</button>
        <script>onmousedown = e => say([e.x, e.y, e.buttons, e.detail])</script>""")
    steps = ("click A", "mouse_down", "mouse_up", "click A", "hover B", "mouse_down", "mouse_up", "double_click B")
    presses = ["150,10,1,1"] * 3 + ["350,10,1,1"] * 2 + ["350,10,1,2", "150,10,2,1", ""]
    assert run(*steps, "right_click A", "get_text #said").split(";") == presses


def test_a_container_with_no_height_is_read_if_its_content_shows(remote, run, load):
    load("""<ul id=floats><li style=float:left>One<li style=float:left>Two</ul>
        <div id=root><div><main style="position: fixed; top: 99px"><button>Go</button></main></div></div>
        <div id=folded style="height: 0; overflow: hidden"><p>Folded</div><div id=gone hidden><p>Gone</div>""")
    assert remote("get_text", "css=#floats").text.split() == ["One", "Two"]
    assert 'button "Go"' in run("wait_for_element #root", "snapshot -i #root")
    for verb, target in (("get_text", "#folded"), ("get_text", "#gone"), ("click", "#root")):
        assert b"no visible element" in remote(verb, target, "--timeout", "0.1", code=1).stderr
    assert b"no size" in remote("take_screenshot", "--element", "#root", "--timeout", "0.1", code=1).stderr
