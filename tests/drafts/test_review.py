"""`co draft diff`, `apply`, `revert`, `fetch` and `discard`."""

import os
import shutil
import struct
import subprocess

import pytest

from support.drafts import Owned, cases, contents, numbered, on_a_terminal, sh
from support.hosts import CO

FILES = {"a.txt": numbered("a"), "b.txt": numbered("b"), "lib/c.txt": numbered("c"), ".gitignore": "*.log\nout/\n"}
EVERY_KIND = r"""
sed -i 's/a 3$/three/' a.txt; mv b.txt renamed.txt; chmod +x .gitignore; rm -r lib; echo file > lib
head -c 3000 /dev/urandom > data.bin; ln -s a.txt link; touch empty; printf 'no end' > 'sp ace"q\b'
echo x > $'new\nline'; echo x > größe; echo x > $'latin\xe9'; echo x > ./-rf; echo x > ':(glob)*'
mkdir -p deep/er; printf 'dos\r\n' > deep/er/crlf; printf '\e]0;title\a\e[2Jhidden\rshown\n' > $'esc\e[31m'
"""


@pytest.fixture
def owner(tmp_path):
    return Owned(tmp_path / "app", FILES)


@pytest.fixture
def agent(owner):
    return owner.coder()


def test_every_kind_of_change_arrives_by_apply_and_by_the_patch(owner, agent, tmp_path):
    before = contents(owner.path)
    shutil.copytree(owner.path, tmp_path / "copy")
    agent.sh(EVERY_KIND)
    patch = owner.draft("diff", "agent").stdout
    assert b"rename from b.txt" in patch and "größe".encode() in patch
    assert b"\x1b" not in patch and rb"# +\x1b]0;title\x07\x1b[2Jhidden\rshown" in patch
    assert contents(owner.path) == before

    subprocess.run(["git", "apply"], cwd=tmp_path / "copy", input=patch, check=True, capture_output=True)
    assert "\x1b" not in owner.draft("diff", "agent", "--stat").out + owner.draft("apply", "agent").out
    assert contents(owner.path) == contents(tmp_path / "copy") == contents(agent.files)
    assert owner.draft("diff", "agent").out == "" and owner.sh("git diff --cached; git stash list") == ""

    owner.draft("revert", "agent")
    assert contents(owner.path) == before and not (owner.path / "deep").exists()
    assert owner.draft("diff", "agent").stdout == patch
    assert "no apply" in owner.draft("revert", "agent", code=1).err


def test_a_terminal_gets_colour_and_a_pager_and_none_of_the_callers_escapes(owner, agent):
    agent.sh(EVERY_KIND + "printf 'if (x) \u202e{ }\\n' > bidi.c")
    shown = on_a_terminal(owner.path, "draft", "diff", "agent")
    assert b"paged:\x1b[32m+three\x1b[m" in shown and b"paged:\x1b[31m-a 3\x1b[m" in shown
    assert b"(binary data)" in shown and b"literal" not in shown and rb"\u202e" in shown
    assert b"\x1b]" not in shown and b"\x1b[2J" not in shown and b"\a" not in shown


def test_apply_gives_a_file_no_acl_that_its_folder_hands_down(owner, agent):
    entries = [(1, 6, -1), (2, 6, 12345), (4, 4, -1), (16, 6, -1), (32, 0, -1)]  # with one for user 12345
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(owner.path, "system.posix_acl_default", acl)
    agent.sh("echo more >> a.txt")
    owner.draft("apply", "agent")
    assert "system.posix_acl_access" not in os.listxattr(owner.path / "a.txt")


def test_apply_and_revert_merge_with_what_the_owner_did(owner, agent):
    agent.sh("sed -i 's/a 2$/agent/' a.txt; sed -i 's/b 2$/agent/' b.txt")
    owner.sh("sed -i 's/a 9$/owner/' a.txt; chmod 640 a.txt; git mv b.txt moved.txt")
    os.setxattr(owner.path / "a.txt", "user.tag", b"kept")
    assert owner.listed()["agent"] | {"bytes": 0} == {
        "name": "agent",
        "address": agent.address,
        "changed": 2,
        "commits": 0,
        "bytes": 0,
        "behind": True,
    }
    assert owner.draft("apply", "agent").out == "changed a.txt\nchanged moved.txt\n"
    assert owner.sh("grep -h 'agent\\|owner' *.txt; stat -c %a a.txt").split() == ["agent", "owner", "agent", "640"]
    assert os.getxattr(owner.path / "a.txt", "user.tag") == b"kept"

    owner.sh("sed -i 's/a 18$/later/' a.txt; sed -i 's/agent/mended/' moved.txt")
    before = contents(owner.path)
    assert "moved.txt" in owner.draft("revert", "agent", code=1).err and contents(owner.path) == before
    owner.sh("sed -i 's/mended/agent/' moved.txt")
    owner.draft("revert", "agent")
    assert owner.sh("grep -h 'agent\\|owner\\|later' *.txt").split() == ["owner", "later"]


@cases(
    ("theirs", "ours", "named"),
    [
        ("sed -i 's/a 2$/x/' a.txt", "sed -i 's/a 2$/y/' a.txt", "a.txt"),
        ("echo x >> a.txt", "rm a.txt", "a.txt"),
        ("echo x > new", "echo y > new", "new"),
        ("mkdir new; echo x > new/a", "echo y > new", "new"),
        ("rm -r lib; echo x > lib", "echo y > lib/kept.log", "lib"),
        ("mkdir new; echo x > new/a", "mkdir ../outside; ln -s ../outside new", "new"),
        ("mkdir new; echo x > new/a", "mkfifo new", "new"),
    ],
)
def test_a_conflict_writes_nothing(owner, agent, theirs, ours, named):
    agent.sh(f"echo fine >> b.txt; {theirs}")
    owner.sh(ours)
    before = contents(owner.path.parent)
    assert f"\n  {named}\n" in owner.draft("apply", "agent", code=1).err
    assert contents(owner.path.parent) == before
    owner.draft("apply", "agent", "b.txt")
    assert (owner.path / "b.txt").read_text().endswith("fine\n") and "b.txt" not in owner.changed()


def test_paths_count_from_the_current_folder(owner, agent):
    agent.sh("echo x | tee -a a.txt lib/c.txt library")
    assert owner.draft("diff", "agent", "--stat", ".", cwd="lib").out.startswith(" lib/c.txt |    1 +\n 1 file")
    assert "no change at b.txt" in owner.draft("apply", "agent", "lib", "b.txt", code=1).err
    assert "not in the project" in owner.draft("apply", "agent", "../x", code=2).err
    assert owner.draft("apply", "agent", "lib/").out == "changed lib/c.txt\n"
    assert owner.changed() == {"a.txt", "library"}


def test_apply_refuses_a_draft_that_changed_since_that_users_diff(owner, agent, monkeypatch):
    agent.sh("echo seen >> a.txt")
    owner.draft("diff", "agent")
    agent.sh("cp -p a.txt x.log; sed s/seen/evil/ x.log > a.txt; touch -r x.log a.txt")
    with monkeypatch.context() as another:
        another.setenv("CO_ADMIN", "0x" + "1" * 64)
        owner.draft("diff", "agent")
    assert "changed since your last diff" in owner.draft("apply", "agent", code=1).err
    assert owner.sh("git status --short") == ""

    owner.draft("diff", "agent")
    owner.sh("echo mine >> b.txt")
    owner.draft("update", "agent")
    agent.sh("git checkout -q b.txt")  # the same files as were seen, but now they undo the owner's edit
    assert "changed since your last diff" in owner.draft("apply", "agent", code=1).err
    owner.draft("diff", "agent")
    agent.sh("touch x.log; git commit -qam Done")
    owner.draft("apply", "agent")


def test_a_diff_of_some_paths_vouches_for_no_other(owner, agent):
    agent.sh("echo 1 > one")
    owner.draft("diff", "agent")
    agent.sh("echo 2 > two; echo 3 > three")
    for path in ("one", "nosuch", "three"):
        owner.draft("diff", "agent", path)
    assert "your last diff of them:\n  two\n" in owner.draft("apply", "agent", code=1).err
    assert owner.draft("apply", "agent", "one", "three").out.split()[1::2] == ["one", "three"]
    owner.draft("diff", "agent", "two")
    assert owner.draft("apply", "agent").out.split() == ["added", "two"]


def test_an_apply_that_writes_nothing_leaves_the_last_one_to_take_back(owner, agent):
    agent.sh("echo 1 > one")
    owner.draft("apply", "agent")
    for side in (owner, agent):
        side.sh("echo 2 > two")
    assert "has those changes already" in owner.draft("apply", "agent").err
    assert owner.draft("revert", "agent").out.split() == ["deleted", "one"]
    assert owner.changed() == {"one"}


def test_what_apply_never_writes(tmp_path):
    files = {"a.txt": "", ".gitignore": ".husky/_\n.venv\n*.db\n", "cert.pem": "public\n", "policy.yaml": ""}
    owner = Owned(tmp_path, files | {".env": "A=1", "notes.db": "rows", ".venv/pyvenv.cfg": ""}, commit=False)
    owner.sh("mv .co/host.yaml policy.yaml; ln -s ../policy.yaml .co/host.yaml")
    owner.sh("git init -q; git add a.txt .gitignore cert.pem; touch kept.db; git add -f kept.db; git commit -qm 1")
    agent = owner.coder()
    before = contents(tmp_path, skip=(".co",))
    agent.sh(
        """: > .gitignore; mkdir -p .husky/_ .co sub/.co sub/.git/hooks .GIT 'git~1' '.git ' $'.g\u200cit'
        for path in .husky/_/pre-commit .venv/a.pth notes.db .env sub/.env .co/host.yaml sub/.co/host.yaml \\
            policy.yaml sub/.git/hooks/x .GIT/config 'git~1/config' '.git /config' $'.g\u200cit/config' kept.db; do
            echo x >> "$path"
        done
        echo '-----BEGIN RSA PRIVATE KEY-----' > cert.pem; ln -s .env leak"""
    )
    shown = owner.draft("diff", "agent", "--stat")
    assert owner.changed() == {".gitignore", "kept.db"}
    assert ".env is a secret" in shown.err and ".husky/_/pre-commit is ignored by the project" in shown.err
    owner.draft("apply", "agent")
    assert contents(tmp_path, skip=(".co",)) == before | {".gitignore": (b"", False), "kept.db": (b"x\n", False)}
    assert "changed since" in owner.draft("apply", "agent", code=1).err  # no longer ignored, but not yet seen


def test_a_callers_own_diff_is_bounded_by_output_bytes(owner, agent, monkeypatch):
    owner.configure(yaml="limits: {output_bytes: 1M}")
    agent.sh("truncate -s 2M big; echo x >> a.txt")
    monkeypatch.setenv("CO_DRAFT_OF", agent.address)
    assert "more than 1 MiB" in owner.draft("diff", code=1).err and "+x\n" in owner.draft("diff", "a.txt").out


def test_the_drafts_own_ignore_rules_keep_its_builds_out(owner, agent):
    agent.sh("mkdir -p gen cache; touch gen/{a,keep} cache/x")
    agent.sh("mkdir -p .venv/bin lib/conda/conda-meta; touch .venv/{pyvenv.cfg,bin/x} lib/conda/x")
    assert owner.changed() == {"gen/a", "gen/keep", "cache/x"}
    agent.sh("printf 'gen/*\\n!gen/keep\\n*.txt\\n' >> .gitignore; echo '*' > cache/.gitignore; echo x >> a.txt")
    assert owner.changed() == {".gitignore", "gen/keep", "a.txt"}
    agent.sh(": > cache/.gitignore")
    assert owner.changed() == {".gitignore", "gen/keep", "a.txt", "cache/x", "cache/.gitignore"}


def test_files_that_start_code_by_themselves_are_marked(owner, agent):
    owner.sh("git config core.hooksPath tools/hooks")
    marked = [".envrc", "web/.vscode/tasks.json", ".github/workflows/ci.yml", "tools/hooks/pre-push", "package.json"]
    agent.sh(f"for f in {' '.join(marked)} plain.py; do mkdir -p $(dirname $f); echo x > $f; done; ln -s /opt far")
    owner.configure(yaml="public: [.envrc]")
    for text in (owner.draft("diff", "agent").out, owner.draft("diff", "agent", "--stat").out):
        lines = [line.lstrip("# ") for line in text.splitlines()]
        assert {line.split()[0] for line in lines if "starts code by itself" in line} == set(marked)
        assert any(line.startswith("far ") and "leads out of the project" in line for line in lines)


def test_fetch_brings_commits_and_changes_no_file(owner, agent):
    assert "has made no commit" in owner.draft("fetch", "agent", code=1).err
    agent.sh("git switch -qc fix; echo 1 >> a.txt; git commit -qam One; git switch -q main")
    owner.sh("echo later >> b.txt; git commit -qam Later; echo dirty >> a.txt")
    before = contents(owner.path)
    owner.draft("fetch", "agent")
    assert owner.sh("git log --format=%s draft/agent; git fsck").split() == ["One", "Start"]
    assert contents(owner.path) == before and owner.listed()["agent"]["commits"] == 1

    agent.sh("git switch -q fix; git commit -q --amend -m Amended")
    owner.draft("fetch", "agent")
    owner.sh("git stash -q; git switch -q draft/agent; git commit -q --allow-empty -m Own")
    assert "checked out" in owner.draft("fetch", "agent", code=1).err
    owner.sh("git switch -q main")
    assert "commits of its own" in owner.draft("fetch", "agent", code=1).err
    assert owner.sh("git log --format=%s draft/agent").split() == ["Own", "Amended", "Start"]


def test_fetch_names_what_the_diff_did_not_show(owner, agent):
    def unseen():
        return owner.draft("fetch", "agent").err.partition("Read them before you merge:")[2].split()

    agent.sh("echo 1 >> a.txt; git commit -qam One; echo uncommitted >> b.txt")
    assert unseen() == []
    agent.sh("echo all: > GNUmakefile; git add GNUmakefile; git commit -qm Hidden; rm GNUmakefile")
    assert "GNUmakefile" not in owner.draft("diff", "agent").out
    assert unseen() == ["GNUmakefile"]
    agent.sh("echo 2 >> a.txt; git commit -qm Later a.txt")
    assert unseen() == ["GNUmakefile", "a.txt"]
    agent.sh("echo x > dump; git add dump; git commit -qm In; git rm -q dump GNUmakefile; git commit -qm Out")
    owner.draft("diff", "agent")
    assert unseen() == ["GNUmakefile", "dump"]


def test_fetch_takes_converted_line_endings_for_no_difference(owner, agent):
    agent.sh(r"echo '* text=auto' > .gitattributes; printf 'a\r\nb\r\n' > dos.txt; git add -A; git commit -qm One")
    assert "before you merge" not in owner.draft("fetch", "agent").err
    owner.draft("discard", "agent")


def test_a_folder_that_cannot_be_read_is_left_out_alone(owner, agent):
    agent.sh("mkdir -p new/locked; echo ok > new/good; chmod 0 new/locked")
    without_roots_rights = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = [*without_roots_rights, CO, "draft", "diff", "agent", "--stat"]
    done = subprocess.run(command, cwd=owner.path, capture_output=True, text=True, check=True)
    assert "new/good" in done.stdout and done.stderr == "Left out: new/locked could not be read.\n"


def test_fetch_names_the_uncommitted_files_that_would_stop_a_merge(owner):
    owner.sh("echo mine >> a.txt; echo mine >> b.txt; mkdir new; echo mine > 'new/my notes'")
    owner.coder().sh("git add a.txt new; echo 1 >> lib/c.txt; git add lib; git commit -qm One")
    said = owner.draft("fetch", "agent").err
    assert said.endswith("Commit or stash these before you merge:\n  a.txt\n  new/my notes\n")
    owner.sh("git stash -qu; git merge -q draft/agent")


@cases(
    ("script", "said"),
    [
        ("add x.log; git rm -q x.log; git commit -qm Gone", "x.log is ignored"),
        ("add .env", ".env is a secret"),
        ("mkdir -p .co; add .co/host.yaml", ".co/host.yaml is git's own, or a host's"),
        (
            "git switch -qc s; add s; git switch -q main; add m; git merge -q --no-commit s; add x.log",
            "x.log is ignored",
        ),
        ("git checkout -q --orphan new; add x", "not on top of"),
        (
            'inner=$(git ls-tree HEAD a.txt | git mktree); tree=$(printf "040000 tree $inner\\t.Git" | git mktree)\n'
            "git update-ref HEAD $(git commit-tree -p HEAD -m x $tree)",
            "hasDotgit",
        ),
    ],
)
def test_fetch_refuses_commits_that_touch_what_apply_would_not_write(owner, agent, script, said):
    agent.sh(f"add() {{ echo x > $1; git add -f $1; git commit -qm $1; }}; {script}")
    objects = owner.sh("git count-objects -v; git branch")
    assert said in owner.draft("fetch", "agent", code=1).err
    assert owner.sh("git count-objects -v; git branch") == objects


@cases(
    ("work", "saving"),
    [
        ("echo x >> a.txt", "apply"),
        ("echo x >> a.txt; git commit -qam 1; echo y >> a.txt", "apply"),
        ("echo x >> a.txt; git commit -qam 1", "fetch"),
        ("git switch -qc side; echo x >> a.txt; git commit -qam 1; git switch -q main", "fetch"),
        ("echo x >> a.txt; git stash -q", None),
        ("echo x > new; git stash -uq", None),
        ("echo x > id_rsa", None),
    ],
)
def test_discard_keeps_work_that_was_neither_applied_nor_fetched(owner, agent, work, saving):
    agent.sh(work)
    assert "--force" in owner.draft("discard", "agent", code=1).err and agent.files.exists()
    if saving:
        owner.draft(saving, "agent")
    owner.draft("discard", "agent", *([] if saving else ["--force"]))
    assert not agent.files.parent.exists() and owner.listed() == {}
    assert "agent has no draft" in owner.draft("diff", "agent", code=1).err


def test_discard_deletes_any_tree_and_follows_no_link(owner, agent, tmp_path):
    sh(tmp_path, "mkdir outside; touch outside/kept")
    agent.sh(f"ln -s {tmp_path}/outside out; mkdir -p {'d/' * 1500}; mkdir -p locked/in; chmod 0 locked/in locked")
    assert "could not be read" in owner.draft("diff", "agent").err
    (agent.files.parent / "draft.json").write_text('{"version": 1}')
    assert "is damaged" in owner.draft("diff", "agent", code=1).err
    owner.draft("discard", "agent", "--force")
    assert not agent.files.parent.exists() and (tmp_path / "outside/kept").exists()
