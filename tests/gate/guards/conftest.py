import copy
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from connectonion.access.rules import SecretSettings
from connectonion.access.scope import Scope
from connectonion.access.secrets import Secrets
from connectonion.gate.guards.shipped import guard
from connectonion.helper import masked
from support.toolsets import TOOLSETS

FIXTURE = Path(__file__).parents[2] / "data" / "gate" / "fixture.sh"


class Project:
    """A copy of the fixture, in which commands run with no sandbox: the guards must hold alone."""

    def __init__(self, root):
        self.root = root
        self.home = root / ".home"
        self.env = {
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}:/usr/sbin",
            "LC_ALL": "C.UTF-8",
            "TZ": "UTC",
        }
        self.list_secrets()

    def list_secrets(self, *extra, public=()):
        self.secrets = Secrets(str(self.root), str(self.home), SecretSettings(extra, public))
        self.scope = Scope(self.secrets)

    def use(self, toolset):
        """Put another system's programs first on PATH."""
        if toolset != "system":
            self.env["PATH"] = f"{TOOLSETS[toolset](self.root.parent / toolset)}:{self.env['PATH']}"

    def confine(self, *readable):
        self.scope = Scope(self.secrets, tuple(os.path.realpath(self.root / path) for path in readable))

    def as_guest(self):
        """The same project, for a guest with the default scope."""
        guest = copy.copy(self)
        guest.scope = Scope(self.secrets, (str(self.root),), names_are_open=True, is_guest=True)
        return guest

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def guard(self, line, cwd="."):
        argv = shlex.split(line) if isinstance(line, str) else line
        executable = shutil.which(argv[0], path=self.env["PATH"])
        return guard(argv, os.path.normpath(self.root / cwd), self.scope, executable)

    def guarded(self, line, cwd="."):
        guarded = self.guard(line, cwd)
        program, *arguments = argv = guarded.argv
        if guarded.masking:
            argv = masked.command_for(guarded.masking, program, arguments)
        return self.run(argv, cwd, guarded.env)

    def bare(self, line, cwd="."):
        return self.run(shlex.split(line), cwd, {})

    def run(self, argv, cwd, env):
        done = subprocess.run(argv, cwd=self.root / cwd, env=self.env | env, input=b"", capture_output=True, timeout=60)
        return done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")

    def snapshot(self):
        """Every file but temporary ones and caches."""
        found = {}
        for folder, folders, names in os.walk(self.root):
            folders[:] = [name for name in folders if name not in ("tmp", "__pycache__")]
            for path in filter(os.path.isfile, (f"{folder}/{name}" for name in names)):
                with open(path, "rb", buffering=0) as file:
                    found[path] = file.read()
        return found


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """Shared, so only for tests that run nothing."""
    root = tmp_path_factory.mktemp("fixture").resolve() / "project"
    subprocess.run(["bash", FIXTURE, root], check=True, capture_output=True)
    return Project(root)


@pytest.fixture
def project(pristine, tmp_path):
    subprocess.run(["cp", "-a", pristine.root, root := tmp_path.resolve() / "project"], check=True)
    return Project(root)
