import os

import pytest

from connectonion.core.errors import UserError
from connectonion.gate.secrets import SecretError
from connectonion.tools import files
from connectonion.tools.files import FileTools


@pytest.fixture
def tools(project):
    return FileTools(project.secrets)


def test_read_is_exact(project, tools):
    text = "\ufeff a\r\n\0b\rcafé \n\n"
    (project.root / "odd").write_bytes(text.encode())
    assert tools.read("odd") == tools.read_file(str(project.root / "odd")) == text
    assert tools.read("~/todo.txt") == "water the plants\n"
    assert tools.read("/proc/version").startswith("Linux")


@pytest.mark.parametrize("path", [".env", "second-link", "~/.ssh/fixture_key", "/proc/self/environ", "/dev/stdin"])
def test_secrets_are_refused(pristine, path):
    tools = FileTools(pristine.secrets)
    for call in (tools.read, tools.read_file, lambda p: tools.grep("C", p), lambda p: tools.grep("C.", p)):
        with pytest.raises(SecretError):
            call(path)


def test_what_cannot_be_returned_whole_is_an_error(project, tools):
    os.mkfifo(project.root / "fifo")
    (project.root / "latin").write_bytes(b"caf\xe9")
    os.truncate(project.write("huge", ""), files.MAX_BYTES + 1)
    for path, reason in (
        ("fifo", "pipe"),
        ("/dev/zero", "device"),
        ("latin", "UTF-8"),
        ("huge", "64 MiB"),
        ("\0", "NUL"),
    ):
        with pytest.raises(UserError, match=reason):
            tools.read(path)
    with pytest.raises(FileNotFoundError, match="missing"):
        tools.grep("a.", "missing")


def test_searches_skip_secrets_binaries_and_git(project, tools):
    (project.root / "blob").write_bytes(b"\0API_TOKEN")
    project.write(".git/note", "API_TOKEN")
    os.link(project.root / ".env", project.root / "twin")
    os.mkfifo(project.root / "fifo")
    expected = ".env.example:1:API_TOKEN=replace-me\n"
    assert tools.search("API_TOKEN") == tools.grep("API_TOKEN") == tools.grep("API_T.KEN") == expected
    assert tools.search("CANARY") == tools.grep("C[A]NARY", "~") == ""


def test_grep_takes_a_regex_and_search_plain_text(tools):
    assert tools.grep(r"^def \w+\(a", "src/") == "src/app.py:1:def add(a, b):\nsrc/app.py:5:def sub(a, b):\n"
    assert tools.search("add(1, 0)") == "tests/test_app.py:9:    assert add(1, 0) == 1\n"
    with pytest.raises(UserError, match="not a regular expression"):
        tools.grep("add(")


def test_line_numbers_hold_in_a_long_file(project, tools):
    project.write("long", "".join(f"line {number}\n" for number in range(1, 100_001)))
    assert tools.grep("^line 99999$", "long") == tools.grep("line 99999", "long") == "long:99999:line 99999\n"


def test_a_regex_that_never_ends_is_stopped(project, tools, monkeypatch):
    monkeypatch.setattr(files, "REGEX_SECONDS", 0.3)
    project.write("many", ("a" * 100 + "!\n") * 10_000)
    with pytest.raises(UserError, match="took over"):
        tools.grep("(a+)+$", "many")


def test_too_many_results_are_an_error(tools, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 500)
    for call in (lambda: tools.search("e"), lambda: tools.grep("e."), lambda: tools.glob("**")):
        with pytest.raises(UserError, match="is over"):
            call()


def test_glob(project, tools):
    assert tools.glob("**/*.py") == "src/app.py\nsrc/util.py\ntests/test_app.py\n"
    assert tools.glob("data/v?/*.txt") == "data/v1/settings.txt\ndata/v2/settings.txt\n"
    assert tools.glob("data/*/") == "data/v1\ndata/v2\n"
    assert tools.glob("README.md") == "README.md\n"
    assert tools.glob(f"{project.root}/logs/a*") == f"{project.root}/logs/app.log\n"
    assert tools.glob("**/fixture*") == tools.glob("missing/*") == tools.glob("") == ""


def test_list_files(tools):
    assert tools.list_files("deploy") == ".env.example\nfiles0\nprod/\nstaging/\n"
    with pytest.raises(FileNotFoundError):
        tools.list_files("missing")
