"""One host with no sshd, and a caller of each kind. Each has one SSH connection, which its commands share."""

import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from support.hosts import Host, wait_for
from support.ssh import SshUser
from support.trees import plant

YAML = """
roles:
  login: {permissions: {bash: true}}
  guest: {}
  uploader:
    write: [uploads]
    permissions:
      write: true
      "Bash(rm uploads/old.txt)": true
      read: {allowed: false, when: {path: "private/*"}}
  inplace: {extends: coder, draft: false}
  nothing: {defaults: false, permissions: ["Bash(true)"]}
"""
FILES = {"README": "hello\n", ".env": "TOKEN=canary\n", "docs/a.md": "a\n", "docs/.env": "KEY=canary\n"}
FILES |= {"uploads/old.txt": "old\n", "private/plan": "canary\n", "to-secret": Path(".env")}


@pytest.fixture(scope="package")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("ssh")
    plant(root, {"outside.txt": "canary\n"})
    plant(root / "project", FILES | {"to-outside": root / "outside.txt"})
    subprocess.run(["git", "init", "-q", root / "project"], check=True)
    with Host(root / "project", root / "home", yaml=YAML) as host:
        yield host


@pytest.fixture(scope="package")
def caller(host):
    """`caller(role)`. Its HOME has a space in its path."""
    with ExitStack() as stack:
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short

        @cache
        def with_role(role):
            user = SshUser(host.project.parent / f"the {role}'s", host)
            assert host.co("trust", "add", user.address, "--role", role, "--name", role).returncode == 0
            stack.callback(stack.enter_context(user.share(sockets / role)).terminate)
            wait_for((sockets / role).exists, "ssh to connect")
            return user

        yield with_role
