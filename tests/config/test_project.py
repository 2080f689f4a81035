"""Finding a project, and keeping it through what git and a bare environment do to it."""

import os
import subprocess

import pytest

from connectonion.cli.main import main
from connectonion.config.load import load_settings
from connectonion.core import store
from connectonion.core.errors import UserError

CALLER = "0x" + "a" * 64


def git(*words):
    subprocess.run(
        ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words], check=True, capture_output=True
    )


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init")
    git("commit", "--allow-empty", "-m", "first")
    main(["init"])
    return tmp_path


@pytest.mark.parametrize("make_root", [os.mkdir, os.mknod], ids=["repository", "worktree"])
def test_the_search_stops_at_a_git_root(project, make_root):
    (inner := project / "vendor/lib/src").mkdir(parents=True)
    assert store.find_project(inner) == str(project)
    make_root(inner.parent / ".git")
    assert store.find_project(inner) is None


@pytest.mark.parametrize(
    "lose", [lambda path: git("stash", "-u"), lambda path: path.write_text("")], ids=["gone", "empty"]
)
def test_a_host_whose_settings_are_lost_does_not_start_until_they_are_restored(project, lose):
    main(["deny", "cat *"])
    lose(project / ".co/host.yaml")
    for words in (["allow", "Bash(make)"], ["status"], ["host", "--port", "0", "--bind", "127.0.0.1"]):
        with pytest.raises(UserError, match="Restore it with") as refusal:
            main(words)
    subprocess.run(str(refusal.value).splitlines()[1], shell=True, check=True)
    assert [entry.allowed for entry in load_settings(str(project)).permissions] == [False]


def test_callers_alone_show_that_settings_were_lost_and_init_resets_them(project):
    main(["trust", "add", CALLER])
    (project / ".co/host.yaml").unlink()
    with pytest.raises(UserError, match="has callers"):
        main(["host", "--port", "0", "--bind", "127.0.0.1"])
    main(["init"])
    assert main(["allow", "Bash(make)"]) == 0


@pytest.mark.parametrize("ignore", ["as made", "missing", "not ignoring itself"])
def test_cleaning_twice_keeps_the_callers_and_jobs(project, ignore):
    path = project / ".co/.gitignore"
    if ignore == "missing":
        path.unlink()
    elif ignore != "as made":
        path.write_text(path.read_text().replace("*\n", "*\n!.gitignore\n"))
    main(["trust", "add", CALLER])
    (job := project / ".co/jobs/1/job.json").parent.mkdir(parents=True)
    job.touch()
    git("clean", "-fd")
    git("clean", "-fd")
    assert CALLER in (project / ".co/trust.json").read_text() and job.exists()


def test_a_committed_ignore_file_is_left_alone(project):
    path = project / ".co/.gitignore"
    path.write_text(committed := path.read_text().replace("*\n", "*\n!.gitignore\n"))
    git("add", ".co")
    main(["init"])
    assert path.read_text() == committed


@pytest.mark.parametrize("home", [None, "relative"])
def test_a_user_with_no_home_is_told_to_set_one(tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", home) if home else monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    for words in (["host", "--port", "0", "--bind", "127.0.0.1"], ["status"], ["remote", "add", "box", CALLER]):
        with pytest.raises(UserError, match="Set HOME"):
            main(words)
    assert os.listdir(tmp_path) == []
