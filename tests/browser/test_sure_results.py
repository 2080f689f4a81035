"""An action that cannot be sure that it did what was asked fails."""

import base64

import pytest

from browser.browsing import first_pixel, png_size
from connectonion.browser.verbs.values import is_same_value


@pytest.fixture
def fails(remote):
    return lambda *words: remote(*words, code=1).stderr.decode()


@pytest.mark.parametrize("verb", ["click", "double_click"])
def test_a_click_on_an_icon_that_collapses_under_the_mouse(remote, host, site, verb):
    tab = remote("tab", "open", f"new-{verb}", "--isolated").text.strip()  # which has no image in its cache
    call = host.connect().call
    clicked = call("bash", command=f"co browser -t {tab} batch 'go_to {site.case('hover-swap')}' '{verb} css=.more'")
    text = call("bash", command=f"co browser -t {tab} get_text && co browser tab close {tab}").text
    assert "ROW-HANDLER-RAN" not in text and ("opened" in text or clicked.exit_code == 1), (clicked, text)


@pytest.mark.parametrize("frame", ["", "<iframe></iframe>"], ids=["at once", "by Playwright"])
def test_a_click_that_slips_fails_and_reaches_nothing_else(load, run, fails, frame):
    load(f"""<main onclick="event.target === this && say('row')"><button onclick="say('saved')"
        onmousedown="style.marginTop = '99px'">Save</button></main>
        <button onclick="d.showModal()">Open</button>
        <dialog id=d style='inset:0;width:99vw;height:99vh;margin:0' onmousedown="say('in dialog')"></dialog>
        <p id=list onclick="innerHTML = innerHTML" onmousedown="event.detail > 1 && say('twice')"><b>Row</b></p>
        <button onmousedown="menu.hidden = false">Menu</button><div id=menu hidden style='position:fixed;inset:0'
        onmouseup="say('menu'); hidden = true"></div>{frame}""")
    assert "held back" in fails("click", "Save")
    assert run("click Save", "click Menu", "double_click Row", "get_text #said") == "saved;menu;twice;"
    assert "held back" in fails("double_click", "Open")
    assert run("get_text #said") == "saved;menu;twice;"


def test_an_option_is_chosen_only_from_its_own_list(remote, load, run, fails, site):
    remote("go_to", site.case("select-wrong"))
    assert 'There are: "France", "Spain"' in fails("select_option", "Country", "Other", "--timeout=0")
    assert run("select_option Country Spain", "get_text #o") == "unchanged"
    load("""<div role=listbox aria-label=Tags aria-multiselectable=true onclick="say('tag')"><p role=option>Red
        <p role=option aria-selected=true>Old</div><button onclick="menu.hidden = false">Colour</button>
        <div id=menu hidden onclick="say(event.target.innerText); hidden = true"><p role=option>Red<p role=option>Tan
        </div><select aria-label=Size><option value=2>1<option value=3>2</select>
        <select aria-label=Plan onchange="selectedIndex = 0"><option>Free<option>Paid</select>""")
    assert run("select_option Colour Red", "select_option Tags Old", "get_text #said") == "Red;"
    assert '"Red", "Tan"' in fails("select_option", "Colour", "Old", "--timeout=0")
    assert run("select_option Size 2", "get_text Size") == "2"
    assert 'holds "Free"' in fails("select_option", "Plan", "Paid")


def test_fill_fails_if_the_field_holds_another_value(remote, load, run, fails, site):
    remote("go_to", site.case("fill-changed"))
    for field, text, held in (("Code", "123456", "1234"), ("Digits", "a1b2", "12"), ("Vol", "23", "20")):
        assert f'holds "{held}"' in fails("fill", field, text)
        assert run(f"fill {field} {text} --allow-changed", f"get_text {field}") == held
    fields = """<input type=password aria-label=Pin maxlength=3><input id=short maxlength=2>
        <input aria-label=Card oninput="value = value.replace(/(\\d{4})\\B/g, '$1 ')">
        <input aria-label=Later oninput="setTimeout(() => value = 'no')">
        <div contenteditable aria-label=Notes oninput="innerText = innerText.slice(0, 2)"></div>"""
    for frame in ("", "<iframe></iframe>"):  # with a frame, Playwright sends the input
        load(fields + frame)
        assert "password" in (error := fails("fill", "Pin", "qwxyz")) and "qwx" not in error
        assert run("fill Card 12345678", "get_text Card") == "1234 5678"
        assert 'holds "no"' in fails("fill", "Later", "yes")
    assert 'holds "he"' in fails("fill", "Notes", "hello")
    assert 'holds "ab"' in fails("fill_text_by_selector", "#short", "abc")
    assert 'holds "ab"' in fails("type_text_by_selector", "#short", "d")


@pytest.mark.parametrize(
    ("typed", "held", "is_same"),
    [
        ("5551234567", "(555) 123-4567", True),
        ("555-123-4567", "5551234567", True),
        ("1234", "$1,234.00", True),
        ("1234.5", "1.234,50 €", True),
        ("1231", "12/31", True),
        ("de89 3704", "DE893704", True),
        ("two\nlines ", "two lines", True),
        ("", "(___) ___", True),
        ("1.5", "15", False),
        ("1234", "12.34", False),
        ("-5", "5", False),
        ("01234", "1234", False),
        ("ada.b@x.example", "adab@x.example", False),
        ("hello!", "hello", False),
        ("naïve", "nave", False),
        ("9007199254740993", "9007199254740992", False),
        ("", "0", False),
    ],
)
def test_formatting_is_no_other_value(typed, held, is_same):
    assert is_same_value(typed, held) == is_same


def test_a_slider_is_saved(remote, load, run, fails, site):
    assert run(f"go_to {site.case('slider-commit')}", "fill Minimum 20", "get_text p") == "shown=20 saved=20"
    load("""<input type=range aria-label=Gain dir=rtl min=-1 max=1 step=.25 onchange="say(value)">
        <input type=range aria-label=Free step=any onkeyup="say(value)">""")
    assert run("fill Gain -- -1", "fill Gain .75", "fill Free 3.3", "get_text #said") == "-1;0.75;3.3;"
    assert "such as 12" in fails("fill", "Gain", "loud")


def test_text_that_css_adds_is_read(remote, load, run, site):
    remote("go_to", site.case("css-text"))
    tree = remote("snapshot").text
    assert 'button "Save"' in tree and "Status: OVERDUE" in tree
    assert run("click Save", "wait_for_text 'Status: overdue' --timeout=0", "get_text #o") == "saved"
    load("""<style>b::after {content: url("a.png") ' "due"'} i::before {content: 'check'} u::after {content: '★' / ''}
        s::after {content: 'tip'; opacity: 0}</style><table><tr><td>Rent<td><b>May</b><u></u><s></s></table>
        <pre>a\n  b</pre><button onclick="say('sent')"><i></i>Send</button>""")
    assert 'Rent\tMay "due"\na\n  b' in remote("get_text").text
    assert run("click Send --timeout=0", "get_text #said") == "sent;"
    for base in (site.url, site.other):  # the rules of another site's sheet cannot be listed
        sheet = site.page("@media screen {p {&::after {content: ' paid'}}}", "text/css", base)
        load(f"<link rel=stylesheet href={sheet}><p id=bill>Bill</p>")
        assert run("wait_for_text 'Bill paid'", "get_text #bill") == "Bill paid"


def test_an_upload_finds_the_only_file_input_of_its_area(remote, load, run, site, host, tab_name):
    def upload(target):
        line = f"echo a | co browser -t {tab_name} upload '{target}' --stdin --name e.csv --timeout=0"
        return host.connect().call("bash", command=line).exit_code

    remote("go_to", site.case("dropzone"))
    assert upload("Expenses CSV") == 0 and run("get_text #o") == "e.csv"
    load("""<div onchange="say(event.target.name)"><h3>Photo</h3><div><input type=file name=photo hidden>Drop it</div>
        <div id=zone>Drop a CV<input type=file name=cv hidden></div></div>""")
    assert [upload(target) for target in ("Photo", "#zone", "css=body")] == [0, 0, 1]
    assert run("get_text #said") == "photo;cv;"


def test_a_label_that_only_stands_beside_its_field(remote, load, run, fails, site):
    assert run(f"go_to {site.case('near-label')}", "fill Username x", "get_text input --index=0") == "x"
    load("""<main oninput="say(event.target.name)"><div>City: <input name=city> <b>Zip *</b> <input name=zip></div>
        <div><input type=checkbox name=tea><span>Tea</span><input type=checkbox name=milk><span>Milk</span></div>
        <table><tr><td>Size<td><select name=size><option>S<option>L</select></table>
        <div><b>First</b> <b>Last</b><br><input name=first><input name=last></div>
        <div><b>A</b><input name=a><b>B</b><input name=b><b>C</b></div></main>""")
    assert run("fill Zip 1", "check_checkbox Tea", "select_option Size L", "get_text #said") == "zip;tea;size;"
    assert "no visible field" in fails("fill", "Last", "x", "--timeout=0")
    assert "2 elements match" in fails("fill", "B", "x")


def test_a_server_error_or_a_failed_load_fails(remote, load, run, fails, site):
    for url in (f"{site.url}/page?status=503", f"{site.url}/empty?status=500"):
        assert "HTTP 50" in fails("go_to", url) and "HTTP 50" in fails("reload")
        assert run("get_current_url") == url
    page = """<a href=/page?status=502>Pay</a><a href=/page?status=404>Gone</a><a href=http://127.0.0.1:1>Dead</a>
        <iframe src=/ad?status=500></iframe><iframe srcdoc="<a href=/page?status=500>Inner</a>"></iframe>"""
    for link, words in (("Inner", "HTTP 500"), ("Dead", "did not load"), ("Pay", "HTTP 502")):
        load(page)
        assert words in fails("click", link)
    assert run("get_text") == "Not here"
    load(page)
    assert b"HTTP 404" in remote("click", "Gone").stderr


def test_a_question_that_nobody_answered_fails_the_action(load, run, fails):
    load("""<button onclick="say(confirm('Sure?'))">Wipe</button><input aria-label=Name onkeydown="say(prompt())">""")
    assert "dialog accept" in fails("click", "Wipe")
    assert run("dialog dismiss", "click Wipe", "dialog accept", "click Wipe", "get_text #said") == "false;false;true;"
    assert "prompt dialog" in fails("batch", "click Name", "keyboard_press Enter")


def test_a_box_that_is_drawn_afresh_is_checked_again(load, run, fails):
    load("""<p onchange="innerHTML = innerHTML"><input type=checkbox aria-label=Locked></p>
        <p onchange="remove()"><input type=checkbox aria-label=Chore></p>""")
    assert "did not change" in fails("check_checkbox", "Locked")
    assert run("check_checkbox Chore") == 'Checked checkbox "Chore"'


def test_part_of_a_name_is_not_clicked_in_a_language_whose_warnings_are_unknown(load, fails):
    load("<main lang=de><button>Nicht speichern</button></main>")
    assert "nearest names" in fails("click", "Speichern", "--timeout=0")


def test_no_tab_is_behind_another(remote, host, site, tab_name):
    """A page that is behind another in its window gets few frames, so that its screenshots and clicks crawl."""
    host.write_yaml("permissions: ['Bash(co browser eval *)']\n")
    remote("go_to", site.case("background-shot"))
    call = host.connect().call
    assert call("bash", command=f"co browser tab open front && co browser -t front go_to {site.url}/me").ok
    count = "new Promise(end => { const next = n => n ? requestAnimationFrame(() => next(n - 1)) : end(); next(40) })"
    remote("eval", count, "--timeout=20")  # behind another, all but the first few frames take a second each
    png = base64.b64decode(remote("take_screenshot", "--element=css=#box").text.partition(",")[2])
    assert png_size(png) == (100, 100) and first_pixel(png) == (0, 128, 128)
    assert call("bash", command="co browser tab close front").ok


def test_screenshots_replace_no_file(tab, show, tmp_path):
    show("Hello")
    saved = tab("batch", "take_screenshot", "take_screenshot", "take_screenshot .", "take_screenshot .", cwd=tmp_path)
    assert len(set(saved.splitlines())) == len(list(tmp_path.rglob("*.png"))) == 4
