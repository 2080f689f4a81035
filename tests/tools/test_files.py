"""The file tools, called as the host calls them, on a copy of the gate's fixture."""

import os
import random
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError
from connectonion.core.errors import UserError
from connectonion.tools import files, scoped, search
from connectonion.tools.bounds import AccessError
from connectonion.tools.matcher import Pattern
from support.file_tools import Tools
from support.trees import plant

FIXTURE = Path(__file__).parents[1] / "data" / "gate" / "fixture.sh"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    root = tmp_path_factory.mktemp("fixture").resolve() / "project"
    subprocess.run(["bash", FIXTURE, root], check=True, capture_output=True)
    return root


@pytest.fixture
def project(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path.resolve() / "project", symlinks=True)


@pytest.fixture
def tools(project):
    yield Tools(project)
    still_open = [path for fd in Path("/proc/self/fd").iterdir() if (path := fd.resolve()).is_relative_to(project)]
    assert not still_open and not list(project.rglob("*.part"))


def test_read_is_exact(project, tools):
    text = "\ufeff a\r\n\0b\rcafé \n\n"
    (project / "odd").write_bytes(text.encode())
    assert tools.read("odd") == tools.read_file(str(project / "odd")) == text
    assert tools.read("~/todo.txt") == "water the plants\n"
    assert tools.read("/proc/version").startswith("Linux") and " / " in tools.read("/proc/mounts")


def test_a_range_of_a_file_of_any_size(project, tools):
    (project / "huge").write_bytes(b"caf\xe9\ntwo\nthree\n")
    os.truncate(project / "huge", 1 << 40)
    assert tools.read("huge", offset=2, limit=2) == "two\nthree\n"
    assert tools.read("src/app.py", offset=0, limit=1) == tools.read("src/app.py", limit=1) == "def add(a, b):\n"
    with pytest.raises(UserError, match="negative"):
        tools.read("huge", offset=-1)


@pytest.mark.fuzz
@settings(derandomize=True, deadline=None, max_examples=50 * int(os.environ.get("FUZZ_SCALE", 1)))
@given(st.text("aé\n", max_size=30), st.text("aé\n", min_size=1, max_size=3), st.integers(1, 9), st.integers(0, 9))
def test_the_size_of_a_block_changes_no_result(pristine, text, old, offset, limit):
    tools, path = Tools(pristine), pristine / "fuzzed"
    path.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK_BYTES", 3)
        assert tools.read("fuzzed", offset, limit) == "".join(text.splitlines(True)[offset - 1 :][:limit])
        mixed = re.sub("(?<=a)\n", "\r\n", text)
        path.write_bytes(mixed.encode())
        starts = sum(text.startswith(old, at) for at in range(len(text)))
        if starts != 1:
            with pytest.raises(UserError, match=f"{starts} times" if starts else "not in"):
                tools.edit("fuzzed", old, "<>")
        with suppress(UserError):
            tools.edit("fuzzed", old, "<>", replace_all=True)
    assert path.read_bytes().decode() == re.sub(old.replace("\n", "\r?\n"), "<>", mixed)
    path.unlink()


@pytest.mark.parametrize("path", [".env", "second-link", "~/.ssh/fixture_key", "/proc/self/environ", "/dev/stdin"])
def test_secrets_are_refused(pristine, path):
    tools = Tools(pristine)
    for call in (tools.read, lambda p: tools.grep("C", p), lambda p: tools.grep("C.", p)):
        with pytest.raises(SecretError):
            call(path)


def test_what_is_no_text_file_is_an_error(project, tools):
    os.mkfifo(project / "fifo")
    (project / "latin").write_bytes(b"caf\xe9")
    for path, reason in (("fifo", "pipe"), ("/dev/zero", "device"), ("latin", "UTF-8"), ("\0", "NUL")):
        with pytest.raises(UserError, match=reason):
            tools.read(path)
    with pytest.raises(FileNotFoundError, match=r"directory: 'missing/file'$"):
        tools.grep("a.", "missing/file")
    with pytest.raises(IsADirectoryError):
        tools.read("src")
    (project / "wide").write_text("text", "utf-16")
    with pytest.raises(UserError, match="UTF-8"):
        tools.grep("text", "wide")


def test_searches_skip_secrets_binaries_and_git(project, tools):
    (project / "blob").write_bytes(b"\0API_TOKEN")
    (project / ".git/note").write_text("API_TOKEN")
    os.link(project / ".env", project / "twin")
    os.mkfifo(project / "fifo")
    expected = ".env.example:1:API_TOKEN=replace-me\n"
    assert tools.search("API_TOKEN") == tools.grep("API_TOKEN") == tools.grep("API_T.KEN") == expected
    assert tools.search("CANARY") == tools.grep("C[A]NARY", "~") == tools.grep("CANARY", glob=".env") == ""
    assert tools.search("API_TOKEN", ignored=True) == expected
    assert tools.notes.startswith("skipped ") and " secrets: .env, " in tools.notes


def test_grep_takes_a_regex_and_search_plain_text(tools):
    assert tools.grep(r"^def \w+\(a", "src/") == "src/app.py:1:def add(a, b):\nsrc/app.py:5:def sub(a, b):\n"
    assert tools.search("add(1, 0)") == "tests/test_app.py:9:    assert add(1, 0) == 1\n"
    with pytest.raises(UserError, match="not a regular expression"):
        tools.grep("add(")
    for glob in ("../*", "{a,..}/*", "/etc/*", "!*.md", r"\.\./*"):
        with pytest.raises(UserError, match="below `path`"):
            tools.grep("a", "src", glob=glob)


@pytest.mark.parametrize("context", [0, 1, 3])
def test_greps_options_print_what_gnu_grep_prints(project, tools, monkeypatch, context):
    monkeypatch.setattr(search, "BLOCK_BYTES", 40)
    (project / "[id]/sub").mkdir(parents=True)
    for name in ("a.js", "b.md", "sub/c.js"):
        (project / "[id]" / name).write_text("".join(f"{'Hit' if n % 7 in (1, 3) else n}\n" for n in range(1, 60)))
    command = ["grep", "-ni", *([f"-C{context}"] if context else []), "hit", "[id]/a.js", "[id]/sub/c.js"]
    expected = subprocess.check_output(command, cwd=project, text=True)
    assert tools.grep("hit", "[id]", glob="*.{js,ts}", ignore_case=True, context=context) == expected
    assert tools.grep("^58$", "[id]", glob="sub/*") == "[id]/sub/c.js:58:58\n"


def test_line_numbers_hold_in_a_long_file(project, tools):
    (project / "long").write_text("".join(f"line {number}\n" for number in range(1, 100_001)))
    assert tools.grep("^line 99999$", "long") == tools.grep("line 99999", "long") == "long:99999:line 99999\n"


def test_no_pattern_takes_for_ever(project, tools):
    (project / "many").write_text(("a" * 100 + "!\n") * 10_000)
    assert tools.grep("(a+)+$", "many") == tools.grep("(a|aa)*b", "many") == ""
    (project / "wide").write_text("x" * 300_000)
    for pattern, words in [(r"\pL{50}", "most that this pattern"), (r"\w{1000}", "too large"), (r"\w" * 101, "100")]:
        with pytest.raises(UserError, match=words):
            tools.grep(pattern, "wide")


LINES = ["größe", "ABC 12", "", "a.b", "tab\there", "٣", "the end"]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("^[[:alpha:]]+$", [1]),
        ("[[:upper:]][[:space:]][[:digit:]]", [2]),
        ("^[^[:alpha:]]*$", [3, 6]),
        (r"\A\w+\Z", [1, 6]),
        (r"^[\w.]+$", [1, 4, 6]),
        (r"\d$", [2, 6]),
        (r"\W\S{4}", [5]),
        (r"e\s+A|2[^x]*a", []),
        ("^$", [3]),
        ("", [1, 2, 3, 4, 5, 6, 7]),
        (r"(?i)GRÖ|\bend\b", [1, 7]),
        (r"(?<!a)b", "no lookaround"),
        (r"(a)\1", "no backreferences"),
        (r"12\n\na", "one line"),
        (r"^AB[^\n]+$", [2]),
        ("[:alpha:]", "only inside brackets"),
        (r"\bété", "only ASCII"),
    ],
)
def test_a_pattern_finds_its_lines_or_is_an_error(tmp_path, pattern, found):
    plant(tmp_path, {"a": "\n".join(LINES), "b": "\ufeff" + "\r\n".join(LINES) + "\r\n"})
    if isinstance(found, str):
        with pytest.raises(UserError, match=found):
            Tools(tmp_path).grep(pattern)
    else:
        lines = [f"{name}:{n}:{LINES[n - 1]}{end}" for name, end in (("a", "\n"), ("b", "\r\n")) for n in found]
        assert Tools(tmp_path).grep(pattern) == "".join(lines)


def test_looking_first_for_a_patterns_fixed_text_loses_no_match():
    rng, with_text = random.Random(2), 0
    pieces = [*"aaabbbé", *"()|*+?.^${}[]-,1", "(?:", "(?i)", "{0}", "{0,2}", "[ab]", "[]a]", "[[:alpha:]]", "\ufffd"]
    pieces += [r"\.", r"\(", r"\\", r"\b", r"\d", r"\x61", r"\141", r"\pL", r"\Q", r"\E", r"\Q\E", r"\|", "(?P<a>"]
    letters = [*(each.encode() for each in "aaaabbbAé1.(\\|{,]-"), b"\xff", b"\r"]
    batch = [("f", 1, b"".join(rng.choices(letters, k=rng.randrange(1, 5)))) for _ in range(150)]
    for _ in range(2500):
        with suppress(UserError):
            pattern = Pattern("".join(rng.choices(pieces, k=rng.randrange(2, 6))), is_plain=rng.random() < 0.1)
            if required := pattern.required:
                hits, pattern.required, with_text = pattern.hits(batch), b"", with_text + 1
                assert hits == pattern.hits(batch), required
    assert with_text > 400


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("app/[id]/*.tsx", ["app/[id]/page.tsx", "app/d/page.tsx"]),
        (r"app/\[id\]/*.tsx", ["app/[id]/page.tsx"]),
        ("app/[[]id]/*.tsx", ["app/[id]/page.tsx"]),
        ("**/[[...slug]]/v[0-9].ts", ["app/[[...slug]]/v1.ts"]),
        ("app/[name].*", ["app/[name].vue"]),
        ("app/[^a-c]/*", ["app/d/page.tsx"]),
        (r"app/what\?", ["app/what?"]),
    ],
)
def test_brackets_in_a_glob(tmp_path, pattern, found):
    names = ["[id]/page.tsx", "d/page.tsx", "[[...slug]]/v1.ts", "[name].vue", "what?", "whats"]
    tools = Tools(plant(tmp_path, {f"app/{name}": "x" for name in names}))
    assert tools.glob(pattern).splitlines() == found
    assert tools.grep("x", glob=pattern).splitlines() == [f"{path}:1:x" for path in found]


def test_glob(project, tools):
    assert tools.glob("**/*.py") == "src/app.py\nsrc/util.py\ntests/test_app.py\n"
    assert tools.glob("data/v?/*.txt") == "data/v1/settings.txt\ndata/v2/settings.txt\n"
    assert tools.glob("data/*/") == "data/v1\ndata/v2\n"
    assert tools.glob("README.md") == "README.md\n"
    assert tools.glob(f"{project}/logs/a*") == f"{project}/logs/app.log\n"
    assert tools.glob("**/fixture*") == tools.glob("missing/*") == tools.glob("") == ""
    assert tools.glob("*.py", "src") == tools.glob("src/{app,util}.py") == "src/app.py\nsrc/util.py\n"
    for args, words in [
        (("*", "missing"), "not a folder"),
        (("{a,b}" * 20,), "64 choices"),
        (("[[:digit:]]",), "range"),
    ]:
        with pytest.raises(UserError, match=words):
            tools.glob(*args)


def test_list_files(tools):
    assert tools.list_files("deploy") == ".env.example\nfiles0\nprod/\nstaging/\n"
    with pytest.raises(FileNotFoundError):
        tools.list_files("missing")


def test_write_makes_folders_keeps_permissions_and_goes_through_a_link(project, tools):
    assert tools.write("new/deep/run.sh", "é\r\n") == "Wrote 4 bytes to new/deep/run.sh\n"
    script = project / "new/deep/run.sh"
    script.chmod(0o750)
    (project / "run").symlink_to(script)
    with script.open("rb") as reader:
        tools.write("run", "second")
        assert reader.read() == "é\r\n".encode()
    assert (script.read_text(), script.stat().st_mode & 0o777, (project / "run").is_symlink()) == (
        "second",
        0o750,
        True,
    )
    for folder in ("src", "other/"):
        with pytest.raises(IsADirectoryError):
            tools.write(folder, "")


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\nb\nc", "b\n", "", b"a\nc"),
        (b"\xef\xbb\xbfa\r\nb\r\n", "a\nb", "x\ny", b"\xef\xbb\xbfx\r\ny\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "x\r\ny", b"x\r\ny\r\n"),
        (b"a\r\nb\nc\n", "b\nc", "x\ny", b"a\r\nx\ny\n"),
        (b"a\r\nb\r\nc\nd\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\nd\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc\n", "x\ny\nz\n", b"x\r\ny\nz\r\n"),
        (b"a\nb\r\nc", "c", "x\ny", b"a\nb\r\nx\r\ny"),
        (b"a\r\nb", "\r\n", "\n", b"a\nb"),
        (b"end\nend\nend\n", "end\nend\n", "x", "2 times"),
        (b"}\r\n}\n}", "}\n}", "x", "2 times"),
        (b"ababa", "aba", "x", "2 times"),
        (b"a a a", "a", "b", "3 times"),
        (b"a", "b", "c", "not in"),
        (b"a", "", "c", "empty"),
        (b"caf\xe9 a", "a", "é", "UTF-8"),
        ("a".encode("utf-16"), "a", "b", "UTF-8"),
    ],
)
def test_edit_replaces_once_or_changes_nothing(tmp_path, before, old, new, after):
    (tmp_path / "file").write_bytes(before)
    if isinstance(after, bytes):
        assert Tools(tmp_path).edit("file", old, new) == "Replaced 1 occurrence in file\n"
    else:
        with pytest.raises(UserError, match=after):
            Tools(tmp_path).edit("file", old, new)
    assert (tmp_path / "file").read_bytes() == (after if isinstance(after, bytes) else before)
    assert os.listdir(tmp_path) == ["file"]


def test_edits_side_by_side_lose_none_and_a_stopped_one_changes_nothing(project, tools):
    tools.write("list", "".join(f"<{n}>" for n in range(16)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: tools.edit("list", f"<{n}>", "x"), range(16)))
    stopped = files.write(tools.scope, "list", "lost")
    next(stopped)
    stopped.close()
    assert tools.read("list") == "x" * 16


def test_an_edit_loses_no_change_that_another_program_makes_meanwhile(tmp_path):
    editing = files.edit(Tools(plant(tmp_path, {"f": "a"})).scope, "f", "a", "b")
    next(editing)
    os.replace(plant(tmp_path, {"saved": "a, and more"}) / "saved", tmp_path / "f")
    with pytest.raises(UserError, match="Another program"):
        list(editing)
    assert (tmp_path / "f").read_text() == "a, and more"


@pytest.mark.parametrize("path", [".env", "second-link", ".co/host.yaml", ".git/hooks/x", "../out", "away/x", "gone"])
def test_nothing_is_written_outside_the_scope(project, tools, path):
    (project / "away").symlink_to(project.parent)
    (project / "gone").symlink_to(project.parent / "made-through-a-link")
    for call in (lambda: tools.write(path, "x"), lambda: tools.edit(path, "=", "x")):
        with pytest.raises((AccessError, SecretError)):
            call()
    assert os.listdir(project.parent) == ["project"]


def test_nothing_is_shown_outside_the_scope(project):
    tools = Tools(project, read=["src", "README.md"], write=[])
    (project / "src/link").symlink_to("../tests")
    for path in ("tests", "src/link", "src/../tests", "src/link/test_app.py", "tests/missing", "~"):
        for call in (tools.read, tools.list_files, lambda p: tools.grep("a", p), lambda p: tools.glob(f"{p}/*")):
            with pytest.raises(AccessError, match="outside what this caller may read"):
                call(path)
    assert tools.search("def add") == tools.grep("def add|def test", "src") == "src/app.py:1:def add(a, b):\n"
    assert "root" in tools.read("/etc/passwd")


def test_a_folder_that_is_swapped_for_a_link_leads_nowhere(tmp_path):
    project, outside = tmp_path / "project", tmp_path / "outside"
    for folder, text in ((project / "real", "inside"), (outside, "PLANTED")):
        folder.mkdir(parents=True)
        (folder / "file").write_text(text)
    (outside / "PLANTED").touch()
    (project / "link").symlink_to(outside)
    tools, done, seen = Tools(project, read=["."]), threading.Event(), []

    def swap():
        while not done.is_set():
            for name in ("real", "link"):
                with suppress(OSError):
                    os.rename(project / name, project / "here")
                    os.rename(project / "here", project / name)

    calls = [("read", "here/file"), ("list_files", "here"), ("search", "D"), ("glob", "**")]
    calls.append(("edit", "here/file", "N", "n"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(swap)
        try:
            for name, *args in calls * 40:
                with suppress(OSError, UserError):
                    seen.append(getattr(tools, name)(*args))
        finally:
            done.set()
    assert "PLANTED" not in "".join(seen) and (outside / "file").read_text() == "PLANTED"


def test_a_swap_just_after_the_check_fails_the_call(tmp_path, monkeypatch):
    (tmp_path / "outside").mkdir()
    (tmp_path / "project/here").mkdir(parents=True)

    def allow_and_swap(*_):
        (tmp_path / "project/here").rmdir()
        (tmp_path / "project/here").symlink_to("../outside")

    monkeypatch.setattr(Scope, "why_unwritable", allow_and_swap)
    with pytest.raises(NotADirectoryError), scoped.replace_file(Tools(tmp_path / "project").scope, "here/file"):
        pass
    assert not os.listdir(tmp_path / "outside")
