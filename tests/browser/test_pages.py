"""The page verbs, on real pages."""

import json
import re
from pathlib import Path

from browser.browsing import SAYS, first_pixel, png_size
from support.hosts import wait_for


def ref(snapshot, words):
    return re.search(rf"{re.escape(words)}.*\[ref=(\w+)\]", snapshot)[1]


def test_loading_and_history(tab, site):
    first = site.page("<a href='/me?delay=0.5'>Account</a><a href=/me>Again</a><a href=/me>Twice</a>")
    assert tab("go_to", f"127.0.0.1:{site.server_port}/redirect?to={first}") == f"Navigated to {first}"
    assert tab("get_links_from_page", "/me").split() == [f"{site.url}/me?delay=0.5", f"{site.url}/me"]
    clicked = tab.run("click", "Account")
    assert (clicked.out, clicked.err) == (
        'Clicked link "Account"\n',
        f"note: the page is now at {site.url}/me?delay=0.5\n",
    )
    assert tab("batch", "go_back", "reload", "go_forward").count("Navigated to") == 3
    assert "no later page" in tab.fails(1, "go_forward")
    missing = tab.run("go_to", f"{site.url}/nothing")
    assert (missing.returncode, "HTTP 404" in missing.err) == (0, True)
    assert "ERR_UNSAFE_PORT" in tab.fails(1, "go_to", "127.0.0.1:1")
    assert "timed out" in tab.fails(1, "go_to", f"{site.url}/me?delay=60", "--timeout", "0.3")
    tab("get_text")
    onward = site.page(f"<script>location.replace('{first}')</script>")
    assert tab("go_to", onward) == f"Navigated to {first}"


def test_an_http_error_with_no_page_is_still_a_note(tab, site):
    for status in (404, 401):
        url = f"{site.url}/empty?status={status}"
        done = tab.run("batch", f"go_to {url}", "reload", "get_current_url")
        assert done.out == f"Navigated to {url}\n" * 2 + f"{url}\n", done.err
        assert done.err.count(f"HTTP {status}") == 2


def test_a_page_may_reuse_the_names_of_built_ins(tab, show):
    show("""<script>function Map() {}; var Text, Element = Text = 1; Array.prototype.toJSON = () => 'odd'</script>
        <img name=body><label>Name <input></label><button>Größe</button><button>Log in</button>""")
    done = tab("batch", "fill Name ada", "click GRÖSSE", "click login", "get_text", "snapshot")
    assert 'Clicked button "Größe"\nClicked button "Log in"\nName' in done and done.count(": ada") == 1


def test_what_a_hidden_frame_holds_is_hidden(tab, show):
    nested = "<iframe srcdoc='<button>Go</button>unseen'></iframe>"
    show(f"""<iframe style='visibility: hidden' srcdoc="<button>Go</button>unseen{nested}"></iframe>
        <iframe hidden srcdoc=unseen></iframe><iframe srcdoc="<button>Go</button>"></iframe>""")
    assert tab("batch", "wait_for_idle", "click Go", "get_text").endswith('Clicked button "Go"\nGo')


def test_words_name_an_element_step_by_step(tab, show):
    show(f"""{SAYS}<h1>Save</h1><button onclick="say('save')">Save</button><button hidden>Save</button>
        <div aria-hidden=true><button>Save</button></div><div inert><button>Save</button></div>
        <button onclick="say('draft')">Save a draft</button>
        <a href=# onclick="say('link')">Help</a><button onclick="say('button')">Help</button>
        <div onclick="say('text')">Plain <b>old</b>  text</div><i class=icon onclick="say('css')">*</i>
        <button aria-label='It"s ] >> odd' onclick="say('odd')">x</button>""")
    targets = [
        "  sAVE ",
        "the Help link",
        "help button",
        "plain old text",
        "i.icon",
        "css=.icon",
        "draft",
        'It"s ] >> odd',
    ]
    for target in targets:
        tab("click", target, "--timeout=0")
    assert tab("get_text", "#said") == "save;link;button;text;css;css;draft;odd;"
    assert re.search(r'nearest names:\n  @e\d+ button "Save"', tab.fails(1, "click", "the Save link", "--timeout=0"))
    tab.fails(2, "click", "css=[")


def test_several_matches_do_nothing(tab, show):
    show(SAYS + "".join(f"<div>Row {n} <button onclick='say({n})'>Delete</button></div>" for n in range(12)))
    error = tab.fails(1, "click", "Delete")
    listed = re.findall(r'(@e\d+) button "Delete" near "Row (\d+)', error)
    assert [int(row) for _, row in listed] == list(range(10))
    tab("click", listed[3][0])
    tab("click", "Delete", "--index", "11")
    assert tab("get_text", "#said") == "3;11;"


def test_snapshots_cross_frames_and_shadow_roots_and_mask_passwords(tab, show, site):
    inner = site.page("<button onclick='this.textContent=`Paid`'>Pay</button><input id=card>", base=site.other)
    show(f"""<h2>Shop</h2><label>Password <input id=p type=password value=hunter2></label>
        <button aria-labelledby=p>Eye</button><iframe src={inner}></iframe><div id=host></div>
        <script>host.attachShadow({{mode: 'open'}}).innerHTML = '<p>Shade</p><button>Inside</button>'</script>""")
    tab("wait_for_element", "Pay")
    tree = tab("snapshot")
    assert re.match(r'- heading "Shop" \[level=2\] \[ref=e\d+\]\n', tree)
    assert tab("click", ref(tree, '  - button "Pay"')) == 'Clicked button "Pay"'
    assert {"Shop", "Shade", "Paid"} <= set(tab("get_text").split())
    assert ref(tab("snapshot", "-i"), '"Paid"') == ref(tree, '"Pay"')
    assert "heading" not in tab("snapshot", "-i")
    assert tab("snapshot", "--find", "paid").count("\n") == 1
    assert "--max-chars 0" in tab("snapshot", "--max-chars", "50")
    assert tab("count_elements_by_selector", tab("find_element_by_description", "Inside")).startswith("1 ")
    tab("click_element_by_selector", "input", "--frame-url-contains", "localhost")
    assert tab.json("get_focused_element")["id"] == "card"
    tab("click", "Password")
    assert "hunter2" not in tree + tab("get_focused_element") + tab("get_text", "Password")


def test_a_ref_is_never_reused(daemon, tab, show):
    page = "<button onclick='this.outerHTML = this.outerHTML'>Go</button>"
    show(page)
    first = ref(tab("snapshot"), "Go")
    assert "snapshot" in daemon.fails(1, "click", first)
    tab("click", f"@{first}")
    assert "snapshot" in tab.fails(1, "click", first)
    second = ref(tab("snapshot"), "Go")
    show(page)
    assert ref(tab("snapshot"), "Go") not in (first, second)
    assert "snapshot" in tab.fails(1, "click", second)


def test_an_action_waits_or_names_the_obstacle(tab, show):
    show(f"""{SAYS}<button disabled>Off</button><div style='position:relative'><button>Under</button><input id=f>
        <div id=veil style='position:absolute;inset:0'></div></div><div style='height:3000px'></div>
        <button onclick="setTimeout(() => document.body.insertAdjacentHTML('beforeend',
            '<button onclick=say(event.isTrusted)>Late</button>'), 600)">More</button>""")
    tab("batch", "click More", "click Late")
    assert tab("get_text", "#said") == "true;"
    assert "disabled" in tab.fails(1, "click", "Off", "--timeout=1")
    assert "veil" in tab.fails(1, "click", "Under", "--timeout=1")
    error = tab.fails(1, "fill", "#f", "secret", "--timeout=0")
    assert "veil" in error and "secret" not in error


def test_forms(tab, tab_name, show):
    show("""<form id=f oninput='this.dataset.heard = 1'><input name=a placeholder=Name><textarea name=b>one
two</textarea><label>Size <select name=c><option>S<option value=l>Large</select></label>
        <label><input type=checkbox name=d checked> Agree</label><input type=email name=e value=x@y></form>""")
    tricky = "'\"`${x}\\ é😀"
    assert tab("fill", "the Name field", "--stdin", input=f"{tricky}\n".encode()) == 'Filled textbox "Name"'
    assert tricky not in json.dumps(tab.row(tab_name), ensure_ascii=False)
    assert tab("type_text_by_selector", "textarea", "!") == "Typed text into element 1/1 matching selector: textarea"
    tab(
        "batch", "type_text_by_selector [name=e] .z", "select_option Size large", "check_checkbox Agree --checked=false"
    )
    values = "[f.dataset.heard, ...new FormData(f).values()]"
    assert tab.json("eval", values) == ["1", tricky, "one\ntwo!", "l", "x@y.z"]
    assert '"Large"' in tab.fails(1, "select_option", "Size", "Huge", "--timeout=0")
    assert "--allow-non-editable" in tab.fails(1, "keyboard_press", "Control+a")
    tab.fails(2, "keyboard_press", "Shift+Nope")
    assert tab("fill_text_by_selector", "input", "old") == "Filled element 1/3 matching selector: input"
    tab("batch", "keyboard_press Control+a", "keyboard_press Backspace", "keyboard_type new", "keyboard_press x")
    assert tab.json("get_focused_element")["value_preview"] == "newx"
    assert "a=newx" in tab.run("click", "Name").err + tab.run("eval", "f.submit()").err


def test_a_value_that_a_field_would_drop_is_an_error(tab, show):
    show("<label>When <input type=date></label><input type=number aria-label=Count>")
    tab("batch", "fill When 2020-02-03", "fill Count 7", "fill Count ''")
    assert "such as 2030-12-31" in tab.fails(1, "fill", "When", "3 Feb")
    assert "such as 12.5" in tab.fails(1, "fill_text_by_selector", "[type=number]", "seven")
    assert tab("get_text", "When") == "2020-02-03"


def test_selectors_and_the_mouse(tab, show):
    show(f"""<button style='width:99px;height:99px' ondblclick="say('double')" oncontextmenu="say('right')">Big</button>
        {SAYS}<li onclick=say(1)>a/b (c) d<li onclick=say(2)>a/b (c)<li onmouseover=say(3)>x<br>y""")
    assert tab("count_elements_by_selector", "table") == "0 elements match selector: table"
    assert tab("extract_data", "li") == "a/b (c) d\na/b (c)\nx y"
    assert tab("get_element_text_by_selector", "li", "1") == "a/b (c)"
    assert tab("click_element_by_selector", "li") == "Clicked element 1/3 matching selector: li"
    tab("click_element_by_selector", "li", "--text", "a/b (c)")
    assert tab("click_element_by_selector", "li", "--text", "D").startswith("Clicked element 1/1")
    tab("batch", "double_click Big", "right_click Big", "hover 'x y'")
    assert tab("get_text", "#said") == "1;2;1;double;right;3;"
    assert tab("mouse_click", "50", "50") == 'Clicked button "Big" at (50, 50)'
    tab.fails(1, "click_element_by_selector", "li", "3", "--timeout=0")
    tab.fails(2, "count_elements_by_selector", "li[")


def test_fields_named_like_dom_properties_and_lists_that_the_page_draws(tab, show):
    show("""<form><input name=id><input name=children><input name=labels><input type=submit></form><a href=#>Link</a>
        <button role=combobox aria-label=Colour onclick='list.hidden = false' id=b></button>
        <ul id=list role=listbox hidden><li role=option onclick='b.textContent = "red!"'>Red</ul>""")
    assert tab("snapshot").count("textbox") == 3
    assert tab("count_elements_by_selector", tab("find_element_by_description", "Submit")).startswith("1 ")
    assert "no visible field" in tab.fails(1, "fill", "Link", "x", "--timeout=0")
    assert "not a field" in tab.fails(1, "fill", "css=a", "x")
    tab("select_option", "Colour", "Red")
    assert tab("get_text", "Colour") == "red!"


def test_dialogs_never_hang_a_tab(tab, show):
    show(f"""{SAYS}<button onclick="alert('hi'); say(confirm('Sure?'))">Ask</button>
        <button onclick="say(prompt('Name?'))">Name</button>
        <script>onbeforeunload = e => e.preventDefault()</script>""")
    assert 'dismissed the confirm dialog "Sure?"' in tab.fails(1, "click", "Ask")
    tab("batch", "dialog accept Ada", "click Name", "dialog dismiss", "click Name")
    assert tab("get_text", "#said") == "false;Ada;null;"
    show("left")
    assert tab("get_text") == "left"


def test_a_popup_belongs_to_its_tab_but_does_not_take_it(daemon, tab, show, site):
    popup = site.page("<button onclick='window.close()'>Done</button>")
    opener = show(f"<button onclick=\"window.open('{popup}')\">Open</button>").split()[-1]
    assert "switch_page 1" in tab.run("click", "Open").err
    assert tab("get_current_url") == opener
    assert [page["url"] for page in tab.json("list_pages")] == [opener, popup]
    assert popup not in daemon("list_pages")
    tab("batch", "switch_page 1", "click Done")
    wait_for(lambda: len(tab.json("list_pages")) == 1)
    assert tab("get_text") == "Open"
    assert tab("batch", f"newtab {popup}", "get_text").endswith("Done")


def test_screenshots_and_scrolling(tab, show, tmp_path):
    show("""<body style='margin:0;height:5000px;background:#f00'><div style='height:50px'></div>
        <div id=box style='width:30px;height:20px;background:#00f'></div>""")

    def shoot(*words):
        path = Path(tab("take_screenshot", *words, cwd=tmp_path).removeprefix("Screenshot saved to: "))
        assert path.is_relative_to(tmp_path if words[:1] == ("a/b.png",) else tmp_path / ".tmp" / "screenshots")
        return png_size(path.read_bytes()), first_pixel(path.read_bytes())

    assert shoot() == ((1920, 1200), (255, 0, 0))
    tab("set_viewport", "400", "300")
    assert shoot() == ((400, 300), (255, 0, 0))
    assert shoot("a/b.png", "--full-page") == ((400, 5000), (255, 0, 0))
    assert shoot("--element", "#box") == ((30, 20), (0, 0, 255))
    assert tab("scroll") == "Scrolled to 1500 of 4700 px"
    assert tab.json("scroll", "2", "--up")["y"] == 900
    tab("eval", "document.body.style.background = 'linear-gradient(#f00 800px, #0f0 800px)'")
    assert shoot() == ((400, 300), (0, 255, 0))


def test_waiting(tab, show):
    show("""<p id=p>Loading</p><script>fetch('/me?delay=0.7').then(() => {
        p.textContent = 'Ready'; history.pushState(0, '', '/done?a=1') })</script>""")
    tab("wait_for_idle")
    assert tab("get_text") == "Ready"
    tab("batch", "wait_for_text ready", "wait_for_element Loading --gone", "wait_for_url '**/done?a=*'", "wait 0.01")
    assert "timed out" in tab.fails(1, "wait_for_text", "Never", "0.2")
    assert "timed out" in tab.fails(1, "wait", "30", "--timeout", "0.2")
    assert "needs a --timeout" in tab.fails(1, "wait", "500")


def test_console_and_network(tab, show, tmp_path):
    tab("network", "har", "start")
    show("""<script>console.log('a\\nb\\x1b'); console.error('bad'); fetch('/x?status=500');
        fetch('/me', {headers: {Authorization: 'Bearer s3cret'}}).then(r => r.text()); throw Error('boom')</script>""")
    tab("wait_for_idle")
    assert tab("console").startswith("log\ta\\nb\\x1b\nerror\tbad\nerror\tUncaught Error: boom")
    assert "log\t" not in tab("console", "--level", "error", "--clear")
    assert tab("console") == ""
    header, failed = tab("network", "requests", "--status", "5xx").split("\n")
    assert (header.split(), failed.split("\t")[1:4]) == (
        ["#", "method", "status", "kind", "size", "took", "url"],
        ["GET", "500", "fetch"],
    )
    [request] = tab.json("network", "requests", "--filter", "/me", "--type", "fetch", "--method", "get")
    shown = tab("network", "request", request["n"])
    assert "Cookies:" in shown and "s3cret" not in shown
    assert "s3cret" in tab("network", "request", request["n"], "--raw")
    tab("network", "har", "stop", tmp_path / "a.har")
    har = (tmp_path / "a.har").read_text()
    assert request["url"] in [entry["request"]["url"] for entry in json.loads(har)["log"]["entries"]]
    assert "Bearer s3cret" not in [
        h["value"] for e in json.loads(har)["log"]["entries"] for h in e["request"]["headers"]
    ]
    assert tab("batch", "network clear", "network requests").count("\n") == 1


def test_requests_outlive_their_page(tab, site, tmp_path):
    popup = site.page("<button onclick='window.close()'>Close</button>")
    steps = [f"go_to {site.page(f'<a target=_blank href={popup}>Open</a>')}", "click Open", "switch_page 1", "reload"]
    tab("batch", "network har start", *steps, "click Close", "switch_page 0", "network har stop a.har", cwd=tmp_path)
    last = json.loads((tmp_path / "a.har").read_text())["log"]["entries"][-1]
    assert (last["request"]["url"], last["response"]["status"]) == (popup, 200)


def test_cookies(tab, site, tmp_path):
    tab("batch", f"go_to {site.other}/me", "cookies set far away", f"go_to {site.url}/me", "cookies set near s3cret")
    assert "near" in (listed := tab("cookies")) and "s3cret" not in listed and "far" not in listed
    assert "away" in tab("cookies", "--all", "--raw")
    tab("batch", "cookies save c.json", "save_state s.json", "cookies clear", cwd=tmp_path)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600, 0o600]
    assert "near" not in (listed := tab("cookies", "--all")) and "far" in listed
    assert "near=s3cret" in tab("batch", "cookies load c.json", "reload", "get_text", cwd=tmp_path)
    tab("cookies", "clear", "--all")
    assert "not a storage state" in tab.fails(1, "cookies", "load", __file__)


def test_scripts_and_files(tab, show, tmp_path):
    show("""<input type=file id=f hidden><button onclick=f.click()>Attach</button><a href=/file>Report</a>
        <iframe name=side srcdoc='<title>Side</title>'></iframe>""")
    (tmp_path / "s.js").write_text("(args) => [document.title, args.n + 1, NaN]")
    (tmp_path / "b.txt").write_text("b")
    here = {"cwd": tmp_path}
    assert tab("run_page_script", "s.js", '{"n": 1}', **here) == '["", 2, null]'
    assert tab("run_frame_script", "s.js", '{"n": 2}', "--frame-name", "side", **here) == '["Side", 3, null]'
    assert tab("eval", "[new Date(0), new URL('http://a/?b')]") == '["1970-01-01T00:00:00.000Z", "http://a/?b"]'
    assert "nope" in tab.fails(1, "eval", "throw Error('nope')")
    assert json.loads(tab("upload_file_by_selector", "#f", "s.js", **here))["file"] == str(tmp_path / "s.js")
    assert json.loads(tab("upload_file_after_click_by_selector", "button", "b.txt", **here))["ok"]
    assert tab("eval", "--stdin", input=b"f.files[0].text()") == '"b"'
    assert tab("download", "Report", **here) == str(tmp_path / "report.csv")
    assert (tmp_path / "report.csv").read_text() == "a,b\n"
    assert tab("download", "Report", **here) != str(tmp_path / "report.csv")
    folder = Path(tab("save_page_context", "../../x"))
    assert folder.parent == tab.home / ".co" / "browser_context"
    assert "Attach" in (folder / "page.html").read_text() and "Attach" in (folder / "snapshot.txt").read_text()
    assert "headless" in tab.fails(1, "wait_for_manual_login")


def test_a_batch_is_checked_first_and_stops_at_a_failure(tab, show):
    show(f"{SAYS}<button onclick=say(1)>Go</button>")
    tab.fails(2, "batch", "click Go", "click")
    done = tab.run("batch", input=b"click Go\n\n# a comment\nclick Nope --timeout 0\nclick Go\n")
    assert (done.returncode, done.out, "step 2" in done.err) == (1, 'Clicked button "Go"\n', True)
    assert tab("get_text", "#said") == "1;"
