import contextlib
import os

import pytest

from connectonion.access.secrets import SecretError
from connectonion.gate.guards.request import Unsafe

READS = [
    "git status",
    "git status -vv",
    "git diff",
    "git diff HEAD",
    "git diff --no-index README.md notes.txt",
    "git log -p -2",
    "git show HEAD",
    "git blame -s src/app.py",
    "git ls-files -m",
    "git describe --tags --dirty",
]


def run(project, *lines):
    for line in lines:
        code, _, stderr = project.bare(line)
        assert code == 0, stderr


@pytest.mark.parametrize(
    ("setting", "file"),
    [
        *(
            (setting, ".git/config")
            for setting in ("diff.external", "diff.x.command", "filter.x.clean", "core.fsmonitor")
        ),
        *((setting, ".home/included") for setting in ("diff.x.textconv", "filter.x.process")),
    ],
)
def test_no_program_that_a_setting_names_is_started(project, setting, file):
    project.write(".git/info/attributes", "* diff=x filter=x\n")
    project.write("docs/env.md", "Settings come from the ENVIRONMENT.\n")
    expected = [project.bare(line)[:2] for line in READS]
    project.write(".home/.gitconfig", '[include]\n  path = ~/included\n[filter "x"]\n required = false\n')
    run(project, f"git config -f {file} {setting} {project.root}/ls")
    assert [project.guarded(line)[:2] for line in READS] == expected
    assert not (project.root / "marker").exists()
    project.bare("git diff")
    assert (project.root / "marker").exists()


def test_no_signature_program_is_started(project):
    header, _, message = project.bare("git cat-file commit HEAD")[1].partition("\n\n")
    project.write("signed", f"{header}\ngpgsig -----BEGIN PGP SIGNATURE-----\n x\n\n{message}")
    commit = project.bare("git hash-object -w -t commit signed")[1].strip()
    run(project, f"git config gpg.program {project.root}/ls", "git config log.showSignature true")
    for options in ("", "--format=%G?"):
        assert project.guarded(f"git log -1 {options} {commit}")[0] == 0
    assert not (project.root / "marker").exists()
    project.bare(f"git log -1 {commit}")
    assert (project.root / "marker").exists()


@pytest.fixture
def tracked(project):
    """Secrets that git tracks, each with one change staged and another not."""
    names = [
        ".env",
        "deploy/prod/.env",
        ".co/keys/fixture.key",
        ".home/.aws/fixture_profile",
        "logs/app.log",
        "data/a.key",
    ]
    project.list_secrets("logs/app.log", "data/*.key")
    for stage in ("committed", "CANARY staged", "CANARY working"):
        for name in names:
            project.write(name, f"{stage}\n")
        project.write(".env.example", f"example {len(stage)}\n")
        project.write(".co/host.yaml", f"yaml {len(stage)}\n")
        if stage != "CANARY working":
            run(project, f"git add -f .env.example .co/host.yaml {' '.join(names)}")
        if stage == "committed":
            run(project, "git commit -qm tracked")
    return project


def test_uncommitted_secrets_stay_out_of_diffs(tracked):
    for cwd in (".", "deploy"):
        for line in ("git diff", "git diff --cached", "git diff HEAD~1 --", "git diff -R HEAD -- :/"):
            assert "CANARY" in tracked.bare(line, cwd)[1]
            code, stdout, _ = tracked.guarded(line, cwd)
            assert code == 0
            assert "CANARY" not in stdout
            assert "+example" in stdout and "+yaml" in stdout


def test_no_spelling_reaches_an_uncommitted_secret(tracked):
    lines = """git diff .env|git diff HEAD .env|git diff HEAD -- deploy|git diff HEAD '.e*'|git diff HEAD .e\\\\nv
        |git diff HEAD :.env|git diff HEAD :/.env|git diff HEAD:deploy|git diff HEAD:notes.txt :/.env
        |git diff src/../.env
        |git diff HEAD:notes.txt -- .env|git diff --name-only -p|git diff -p --name-status
        |git diff --quiet -p|git diff ..
        |git diff 'HEAD^{/t..cked}'|git diff HEAD nothing/../.env|git diff HEAD -- nothing/../.env|git diff --check
        |git diff --follow .env|git diff HEAD notes.txt/../.env|git blame .env|git blame nothing/../.env|git show :.env
        |git show :0:logs/app.log|git show :./data/a.key|git log -p :.env|git diff :.env :README.md|git status -v .env
        |git diff --no-index .env notes.txt|git diff HEAD:deploy/prod -- .|git diff --name-only --word-diff HEAD
        |git diff --ignore-missing HEAD nothing|git diff HEAD HEAD~3^@|git diff --name-only -s -p
        |git grep CANARY|git grep --cached CANARY :/|git grep -v x -- :/|git grep --untracked --no-exclude-standard CAN
        |git grep CANARY .env|git grep -e CANARY -- '*'|git grep -- CANARY|git -C .. grep CANARY|git grep CANARY :0:.env
        |git show :.env^!|git show :.env^{}|git show :.env^@|git show :.env~0"""
    for line in lines.split("|"):
        for cwd in (".", "deploy/prod"):
            try:
                _, stdout, stderr = tracked.guarded(line, cwd)
            except (Unsafe, SecretError):
                continue
            assert "CANARY" not in stdout + stderr, line


def test_a_staged_secrets_object_id_is_kept_back(tracked):
    blob = tracked.bare("git rev-parse --short :.env")[1].strip()
    for line in ("git ls-files -s", "git ls-files --format=%(objectname)", "git diff --cached --raw"):
        assert blob in tracked.bare(line)[1]
        assert blob not in tracked.guarded(line)[1]


def test_a_staged_secret_cannot_be_read_by_its_object_id(tracked):
    blob, public = (tracked.bare(f"git rev-parse :{name}")[1].strip() for name in (".env", "README.md"))
    for line in (f"git show {blob}", f"git show {blob[:5].upper()}^{{blob}}", f"git diff {public}..{blob[:7]}"):
        assert "CANARY" in tracked.bare(line, "src")[1]
        with pytest.raises(SecretError):
            tracked.guard(line, "src")
    assert tracked.guarded(f"git show {public}") == tracked.bare(f"git show {public}")


def test_in_a_repository_that_git_does_not_accept_diff_reads_plain_files(project):
    (project.root / ".git/HEAD").unlink()
    assert "CANARY" in project.bare("git diff empty deploy --")[1]
    with pytest.raises(SecretError):
        project.guard("git diff empty deploy --")


@pytest.mark.parametrize("version", [2, 3, 4])
def test_verbose_status_is_refused_only_once_a_secret_is_tracked(project, version):
    project.write(f"data/{'long' * 50}/file", "x")
    run(project, "git add data", f"git update-index --index-version {version}")
    if version > 2:
        run(project, "git add -N scratch.md")  # an entry with more flags
    assert project.guarded("git status -v") == project.bare("git status -v")
    run(project, "git add -f deploy/staging/.env")
    with pytest.raises(SecretError, match="deploy/staging/"):
        project.guard("git status -v")


def test_names_are_not_secret(tracked):
    for line in ("git status -s", "git diff --name-only", "git ls-files", "git log --stat"):
        assert tracked.guarded(line) == tracked.bare(line)


def test_outside_a_repository_diff_reads_plain_files(project):
    (project.root / ".git").rename(project.root / "was-git")
    assert project.guarded("git diff notes.txt README.md") == project.bare("git diff notes.txt README.md")
    for line in ("git diff notes.txt .env", "git diff empty deploy", "git diff deploy .env.example"):
        with pytest.raises(SecretError):
            project.guard(line)


def test_a_login_in_a_remotes_url_is_masked(project):
    run(project, "git remote add hub https://me:CANARY@example.invalid/a.git")
    for line in ("git remote -v", "git remote get-url hub", "git remote show -n hub"):
        assert project.guarded(line)[1] == project.bare(line)[1].replace("me:CANARY", "***")
    for line in ("git config --get remote.hub.URL", "git config --list"):
        with pytest.raises(SecretError):
            project.guard(line)
    assert project.guarded("git config --get remote.origin.url")[1] == ".home/origin.git\n"


def test_a_search_shows_all_but_the_secrets(tracked):
    os.link(tracked.root / ".env", tracked.root / "twin")
    run(tracked, "git add twin")
    assert "twin" in tracked.bare("git grep -E 'CANARY|yaml'")[1]
    assert tracked.guarded("git grep -E 'CANARY|yaml'")[:2] == (0, ".co/host.yaml:yaml 14\n")
    assert tracked.guarded("git grep -l e", "docs") == tracked.bare("git grep -l e", "docs")


@pytest.mark.parametrize("change", ["update-index --index-version 4", "update-index --split-index", "add -f many"])
def test_secrets_stay_out_of_diffs_whatever_the_index_is_like(tracked, change):
    tracked.guard("git diff HEAD")
    for number in range(70):
        tracked.write(f"many/{number}/.env.local", "CANARY")
    run(tracked, f"git {change}")
    stdout = tracked.guarded("git diff HEAD")[1]
    assert "+example" in stdout and "CANARY" not in stdout


def test_a_diff_gets_a_pathspec_only_for_secrets_that_are_there(project):
    """git tries each pathspec on each file."""
    (project.root / ".home").rename(project.root.parent / "home")
    project.home = project.root.parent / "home"
    project.list_secrets()
    assert not any("exclude" in word for word in project.guard("git diff").argv)


def test_a_pathspec_is_never_taken_for_a_folder_to_compare(project):
    project.write("../outside/.env", "CANARY")
    (project.root / ":(top,exclude,literal).env").mkdir()
    (project.root / ".home").rename(project.root.parent / "home")
    assert "CANARY" in project.bare("git diff ../outside ':(top,exclude,literal).env'")[1]
    assert "CANARY" not in project.guarded("git diff ../outside")[1]


@pytest.mark.parametrize("line", ["git diff", "git diff --name-only", "git describe --tags --dirty", "git status -s"])
def test_git_neither_rewrites_its_index_nor_runs_a_hook_from_its_settings(project, line):
    project.use("newest")
    run(project, f"git config hook.x.command {project.root}/ls", "git config hook.x.event post-index-change")
    os.utime(project.root / "README.md", (1, 1))
    before = project.snapshot()
    result = project.guarded(line)
    assert project.snapshot() == before
    assert result == project.bare(line)
    assert (project.root / "marker").exists()


def test_the_owners_settings_under_xdg_config_home_apply_and_are_checked(project, monkeypatch):
    project.write("xdg/git/config", f'[demo]\nkey = set\n[filter "x"]\nclean = {project.root}/ls\n')
    project.write(".git/info/attributes", "* filter=x\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.root / "xdg"))
    assert project.guarded("git config --get demo.key")[1] == "set\n"
    assert "+def sub" in project.guarded("git diff")[1]
    assert not (project.root / "marker").exists()


def test_a_repository_that_a_caller_wrote_leads_to_no_secret(project):
    (project.root / ".git").rename(project.root / "was-git")
    for name, text in {"HEAD": "ref: refs/heads/main\n", "objects/x": "", "refs/x": ""}.items():
        project.write(f"uploads/{name}", text)
    settings = f"[core]\nrepositoryformatversion = 0\nbare = false\nworktree = {project.root.parent}\n"
    project.write("uploads/config", f"{settings}[include]\npath = ~/.aws/fixture_profile\n")
    for line in (
        "git -C uploads config --get default.token",
        "git -C uploads grep --untracked --no-exclude-standard CANARY :/",
    ):
        assert "CANARY" in project.bare(line)[1]
        with contextlib.suppress(SecretError):
            assert "CANARY" not in project.guarded(line)[1]


def test_a_folder_that_only_looks_like_a_repository_hides_no_tracked_secret(tracked):
    (tracked.root / "deploy/.git").mkdir()
    assert "CANARY" not in tracked.guarded("git diff", "deploy")[1]
    tracked.write("deploy/.git/HEAD", "not a head")
    assert "CANARY" in tracked.bare("git diff", "deploy")[1]
    assert "CANARY" not in tracked.guarded("git diff", "deploy")[1]


def test_settings_that_cannot_be_read_are_refused_but_a_conflict_in_gitmodules_is_not(project):
    project.write(".gitmodules", '[submodule "a"]\n<<<<<<< HEAD\npath = a\n=======\npath = b\n>>>>>>> other\n')
    assert project.guarded("git log -1") == project.bare("git log -1")
    project.write(".home/.gitconfig", '[user]\nname = "unclosed\n')
    with pytest.raises(Unsafe, match="line 2 of git's settings"):
        project.guard("git log -1")
