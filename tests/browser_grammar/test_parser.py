import os
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connectonion.browser.verbs.perform import HANDLERS
from connectonion.browser_grammar.parser import parse
from connectonion.browser_grammar.url_policy import BrowserRefusal, UrlPolicy, is_link_local
from connectonion.browser_grammar.urls import normalize
from connectonion.browser_grammar.verbs import VERBS
from connectonion.core.errors import UserError
from connectonion.gate.own_cli import browser_command


def gate_steps(args, sites=None):
    command = browser_command(["co", "browser", *args], UrlPolicy(sites and tuple(sites)))
    return [(step.words, step.locked) for step in command.steps] if command else []


def steps(line):
    return [(" ".join(words[2:]), locked) for words, locked in gate_steps(shlex.split(line))]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--headless -t a screenshot --full-page", [("take_screenshot --full-page", False)]),
        ("eval 1 --tab=a", [("eval 1", True)]),
        ("--js=1 eval", [("eval 1", True)]),
        ("-- eval 1", [("eval 1", True)]),
        ("go_to --url example.com", [("go_to example.com", False)]),
        ("network --raw request 1", [("network request 1 --raw", True)]),
        ("network requests", [("network requests", False)]),
        ("tab_status", [("tab ls", False)]),
        ("'buy some milk'", [("do buy some milk", True)]),
        ("batch 'click a' \"batch 'save_state x'\"", [("click a", False), ("save_state x", True)]),
        ("eval 1 --help", [("help eval", False)]),
        ("batch '-t other eval 1'", []),
        ("download Report -", [("download Report -", False)]),
        ("download Report --path=-", [("download Report --path=-", False)]),
        ("download - x", [("download - x", True)]),
        ("download Report", [("download Report", True)]),
        ("select_option a b c d", [("select_option a b c d", False)]),
        ("click", []),
        ("nonsense", []),
    ],
)
def test_the_gate_sees_each_verb_however_it_is_spelt(line, expected):
    assert steps(line) == expected


@pytest.mark.parametrize(
    "url", ["file:///x", "FILE:/x", " fi\tle:///x", "data:,x", "chrome://version", "javascript:f()", "view-source:a"]
)
@pytest.mark.parametrize("verb", ["go_to", "newtab"])
def test_the_gate_refuses_other_schemes(verb, url):
    for args in ([verb, url], ["batch", "get_text", shlex.join([verb, url])]):
        with pytest.raises(BrowserRefusal):
            gate_steps(args)


@pytest.mark.parametrize(
    ("line", "args"),
    [
        ("click_element_by_selector a 2 Go", {"selector": "a", "index": 2, "text": "Go"}),
        ("click_element_by_selector --index=2 a", {"selector": "a", "index": 2}),
        ("check_checkbox a --checked=false", {"target": "a", "checked": False}),
        ("check_checkbox --checked false a", {"target": "a", "checked": False}),
        ("fill a -- --json", {"target": "a", "text": "--json"}),
        ("click a --modifier ctrl --modifier Shift", {"target": "a", "modifier": ["Control", "Shift"]}),
        ("select_option a b c d", {"target": "a", "option": "b", "more": ["c", "d"]}),
        ("fill a -5", {"target": "a", "text": "-5"}),
        ("tab open a --for b --needs 10m", {"name": "a", "purpose": "b", "needs": 600}),
    ],
)
def test_arguments_are_positional_or_named(line, args):
    assert parse(shlex.split(line)).args == args


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("clik a", 1, "Did you mean `click`"),
        ("click", 2, "usage: co browser click TARGET"),
        ("open example.com --headed", 1, "`go_to URL`"),
        ("press Enter", 1, "`keyboard_press KEY`"),
        ("type a b", 1, "`fill TARGET TEXT`"),
        ("select a b", 1, "`select_option"),
        ("check a", 1, "`check_checkbox"),
        ("upload a b.png", 2, "--stdin --name"),
        ("upload a --stdin", 2, "--stdin --name"),
        ("click a --modifier Hyper", 2, "Shift, Control"),
        ("batch get_text 'download a -'", 2, "print a file"),
        ("click a b", 2, "too many"),
        ("click a --nope 1", 2, "no option '--nope'"),
        ("click a --index -1", 2, "whole number"),
        ("wait nan", 2, "number"),
        ("go_to 'a b'", 2, "not a URL"),
        ("go_to /etc/hosts", 2, "not a URL"),
        ("go_to http://a:99999", 2, "not a URL"),
        ("go_to ftp://a", 2, "schemes"),
        ("tab", 2, "usage: co browser tab open"),
        ("tab open a --needs soon", 2, "duration"),
        ("run_page_script f {", 2, "JSON"),
        ("install-onion", 2, "left out"),
        ("import --from chrome --all", 2, "left out"),
        ("config --anything", 2, "left out"),
        ("--engine onion get_text", 2, "left out"),
        ("batch get_text click", 2, "step 2"),
    ],
)
def test_mistakes_are_named(line, code, words):
    with pytest.raises(UserError, match=words) as raised:
        parse(shlex.split(line))
    assert raised.value.exit_code == code


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("example.com/a?b=c:d", "https://example.com/a?b=c:d"),
        ("example.com:8443", "https://example.com:8443"),
        ("localhost:80/a", "http://localhost:80/a"),
        ("127.0.0.1:9", "http://127.0.0.1:9"),
        ("[::1]:9", "http://[::1]:9"),
        ("intranet", "http://intranet"),
        ("about:blank", "about:blank"),
    ],
)
def test_a_bare_host_gets_a_scheme(typed, url):
    assert normalize(typed) == url


# Only ever given to the rule, as text: nothing here makes a request.
@pytest.mark.parametrize(
    "authority",
    [
        *("169.254.1.2", "169.254.1.2.:80", "169.254.258", "2851995906", "0xA9FE0102", "0251.0376.1.2"),
        *("１６９。254．1.2", "%31%369.254.1.2", "a@b@169.254.1.2", "169.254.1.2\\@example.com", "16\u00ad9.254.1.2"),
        *("[fe80::1]", "[FEBF::1%25eth0]", "[::ffff:169.254.1.2]", "[64:ff9b::a9fe:102]", "[fd00:ec2::1]"),
    ],
)
def test_link_local_addresses_are_known_in_every_spelling(authority):
    for url in (f"http://{authority}/x", f"HTTPS:{authority}"):
        assert "link-local" in UrlPolicy().objection(url)


@pytest.mark.parametrize("host", ["169.255.0.1", "127.0.0.1", "::1", "fec0::1", "169.254.example.com", "1.2.3.4.5", ""])
def test_other_hosts_are_not_link_local(host):
    assert not is_link_local(host)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://Example.com./a", True),
        ("https://www.example.com", False),
        ("https://example.com.evil.test", False),
        ("https://example.com@evil.test", False),
        ("https://evil.test\\@example.com", False),
        ("https://a.b.wide.test", True),
        ("https://notwide.test", False),
        ("http://localhost:81", True),
        ("http://localhost", False),
        ("http://[::1]:5", True),
    ],
)
def test_sites_match_whole_hosts(url, allowed):
    url_policy = UrlPolicy(("example.com", "*.wide.test", "localhost:81", "::1"))
    assert (url_policy.objection(url) is None) == allowed
    assert UrlPolicy(()).objection(url)


def test_every_page_verb_has_a_handler():
    page_verbs = {name.replace(" ", "_") for name, verb in VERBS.items() if verb.on_tab} - {"do", "batch"}
    assert page_verbs == set(HANDLERS)


WORDS = shlex.split("""fill select_option download - --path=- --more eval cookies set tab open batch a 1
    -t -i -- --json --text=--x --stdin --index -h 'a b' '' """)


@pytest.mark.fuzz
@settings(derandomize=True, deadline=None, database=None, max_examples=400 * int(os.environ.get("FUZZ_SCALE", 1)))
@given(st.lists(st.sampled_from(WORDS), max_size=6))
def test_what_the_gate_checks_is_what_runs(args):
    checked = gate_steps(args)
    if not checked:
        with pytest.raises(UserError):
            parse(args)
        return
    for (words, locked), step in zip(checked, parse(args).steps, strict=True):
        again = parse(words[2:])
        assert (again.verb, again.args, locked) == (step.verb, step.args, step.locked)


def test_the_client_imports_nothing_slow(private_home):
    script = "import sys, connectonion.cli.main as m; m.main(['browser', 'status']); print(*sys.modules)"
    bare = subprocess.run([sys.executable, "-c", "import sys; print(*sys.modules)"], capture_output=True, text=True)
    ours = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded = set(ours.stdout.split()) - set(bare.stdout.split())
    assert "connectonion.browser.client" in loaded
    assert not loaded & {"asyncio", "dataclasses", "pathlib", "playwright", "typing", "argparse", "subprocess"}


def test_the_gate_can_hold_a_url_to_the_owners_sites():
    assert gate_steps(["go_to", "shop.example"], ["shop.example"])
    with pytest.raises(BrowserRefusal, match="not among the sites"):
        gate_steps(["batch", "get_text", "newtab other.example"], ["shop.example"])
