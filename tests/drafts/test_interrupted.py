"""An apply that is killed, or that finds the disk full, at each of its steps. stress/ fills a real disk."""

import errno
import itertools
import os
import signal
import subprocess
import sys

import pytest

from connectonion.core.errors import UserError
from connectonion.drafts import review
from support.drafts import Owned, cases, contents


def fail_at(step, fail, patch):
    """Call `fail` in place of the step with this number, among those that make a change last."""
    steps = itertools.count()

    def counted(original):
        return lambda *args, **options: fail() if next(steps) >= step else original(*args, **options)

    for name in ("rename", "replace", "fchmod", "symlink"):
        patch.setattr(os, name, counted(getattr(os, name)))


def apply_in_a_child(owner, step, fail):
    """Whether the apply ran to its end."""
    with owner.opened() as draft:
        found = review.review(draft)
        draft.checkpoint("quiet")
        if not (child := os.fork()):
            code = 2
            try:
                fail_at(step, fail, pytest.MonkeyPatch())
                review.apply(draft, found, "shell")
                code = 0
            except UserError as error:
                code = 1 if "No space left" in str(error) else 2
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 1, -signal.SIGKILL)
    return code == 0


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def owner(tmp_path):
    owner = Owned(tmp_path, {"a": "a\n", "b": "b\n", "dir/c": "c\n"})
    owner.agent = owner.coder()
    owner.agent.sh("echo x >> a; rm -r b dir; mkdir -p b/in; echo y > b/in/new; ln -s a dir")
    return owner


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@cases("fail", [kill, fill_the_disk])
def test_the_next_command_finds_all_of_it_or_none(owner, fail):
    before, after, endings = contents(owner.path), contents(owner.agent.files), set()
    for step in itertools.count():
        if apply_in_a_child(owner, step, fail):
            break
        endings.add("half" if contents(owner.path) not in (before, after) else "whole")
        changed = owner.changed()
        assert contents(owner.path) == (before if changed else after)
        endings.add("undone" if changed else "finished")
        if not changed:
            owner.draft("revert", "agent")
    assert contents(owner.path) == after and endings == {"half", "whole", "undone", "finished"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_edit_made_before_it_is_finished_is_kept(owner):
    for step in itertools.count():
        assert not apply_in_a_child(owner, step, kill)
        if not (owner.path / "b").is_file():
            break
    (owner.path / "a").write_text("the owner's\n")
    assert "since they have changed since:\n  a" in owner.draft("log", "agent").err
    assert contents(owner.path) == contents(owner.agent.files) | {"a": (b"the owner's\n", False)}
    assert owner.changed() == {"a"}


STOPS_AT_WORK = """
import sys, threading
from connectonion.drafts.git import Store
working = threading.Event()
def work():
    with Store(sys.argv[1]).scratch() as scratch:
        open(f"{scratch}/index", "w").close()
        working.set()
        threading.Event().wait()
threading.Thread(target=work, daemon=True).start()
working.wait()
"""


def test_a_host_that_stops_deletes_nothing_under_a_checkpoint_that_is_being_taken(tmp_path):
    subprocess.run([sys.executable, "-c", STOPS_AT_WORK, tmp_path], check=True)
    assert [path.name for path in tmp_path.glob("scratch/*/*")] == ["index"]
