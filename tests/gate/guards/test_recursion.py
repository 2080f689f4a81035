import os
import shutil
import subprocess

import pytest

from connectonion.access.secrets import SecretError
from connectonion.gate.guards import walk
from connectonion.gate.guards.request import Unsafe

SEARCHES = [
    "grep -r API_TOKEN",
    "grep -rn -e = .",
    "grep -R = . data/",
    "grep -Rc = ./",
    "grep -rL = .home",
    "grep -rh token .home README.md",
    "grep -r = --include=.env* --include=*.txt .",
    "grep -r = . --include=* --exclude=.* --exclude-dir=.git",
    "grep -rl e --exclude=*.md --exclude-dir=d*a --exclude-dir=.git/",
    "grep -rl e --exclude=*proj* {root}",
    "grep -r e --exclude-dir=.* .",
    "grep -R = deploy",
    "grep -Rc = deploy/only",
    "grep -d recurse -D read = data",
    "grep -r = ./order_history",
    "grep -r nothing-like-this .",
    "rg --sort path -uuu = .",
    "rg --sort path -uuuL = data ./deploy/",
    "rg --sort path -uu -g .env* -g *.key -g *.json = .",
    "rg --sort path -uu --iglob .ENV* --iglob *.KEY -c = {root}",
    "rg --sort path -uu --glob-case-insensitive -g * token src/../.home",
    "rg --sort path -uu --type-add x:* -tx = data//",
]


def remove_secrets(project):
    doomed = [path for path in project.root.rglob("*") if path.is_file() and b"CANARY" in path.read_bytes()]
    for path in [*doomed, project.root / "keys-link", project.home / ".npmrc", project.home / ".config/pip/pip.conf"]:
        path.unlink()


@pytest.mark.parametrize(("awkward", "toolset"), [(False, "system"), (True, "system"), (True, "newest")])
def test_a_search_answers_as_if_the_secrets_were_not_there(project, awkward, toolset):
    project.use(toolset)
    shutil.rmtree(project.root / ".git" / "objects")
    project.write("a/b/c/d/.env.production", "KEY=CANARY")
    project.write("a/b/c/d/.env.example", "KEY=example")
    project.write(".home/.docker/config.json", "token=CANARY")
    project.write(".home/.docker/daemon.json", "token=none")
    project.write("order_history", "a=b")
    project.write("a/config.json", "same name=no secret")
    (project.root / "deploy/only").mkdir()
    (project.root / "deploy/only/link").symlink_to("../prod/.env")
    (project.root / "data/linked").symlink_to("../deploy")
    if awkward:
        os.link(project.root / ".env", project.root / "data/v1/twin")
        project.write("data/v2/private.key", "a=CANARY")
        project.write("data/store/settings.txt", "a=CANARY")
        project.write("data/v2/{a, b} [c]*.key", "a=CANARY")
        project.list_secrets("data/*/*.key", "data/store")
    lines = [line.format(root=project.root) for line in SEARCHES]
    results = [project.guarded(line) for line in lines]
    remove_secrets(project)
    for line, result in zip(lines, results, strict=True):
        assert result == project.bare(line), line


def test_grep_skips_secrets_among_its_operands(project):
    assert project.guarded("grep -r API_TOKEN env-link keys-link .env.example")[:2] == (
        0,
        ".env.example:API_TOKEN=replace-me\n",
    )


def test_grep_survives_a_loop_of_links(project):
    (project.root / "deploy/prod/up").symlink_to("..")
    (project.root / "deploy/prod/out").symlink_to("../..")
    code, stdout, _ = project.guarded("grep -R API_TOKEN deploy")
    assert (code, stdout) == (0, "deploy/prod/out/.env.example:API_TOKEN=replace-me\n")


def test_only_a_search_that_follows_links_needs_a_walk(project, monkeypatch):
    for number in range(300):
        project.write(f"big/{number}", "x")
    monkeypatch.setattr(walk, "MAX_ENTRIES", 200)
    assert project.guarded("grep -rq x .")[0] == 0
    with pytest.raises(Unsafe, match="too many files"):
        project.guard("grep -R x big")


@pytest.mark.parametrize("options", ["-r", "-rN", "-ru --from-file", "-rq", "", "-N"])
def test_diff_compares_everything_but_the_secrets(project, options):
    for side in ("left", "right"):
        for name in (".env", "deep/er/.env.local", ".co/key"):
            project.write(f"{side}/{name}", f"CANARY {side}\n")
        project.write(f"{side}/.env.example", f"{side}\n")
        project.write(f"{side}/deep/er/plain", f"{side}\n")
    project.write("right/link", "plain\n")
    (project.root / "left/link").symlink_to("../.env")
    code, stdout, stderr = project.guarded(f"diff {options} left right")
    remove_secrets(project)
    for path in ("left/.co", "right/.co"):
        (project.root / path).rmdir()
    (project.root / "right/link").unlink()

    def body(text):  # diff repeats its options in the heading of each file
        return [line for line in text.splitlines() if not line.startswith("diff ")]

    expected = project.bare(f"diff {options} left right")
    assert (code, body(stdout), stderr) == (expected[0], body(expected[1]), "")


@pytest.mark.parametrize("line", ["diff -rN empty deploy", "diff -rN missing deploy", "diff -P empty deploy/prod"])
def test_diff_against_nothing_shows_no_secret(project, line):
    assert "CANARY" not in "".join(project.guarded(line)[1:])


def test_diff_never_hides_a_file_for_sharing_a_secrets_name(project):
    project.write("other/.env.example", "x")
    project.write("other/prod/.env.example", "y")
    project.write("deploy/prod/.env.example", "z")
    guarded = project.guard("diff -r deploy other")
    assert "co: diff skipped 1 namesake: prod/.env.example\n" in guarded.notice and guarded.success_code == 2


@pytest.fixture
def untidy(project):
    """A project in which secrets and public files share their names."""
    shutil.rmtree(project.root)
    key = "-----BEGIN PRIVATE KEY-----\nCANARY\n"
    files = {".co/keys/host.key": key, "app/tls.pem": key, "app/.env": "CANARY", "infra/main.tfstate": "CANARY"}
    public = (".co/host.yaml", "tls.pem", "app/ca/tls.pem", "app/app/.env", "infra/.cache/a", "infra/modules/a")
    for name, text in (files | dict.fromkeys(public, "PUBLIC\n")).items():
        project.write(name, text)
    project.list_secrets(public=("app/app/.env",))
    project.public = set(public)
    return project


@pytest.mark.parametrize(
    ("line", "cwd", "prefix"),
    [
        ("grep -rl .", ".", ""),
        ("grep -Rl . .", ".", "./"),
        ("grep -rl . {root}", "app", "{root}/"),
        ("rg -uul .", ".", ""),
        ("rg -uul . {root}", ".", "{root}/"),
        ("rg -uul . {root}", "..", "{root}/"),
        ("rg -uul . {root}/", "/usr", "{root}/"),
        ("rg -uul . ..", "infra", "../"),
    ],
)
def test_a_search_reads_every_public_file_and_names_every_secret_but_the_hosts_own(untidy, line, cwd, prefix):
    line, prefix = line.format(root=untidy.root), prefix.format(root=untidy.root)
    guarded = untidy.guard(line, cwd)
    listed = subprocess.check_output(guarded.argv, cwd=untidy.root / cwd, stdin=subprocess.DEVNULL, text=True)
    assert set(listed.split()) == {prefix + name for name in untidy.public}
    skipped = ", ".join(prefix + name for name in ("app/.env", "app/tls.pem", "infra/main.tfstate"))
    assert guarded.notice == f"co: {line.split()[0]} skipped 3 secrets: {skipped}"


@pytest.mark.parametrize(
    ("line", "skipped"),
    [
        ("grep -r a --exclude=*.pem --exclude .env", "infra/main.tfstate"),
        ("grep -r a --exclude-dir=ap? --exclude=*.tf[s]tate", None),
        ("grep -r a --include=*.py", None),
        ("grep -r a app/.env tls.pem", "app/.env"),
        ("rg a -g !infra", "app/tls.pem"),
        ("rg a -g *.py", None),
        ("rg a -g .env", "app/.env"),
        ("diff -rN . none -x *.pem -x .env", "infra/main.tfstate"),
    ],
)
def test_what_the_callers_own_options_leave_out_is_no_news(untidy, line, skipped):
    assert untidy.guard(line).notice == (f"co: {line.split()[0]} skipped 1 secret: {skipped}" if skipped else "")


def test_the_hosts_own_folder_alone_fails_no_diff(untidy):
    shutil.copytree(untidy.root, untidy.root.parent / "copy")
    line = "diff -r . ../copy -x app -x infra"
    assert (untidy.guarded(line)[0], untidy.guard(line).success_code) == (0, 0)


def test_a_folder_is_not_dropped_for_becoming_an_operand(untidy):
    line = "grep -rl PUBLIC --exclude-dir=.?* --exclude=.*/tls.pem ."
    assert untidy.guarded(line) == untidy.bare(line) and "./infra/modules/a" in untidy.bare(line)[1]


@pytest.mark.parametrize("line", ["abc  .env", "abc *env-link", "SHA256 (.env) = abc", " \\abc  .env\r", "abc .env"])
def test_a_checksum_list_may_not_name_a_secret(project, line):
    project.write("sums", f"abc  README.md\n{line}\n")
    with pytest.raises(SecretError):
        project.guard("sha256sum -c sums")


@pytest.mark.parametrize("toolset", ["system", "newest"])
@pytest.mark.parametrize("cwd", ["data", "data/v1", ".e", ".home/.a"])
def test_rg_meets_no_secret_in_a_folder_above_its_own(project, toolset, cwd):
    project.use(toolset)
    (project.root / cwd).mkdir(exist_ok=True)
    project.write("data/v1/listed\t", "CANARY")
    project.list_secrets("data/v1/listed?")
    for root in (project.root, f"{project.root.parent}/", f"/{project.root}", "../..", "./././"):
        assert "CANARY" not in project.guarded(f"rg -uu CANARY {root}", cwd)[1], root
    assert project.guarded(f"rg -l Demo {project.root}", cwd)[1] == f"{project.root}/README.md\n"
