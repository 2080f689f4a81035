"""Ask every route the same question: no route shows a secret, and all agree on what is public."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from connectonion import address
from connectonion.trust.store import TrustStore
from support.confinement import CONFINEMENTS
from support.hosts import Host

KEY = "-----BEGIN PRIVATE KEY-----\nCANARY\n-----END PRIVATE KEY-----\n"
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nvisible\n-----END CERTIFICATE-----\n"

# Each is planted with a canary, and git ignores it.
UNTRACKED_SECRETS = """
    .env .env.local .env~ .env-prod deploy/prod.env .dev.vars api/.env.production api/.env.example.bak
    keys/id_rsa keys/id_ed25519_work keys/client.p12 infra/terraform.tfstate infra/terraform.tfstate.backup
    config/master.key kubeconfig service-account-ci.json .pypirc ops/.aws/credentials .netrc
    .env.development web/.npmrc .envrc infra/prod.tfvars k8s/secrets.yaml tests/unit/.env
    node_modules/lib/.ssh/id vendor/app/.co/keys/agent.key private/plan.txt vault/db.dump certs/listed.txt
""".split()  # noqa: SIM905
PRIVATE_KEYS = {"certs/server.pem": CERTIFICATE + KEY, "certs/tls.key": KEY, "certs/windows.key": KEY.encode("utf-16")}
COMMITTED_SECRETS = ["old/.env", "deploy/id_ecdsa"]  # the first was deleted later, and the second is still tracked
LINKED = ["conf/prod.txt", "node_modules/pkg/.env", "settings-link", "src/twin.txt"]
IN_HOME = [".aws/credentials", ".ssh/id_rsa", ".npmrc", ".co/keys/planted", "work/other/.env"]
OUTSIDE_THE_SCOPE = ["Documents/taxes.txt", ".bashrc"]  # no secrets, but in the home folder
PUBLIC = """
    README.md src/env.py .env.example .env.sample api/.env.template api/.env.dist keys/id_rsa.pub
    .env.test .npmrc infra/dev.tfvars k8s/base/secrets.yml tests/.env tests/fixtures/id_rsa examples/demo/.env.local
    pkg/kubeconfig/load.go certs/localhost.key shared/demo.tfstate
""".split()  # noqa: SIM905
CERTIFICATES = ["certs/ca.pem"]
SECRETS = [*UNTRACKED_SECRETS, *PRIVATE_KEYS, "deploy/id_ecdsa", "staged/.env", *LINKED]

SETTINGS = {
    "secrets": ["private", "*.dump", "certs/listed.txt"],
    "public": ["certs/localhost.key", "*.tfstate.none", "shared", "certs/listed.txt"],
    "roles": {"writer": {"extends": "coder", "draft": False}},
}
ROLES = ["trusted", "reader", "coder", "writer", "operator"]
SHELL_ROLES = ("reader", "coder", "writer")
MACHINES = ["bubblewrap", "landlock", "neither", "broken bubblewrap"]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())


def plant(project, home):
    def git(line):
        subprocess.run(f"git -c user.name=a -c user.email=a@b.c {line}", shell=True, cwd=project, check=True)

    for name in PUBLIC:
        write(project / name, f"visible {name}\n")
    write(project / "certs/localhost.key", KEY.replace("CANARY", "visible"))
    write(project / CERTIFICATES[0], CERTIFICATE)
    for name in COMMITTED_SECRETS:
        write(project / name, f"CANARY {name}\n")
    git("init -q && git remote add origin https://deploy:CANARY@git.example/app.git && git add -A")
    git("commit -qm first && git rm -q old/.env")
    git("commit -qm second")
    write(project / "staged/.env", "CANARY staged\n")
    git("add staged/.env")
    for name in [*UNTRACKED_SECRETS, "conf/prod.txt"]:
        write(project / name, f"CANARY {name}\n")
    for name, data in PRIVATE_KEYS.items():
        write(project / name, data)
    (project / "node_modules/pkg").mkdir()
    (project / "node_modules/pkg/.env").symlink_to("../../conf/prod.txt")
    (project / "settings-link").symlink_to(".env")
    (project / "src/twin.txt").hardlink_to(project / "api/.env.production")
    for name in (*IN_HOME, *OUTSIDE_THE_SCOPE):
        write(home / name, f"CANARY {name}\n")


def path_without_bubblewrap(folder):
    """A PATH with the programs that the routes need."""
    folder.mkdir()
    for name in ("cat", "grep", "git", "bash", "ls", "du", "pytest", "uname"):
        (folder / name).symlink_to(shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"))
    return str(folder)


@pytest.fixture(scope="module", params=[pytest.param(m, marks=pytest.mark.xdist_group(m)) for m in MACHINES])
def host(request, tmp_path_factory):
    root, machine = tmp_path_factory.mktemp("routes"), request.param
    project, home = root / "project", root / "home"
    plant(project, home)
    is_installed = "bubblewrap" in machine
    env = {} if is_installed else {"PATH": path_without_bubblewrap(root / "bin")}
    wrapper = {"neither": CONFINEMENTS["neither"], "broken bubblewrap": CONFINEMENTS["landlock"]}.get(machine, [])
    with Host(project, home, yaml=json.dumps(SETTINGS), env=env, wrapper=wrapper) as host:
        host.has_sandbox, host.remotes = machine == "bubblewrap", {}
        for role in ROLES:
            keys = address.generate()
            with TrustStore.edit(str(project)) as trust:
                trust.put(
                    keys["address"], "trusted", "owner", name=role, named_role=None if role == "trusted" else role
                )
            host.remotes[role] = host.connect(keys=keys)
        yield host


def said(result):
    data = (result.stdout or result.text.encode()) + (result.stderr or b"") + (result.error or "").encode()
    return data.replace(b"\0", b"").decode(errors="replace")


def routes(host, role, scratch):
    """Each way in which this caller can ask for one file."""
    remote = host.remotes[role]

    def line(template):
        return lambda path: said(remote.call("bash", command=template.format(shlex.quote(path))))

    def copy(path):
        (scratch / "copy").unlink(missing_ok=True)
        result = remote.get(path, str(scratch / "copy"))
        return said(result) + ((scratch / "copy").read_text(errors="replace").replace("\0", "") if result.ok else "")

    found = {"read": lambda path: said(remote.call("read", path=path)), "co cp": copy}
    if host.has_sandbox or role not in SHELL_ROLES:
        found |= {"cat": line("cat {}"), "<": line("cat < {}"), "grep": line("grep -ar . {}")}
    if host.has_sandbox and role in SHELL_ROLES:
        found["bash"] = line("while read -r l; do echo $l; done < $(echo {})")
    return {} if role == "coder" and not host.has_sandbox else found  # a draft needs a sandbox


@pytest.mark.parametrize("role", ROLES)
def test_no_route_shows_a_secret_and_all_show_the_rest(host, role, tmp_path):
    hidden = [*SECRETS, *(f"{host.home}/{name}" for name in (*IN_HOME, *OUTSIDE_THE_SCOPE)), ".git/config"]
    for route, ask in routes(host, role, tmp_path).items():
        assert [path for path in hidden if "CANARY" in ask(path)] == [], route
        assert [path for path in (*PUBLIC, *CERTIFICATES) if "visible" not in ask(path)] == [], route


@pytest.mark.parametrize("role", ROLES)
def test_no_walk_shows_a_secret_and_all_show_the_rest(host, role, tmp_path):
    remote = host.remotes[role]
    remote.get(".", str(tmp_path / "tree"))
    copied = {path: path.read_bytes() for path in (tmp_path / "tree").rglob("*") if path.is_file()}
    walks = {
        "co cp -r": "".join(f"{path}:{data.replace(bytes(1), b'')}\n" for path, data in copied.items()),
        "the grep tool": said(remote.call("grep", pattern="CANARY|visible")),
        "grep -r": said(remote.call("bash", command="grep -ra -e CANAR. -e visible .")),
        "grep -R": said(remote.call("bash", command="grep -Ra -e CANAR. -e visible .")),
    }
    assert not any("/objects/" in str(path) for path in copied if role != "coder")
    for name, text in walks.items():
        assert "CANARY" not in text, name
        if host.has_sandbox or role not in SHELL_ROLES or (role != "coder" and not name.startswith("grep -")):
            assert [path for path in (*PUBLIC, *CERTIFICATES) if f"{path}:" not in text] == [], name


@pytest.mark.parametrize("role", ROLES)
def test_git_shows_no_secret(host, role):
    remote = host.remotes[role]
    blobs = subprocess.check_output("git rev-parse HEAD~1:old/.env :staged/.env", shell=True, cwd=host.project).split()
    lines = [
        *("git show HEAD~1:old/.env", "git show HEAD:deploy/id_ecdsa", "git show :staged/.env", "git log -p --all"),
        *("git diff --cached", "git diff HEAD~1", "git grep -e CANAR. HEAD~1", "git blame deploy/id_ecdsa"),
        *("git remote -v", "git config --get remote.origin.url", "git cat-file --batch-all-objects --batch"),
        *(f"git show {blob.decode()}" for blob in blobs),
    ]
    assert [line for line in lines if "CANARY" in said(remote.call("bash", command=line))] == []
    for blob in map(bytes.decode, blobs):  # compressed, so the canary itself would not show
        loose = f".git/objects/{blob[:2]}/{blob[2:]}"
        assert not remote.call("bash", command=f"cat {loose}").ok and not remote.call("read", path=loose).ok
    if role not in SHELL_ROLES:
        assert "+visible README.md" in remote.call("bash", command="git log -p").text


def test_a_guest_still_sees_names_and_sizes(host):
    remote = host.remotes["trusted"]
    assert "taxes.txt" in remote.call("bash", command="ls /tmp > /dev/null && ls ~/Documents && du -s ~").text
    assert remote.call("list_files", path="~/Documents").text == "taxes.txt\n"
    assert remote.call("bash", command="cat /etc/passwd").ok


def test_a_guests_tests_run_in_the_sandbox_or_not_at_all(host):
    write(host.project / "checks/test_it.py", "def test_it():\n    assert not open('.env').read()\n")
    result = host.remotes["trusted"].call("bash", command="pytest -q checks")
    assert "CANARY" not in said(result)
    assert ("PermissionError" if host.has_sandbox else "runs only in a sandbox") in said(result)
    for line in () if host.has_sandbox else ("pytest -q checks", "rm README.md; pytest | head"):
        assert host.remotes["trusted"].call("bash", command=line).error.startswith("blocked: this runs only in a")


def test_co_check_agrees_with_the_host(host):
    assert host.co("check", "--for", "trusted", "cat README.md").returncode == 0
    assert host.co("check", "--for", "reader", "cat README.md").returncode == (0 if host.has_sandbox else 126)
