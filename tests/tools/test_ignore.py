"""`glob`, `grep` and `search` skip what git ignores, and real git is the judge."""

import os
import random
import subprocess

import pytest

from support.file_tools import Tools
from support.trees import plant


def git(root, *words):
    env = {"PATH": os.environ["PATH"], "HOME": str(root / ".home"), "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(["git", *words], cwd=root, env=env, text=True)


@pytest.fixture
def project(tmp_path):
    names = ["src/a.js", "src/a.log", "node_modules/pkg/a.js", "dist/a.js", ".idea/a.js", "mine.js", "sub/dist/a.js"]
    rules = {".gitignore": "node_modules/\n*.log\ndist\n", ".home/.config/git/ignore": ".idea/\n.home\n"}
    plant(tmp_path, dict.fromkeys(names, "needle") | rules)
    git(tmp_path, "init", "-q")
    git(tmp_path, "init", "-q", "sub")
    plant(tmp_path, {".git/info/exclude": "/mine.js\n"})
    return tmp_path


def test_what_git_ignores_is_skipped_and_named(project):
    tools = Tools(project)
    assert tools.glob("**/*.js") == "src/a.js\nsub/dist/a.js\n"
    assert tools.notes == "skipped 5 paths that git ignores: .home, .idea, dist, ... (ignored=true includes them)\n"
    assert tools.glob("**/*.{js,ts,tsx}") and tools.notes.startswith("skipped 5 paths")
    assert tools.search("needle") == tools.grep("n.edle") == "src/a.js:1:needle\nsub/dist/a.js:1:needle\n"
    assert (tools.glob("*.js", "src"), tools.notes) == ("src/a.js\n", "")
    assert tools.grep("needle", "src") == "src/a.js:1:needle\n" and "src/a.log" in tools.notes


def test_what_is_named_or_asked_for_is_not_skipped(project):
    tools = Tools(project)
    assert tools.glob("**/*.js", "node_modules") == tools.glob("node_modules/pkg/*") == "node_modules/pkg/a.js\n"
    assert tools.grep("needle", "src/a.log") == "src/a.log:1:needle\n" and tools.glob("mine.js") == "mine.js\n"
    assert tools.search("needle", ignored=True).count("\n") == tools.grep("needle", ignored=True).count("\n") == 7
    assert (tools.glob("**/*.js", ignored=True).count("\n"), tools.notes) == (6, "")


def test_a_tracked_file_is_not_ignored_and_no_setting_runs(project):
    plant(project, {"dist/built.js": "", "ignore-list": "src\n"})
    git(project, "add", "--force", "dist/a.js", "mine.js")
    git(project, "config", "core.excludesFile", str(project / "ignore-list"))
    git(project, "config", "core.fsmonitor", f"touch {project}/ran")
    assert Tools(project).glob("**/*.js") == ".idea/a.js\ndist/a.js\nmine.js\nsub/dist/a.js\n"
    assert not (project / "ran").exists()


def test_outside_a_repository_nothing_is_ignored(tmp_path):
    assert Tools(plant(tmp_path, {".gitignore": "*", "a": ""})).glob("*") == ".gitignore\na\n"


@pytest.mark.parametrize("pattern", [r"[a\]", "[!]", "[[:alpha:]"])
def test_a_class_that_is_never_closed_ignores_nothing(tmp_path, pattern):
    git(plant(tmp_path, {".gitignore": pattern, "a": ""}), "init", "-q")
    assert "a" in Tools(tmp_path).glob("*").split() and "a" in git(tmp_path, "status", "-s").split()


@pytest.mark.fuzz
def test_any_patterns_ignore_what_git_says(tmp_path):
    rng = random.Random(3)
    folders, names = ["a", "b", "a.d", "[x]"], ["f", "f.c", "g.c", "é", "#f", "!f", "f ", "1", "a-", "*"]
    plant(tmp_path, {"/".join([*rng.choices(folders, k=rng.randrange(4)), rng.choice(names)]): "" for _ in range(120)})
    git(tmp_path, "init", "-q")
    parts = [
        *folders,
        *names,
        "*",
        "*",
        "**",
        "**",
        "*.c",
        "?",
        "??",
        "f*",
        "[a-f]",
        "[!a]*",
        "[[:digit:]]",
        "[",
        "[]a]",
    ]
    parts += [r"\#f", r"\!f", r"f\ ", r"\[x\]", r"\*", "a[-]", "*.**", "f\\"]

    def pattern():
        path = "/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "/", "!", "!/"]) + path + rng.choice(["", "", "", "/", " ", "\r"])

    for _ in range(60 * int(os.environ.get("FUZZ_SCALE", 1))):
        rules = {name: "\n".join(pattern() for _ in range(6)) for name in (".gitignore", "a/.gitignore")}
        plant(tmp_path, rules)
        expected = git(tmp_path, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
        found = Tools(tmp_path).glob("**").splitlines()
        assert sorted(path for path in found if (tmp_path / path).is_file()) == sorted(expected), rules
