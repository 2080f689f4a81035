"""The classifier's table, and the finder as files come and go."""

import os
import random
import subprocess
from collections import Counter

import pytest

from connectonion.access import watch
from connectonion.access.rules import SecretSettings
from connectonion.access.secrets import Secrets

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc\n"


class Folder:
    def __init__(self, root):
        self.root, self.home = root / "project", root / "home"
        self.root.mkdir(parents=True)
        self.home.mkdir()

    def write(self, *names, text="x\n"):
        for name in names:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def sh(self, line):
        subprocess.run(line, shell=True, cwd=self.root, check=True, capture_output=True)

    def use(self, **settings):
        self.secrets = Secrets(str(self.root), str(self.home), SecretSettings(**settings))

    def hidden(self):
        """What the finder lists, which must be what the classifier says of each file."""
        below = {os.path.relpath(path, self.root) for path in self.secrets.below(str(self.root))}
        for path in self.root.rglob("*"):
            relative = path.relative_to(self.root)
            if path.is_file() and not path.is_symlink() and ".git" not in relative.parts:
                is_listed = not below.isdisjoint(map(str, (relative, *relative.parents)))
                assert self.secrets.covers(str(path)) == is_listed, relative
        return {path for path in below if not path.endswith(".git")}


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path.resolve())
    folder.use()
    return folder


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        *((name, True) for name in (".ENV", "#.env#", "prod.env.bak", "master.key~", ".envrc.local", "a.auto.tfvars")),
        *(
            (name, True)
            for name in ("id_ecdsa_sk", "cert.pfx", "a/.kube/config", "service_account.json", "example.env")
        ),
        *(
            (name, False)
            for name in ("env.py", "vite-env.d.ts", "id_rsa.pub", "environment.yml", "a/config", "id_map.py")
        ),
        *((name, False) for name in ("process.env/index.js", "kubeconfig/a.go", "secrets.py", "keyboard.key.txt")),
    ],
)
def test_names(folder, name, is_secret):
    folder.write(name)
    assert folder.hidden() == ({name} if is_secret else set())


@pytest.mark.parametrize("mark", ["pyvenv.cfg", "conda-meta/history"])
def test_a_virtualenv_named_dot_env_is_open_at_each_step_of_its_making(folder, mark):
    for step in ("mkdir .env", "mkdir -p .env/lib/site; touch .env/lib/site/a.py"):
        folder.sh(step)
        assert folder.hidden() == set()
    folder.write(f".env/{mark}", ".env/share/a")
    assert folder.hidden() == set()


@pytest.mark.parametrize("name", ["production", "aws/keys"])
def test_an_empty_dot_env_folder_is_hidden_once_it_holds_anything_else(folder, name):
    folder.sh("mkdir .env")
    assert folder.hidden() == set() and folder.secrets.covers(f"{folder.root}/.env/{name}")
    assert folder.secrets.covers(f"{folder.root}/.env/lib/{name}")  # as git may hold it
    folder.write(f".env/{name}")
    assert ".env" in folder.hidden()


@pytest.mark.parametrize(
    ("data", "is_key"),
    [
        (KEY, True),
        ("-----BEGIN CERTIFICATE-----\n" + "a" * 100_000 + "\n-----BEGIN ENCRYPTED PRIVATE KEY-----\n", True),
        ("0123456789abcdef" * 2 + "\n", True),  # as Rails and WireGuard write theirs
        (bytes.fromhex("308204bd020100300d06092a864886f70d0101010500"), True),
        (bytes.fromhex("30820122300d06092a864886f70d01010105000382010f00"), False),  # a public key in DER
        ("-----BEGIN PUBLIC KEY-----\nabc\n", False),
        (b"PK\3\4 a presentation", False),
        ("", False),
    ],
)
def test_a_key_file_is_judged_by_what_it_holds(folder, data, is_key):
    folder.write("a.key", text=data)
    assert folder.hidden() == ({"a.key"} if is_key else set())


def test_a_key_that_is_written_in_place_later_is_found(folder):
    folder.write("deep/er/server.pem", text="")
    assert folder.hidden() == set()
    folder.write("deep/er/server.pem", text=KEY)
    assert folder.hidden() == {"deep/er/server.pem"}


def test_being_tracked_counts_from_the_moment_that_it_changes(folder):
    folder.write(".env.test", "tests/keys/.ssh/id", "tests/keys/.ssh/other", ".env")
    folder.sh("git init -q")
    assert folder.hidden() == {".env.test", "tests/keys/.ssh", ".env"}
    folder.sh("git add .env.test tests/keys/.ssh/id .env")
    assert folder.hidden() == {"tests/keys/.ssh/other", ".env"}
    folder.sh("git update-index --split-index && git rm -q --cached .env.test")
    assert folder.hidden() == {".env.test", "tests/keys/.ssh/other", ".env"}


def test_a_test_folder_above_the_repository_makes_nothing_public(tmp_path):
    folder = Folder(tmp_path.resolve() / "tests")
    folder.write(".env")
    folder.sh("git init -q --object-format=sha256 && git add .env")
    folder.use()
    assert folder.hidden() == {".env"}


def test_a_repository_that_a_caller_could_have_made_tracks_nothing(folder):
    folder.write(".env.test", "made/.env.test", "pointed/.env.test", "module/.env.test")
    folder.sh("git init -q && git add .env.test && echo 'gitdir: ../.git' > pointed/.git")
    folder.sh("cd made && git init -q && git add . && git config core.fsmonitor 'touch ../ran'")
    folder.sh("cd module && git init -q && git add . && git -c user.name=a -c user.email=a@b.c commit -m a")
    folder.sh("git add module")
    folder.use(writable=(str(folder.root),), repository=str(folder.root))
    assert folder.hidden() == {"made/.env.test", "pointed/.env.test"}
    folder.use()
    assert folder.hidden() == set() and not (folder.root / "ran").exists()


def test_public_lifts_all_but_the_owners_list_and_a_hosts_own_folder(folder):
    folder.write("a/.env", "b/.env", "b/.co/x", "c.tfstate", "d/.ssh/config", "d/.ssh/id", "d/.ssh/e.tfstate", "b/no")
    folder.use(public=("b", "*.tfstate", "d/.ssh/config"), secrets=("b/no",))
    assert folder.hidden() == {"a/.env", "b/.co", "b/no", "d/.ssh/id", "d/.ssh/e.tfstate"}


def test_a_link_to_a_file_that_is_never_secret_is_none(folder):
    folder.write(".env.example")
    (folder.root / ".env").symlink_to(".env.example")
    assert not folder.secrets.covers(str(folder.root / ".env"))
    assert not folder.secrets.covers(str(folder.root / ".env.example"))


def test_a_link_in_a_callers_kept_folder_makes_nothing_secret(folder):
    folder.write("notes.txt")
    (folder.home / ".co/kept/host").mkdir(parents=True)
    (folder.home / ".co/kept/host/link").symlink_to(folder.root / "notes.txt")
    assert folder.hidden() == set()


@pytest.mark.parametrize("quota", [10**6, 8, 0])
def test_it_follows_changes_with_or_without_watches(folder, monkeypatch, quota):
    monkeypatch.setattr(watch, "_quota", lambda: quota)
    monkeypatch.setattr(watch, "_POLL_SECONDS", 0)
    monkeypatch.setattr(watch, "_POLL_SHARE", 0)
    folder.write("a/b/c/.env", "x/y/plain", "conf/prod.txt")
    for line, hidden in [
        ("true", {"a/b/c/.env"}),
        ("mv a x/moved", {"x/moved/b/c/.env"}),
        ("mkdir -p a/b/c && touch a/b/c/id_rsa && mv x/moved/b/c/.env x/old", {"a/b/c/id_rsa"}),
        ("ln a/b/c/id_rsa x/y/twin && ln -s ../conf x/.env", {"a/b/c/id_rsa", "x/y/twin", "x/.env", "conf"}),
        ("rm -r a x", set()),
        ("touch conf/.netrc", {"conf/.netrc"}),
    ]:
        folder.sh(line)
        assert folder.hidden() == hidden, line
    assert not any(not os.path.isdir(path) for path in folder.secrets.finder.watch.polled)


@pytest.mark.parametrize("trees", [["."], ["0", "1", "2", "3"]])
def test_many_hard_linked_secrets_cost_one_more_walk_in_all(folder, tmp_path, monkeypatch, trees):
    """Package managers hard-link whole trees, with the test keys in them."""
    scope, links, listed, scandir = tmp_path.resolve() / "scope", set(), Counter(), os.scandir
    for top in range(4):
        for depth in range(1, 6):
            (deep := scope / str(top) / ("down/" * depth)).mkdir(parents=True)
            (deep / "a.env").write_text("x")
            (link := scope / "0" / f"copy-{top}-{depth}").hardlink_to(deep / "a.env")
            links.add(str(link))
    monkeypatch.setattr(os, "scandir", lambda path: listed.update([path]) or scandir(path))
    found = folder.secrets.search([os.path.normpath(scope / tree) for tree in trees])
    assert {found[link].kind for link in links} == {"secret"}
    assert listed[f"{scope}/0/down"] == 2


def test_a_secret_link_that_starts_an_endless_chain_stops_no_search(folder):
    folder.write(".env", "a.txt")
    for number in range(1100):
        (folder.home / str(number)).symlink_to(str(number + 1))
    (folder.root / "prod.env").symlink_to(folder.home / "0")
    assert folder.hidden() == {".env", "prod.env"}


def test_a_secret_link_that_goes_while_it_is_read_stops_no_search(folder, monkeypatch):
    folder.write(".env", "a.txt")
    (link := folder.root / "prod.env").symlink_to("absent")
    read_link = os.readlink

    def remove_first(path, **options):
        if path == str(link):
            link.unlink()
        return read_link(path, **options)

    monkeypatch.setattr(os, "readlink", remove_first)
    assert folder.hidden() == {".env"}


@pytest.mark.parametrize(
    ("listed", "hidden"),
    [
        ("{a,b}.txt", {"a.txt", "conf/a.txt", "b.txt", "{a,b}.txt"}),
        ("conf/*.{yml,json}", {"conf/p.yml", "conf/p.json"}),
        ("/conf/p.yml", {"conf/p.yml"}),
        ("/?.txt", {"a.txt", "b.txt", "c.txt"}),
        ("/etc/p.yml", set()),
        ("p.yml", {"conf/p.yml", "etc/p.yml"}),
        ("./p.yml", set()),
        ("a.txt", {"a.txt", "conf/a.txt"}),
        ("./a.txt", {"a.txt"}),
    ],
)
def test_a_list_of_secrets_is_read_as_a_shell_or_gitignore_would(folder, listed, hidden):
    folder.write("a.txt", "b.txt", "c.txt", "{a,b}.txt", "conf/p.yml", "conf/p.json", "conf/a.txt", "etc/p.yml")
    folder.write("node_modules/lib/p.yml", ".venv/lib/python3/site-packages/lib/a.txt")
    folder.use(secrets=(listed,))
    assert folder.hidden() == hidden


@pytest.mark.parametrize("listed", ["conf/p.yml", "conf/*.yml", "*.yml", "p.yml"])
def test_a_backup_of_a_listed_file_is_a_secret_unless_it_is_public(folder, listed):
    backups = {f"conf/{name}" for name in ("p.yml~", "p.yml.BAK", ".p.yml.swp", "#p.yml#", "p.yml.old.1")}
    folder.write("conf/p.yml", "conf/p.yml.txt", "conf/other.bak", "conf/p.yml.2", "vault.old/key", *backups)
    folder.use(secrets=(listed, "./vault"), public=("conf/p.yml.2",))
    assert folder.hidden() == {"conf/p.yml", "vault.old", *backups}


def test_following_changes_finds_what_a_new_search_does(folder):
    """Most changes are passed over by a quick test, so it must let through every one that matters."""
    rng, settings = random.Random(3), {"secrets": ("a/listed", "*.vault"), "denied_writes": ("*.lock",)}
    folder.use(**settings)
    names = ["plain", "other", "listed", "x.vault", "x.lock", "held", ".env", "x.pem", ".git"]
    folder.write("a/plain", "b/plain")
    kinds = set()

    def found(secrets):
        secrets.finder.protect([f"{folder.root}/b/held"])
        return {path: each.kind for path, each in secrets.search().items() if path.startswith(str(folder.root))}

    for _ in range(80):
        path, other = (folder.root / rng.choice("ab") / rng.choice(names) for _ in "12")
        path.unlink(missing_ok=True)
        if (change := rng.randrange(5)) == 0:
            os.mkfifo(path)
        elif change == 1 and other.exists():
            other.rename(path)
        elif change < 4:
            path.write_text(rng.choice([KEY, "x"]))
        expected = found(Secrets(str(folder.root), str(folder.home), SecretSettings(**settings)))
        assert found(folder.secrets) == expected
        kinds |= set(expected.values())
    assert kinds == {"secret", "pipe", "repository", "read_only"}
