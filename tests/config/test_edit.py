import random
import re
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from connectonion.config.edit import editing
from connectonion.config.load import TEMPLATE, load_settings
from connectonion.config.pattern import NeverMatches, Pattern, parse_pattern
from connectonion.config.settings import Entry
from connectonion.core.errors import UserError


@pytest.fixture
def path(tmp_path):
    (tmp_path / ".co").mkdir()
    return tmp_path / ".co/host.yaml"


def put(path, pattern, allowed=False):
    with editing(str(path.parent.parent)) as edit:
        edit.set_entries(parse_pattern(pattern), [Entry(pattern, allowed)])
    return edit.is_changed


def entries(path):
    return {str(parse_pattern(e.pattern)): e.allowed for e in load_settings(str(path.parent.parent)).permissions}


@pytest.mark.parametrize(
    "text",
    [
        *["", "# one", "port: 1 # one", "---\n  port: 1\n...\n", "{}", '{"port": 1}', "---\n# one\n", TEMPLATE],
        *["permissions:", "permissions: # one\nport: 1", "permissions: {} # one\n", "permissions: null\nport: 1\n"],
        *["permissions: []", '{"permissions": null}', '{"permissions": {}}', "permissions: {a: true,} # one"],
        *["permissions: [a, b]", "permissions:\n- a # one\n# two\nport: 1", "permissions:\n    a: true"],
        "permissions:\n  a:\n    allowed: true\n    reason: |\n      long\nport: 1\n",
        "permissions:\n  a: &yes {allowed: true}\n  b: true\n  c: *yes\nport: 1\n",
        "permissions:\n  seq *: true # one\n  a: true\n",
        "permissions:\n  bash(seq:*): # one\n    # two\n    allowed: true # three\n    reason: a # four\n  a: true",
        "permissions:\n  a: &yes {allowed: true}\n  seq *: *yes\n",
        *["permissions:\n- seq * # one\n- a\n", "permissions: [a, 'seq *']", "permissions:\n- seq *: true\n"],
    ],
    ids=lambda text: ascii(text[:60]),
)
def test_every_layout_keeps_its_comments_and_other_entries(path, text):
    path.write_text(text)
    before = entries(path)
    assert put(path, "Bash(seq *)")
    assert entries(path) == {**before, "Bash(seq *)": False}
    assert sorted(re.findall("#.*", path.read_text())) == sorted(re.findall("#.*", text))
    assert not put(path, "Bash(seq *)")


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\r"), ("utf-16-le", "\r\n"), ("utf-16-be", "\n")])
def test_encoding_line_ends_and_mode_stay(path, encoding, end):
    text = f"\ufeff# café{end}permissions:{end}  a: true{end}"
    path.write_bytes(text.encode(encoding))
    path.chmod(0o664)
    put(path, "b")
    assert path.read_bytes() == (text + '  "b": {allowed: false}' + end).encode(encoding)
    assert stat.S_IMODE(path.stat().st_mode) == 0o664


@pytest.mark.parametrize(
    "word", ["a: b", "#", '"', "'", "\\", "a\nbash: true", "*", "\x1b", "\udcff", "😀", "~", "", ")"]
)
def test_any_word_stays_one_word(path, word):
    pattern = Pattern("bash", ("x", word))
    put(path, str(pattern))
    [entry] = load_settings(str(path.parent.parent)).permissions
    assert parse_pattern(entry.pattern) == pattern


def test_a_new_entry_goes_above_the_next_settings_comment(path):
    path.write_text("permissions:\n    a: yes\n\n# Where it listens.\nport: 1\n")
    put(path, "b")
    assert path.read_text() == 'permissions:\n    a: yes\n    "b": {allowed: false}\n\n# Where it listens.\nport: 1\n'


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("permissions: [", "line 1"), ("name: TRUE\n", "by hand"), ("expires_on: 2030-02-31\n", "by hand")],
)
def test_a_file_that_cannot_be_edited_is_left_alone(path, text, complaint):
    path.write_text(text)
    with pytest.raises(UserError, match=complaint):
        put(path, "a")
    assert path.read_text() == text


@pytest.mark.fuzz
def test_any_deny_pattern_reads_back_as_itself():
    rng, pieces = random.Random(1), [*"ab *:'\"\\|>$~[=()!", " *", ":*", "git "]
    for _ in range(3000):
        text = f"Bash({''.join(rng.choices(pieces, k=rng.randrange(1, 8)))})"
        with suppress(NeverMatches):
            pattern = parse_pattern(text, deny=True)
            assert parse_pattern(str(pattern), deny=True) == pattern, text


def test_a_word_that_ends_in_colon_star_reads_back_as_itself():
    pattern = parse_pattern("Bash(deploy:*'')", deny=True)
    assert not pattern.more and parse_pattern(str(pattern), deny=True) == pattern


def test_the_templates_examples_stay_under_permissions(path):
    path.write_text(TEMPLATE)
    for entries in ([Entry("a")], []):
        with editing(str(path.parent.parent)) as edit:
            edit.set_entries(Pattern("a"), entries)
    with editing(str(path.parent.parent)) as edit:
        edit.set_paths("write", ["src"])
    assert path.read_text() == TEMPLATE + 'write: ["src"]\n'


def test_edits_at_once_lose_nothing(path):
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda number: put(path, f"tool_{number}"), range(16)))
    assert len(entries(path)) == 16
