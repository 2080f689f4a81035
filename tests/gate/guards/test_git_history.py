"""No shipped git command shows a secret or a login, at any revision. Each test runs on two versions of git."""

import shutil
import subprocess
from contextlib import suppress

import pytest

from connectonion.access import git_objects
from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError, Secrets
from connectonion.gate.guards.git import tables
from connectonion.gate.guards.request import OutOfScope, Unsafe

pytestmark = pytest.mark.xdist_group("git-history")

UNTIDY = """
save() { git add -f -- "${@:2}"; git commit -qm "$1"; }
secret() { printf 'HOST=db.example.invalid\\nPORT=5432\\nNAME=shop\\nTOKEN=%s\\n' "$2" > "$1"; }
git commit -qam 'Work in progress'
secret .env CANARY-one; echo A=1 > .env.test; save 'Add settings' .env .env.test
mkdir conf; echo CANARY-two > conf/prod.yml; echo public > conf/dev.yml; save 'Add conf' conf
git checkout -qb side; secret .env CANARY-side; echo side > side.txt; save Side .env side.txt
git checkout -q main; secret .env CANARY-main; save Main .env
git merge -q side > /dev/null || true; secret .env CANARY-merged; save Merge .env
git commit -q --allow-empty -m Empty
secret .env.sample replace-me; git rm -q --cached .env; save 'Keep only a sample' .env.sample
git tag -am Blob blob HEAD~:.env; git tag folder HEAD:conf
seq -f 'CANARY-renamed-%g' 20 > old.txt; save Old old.txt
git mv old.txt prod.env; echo MORE=1 >> prod.env; save Rename prod.env
git mv notes.txt docs/notes.txt; echo CANARY-three > conf/prod.yml; echo changed >> conf/dev.yml; save Move conf
printf -- '-----BEGIN PRIVATE KEY-----\\nCANARY\\n' > 'src/a [1].pem'; echo certificate > src/b.pem; save Keys src
cp conf/prod.yml copy.txt; save Copy copy.txt; echo scrubbed > copy.txt; save Scrub copy.txt
echo CANARY-stash > conf/prod.yml; echo CANARY-new > new.env; echo stashed >> README.md; git stash -qu
echo CANARY-lost > lost.env; save Lost lost.env; git reset -q --hard HEAD~
echo CANARY-dangling > gone.env; git add gone.env; git rev-parse :gone.env > .git/dangling; git rm -qf gone.env
git init -q .home/lib; (cd .home/lib; secret .env CANARY-lib; echo lib > a; git add .
 git -c user.name=a -c user.email=a commit -qm Lib)
git -c protocol.file.allow=always submodule -q add "$PWD/.home/lib" lib; git commit -qm Lib
git worktree add -q ../linked -b linked; git clone -q --bare . ../bare.git; git gc -q --no-prune
echo CANARY-staged > conf/prod.yml; git add conf; echo CANARY-working > conf/prod.yml; git rm -q --cached prod.env
echo B=2 >> .env.test; echo working >> copy.txt
"""

LEAKS = """
    log -p|log -p --all --reflog|log -p -m|log --cc|log -c|log -p --first-parent|log -p -g|log -g -p -m --all
    |log -U0 -R|log -p --word-diff|log -p -M -C --find-copies-harder|log -p --reverse|log --binary -a|log -p -S CANARY
    |log -p -G CANARY --pickaxe-all|log -p -- .env|log -p -- ':/*.env' :/conf|log -p -- ':(top,icase).ENV'
    |log -p --full-diff -- :/conf/dev.yml|log -p --follow -- :/.env.sample|log -p --follow -M10% -- :/.env.sample
    |log -L1,4:TOP/.env.sample|log -L1,1:TOP/conf/prod.yml|log -L1,1:TOP/copy.txt|log -L1,9:TOP/prod.env
    |log -p --no-walk side|log -p --simplify-by-decoration|log -p -- :/old.txt|log -p -- 'TOP/c*/../conf/prod.yml'
    |log -p -- ':!README.md'|log -p HEAD --not v1.0|log -p --end-of-options HEAD|log -p --ignore-missing nothing HEAD
    |log -p --relative=conf|show side|show stash|show -m stash|show stash^3|show main@{1} main@{2}|show :/Merge
    |show ':/Add conf*'|show side:.env|show HEAD:conf/prod.yml|show HEAD:./TOP/conf/prod.yml|show :conf/prod.yml
    |show 'HEAD:src/a [1].pem'|show --tags|show blob|show -s blob|show --stat -p side|show folder:prod.yml
    |show 'HEAD^{/Old}:old.txt'|show 'HEAD^{/Copy}:copy.txt'|show BLOB|show SHORT|show DANGLING|show TREE:prod.yml
    |show 'blob^{}'|show side:README.md side|show v1.0..side|show 'main@{u}' side|show side^!|diff|diff HEAD
    |diff --cached|diff v1.0|diff v1.0 side|diff v1.0...side|diff side^!|diff --cached v1.0|diff stash
    |diff 'v1.0^{tree}' 'side^{tree}'|diff v1.0: side:|diff folder HEAD:conf|diff HEAD:conf|diff HEAD:src HEAD:conf
    |diff HEAD:src..TREE|diff HEAD:README.md BLOB|diff HEAD:README.md..BLOB|diff DANGLING HEAD:README.md
    |diff HEAD v1.0 side|diff -C -C HEAD v1.0 side -- :/.env.sample|log -C -C -L1,4:TOP/.env.sample
    |diff BLOB TOP/README.md|diff --follow side HEAD -- :/.env.sample|diff -C -C side HEAD|diff --merge-base side
    |diff v1.0 'HEAD^{/Old}'|diff --word-diff=porcelain side|diff HEAD:README.md -- :/conf/prod.yml
    |grep CANARY side -- :/|grep -e CANARY HEAD stash -- :/|grep CANARY blob|grep CANARY DANGLING|grep CANARY folder
    |grep CANARY HEAD:conf|grep --cached CANARY :/|grep --recurse-submodules CANARY :/|grep -v x 'HEAD^{/Old}' :/
    |grep --recurse-submodules CANARY HEAD -- :/|grep --untracked --no-exclude-standard CANARY :/
    |grep -- CANARY side -- :/|blame side -- TOP/.env|blame HEAD TOP/conf/prod.yml|blame 'HEAD^{/Old}' -- TOP/old.txt
    |blame -p 'HEAD^{/Copy}' -- TOP/copy.txt|blame HEAD -- 'TOP/src/a [1].pem'|status -v|status -vv
    |tag -l --format=%(*raw)
"""


@pytest.fixture(scope="module", params=["system", "newest"])
def untidy(request, pristine, tmp_path_factory):
    """Shared, so only for tests that change nothing."""
    root = shutil.copytree(pristine.root, tmp_path_factory.mktemp("git").resolve() / "project", symlinks=True)
    project = type(pristine)(root)
    project.use(request.param)
    subprocess.run(["bash", "-ec", UNTIDY], cwd=root, env=project.env, check=True)
    project.list_secrets("conf/prod.yml")
    return project


@pytest.fixture(params=["system", "newest"])
def fresh(request, project):
    project.use(request.param)
    return project


def sh(project, script):
    subprocess.run(["bash", "-ec", script], cwd=project.root, env=project.env, check=True)


def shown(project, line, cwd="."):
    """All that a guest sees, which is nothing if the line is refused."""
    with suppress(SecretError, Unsafe):
        return "".join(project.guarded(line, cwd)[1:])
    return ""


@pytest.mark.parametrize(
    ("untidy", "cwd", "top"),
    [("system", "src", ".."), ("system", ".git", "."), ("newest", ".", "."), ("newest", "../linked", ".")],
    indirect=["untidy"],
    scope="module",
)
def test_no_command_shows_a_secret(untidy, cwd, top):
    names = {"BLOB": "side:.env", "SHORT": "--short side:.env", "TREE": "HEAD:conf"}
    words = {name: untidy.bare(f"git rev-parse {revision}")[1].strip() for name, revision in names.items()}
    words |= {"DANGLING": (untidy.root / ".git/dangling").read_text().strip(), "TOP": top}
    harmless = []
    for line in map(str.strip, LEAKS.split("|")):
        for name, word in words.items():
            line = line.replace(name, word)
        assert "CANARY" not in shown(untidy, f"git {line}", cwd), line
        if cwd == "." and "CANARY" not in "".join(untidy.bare(f"git {line}")[1:]):
            harmless.append(line)
    assert harmless == []


@pytest.mark.parametrize("cwd", ["lib", ".git/modules/lib", "../bare.git"])
def test_a_submodule_and_a_bare_repository_show_none(untidy, cwd):
    for line in (
        "git log -p -- .env a side.txt",
        "git grep -e CANARY -e lib HEAD -- prod.env .env a",
        "git log -p HEAD -- ':!conf'",
    ):
        assert "CANARY" in untidy.bare(line, cwd)[1], untidy.bare(line, cwd)
        assert "CANARY" not in untidy.guarded(line, cwd)[1]


@pytest.mark.parametrize(
    "line",
    [
        "git log --stat --all",
        "git log --oneline --follow -- .env.sample",
        "git log -p docs",
        "git log -p --follow docs/notes.txt",
        "git log -p -- src/b.pem .env.test",
        "git show",
        "git show --stat side",
        "git show HEAD:conf HEAD:conf/dev.yml HEAD:copy.txt HEAD:src/b.pem :.env.test",
        "git show main@{u}",
        "git show ':/Add login*'",
        "git diff .env.test",
        "git diff --exit-code v1.0 main@{u}",
        "git diff --exit-code -- '*.py'",
        "git diff --quiet",
        "git diff --name-status side",
        "git diff v1.0:README.md stash:README.md",
        "git diff v1.0:src HEAD:docs",
        "git diff copy.txt",
        "git grep -n Step HEAD docs",
        "git blame -s -C .env.sample",
        "git blame -s HEAD -- docs/notes.txt",
        "git -C docs ls-files -s",
    ],
)
def test_what_touches_no_secret_is_unchanged_and_silent(untidy, line):
    guarded = untidy.guard(line)
    assert (guarded.notice, guarded.success_code) == ("", 0)
    assert untidy.run(guarded.argv, ".", guarded.env) == untidy.bare(line)


@pytest.mark.parametrize("options", ["", "--graph --all", "-g", "--first-parent -5", "--reverse side"])
def test_a_log_keeps_every_commit_and_every_public_change(untidy, options):
    line = f"git log -p --no-renames --format=commit:%H:%P {options}"

    def outline(text):
        lines = (line.lstrip("|*/\\ ") for line in text.splitlines())
        return [line for line in lines if line.startswith(("commit:", "diff --git"))]

    hidden = ("/.env", "prod.yml", ".env", "old.txt", "copy.txt", "[1].pem")
    assert outline(untidy.guarded(line)[1]) == [
        each for each in outline(untidy.bare(line)[1]) if not each.endswith(hidden)
    ]
    assert "co: git log skipped" in untidy.guard(line).notice


def test_what_was_skipped_is_named_and_is_never_taken_for_the_same(untidy):
    assert untidy.guard("git diff").notice == "co: git diff skipped 1 secret: conf/prod.yml"
    assert untidy.guard("git show side").notice == "co: git show skipped 1 secret: .env"
    assert untidy.guard("git grep x", "conf").notice == "co: git grep skipped 1 secret: conf/prod.yml"
    assert untidy.guard("git log -p --follow .env.sample").notice == "co: git log skipped 1 secret: .env"
    assert "+B=2" in untidy.guarded("git diff")[1] and untidy.guard("git diff").success_code == 0
    for line in ("git diff --exit-code conf", "git diff --quiet -w conf", "git diff --exit-code side~ side -- .env"):
        assert untidy.guard(line).success_code == untidy.bare(line)[0] == 1


def test_a_search_of_history_tells_nothing_of_a_secret(untidy):
    blob = untidy.bare("git rev-parse side:.env")[1].strip()
    for line in (
        "git log --oneline -S CANARY-side",
        "git log --format=%s -G ^TOKEN=C",
        f"git log --find-object={blob}",
    ):
        assert untidy.bare(line)[1] and not shown(untidy, line)
    assert blob not in shown(untidy, "git log --raw --no-abbrev --all") + shown(untidy, "git rev-parse side:.env")


def test_a_conflict_a_note_and_settings_that_follow_renames_show_none(fresh):
    sh(
        fresh,
        """git commit -qam x; git config log.follow true; git config diff.renames copies; git config diff.submodule diff
        seq 9 > a.env; echo CANARY-base >> a.env; git add a.env; git commit -qm Base; git notes add -F a.env
        seq 9 > b.txt; git add b.txt; git commit -qm Copy
        git checkout -qb other; echo CANARY-other >> a.env; git commit -qam Other
        git checkout -q main; echo CANARY-main >> a.env; git commit -qam Main; ! git merge -q other > /dev/null""",
    )
    for line in [
        "diff",
        "diff --ours",
        "log -p --merge",
        "show :3:a.env",
        "log",
        "log --format=%N",
        "log -p --format=%s b.txt",
    ]:
        assert "CANARY" in fresh.bare(f"git {line}")[1], line
        assert "CANARY" not in shown(fresh, f"git {line}"), line
    assert "+9" in fresh.guarded("git log -p b.txt")[1]


def test_a_file_that_was_just_made_a_secret_shows_nothing_of_its_past(fresh):
    sh(fresh, "echo CANARY-plain-text > plain.txt; git add plain.txt; git commit -qm Plain; mv plain.txt moved.env")
    for line in ("git diff", "git diff HEAD", "git show", "git show :plain.txt", "git grep --cached CANARY"):
        assert "CANARY" in fresh.bare(line)[1] and "CANARY" not in shown(fresh, line)


def test_a_rename_with_an_edit_shows_nothing_when_staged_or_made_in_a_merge(fresh):
    sh(
        fresh,
        """seq -f CANARY-%g 20 > plain.txt; git add plain.txt; git commit -qam Plain
        git mv plain.txt a.env; echo more >> a.env; git add a.env""",
    )
    assert "CANARY" in fresh.bare("git diff --cached")[1] and "CANARY" not in shown(fresh, "git diff --cached")
    sh(
        fresh,
        """seq 50 >> a.env; git commit -qam Secret; git checkout -qb other; git commit -q --allow-empty -m Other
        git checkout -q main; git merge -q --no-ff --no-commit other; git mv a.env .env.sample; seq 50 > .env.sample
        git commit -qam Merge""",
    )
    for line in ("git show -M1%", "git log -c -M1% -1", "git diff -M1% HEAD^!", "git diff -M1% HEAD v1.0 HEAD^2"):
        assert "CANARY" in fresh.bare(line)[1] and "CANARY" not in shown(fresh, line), line


def test_options_that_count_as_showing_no_contents_show_none(untidy):
    """They run with no pathspec, so each must do no more than add names and sizes."""
    flags = {
        name for name in tables.WITHOUT_CONTENTS if not (option := tables.LOG.table[name]).values or option.optional
    }
    for flag in sorted(flags - {"-h", "--help"}):
        assert "CANARY" not in untidy.bare(f"git log {flag} -3 side")[1], flag
    for summary in tables.IN_PLACE_OF_A_PATCH:
        assert "CANARY" not in untidy.bare(f"git show {summary} --first-parent side HEAD^{{/Merge}}")[1], summary


def test_a_staged_removal_keeps_verbose_status_refused_until_it_is_committed(fresh):
    sh(fresh, "git add -f .env; git commit -qm x; git rm -q --cached .env")
    with pytest.raises(SecretError, match=r"tracks the secret `.env`"):
        fresh.guard("git status -v")
    sh(fresh, "git commit -qm y")
    assert fresh.guarded("git status -vv") == fresh.bare("git status -vv")


def test_refs_kept_in_a_reftable_are_followed(project):
    project.use("newest")
    sh(
        project,
        """git init -q --ref-format=reftable --object-format=sha256 new; cd new; cp ../.env ../README.md .; git add .
        GIT_REFLOG_ACTION='pull https://a:CANARY@example.invalid' git -c user.name=a -c user.email=a commit -qm x
        git tag blob HEAD:.env""",
    )
    for line in ("git show blob", "git log -g", "git show"):
        assert "CANARY" in project.bare(line, "new")[1] and "CANARY" not in shown(project, line, "new")
    assert "+# Demo" in shown(project, "git show", "new")


def test_a_history_that_cannot_be_searched_shows_only_files_that_are_named(project, monkeypatch):
    monkeypatch.setattr(git_objects, "MAX_OBJECTS", 5)
    sh(project, "git add -f .env; git commit -qm x")
    for line in (
        "git log -p -- README.md",
        "git show HEAD:README.md",
        "git diff",
        "git diff v1.0 src/app.py",
        "git log --stat",
    ):
        assert project.guarded(line) == project.bare(line)
    with pytest.raises(Unsafe, match=r"over 5 objects.*name the files"):
        project.guard("git log -p")
    blob = project.bare("git rev-parse HEAD:.env")[1].strip()
    for line in ("git show HEAD:.env", f"git show {blob}", "git show", "git log -p -- .env", "git diff v1.0 -- .e*"):
        assert "CANARY" in project.bare(line)[1] and "CANARY" not in shown(project, line)


def test_no_command_shows_a_login(fresh):
    sh(
        fresh,
        """git remote add hub https://me:CANARY@example.invalid/a.git; git remote add short hub:b.git
        git config --global url.https://CANARY@example.invalid/.insteadOf hub:
        git remote add out ssh://git@example.invalid/c.git
        git config url.https://a:CANARY@example.invalid/.pushInsteadOf ssh://git@example.invalid/
        git config http.extraheader 'Authorization: Bearer CANARY'; git config credential.helper '!echo password=CANARY'
        git config branch.merged.remote https://a:CANARY@example.invalid; git config branch.merged.merge refs/heads/a
        git config remote.pushDefault https://a:CANARY@example.invalid
        git config push.default current
        GIT_REFLOG_ACTION='pull https://a:CANARY@example.invalid' git commit -qm x""",
    )
    for line in ("git remote -v", "git remote show -n short hub:x", "git branch --format=%(push:remotename)"):
        expected = fresh.bare(line)[1]
        for login in ("me:CANARY", "a:CANARY", "CANARY"):
            expected = expected.replace(login, "***")
        assert "***" in expected and fresh.guarded(line)[1] == expected
    lines = """config --list|config --list --name-only|config --get http.extraHeader
        |config --get --bool credential.helper|config --get -f .git/config remote.hub.url
        |log -g|log -g --format=%gs|show -g --oneline -1 HEAD@{0}|rev-parse merged@{push}"""
    for line in lines.split("|"):
        assert "CANARY" in "".join(fresh.bare(f"git {line}")[1:]), line
        assert "CANARY" not in shown(fresh, f"git {line}"), line
    for line in ("git config --get user.name", "git log -g --format='%h %gd %s'", "git log -2"):
        assert fresh.guarded(line) == fresh.bare(line)
    sh(fresh, "git remote add whole hub:")
    assert "CANARY" not in shown(fresh, "git remote -v")


def test_a_guest_of_one_folder_of_a_repository_sees_only_that_folder(fresh):
    sh(
        fresh,
        """seq -f CANARY-%g 9 > data/other; git add data; git commit -qm Other; git tag blob HEAD:data/other
        echo CANARY-more >> data/other; echo '# new' >> src/app.py
        echo CANARY > src/a.env; git add src; git commit -qam Both; echo CANARY-working >> data/other""",
    )
    secrets = Secrets(str(fresh.root / "src"), str(fresh.home))
    fresh.scope = Scope(secrets, (secrets.project,), names_are_open=True, is_guest=True)
    for line in (
        "git status -s",
        "git log --oneline",
        "git show HEAD:./app.py",
        "git blame -s HEAD app.py",
        "git grep def",
    ):
        assert fresh.guarded(line, "src") == fresh.bare(line, "src")
    for line in ("git log -p", "git show", "git diff HEAD~", "git diff HEAD~ HEAD -- ':!util.py'"):
        assert "+# new" in shown(fresh, line, "src") and "CANARY" not in shown(fresh, line, "src")
        assert "only the files in src" in fresh.guard(line, "src").notice
    assert fresh.guard("git diff --exit-code", "src").success_code == 1
    lines = """diff HEAD~ -- ..|log -p :/|log -p -- ':/*'|log -p ../data|show HEAD:data/other
        |show blob|show --tags|status -vv
        |diff v1.0:data HEAD:data|grep CANARY ..|grep CANARY HEAD:data|log -L1,2:../data/other|log -p --full-diff .
        |blame HEAD -- ../data/other|show :../data/other|diff HEAD:./app.py HEAD:data/other|log -p -- 'x/../../d*'"""
    for line in lines.split("|"):
        with pytest.raises((OutOfScope, Unsafe, SecretError)):
            fresh.guard(f"git {line}", "src")
    assert "CANARY" not in shown(fresh, "git grep -e CANARY -- ':!a'", "src") + shown(fresh, "git log -p ':!a*'", "src")
    (fresh.root / "empty/project").mkdir()  # which the repository around it knows nothing of
    secrets = Secrets(str(fresh.root / "empty/project"), str(fresh.home))
    fresh.scope = Scope(secrets, (secrets.project,), names_are_open=True, is_guest=True)
    with pytest.raises(OutOfScope):
        fresh.guard("git log", "empty/project")
