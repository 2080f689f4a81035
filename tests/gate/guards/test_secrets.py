import os
import random

import pytest

from connectonion.access.secrets import SecretError, Secrets


def covers(project, path, cwd="."):
    return project.secrets.covers(path, str(project.root / cwd))


SECRET = """
    .env .env. .env.e .env.exampl .env.examples .env.example.bak deploy/prod/.env ./src/..//.env second-link .co
    deploy/.env.example keys-link/../keys/fixture.key .co/host.yaml.bak .home/.co/host.yaml src/.co/host.yaml
    .home/.ssh/not-there-yet .home/.kube/config .home/.config/gh/hosts.yml .home/.docker/config.json .home/.npmrc
    .home/.zsh_history .home/.mozilla/firefox/x/logins.json /etc/shadow /etc/ssh/ssh_host_ed25519_key /root/.aws/config
    /proc/self/environ /proc/1/environ /proc/1/task/1/environ /proc/thread-self/environ /proc/1/mem /proc/kcore
    /proc/1/fd/3 /proc/1/cwd/notes.txt /proc/1/root/etc/passwd /proc/self/fd/7 /dev/fd/7 /dev/stdin/notes.txt
    /proc/self/cwd/env-link /proc/thread-self/cwd/env-link /proc/self/root/etc/shadow /proc/net/../environ /dev/tty
    /proc/self /proc/thread-self /proc/self/task /dev/fd
"""
PUBLIC = """
    . README.md missing .env.example docs/env.md guide.md .co/host.yaml keys-link/../host.yaml .co/../README.md
    .home/todo.txt .home/.config /etc/passwd /etc/ssh/ssh_host_ed25519_key.pub /dev/null /dev/urandom /dev/stdin
    /proc/cpuinfo /proc/1/status /proc/self/status /proc/mounts /proc/self/cwd/README.md
"""


@pytest.mark.parametrize("path", SECRET.split())
def test_secret(pristine, path):
    assert covers(pristine, path)


@pytest.mark.parametrize("path", PUBLIC.split())
def test_not_secret(pristine, path):
    assert not covers(pristine, path)


def test_the_working_folder_counts(pristine):
    assert covers(pristine, "fixture.key", "keys-link")
    assert covers(pristine, "environ", "/proc/self")
    assert covers(pristine, "README.md", "/proc/self/cwd")  # whichever folder the starting process was in


@pytest.mark.parametrize("link", [".env.prod", "data/v1/.env", ".home/.netrc", ".home/.ssh/id", ".home/.config/gh"])
def test_a_secret_that_is_a_link_makes_its_target_secret(project, link):
    target = project.write("vault/plain.txt", "CANARY")
    (project.root / link).symlink_to(target)
    assert covers(project, "vault/plain.txt")
    assert str(target) in project.secrets.below(str(project.root))


def test_a_link_made_after_the_first_look_is_seen(project):
    os.utime(project.root, (0, 0))
    os.utime(project.home, (0, 0))
    assert not covers(project, "notes.txt")
    (project.root / ".env.new").symlink_to("notes.txt")
    assert covers(project, "notes.txt")


def test_links_that_hide_nothing(project):
    (project.home / ".bash_history").symlink_to("/dev/null")
    (project.home / ".co" / "project").symlink_to(project.root)
    (project.root / ".co" / "host.yaml").symlink_to("../notes.txt")
    (project.root / "loop").symlink_to("loop")
    assert not any(covers(project, path) for path in ("/dev/null", "notes.txt", ".co/host.yaml", "loop"))


def test_host_yaml_cannot_front_for_a_secret(project):
    (project.root / ".co" / "host.yaml").symlink_to("../.env")
    assert covers(project, ".co/host.yaml")


@pytest.mark.parametrize("secret", [".env", "deploy/prod/.env", ".co/keys/fixture.key", ".home/.ssh/fixture_key"])
def test_hard_links(project, secret):
    os.link(project.root / secret, project.root / "data" / "twin")
    os.link(project.root / "notes.txt", project.root / "data" / "notes")
    assert covers(project, "data/twin")
    assert not covers(project, "data/notes")


def test_a_hard_link_to_a_new_secret_counts_at_once(project):
    for folder in (project.root, project.home):
        os.utime(folder, (0, 0))  # settled, so the first look would be kept
    assert not covers(project, "notes.txt")
    os.link(project.write("data/v1/.env", "CANARY"), project.root / "data" / "twin")
    assert covers(project, "data/twin")


def test_a_virtualenv_called_dot_env_is_no_secret(project):
    project.write("data/.env/pyvenv.cfg", "")
    assert not covers(project, "data/.env/lib/module.py")


def test_the_owners_list(project):
    project.list_secrets("logs/", "~/todo.txt", "*.csv", "data/v?/*.txt", "**/old drafts", "guide.md", "a[1].txt")
    listed = ["logs/app.log", ".home/todo.txt", "data/items.csv", "data/v1/settings.txt", "docs/old drafts/plan.txt"]
    assert all(covers(project, path) for path in [*listed, "docs/guide.md", "a[1].txt"])
    assert not any(covers(project, path) for path in ("logs2", "data/words.txt", "data/v1", "docs/env.md"))


def test_an_owners_glob_does_not_swallow_the_project(project):
    project.list_secrets("*roj*", "docs/**")
    assert covers(project, "src/project.txt") and covers(project, "docs/env.md")
    assert not covers(project, "README.md") and not covers(project, "src/docs/env.md")


def test_a_moved_browser_profile(project, monkeypatch):
    monkeypatch.setenv("CO_BROWSER_PROFILE_DIR", str(project.root / "profile"))
    assert Secrets(str(project.root), str(project.home)).covers(str(project.root / "profile" / "Cookies"))


def test_a_path_too_long_to_look_at_is_not_taken_for_missing(project):
    hop = project.root
    for number in range(20):
        (hop / ("d" * 250)).mkdir()
        (project.root / f"hop{number}").symlink_to(f"{hop.name if number else '.'}/{'d' * 250}")
        hop = project.root / f"hop{number}"
    (hop / "far").symlink_to(project.root / ".env")
    assert "CANARY" in (hop / "far").read_text()
    assert covers(project, "hop19/far")


def test_open_gives_a_blocking_descriptor_even_for_a_fifo(project):
    os.mkfifo(project.root / "fifo")
    for name, start in (("guide.md", b"# Guide"), ("/proc/self/cwd/notes.txt", b"beta\nal"), ("fifo", b"")):
        with open(project.secrets.open(name, str(project.root)), "rb") as file:
            assert os.get_blocking(file.fileno())
            assert file.read(7) == start


@pytest.mark.parametrize("path", ["env-link", "/dev/stdin", "/dev/fd/1", "/dev/tty", "/proc/self/maps"])
def test_open_refuses_secrets_and_the_hosts_own_files(pristine, path):
    with pytest.raises(SecretError):
        pristine.secrets.open(path, str(pristine.root))


@pytest.mark.parametrize("path", ["missing", "missing/../README.md", "README.md/", "src", "", "a\0b"])
def test_open_fails_as_the_system_does(pristine, path):
    with pytest.raises(OSError) as error:
        pristine.secrets.open(path, str(pristine.root))
    assert error.value.filename == path


def test_open_notices_a_link_swapped_in_after_the_check(project, monkeypatch):
    real_open = os.open

    def swap_then_open(path, flags):
        (project.root / "notes.txt").unlink()
        (project.root / "notes.txt").symlink_to(".env")
        return real_open(path, flags)

    with monkeypatch.context() as patch, pytest.raises(SecretError):
        patch.setattr(os, "open", swap_then_open)
        project.secrets.open("notes.txt", str(project.root))


@pytest.mark.fuzz
def test_a_random_path_is_covered_exactly_when_it_reads_a_secret(pristine):
    names = [".", "..", "..", "deploy", "prod", "keys-link", "keys", ".co", ".home", ".ssh", "docs"]
    files = [".env", "env-link", "second-link", ".env.example", "fixture.key", "fixture_key", "README.md", "guide.md"]
    choose, outcomes = random.Random(1), set()
    for _ in range(5_000 * int(os.environ.get("FUZZ_SCALE", 1))):
        path = "/".join([*choose.choices(names, k=choose.randrange(5)), choose.choice(files)])
        full = pristine.root / path
        if full.is_file() and full.resolve().is_relative_to(pristine.root):
            outcomes.add(secret := "CANARY" in full.read_text())
            assert covers(pristine, path) == secret, path
    assert outcomes == {True, False}
