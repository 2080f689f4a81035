"""A project with drafts, and no host: `co draft` runs in the test's own process, and the test plays the caller."""

import io
import json
import os
import pty
import stat
import subprocess
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from connectonion import address
from connectonion.cli.main import main
from connectonion.cli.project import current_policy
from connectonion.core.errors import ConnectOnionError
from connectonion.drafts.opening import opened
from connectonion.trust import manage
from connectonion.trust.store import TrustStore
from support.hosts import CO

OWNER = {
    f"GIT_{who}_{what}": text for who in ("AUTHOR", "COMMITTER") for what, text in (("NAME", "Own"), ("EMAIL", "o@x"))
}

SCALE = int(os.environ.get("FUZZ_SCALE", 1))


def cases(names, values, ids=None):
    """As `parametrize`, for a table whose every row needs a new draft. `make test` runs one, and `make fuzz` all."""
    count = None if SCALE > 1 else 1
    return lambda test: pytest.mark.fuzz(pytest.mark.parametrize(names, values[:count], ids=ids and ids[:count])(test))


def numbered(name, count=20):
    return "".join(f"{name} {n}\n" for n in range(1, count + 1))


def sh(folder, script, env=None):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env={**os.environ, **(env or {})}, capture_output=True)
    assert done.returncode == 0, (script, done.stdout, done.stderr)
    return os.fsdecode(done.stdout)


def on_a_terminal(folder, *words):
    """What `co WORDS` shows there. The pager starts each line with `paged:`."""
    ours, theirs = pty.openpty()
    environment, shown = {**os.environ, "PAGER": "sed s/^/paged:/", "TERM": "xterm", "NO_COLOR": ""}, b""
    with subprocess.Popen([CO, *words], cwd=folder, stdin=subprocess.DEVNULL, stdout=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(1 << 16):
                shown += piece
    return shown


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder, skip=(".git", ".co")):
    """Each file's bytes with whether it is a program, and each link's target, by path."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in skip]
        for path in (Path(parent, name) for name in (*folders, *names) if name not in skip):
            if path.is_symlink():
                found[str(path.relative_to(folder))] = os.readlink(path)
            elif path.is_file():
                found[str(path.relative_to(folder))] = (path.read_bytes(), bool(path.stat().st_mode & stat.S_IXUSR))
    return found


class Owned:
    """A project, with `files` committed unless `commit` is false."""

    def __init__(self, path, files=None, *, commit=True, coder="", yaml=""):
        self.path = Path(path)
        (self.path / ".co").mkdir(parents=True, exist_ok=True)
        write_files(self.path, {".co/.gitignore": "*\n", **(files or {})})
        self.configure(coder, yaml)
        address.load_or_create(self.path / ".co")
        if commit:
            self.sh("git init -q -b main; git add -A; git commit -qm Start")

    def configure(self, coder="", yaml=""):
        (self.path / ".co/host.yaml").write_text(f"roles:\n  coder: {{draft: true, {coder}}}\n{yaml}\n")

    def sh(self, script):
        return sh(self.path, script, OWNER)

    def coder(self, name="agent", role="coder"):
        """Add a caller, and make its draft."""
        key = "0x" + name.encode().hex().ljust(64, "0")
        manage.add(str(self.path), key, name=name, named_role=role)
        with self.opened(name, making=True) as draft:
            files = Path(draft.files.path)
        return SimpleNamespace(address=key, files=files, sh=lambda script: sh(files, script))

    def opened(self, name="agent", **options):
        known, policy = TrustStore.read(str(self.path)), current_policy(str(self.path))
        caller = known.caller(known.named(name))
        return opened(caller, policy.scope(caller), policy.settings.limits, **options)

    def checkpoint(self, name="agent"):
        with self.opened(name) as draft:
            return str(draft.checkpoint("quiet").id)

    def co(self, *words, code=0, cwd="."):
        out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
        with chdir(self.path / cwd), redirect_stdout(out), redirect_stderr(err):
            try:
                returned = main(list(words))
            except ConnectOnionError as error:
                returned = error.exit_code
                err.write(f"co: {error}\n")
        data = out.buffer.getvalue()
        assert code in (None, returned), (words, data, err.getvalue())
        return SimpleNamespace(stdout=data, out=os.fsdecode(data), err=err.getvalue())

    def draft(self, *words, **options):
        return self.co("draft", *words, **options)

    def listed(self):
        return {row["name"]: row for row in json.loads(self.draft("list", "--json").out)}

    def changed(self, name="agent"):
        """The paths in `co draft diff --stat`."""
        return {line.split(" | ")[0].strip() for line in self.draft("diff", name, "--stat").out.splitlines()[:-1]}
