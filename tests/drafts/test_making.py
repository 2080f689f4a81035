"""What a draft holds, for each shape of project."""

import os
import shutil

import pytest

from connectonion.core.errors import UserError
from connectonion.drafts.git import git_program
from connectonion.drafts.ignoring import rules_below
from support.drafts import OWNER, Owned, cases, contents, numbered, sh, write_files

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nCANARY\n-----END OPENSSH PRIVATE KEY-----\n"


def everything_in(agent):
    """Every byte that the caller can get at, git's objects unpacked."""
    files = b"".join(each[0] for each in contents(agent.files, skip=()).values() if isinstance(each, tuple))
    return os.fsdecode(files) + agent.sh("git cat-file --batch-all-objects --batch")


def test_an_untidy_project(tmp_path, private_home):
    ignore = "node_modules/\n.venv/\nvendor\n*.db\n.env\nbuild/\n"
    owner = Owned(tmp_path, {"app.py": "one\n", "gone.py": "x\n", ".gitignore": ignore, ".env.example": "A=\n"})
    write_files(private_home, {".config/git/ignore": ".idea/\n"})
    owner.sh("git tag -a v1 -m v1; git branch side; git remote add origin https://me:CANARY@example.com/app.git")
    owner.sh("echo stashed-work > app.py; git stash -q; echo two >> app.py; rm gone.py; mkfifo pipe")
    owner.sh("printf '#!/bin/sh\\nexit 1\\n' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit app.py")
    write_files(tmp_path, dict.fromkeys([".env", "node_modules/pkg/.env", "notes.db", "build/out"], "A=CANARY\n"))
    write_files(tmp_path, {"certs/server.pem": KEY, "new.py": "", "web/node_modules/pkg/index.js": "js\n"})
    write_files(tmp_path, {".venv/pyvenv.cfg": "", "vendor/lib/a.php": "", "vendor/lib/.git/config": "CANARY"})
    owner.sh("ln -s .env settings; ln -s app.py main.py; touch -d 2020-01-01 new.py")
    agent = owner.coder()

    given = {".gitignore", ".env.example", "app.py", "main.py", "new.py", "web/node_modules/pkg/index.js"}
    given |= {".venv/pyvenv.cfg", "vendor/lib/a.php"}
    assert contents(agent.files) == {path: each for path, each in contents(tmp_path).items() if path in given}
    assert not agent.files.is_relative_to(tmp_path)
    assert (agent.files / "new.py").stat().st_mtime == (tmp_path / "new.py").stat().st_mtime
    assert (agent.files / "app.py").stat().st_nlink == 1
    assert "CANARY" not in everything_in(agent) and "stashed-work" not in everything_in(agent)
    status = agent.sh("mkdir .idea; touch .idea/x; git status --short")
    assert status == " M app.py\n D gone.py\n?? main.py\n?? new.py\n"
    assert agent.sh("git branch; git tag; git stash list; git remote get-url origin").split() == [
        *("*", "main", "side", "v1", "https://example.com/app.git")
    ]
    assert owner.changed() == set()
    agent.sh("git stash -qu; git stash pop -q; git mv app.py lib.py; git commit -qam Move; git worktree add -q w side")
    assert agent.sh("git fsck --no-dangling; git log -1 --format=%an").strip() == "agent"


@pytest.mark.parametrize("secret", [".env", "deploy/id_rsa"])
def test_no_history_while_it_holds_a_secret(tmp_path, secret):
    owner = Owned(tmp_path, {"app.py": numbered("app"), secret: KEY, "keep/.env": "B=CANARY-tracked\n"})
    owner.sh(f"git rm -q {secret}; git commit -qm Oops")
    agent = owner.coder()
    assert agent.sh("git log --oneline | wc -l; git status --short; git ls-files").split() == ["1", "app.py"]
    assert "CANARY" not in everything_in(agent)

    agent.sh("echo more >> app.py; git commit -qam First; git mv app.py lib.py; git commit -qm Second")
    owner.draft("fetch", "agent")
    assert owner.sh("git log --format=%an:%s draft/agent").split() == [
        "agent:Second",
        "agent:First",
        "Own:Oops",
        "Own:Start",
    ]
    assert owner.sh("git ls-tree -r --name-only draft/agent").split() == ["keep/.env", "lib.py"]
    owner.draft("apply", "agent")
    assert contents(tmp_path).keys() == {"keep/.env", "lib.py"}


def test_a_file_that_becomes_a_secret_is_taken_out_with_its_history(tmp_path):
    files = {"app.py": "one\n", "conf/prod.txt": "CANARY-tracked\n", ".gitignore": "node_modules\n"}
    owner = Owned(tmp_path, files | {"node_modules/a/token": "CANARY-installed\n", "node_modules/a/a.js": ""})
    agent = owner.coder()
    agent.sh("git switch -qc fix; echo two >> app.py; git commit -qam Mine; echo three >> app.py; echo OWN=1 > .env")
    owner.configure(yaml="secrets: [conf/prod.txt, node_modules/a/token]")
    assert owner.changed() == {"app.py"}
    assert contents(agent.files).keys() == {"app.py", ".gitignore", ".env", "node_modules/a/a.js"}
    assert agent.sh("git log --format=%s fix; git status --short") == "Mine\nThe project's files\n M app.py\n?? .env\n"
    assert "CANARY" not in everything_in(agent)

    owner.draft("fetch", "agent")
    assert owner.sh("git diff --name-only main draft/agent") == "app.py\n"
    assert "only its files" in owner.draft("restore", "agent", "1").err
    assert "CANARY" not in everything_in(agent) and (agent.files / ".env").exists()


def test_lifting_the_secret_gives_the_history_at_the_next_update(tmp_path):
    owner = Owned(tmp_path, {"app.py": "", "prod.env": "A=harmless\n"})
    agent = owner.coder()
    for said in (owner.co("trust", "invite", "--role", "coder").err, owner.co("status").out):
        assert "no git history" in said and "co allow --public prod.env" in said
    owner.co("allow", "--public", "prod.env")
    assert "history" not in owner.co("status").out
    owner.draft("update", "agent")
    assert agent.sh("git log --format=%s; git status --short; cat prod.env") == "Start\nA=harmless\n"


def test_a_virtualenv_that_ignores_itself_comes_whole_and_once(tmp_path):
    owner = Owned(tmp_path, {"a": "", "tools/py/.gitignore": "*\n", "tools/py/pyvenv.cfg": "", "tools/py/bin/x": ""})
    assert contents(owner.coder().files) == contents(tmp_path) and owner.changed() == set()


def test_no_git_at_all(tmp_path):
    owner = Owned(
        tmp_path, {"a.txt": "a\n", ".env": "CANARY", "node_modules/x.js": "", "data.db": "rows"}, commit=False
    )
    (tmp_path / "empty").mkdir()
    agent = owner.coder()
    assert contents(agent.files).keys() == {"a.txt", "node_modules/x.js", "data.db"}
    agent.sh("echo b > empty/b.txt; echo x > node_modules/x.js; mkdir env __pycache__")
    agent.sh("touch env/pyvenv.cfg env/a.pth __pycache__/a.pyc")
    assert owner.changed() == {"empty/b.txt"}
    assert "no git repository" in owner.draft("fetch", "agent", code=1).err
    owner.draft("apply", "agent")
    assert (tmp_path / "empty/b.txt").read_text() == "b\n" and not (tmp_path / ".git").exists()


@cases(
    "script",
    [
        "git init -q -b main main; cd main; {commit}; git worktree add -q ../app -b work",
        "git init -q o; cd o; {commit}; echo 2 >> a; git commit -qam 2; git clone -q --depth 1 file://$PWD ../app",
        "git init -q -b main --object-format=sha256 app; cd app; {commit}",
        "git init -q -b main app; cd app; {commit}; git checkout -q --detach",
        "git init -q -b main app; cd app; echo 1 > a",
        "mkdir app; cd app; git init -q -b main --separate-git-dir .bare; {commit}",
        "git init -q app; cd app; mkdir far; echo x > far/b; git add far; {commit}; git sparse-checkout set near",
    ],
    ids=["linked worktree", "shallow", "sha256", "detached", "no commit", "git folder by another name", "sparse"],
)
def test_other_shapes_of_repository(tmp_path, script):
    sh(tmp_path, script.format(commit="echo 1 > a; git add a; git commit -qm 1"), OWNER)
    owner = Owned(tmp_path / "app", commit=False)
    agent = owner.coder()
    assert contents(agent.files).keys() == {"a"}
    agent.sh("echo mine >> a; git add -A; git commit -qm Mine; git fsck")
    owner.draft("fetch", "agent")
    assert owner.sh("git show --format=%s --name-only draft/agent").split() == ["Mine", "a"]
    assert owner.sh("git rev-list --count draft/agent") == agent.sh("git rev-list --count HEAD")
    owner.draft("apply", "agent")
    assert (owner.path / "a").read_text().endswith("mine\n")


def test_a_submodule_has_its_own_repository_and_its_files_are_applied(tmp_path):
    sh(
        tmp_path,
        "git init -q lib; cd lib; echo 1 > lib.c; echo '*.o' > .gitignore; git add .; git commit -qm Lib",
        OWNER,
    )
    owner = Owned(tmp_path / "app", {"a": "", ".gitignore": "*.h\n"})
    owner.sh("git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm Add; touch lib/old.o")
    agent = owner.coder()
    assert agent.sh("git status --short; git -C lib log --format=%s; git submodule status | cut -c1") == "Lib\n \n"
    agent.sh("cd lib; echo 2 >> lib.c; touch new.o new.h; git commit -qam In; cd ..; git commit -qam Out")
    assert owner.changed() == {"lib/lib.c", "lib/new.h"}
    assert "lib is a submodule" in owner.draft("fetch", "agent", code=1).err
    owner.draft("apply", "agent")
    assert owner.sh("git -C lib status --short") == " M lib.c\n?? new.h\n"


def test_large_files_of_git_lfs(tmp_path):
    owner = Owned(tmp_path, {"a": ""})
    owner.sh("git lfs install --local; git lfs track '*.bin'; seq 9 > m.bin; git add -A; git commit -qm 1")
    owner.sh("seq 99 > m.bin; git commit -qam 2; echo stashed-work > m.bin; git stash -q")
    agent = owner.coder()
    assert "stashed-work" not in everything_in(agent)
    assert agent.sh("git status --short; wc -l < m.bin; git checkout -q HEAD~ m.bin; wc -l < m.bin").split() == [
        "99",
        "9",
    ]
    agent.sh("seq 999 > m.bin; git commit -qam 3")
    assert "before you merge" not in owner.draft("fetch", "agent").err
    assert owner.sh("git cat-file --filters draft/agent:m.bin | wc -l") == "999\n"
    owner.draft("apply", "agent")
    assert owner.sh("wc -l < m.bin") == "999\n"


def test_a_project_inside_a_larger_repository(tmp_path):
    write_files(tmp_path, {"other/a": "CANARY-beside\n", "apps/web/a": "1\n", ".gitignore": "*.log\n/apps/*/dist/\n"})
    sh(tmp_path, "git init -q; git add -A; git commit -qm All", OWNER)
    owner = Owned(tmp_path / "apps/web", {"dist/old": ""}, commit=False)
    agent = owner.coder()
    assert contents(agent.files).keys() == {"a"} and "CANARY" not in everything_in(agent)
    agent.sh("echo 2 >> a; mkdir dist; touch dist/new x.log; git add -A; git commit -qm Mine")
    assert owner.changed() == {"a"}
    owner.draft("fetch", "agent")
    assert owner.sh("git diff --name-status HEAD draft/agent") == "M\tapps/web/a\n"
    (tmp_path / "p.diff").write_bytes(owner.draft("diff", "agent").stdout)
    assert owner.sh("git apply ../../p.diff; cat a") == "1\n2\n"


@pytest.mark.parametrize(
    ("rule", "below"),
    [
        ("*.o", "*.o"),
        ("/a/b/c", "/c"),
        ("a/*/c/", "/c/"),
        ("!/a/b/c", "!/c"),
        ("/a/x/c", ""),
        ("a/**/c", "/**/c"),
        ("/a", ""),
    ],
)
def test_ignore_rules_from_a_folder_above(rule, below):
    assert rules_below(rule.encode(), "a/b").decode().strip() == below


def test_a_narrower_read_and_write(tmp_path):
    role = "  docs: {extends: coder, read: [docs, src], write: [docs]}"
    files = {"docs/a.md": "", "src/a.py": "", "private/plan": "CANARY-private\n", ".gitignore": "*.tmp\n"}
    owner = Owned(tmp_path, files, yaml=role)
    agent = owner.coder(role="docs")
    assert contents(agent.files).keys() == {"docs/a.md", "src/a.py"} and "CANARY" not in everything_in(agent)
    agent.sh("echo x | tee docs/a.md src/a.py docs/a.tmp; mkdir private; echo x > private/plan")
    assert "src/a.py is outside what this caller may write" in owner.draft("apply", "agent").err
    assert owner.sh("git status --short --ignored | grep -v .co") == " M docs/a.md\n"

    owner.configure(yaml=role.replace(", src", ""))
    owner.co("trust", "list")
    assert owner.changed() == set() and not (agent.files / "src/a.py").exists()
    assert "src/a.py" not in agent.sh("git log --all --name-only")


def test_ignored_paths_that_read_names_are_shown_and_not_copied(tmp_path):
    files = {
        ".gitignore": "data/\nmodels/*.pt\nout/\n",
        "data/big": "",
        "models/a.pt": "",
        "models/a.md": "",
        "out/x": "",
    }
    owner = Owned(tmp_path, files, coder="read: [data, models], write: [out]")
    agent = owner.coder()
    with owner.opened() as draft:
        assert draft.project.shown_read_only() == ["data", "models/a.pt"]
    assert contents(agent.files).keys() == {".gitignore", "models/a.md", "out/x"}


@pytest.mark.parametrize("path", ["big.bin", "node_modules/big.bin"])
def test_a_project_past_draft_bytes_is_refused_and_leaves_nothing(tmp_path, private_home, path):
    owner = Owned(tmp_path, {".gitignore": "node_modules\n"}, yaml="limits: {draft_bytes: 1M}")
    owner.sh(f"mkdir node_modules; truncate -s 50G {path}")
    with pytest.raises(UserError, match=r"more than 1 MiB, the host's draft_bytes limit.*host.yaml"):
        owner.coder()
    assert [each.name for each in private_home.glob(".co/kept/*/*/draft*")] == []


def test_a_huge_file_in_the_draft_is_named_at_once(tmp_path):
    owner = Owned(tmp_path, {"a": ""})
    owner.coder().sh("truncate -s 1T huge")
    assert "with huge, the draft's new files come to more than 20 GiB" in owner.draft("diff", "agent", code=1).err


@pytest.mark.parametrize("version", [None, "2.34.1"])
def test_a_host_with_no_git_or_an_old_one_names_the_fix(tmp_path, monkeypatch, version):
    owner, programs = Owned(tmp_path / "app", {"a": ""}), tmp_path / "bin"
    if version:
        write_files(programs, {"git": f"#!{shutil.which('sh')}\necho git version {version}\n"})
        (programs / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    git_program.cache_clear()
    with pytest.raises(UserError, match=rf"{version or 'no git'}.*apt install git.*draft: false"):
        owner.coder()
