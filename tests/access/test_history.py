"""What a repository holds of the files that are secrets now, and the logins in its own files."""

import hashlib
import os
import subprocess

import pytest

from connectonion.access import git_objects, stamps
from connectonion.access.git import repository_at
from connectonion.access.history import UNREADABLE, files_with_logins, secrets_in_history
from connectonion.access.rules import SecretSettings
from connectonion.access.secrets import Secrets
from connectonion.core.quick_work import NeedsThread, on_event_loop
from support.toolsets import newest

PASSWORD = "DB_PASSWORD=CANARY-0123456789"
KEY = "-----BEGIN PRIVATE KEY-----"


class Repo:
    def __init__(self, root, init="git init -qb main", **settings):
        self.top = root.resolve() / "project"
        self.top.mkdir()
        self.secrets = Secrets(str(self.top), str(root / "home"), SecretSettings(**settings))
        self.sh(f"{init}; echo 'print(1)' > app.py; save")

    def sh(self, script):
        """`save` commits everything, and `put FILE` writes a password into it."""
        prelude = f"""save() {{ git add -Af; git commit -qm x; }}
            put() {{ mkdir -p "$(dirname "$1")"; echo {PASSWORD} > "$1"; }}"""
        names = {f"GIT_{role}_{part}": "a" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
        env = {"PATH": os.environ["PATH"], "HOME": str(self.top.parent), **names}
        done = subprocess.run(["bash", "-ec", f"{prelude}\n{script}"], cwd=self.top, env=env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def held(self, folder="."):
        return secrets_in_history(self.secrets, repository_at(os.path.normpath(self.top / folder)))

    def logins(self):
        found = files_with_logins(repository_at(str(self.top)))
        return {os.path.relpath(path, self.top / ".git"): text for path, text in found.items()}


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path, secrets=("conf/prod.yml",))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("put .env; save; git rm -q .env; save; git gc -q", ".env"),
        ("put 'a b/\né/prod.env'; save; git reset -q --hard HEAD~; rm -r .git/logs .git/ORIG_HEAD", "a b/\né/prod.env"),
        ("put conf/prod.yml; git stash -qu", "conf/prod.yml"),
        ("put a/.env; git add a; rm -r a", "a/.env"),
        ("put conf/prod.yml; git add conf; git write-tree; git rm -qrf conf", "conf/prod.yml"),
        ("put .env; git add .env; git reset -q", ".env"),
        ("put a/.env; git add a; git reset -q; echo ANOTHER=setting >> a/.env", "a/.env"),
        ("put notes.txt; save; mv notes.txt .env", ".env"),
        ("git worktree add -q ../other; cd ../other; put conf/prod.yml; git add conf; rm -r conf", "conf/prod.yml"),
        ("git worktree add -q ../other; cd ../other; put .env; git add .env; git reset -q", "../other/.env"),
        (f"echo {KEY} > a.pem; save; echo certificate > a.pem; save", "a.pem"),
        (
            "put tests/.env; save; git mv tests conf; save; git rm -qr conf; mkdir tests; touch tests/.env; save",
            "conf/.env",
        ),
        (
            "git checkout -qb b; put b; save; git checkout -q main; git merge -q --no-ff --no-commit b; put .env; save",
            ".env",
        ),
        (
            "git init -q ../o; (cd ../o; put .env; save); echo $PWD/../o/.git/objects > .git/objects/info/alternates",
            ".env",
        ),
        (
            """git clone -q . ../lib; (cd ../lib; put .env; save)
            git -c protocol.file.allow=always submodule -q add ../lib deps/lib; git submodule -q deinit -f deps/lib""",
            "deps/lib/.env",
        ),
    ],
)
def test_a_version_is_found_wherever_git_keeps_it(repo, script, expected):
    assert repo.held() == ()
    repo.sh(script)
    assert repo.held() == (expected,)


def test_what_is_public_does_not_count(repo):
    repo.sh(
        """put .env.example; echo A=1 > .env.test; put tests/.env; echo certificate > a.pem; touch empty.py
        echo {} > a.json; ln -s /nowhere .env.local; save; git rm -q empty.py a.json; git write-tree
        cp .env.example .env; echo NEWER=default >> .env.example; git add .env.example; echo NEWEST=1 >> .env.example
        save_these() { git commit -qam x; }; save_these; touch prod.env; echo {} > secrets.yaml
        mkdir -p .co/jobs; git show HEAD:app.py > .co/jobs/output; echo 'print(2)' > app.py; save_these"""
    )
    assert repo.held() == ()


def test_the_answer_follows_the_index_the_settings_and_pruning(repo):
    repo.sh("put .env.test; save")
    assert repo.held() == ()
    repo.sh("git rm -q --cached .env.test")
    assert repo.held() == (".env.test",)
    repository = repository_at(str(repo.top))
    assert (
        secrets_in_history(Secrets(str(repo.top), "/nowhere", SecretSettings(public=(".env.test",))), repository) == ()
    )
    repo.sh("git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now")
    assert repo.held() == ()


def test_a_file_counts_once_a_secret_links_to_it(repo):
    repo.sh("put shared/values; save")
    assert repo.held() == ()
    repo.sh("ln -s shared/values .env")
    assert "shared/values" in repo.held()


def test_a_copy_that_lfs_keeps_is_found(repo):
    name = hashlib.sha256(f"{PASSWORD}\n".encode()).hexdigest()
    repo.sh("put .env")
    assert repo.held() == ()
    repo.sh(f"put .git/lfs/objects/{name[:2]}/{name[2:4]}/{name}")
    assert repo.held() == (".env",)


@pytest.mark.parametrize("options", ["--object-format=sha256", "--ref-format=reftable"])
def test_newer_formats_and_shallow_and_partial_clones(tmp_path, monkeypatch, options):
    monkeypatch.setenv("PATH", f"{newest()}:{os.environ['PATH']}")
    repo = Repo(tmp_path, f"git init -q {options}")
    repo.sh(
        """put a.env; save; git mv a.env b.env; echo MORE=1 >> b.env; save; git config uploadpack.allowFilter true
        git clone -q --depth 1 file://$PWD shallow; git clone -q --filter=blob:none file://$PWD partial
        echo API_KEY=CANARY-never-committed > .env; git add .env; git reset -q"""
    )
    assert repo.held() == (".env", "a.env", "b.env")
    assert repo.held("shallow") == ("b.env",)
    assert repo.held("partial") == ("a.env", "b.env")


def test_it_fails_closed(repo, monkeypatch):
    repo.sh(
        """mkdir a; echo text > a/b; save; id=$(git rev-parse HEAD:a)
        mv .git/objects/${id:0:2}/${id:2} saved; echo $id > id"""
    )
    assert repo.held() == UNREADABLE
    repo.sh("id=$(cat id); mv saved .git/objects/${id:0:2}/${id:2}")
    assert repo.held() == ()
    monkeypatch.setattr(git_objects, "MAX_OBJECTS", 5)
    repo.sh("save")
    assert repo.held() == UNREADABLE


def test_git_is_asked_only_about_what_is_new(repo, monkeypatch):
    monkeypatch.setattr(stamps, "CLOCK_TICK_NS", 0)
    repo.sh("for n in $(seq 60); do echo $n > $n.txt; done; save; git init -q ../empty")
    assert repo.held() == ()
    asked, run = [], subprocess.run
    repo.sh("put .env; save")
    monkeypatch.setattr(subprocess, "run", lambda argv, **more: asked.append((argv, more)) or run(argv, **more))
    assert repo.held() == (".env",)
    assert not any("--batch-all-objects" in argv for argv, _ in asked)
    assert sum(more["input"].count(b"\n") for _, more in asked) == 5  # three objects, one commit, one pair of trees
    asked.clear()
    assert repo.held("../empty") == ()
    token = on_event_loop.set(True)
    try:
        assert (repo.held(), repo.held("../empty"), asked) == ((".env",), (), [])
        (repo.top / ".git/objects/pack/new").touch()
        with pytest.raises(NeedsThread):
            repo.held()
    finally:
        on_event_loop.reset(token)


def test_a_repositorys_settings_start_no_program(repo):
    repo.sh("put .env; save; git config core.fsmonitor 'touch marker; false'")
    assert repo.held() == (".env",)
    assert not (repo.top / "marker").exists()


def test_each_login_is_cleaned_and_the_rest_is_kept(repo):
    repo.sh("git remote add plain ssh://git@example.invalid/a.git; git config credential.helper 'cache --timeout=60'")
    assert repo.logins() == {}
    before = repo.sh("git config --list --local").splitlines()
    repo.sh(
        """git remote add hub 'https://me:CANARY@example.invalid/a "b".git'
        git config url.https://CANARY@example.invalid/.insteadOf hub:
        git config http.https://example.invalid/.extraheader 'AUTHORIZATION: basic CANARY'
        git config --add credential.helper '!f() { echo "password=CANARY"; }; f'
        git config sendemail.smtpPass CANARY
        echo '# was https://me:CANARY@example.invalid' >> .git/config
        git config include.path more; git config -f .git/more github.token CANARY
        git config -f .git/config.worktree remote.a.url https://CANARY@example.invalid
        git init -q --bare .git/modules/deps/lib; git -C .git/modules/deps/lib remote add a https://a:CANARY@example.invalid
        git worktree add -q ../other
        echo 'id branch of https://a:CANARY@example.invalid/a' > .git/worktrees/other/FETCH_HEAD
        GIT_REFLOG_ACTION='pull https://a:CANARY@example.invalid/a' git commit -q --allow-empty -m x"""
    )
    found = repo.logins()
    assert set(found) == set(repo.sh("cd .git; grep -rl CANARY * ").split())
    assert not any(b"CANARY" in text for text in found.values())
    assert b"pull https://example.invalid/a: x\n" in found["logs/HEAD"]
    (repo.top / "cleaned").write_bytes(found["config"])
    assert set(repo.sh("git config --list -f cleaned").splitlines()) - set(before) == {
        'remote.hub.url=https://example.invalid/a "b".git',
        "remote.hub.fetch=+refs/heads/*:refs/remotes/hub/*",
        "url.https://example.invalid/.insteadof=hub:",
        "include.path=more",
    }
    assert set(before) <= set(repo.sh("git config --list -f cleaned").splitlines())


def test_settings_that_cannot_be_read_are_emptied(repo):
    repo.sh('echo \'[remote "a"] url = "https://CANARY@example.invalid\' >> .git/config')
    assert repo.logins() == {"config": b""}


@pytest.mark.parametrize("options", ["", "--object-format=sha256"])
def test_a_reftable_keeps_its_refs_and_loses_the_logs_that_hold_a_login(tmp_path, monkeypatch, options):
    monkeypatch.setenv("PATH", f"{newest()}:{os.environ['PATH']}")
    repo = Repo(tmp_path, f"git init -q --ref-format=reftable {options}")
    repo.sh("seq -f 'create refs/heads/branch-%g HEAD' 400 | git update-ref --stdin")
    assert repo.logins() == {}
    repo.sh("git update-ref -m 'pull https://a:CANARY@example.invalid' refs/heads/last HEAD; git pack-refs")
    refs, found = repo.sh("git for-each-ref"), repo.logins()
    assert "CANARY" in repo.sh("git log -g --all") and len(found) == 1
    for name, cleaned in found.items():
        (repo.top / ".git" / name).unlink()  # git never changes one in place
        (repo.top / ".git" / name).write_bytes(cleaned)
    assert repo.sh("git for-each-ref") == refs
    assert "CANARY" not in repo.sh("git log -g --all") and repo.logins() == {}
