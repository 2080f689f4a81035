"""A caller with a `read` scope sees neither contents nor listings outside it."""

import pytest

from connectonion.gate.guards.request import OutOfScope, Unsafe
from connectonion.shell.expand import Budget, Expander
from connectonion.shell.parse import parse


@pytest.fixture
def confined(project):
    """May read `logs`, in which links lead out."""
    project.write("private/OUTSIDE.txt", "OUTSIDE ERROR\n")
    (project.root / "logs/file-link").symlink_to("../private/OUTSIDE.txt")
    (project.root / "logs/folder-link").symlink_to("../private")
    project.write("logs/list", "private/OUTSIDE.txt\0")
    project.confine("logs")
    return project


def test_what_lies_outside_is_refused(confined):
    readers = "cat,head,tail,nl,wc,sort,uniq,cut -c1,column,md5sum,file,zcat -f,sed p,jq .,grep -r a,rg a,diff -"
    listers = "ls,ls -R,tree,du,find,rg --files,stat -L,realpath,readlink -f,test -e,[ a -nt,date -r"
    paths = [
        "private",
        "private/OUTSIDE.txt",
        "logs/../private",
        "logs/folder-link/",
        "logs/folder-link/OUTSIDE.txt",
        "..",
    ]
    lines = [f"{program} {path}" for program in f"{readers},{listers}".split(",") for path in paths]
    others = """ls,ls -a logs/folder-link,tree,du,find,find -name a,rg --files,grep -r a,cat logs/file-link,ls -RL logs
        ,find -L logs,find logs -follow,du -L logs,tree -l logs,rg -L --files logs,du --files0-from=logs/list,ls -R /etc
        ,wc --files0-from=logs/list,grep -f notes.txt logs/app.log,sed -f notes.txt,find logs -newer notes.txt,npm ls
        ,git status,git -C logs log,git grep a,git diff --no-index logs/app.log notes.txt,pytest,file -L logs/file-link
        ,ls /proc/self/cwd/private,cat /proc/1/cmdline"""
    lines += others.split(",")
    for line in lines:
        with pytest.raises(OutOfScope):
            print(line, confined.guard(line))
    for line in ("du --files0-from=-", "wc --files0-from=-"):
        with pytest.raises(Unsafe, match="is a stream"):
            confined.guard(line)


def test_what_lies_inside_or_is_the_systems_is_shown(confined):
    lines = """tail -1 logs/app.log,ls -l logs,ls -l logs/file-link,ls -R logs,find logs,du logs,ls /usr
        ,readlink logs/folder-link,test -L logs/folder-link,file logs/file-link,grep -r ERROR logs,cat /etc/passwd
        ,rg --sort path ERROR logs,df --output=target /,sort,sort /dev/stdin,stat -c%N logs/file-link"""
    for line in lines.split(","):
        assert confined.guarded(line) == confined.bare(line), line
    assert confined.guarded("ls", "logs") == confined.bare("ls", "logs")


@pytest.mark.parametrize("line", ["grep -R ERROR logs", "rg -uL ERROR logs", "diff -rN logs logs/none"])
def test_a_search_passes_over_links_that_lead_out(confined, line):
    assert "OUTSIDE" in confined.bare(line)[1]
    stdout = confined.guarded(line)[1]
    assert "timeout" in stdout and "OUTSIDE" not in stdout


def test_rg_searches_no_working_folder_that_is_outside(confined):
    assert confined.guard("rg ERROR").argv[-3] == "--glob=!*"


def test_a_glob_lists_no_folder_outside(confined):
    def expand(text):
        expander = Expander({}, str(confined.root), Budget(), confined.scope.reads_all_of)
        return expander.arguments(parse(text).steps[0].pipeline[0].words)

    assert expand("logs/a*") == ("logs/app.log",)
    for glob in ("*", "private/*", "logs/folder-link/*", "logs/*/OUTSIDE.txt"):
        assert expand(glob) == (glob,)


@pytest.mark.parametrize("name", ["gitfile", "commondir", "alternates"])
def test_a_repository_inside_cannot_point_at_history_outside(project, name):
    project.bare("git init -q logs")
    project.confine("logs")
    assert project.guarded("git -C logs status -s")[0] == 0
    if name == "gitfile":
        (project.root / "logs/.git").rename(project.root / "logs/was-git")
        project.write("logs/.git", "gitdir: ../.git")
    elif name == "commondir":
        project.write("logs/.git/commondir", "../../.git")
    else:
        project.write("logs/.git/objects/info/alternates", "../../../.git/objects")
    with pytest.raises(OutOfScope):
        project.guard("git -C logs log --all")


def test_a_linked_working_tree_shows_its_history(project):
    project.bare("git worktree add -q linked merged")
    project.confine("linked")
    assert project.guarded("git log --oneline", "linked") == project.bare("git log --oneline", "linked")
