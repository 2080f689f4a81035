"""host.yaml as people type it."""

import os
import random
from decimal import Decimal

import pytest

from connectonion.config.load import TEMPLATE, init_project, load_settings
from connectonion.config.parse import parse_settings
from connectonion.config.pattern import parse_pattern
from connectonion.config.settings import BrowserSettings, Limits, Payment, Settings
from connectonion.core.errors import UserError

CLEAN = 'permissions:\n  "Bash(seq *)":\n    allowed: true\n'
# The shape of the file that upstream's `co init` writes.
UPSTREAM = """\
name: demo
entrypoint: agent.py
trust: careful
port: 8000
workers: 1
result_ttl: 86400
relay_url: ""
reload: false
rem: true
permissions:
  "get_file_info":
    allowed: true
    source: safe
    reason: looks only
    expires:
      type: never
  "Bash(pwd && ls -F)":
    allowed: true
    source: config
  "write":
    allowed: true
    match:
      file_path: "*.md"
"""


def read(text):
    return parse_settings(text if isinstance(text, bytes) else text.encode(), "host.yaml")


def meaning(text):
    settings = read(text)
    assert settings.warnings == ()
    return [(str(parse_pattern(entry.pattern)), entry.allowed) for entry in settings.permissions]


@pytest.mark.parametrize(
    "text",
    [
        *[CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r"), f"---\n{CLEAN}...\n"],
        *[("\ufeff" + CLEAN).encode(encoding) for encoding in ("utf-16-le", "utf-16-be", "utf-32-le")],
        *[CLEAN.encode(encoding) for encoding in ("utf-16-le", "utf-16-be")],
        *[CLEAN.replace("true", word) for word in ("yes", "True", '"true"', "'Yes'", "on", "TRUE  # note")],
        *[CLEAN.replace("Bash(seq *)", p) for p in ("bash(seq *)", "BASH(seq:*)", " Bash ( seq   * ) ", "seq *")],
        *['permissions:\n  "Bash(seq *)": true', "permissions:\n- Bash(seq *)", 'permissions: ["Bash(seq:*)"]'],
        *["permissions:\n  - Bash(seq *): {allowed: true}", '{"permissions": {"Bash(seq *)": {"allowed": true}}}'],
        "permissions:\n  Bash(seq *):\n    <<: &base {allowed: false}\n    allowed: true",
    ],
    ids=ascii,
)
def test_spellings_of_one_entry(text):
    assert meaning(text) == [("Bash(seq *)", True)]


@pytest.mark.parametrize("word", ["false", '"false"', "'False'", "no", '"no"', "off", "0"])
def test_false_never_allows(word):
    assert meaning(CLEAN.replace("true", word)) == [("Bash(seq *)", False)]
    assert meaning(f"permissions:\n  Bash(seq *): {word}") == [("Bash(seq *)", False)]
    assert read(f"defaults: {word}").defaults is False


@pytest.mark.parametrize("text", ["", "\n", "\ufeff", "# note", "---", "permissions:", "permissions: {}", TEMPLATE])
def test_files_that_say_nothing(text):
    assert read(text) == Settings()


def test_the_templates_examples_are_valid():
    lines = TEMPLATE.splitlines()
    live = [line.replace("# ", "", 1) if line.lstrip("# ")[:1] in '"rmspd' else line for line in lines]
    settings = read("\n".join(live))
    assert (len(settings.permissions), settings.defaults, settings.warnings) == (4, False, ())


def test_upstreams_file():
    assert meaning(UPSTREAM) == [("get_file_info", True), ("write", True)]
    assert read(UPSTREAM).permissions[1].when == {"file_path": "*.md"}
    assert read(UPSTREAM).relay_url is None


def test_upstreams_public_relay_is_not_the_owners_choice():
    settings = read("relay_url: wss://oo.openonion.ai/ws/announce")
    assert settings.relay_url is None
    assert "line 1" in settings.warnings[0]
    assert read("relay_url: ws://127.0.0.1:9").relay_url == "ws://127.0.0.1:9"


def test_settings():
    text = """
        version: 1
        port: "9000"
        trust: Strict
        sandbox: off
        secrets: private/
        pass_env: [KUBECONFIG]
        browser: {sites: [example.com]}
        onboard: {payment: {amount: 2.50, currency: EUR, link: "https://pay.example"}}
        limits: {command_bytes: 1KiB, output_bytes: 2 MB, call_seconds: 2m, waiting_calls: "4,000"}
    """
    assert read(text) == Settings(
        port=9000,
        trust="strict",
        sandbox="off",
        secrets=("private/",),
        pass_env=("KUBECONFIG",),
        browser=BrowserSettings(("example.com",)),
        payment=Payment(Decimal("2.5"), "eur", "https://pay.example"),
        limits=Limits(command_bytes=1024, output_bytes=2_000_000, call_seconds=120, waiting_calls=4000),
    )
    assert read("onboard: {payment: 10}").payment == Payment(Decimal(10))
    assert read("browser:\n  sites:").browser.sites == ()


@pytest.mark.parametrize("expires", ["2030-01-01T00:00:00Z", "{at: 2030-01-01 01:00:00+01:00}"])
def test_expiry(expires):
    assert read(f"{CLEAN}    expires: {expires}").permissions[0].expires_at == 1893456000


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        (CLEAN + '  "Bash(seq *)": false', 4, "duplicate of line 2"),
        (CLEAN + "  bash(seq:*): false", 4, "duplicate of line 2"),
        (CLEAN + "    allowed: false", 4, "duplicate of line 3"),
        (CLEAN + "permissions:", 4, "duplicate of line 1"),
        ("permissions:\n\tread: true", 2, "Use spaces"),
        ("\npermisions:\n  read: false", 2, "`permissions`?"),
        ("Permissions:\n  read: false", 1, "`permissions`?"),
        ("default: false", 1, "`defaults`?"),
        ("defaults:", 1, "true or false"),
        (CLEAN.replace("allowed", "alowed"), 3, "`allowed`?"),
        (CLEAN + "    caller: [alice]", 4, "`callers`?"),
        (CLEAN + "    callers: []", 4, "names nobody"),
        (CLEAN + "    callers: [0x3d40]", 4, "64 hex digits"),
        (CLEAN + "    expires: tomorrow", 4, "date and time"),
        (CLEAN.replace("true", "maybe"), 3, "true or false"),
        (CLEAN.replace("allowed: true", "reason: why"), 2, "allowed: true"),
        ("permissions:\n  Bash(seq *):", 2, "true or false"),
        ("permissions:\nBash(ps *): false", 2, "indent it under"),
        ("permissions:\n  Bash(rm *: false", 2, "can never match"),
        ("permissions:\n  read(x): false", 2, "can never match"),
        ("raed: [logs]", 1, "`read`?"),
        ("write: [src/**]", 1, "no glob"),
        ("write: src, docs", 1, "one plain path"),
        ("network: [https://a.example/]", 1, "not a host"),
        *[(f'network: ["{host}"]', 1, "not a host") for host in ("a.example:65536", "a.example:0", "[1:2]")],
        ("roles: [a]", 1, "`name: value`"),
        ("roles:\n  Admin: {}", 2, "reserved"),
        ("roles:\n  a:\n    wirte: [.]", 3, "`write`?"),
        ("roles:\n  a:\n    write: true", 3, "list of paths"),
        ("roles:\n  a:\n    extends: codr", 3, "reader, coder, operator"),
        ("roles:\n  a: {extends: b}\n  b: {extends: a}", 2, "circle"),
        ("roles:\n  reader: {extends: coder}", 2, "new name"),
        ('permissions:\n  "Bash(ls): true\nport: 1', 2, "quotes"),
        ("permissions:\n  read: {allowed: true\n", 2, "brackets"),
        ('permissions:\n  "Bash(ls *)":false', 2, "space after"),
        ("permissions:\n  read: {allowed:false}", 2, "space after"),
        ("permissions:\n  \u201cBash(ls *)\u201d: false", 2, "curly quotes"),
        ("- Bash(ls *)", 1, "under `permissions:`"),
        ("trust: careful.", 1, "open, careful, strict"),
        ("# note\nname:\xa0box\nport: 1", 2, "no-break space"),
        (f"```yaml\n{CLEAN}```\n", 1, "code fence"),
        ("port: 70000", 1, "65535"),
        ("trust: carefull", 1, "open, careful, strict"),
        ("limits:\n  comand_bytes: 1", 2, "`command_bytes`?"),
        ("limits:\n  call_seconds: -1", 2, "above zero"),
        ("pass_env: [A=1]", 1, "names of variables"),
        ("future: false\nversion: 2", 2, "Upgrade"),
        (b"\n# caf\xe9", 2, "UTF-8"),
        ("\nname: a\x00", 2, "Remove it"),
        pytest.param("- " * 2000, 1, "nested too deeply", id="deep"),
    ],
    ids=ascii,
)
def test_mistakes_name_the_line_and_the_fix(text, line, fix):
    with pytest.raises(UserError) as error:
        read(text)
    assert f"line {line}:" in str(error.value)
    assert fix in str(error.value)


@pytest.mark.parametrize(
    "pattern",
    ["Bash(touch mark*)", "Bash(git * main)", "Bash(a | b)", "Bash()", "Bash(ls", "Read(x)", "A=1 make", "x_*"],
)
def test_an_allow_entry_that_can_never_match_is_dropped_with_a_warning(pattern):
    settings = read(f'permissions:\n  "{pattern}": true')
    assert settings.permissions == ()
    assert "line 2" in settings.warnings[0] and "can never match" in settings.warnings[0]


@pytest.mark.parametrize("text", ["write: true", "read: yes", "readme: README.md"])
def test_a_key_that_the_release_ignored_still_gives_nothing(text):
    assert read(text) == Settings()
    assert "ignored" in read(text).warnings[0]


@pytest.mark.parametrize(
    ("text", "what"),
    [
        *[(text, "one path") for text in ("secrets: a.key, b.key", "secrets:\n  a.key\n  b.key")],
        ("secrets:\n  -a.key\n  -b.key", "one path"),
        ("permissions:\n  read:\n    allowed: false\n    callers:\n      alice\n      bob", "one name"),
    ],
    ids=ascii,
)
def test_a_list_that_ran_together_draws_a_warning(text, what):
    [warning] = read(text).warnings
    assert what in warning
    assert what == "one name" or {"a.key", "b.key"} <= set(read(text).secrets)
    assert read("secrets: ['*.{pem,crt}']").warnings == ()
    assert read("secrets:\n  - My Keys\n  - b.key\nport: 1").warnings == ()


@pytest.mark.parametrize(
    ("text", "meant"),
    [("secrets: [\u201cconf/db.yml\u201d]", "conf/db.yml"), ("secrets:\n  - conf\\db.yml", "conf/db.yml")],
    ids=ascii,
)
def test_a_secret_is_hidden_however_its_path_was_typed(text, meant):
    assert meant in read(text).secrets


def test_init_overwrites_nothing(tmp_path):
    assert load_settings(str(tmp_path)) == Settings()
    assert init_project(str(tmp_path))
    (tmp_path / ".co/host.yaml").write_text("port: 1")
    assert not init_project(str(tmp_path))
    assert load_settings(str(tmp_path)).port == 1


@pytest.mark.fuzz
def test_any_bytes_give_settings_or_one_line_that_names_the_place():
    rng = random.Random(1)
    extras = "limits: {call_seconds: 1h}\nonboard: {payment: {amount: 1}}\nbrowser: {sites: [a]}\nsecrets: [a]\n"
    extras += "write: [a]\nroles: {a: {extends: coder, network: [b], permissions: {deny: [a* b, 'Bash(a|b)']}}}\n"
    seeds = [CLEAN + "    callers: [a]\n    when: {a: b}\n    expires: {at: 2030-01-01}\n" + extras, UPSTREAM]
    pieces = [
        *"\n\t :-[]{},#&*!|>'\"%?~\\0é\0",
        "&a ",
        "*a",
        "<<: ",
        "!!binary ",
        "\\U99999999",
        "---\n",
        "\x1b",
        "null",
    ]
    loaded = 0
    for _ in range(800 * int(os.environ.get("FUZZ_SCALE", 1))):
        text = rng.choice(seeds)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 0, 1, 3, 12]) :]
        try:
            loaded += isinstance(read(text), Settings)
        except UserError as error:
            assert str(error).startswith("host.yaml, line ") and str(error).isprintable()
    assert loaded > 50


@pytest.mark.parametrize("callers", ["alice bob", "\n      -alice\n      -bob"])
def test_a_deny_entry_binds_callers_that_were_run_together(callers):
    text = f"permissions:\n  read:\n    allowed: false\n    callers: {callers}"
    assert {"alice", "bob"} <= set(parse_settings(text.encode(), "host.yaml").permissions[0].callers)
