"""Stored files with one value changed at random. Each is refused by name, or opens with values that can be used."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from connectonion import ExecResult, UserError
from connectonion.audit.changes import recording
from connectonion.core.result import exit_status
from connectonion.core.text import utc_time
from connectonion.state import remotes
from connectonion.state.job_store import JobStore, OutputReader
from connectonion.trust.store import TrustStore

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
SAMPLES = Path(__file__).parents[1] / "promises/stored/0.2"
JOB = "jobs/b33347302b8482509552ee152306a979"
JUNK = [None, True, -1, 0.5, 1e308, 10**30, float("nan"), "", "x", "\0", "\ud800", [], [[]], [1], {}, {"a": 1}]


@pytest.fixture
def project(private_home):
    """It is also the home folder, so that one `.co` holds the files of both."""
    for part in ("user", "project"):
        shutil.copytree(SAMPLES / part, private_home / ".co", dirs_exist_ok=True)
    return str(private_home)


def damaged(rng, value):
    """A copy of a JSON object with one value, at any depth, replaced or left out."""
    key = rng.choice(list(value))
    if isinstance(value[key], dict) and value[key] and rng.random() < 0.8:
        return value | {key: damaged(rng, value[key])}
    if rng.random() < 0.1:
        return {name: inner for name, inner in value.items() if name != key}
    return value | {key: rng.choice(JUNK)}


def loaded_jobs(project):
    store = JobStore(project)
    store.load()
    return store.jobs.values()


def use_jobs(project):
    """As listing them and attaching to them does."""
    for record in (job.record for job in loaded_jobs(project)):
        assert record.state in ("done", "lost") and isinstance(record.id, str) and record.output_bytes >= 0
        assert utc_time(record.started) and utc_time(record.ended or 0)
        result = ExecResult(exit_code=record.outcome.exit_code, error_kind=record.outcome.error_kind)
        assert isinstance(exit_status(result), int)


def use_trust(project):
    store = TrustStore.read(project)
    assert all(isinstance(store.caller(address).role, str) for address in store.callers)
    assert all(isinstance(record.has_expired, bool) for record in store.callers.values())
    assert all(isinstance(role, str) for role in store.roles_in_use())


def use_remotes(_):
    for remote in remotes.saved():
        assert all(isinstance(text, str) for text in (remote.address, *remote.urls, *remote.groups, remote.key or ""))


def make_a_change(project):
    with recording(project):
        pass


@pytest.mark.parametrize(
    ("name", "use"),
    [
        (f"{JOB}/job.json", use_jobs),
        ("trust.json", use_trust),
        ("remotes.json", use_remotes),
        ("audit/seen.json", make_a_change),
    ],
    ids=["job", "trust", "remotes", "seen"],
)
def test_a_damaged_record(project, name, use):
    rng, path, opened = random.Random(1), Path(project, ".co", name), 0
    whole = json.loads(path.read_text())
    for _ in range(150 * SCALE):
        path.write_text(text := json.dumps(damaged(rng, whole)))
        try:
            use(project)
            opened += 1
        except UserError as error:
            assert path.name in str(error), text
        except Exception as error:
            error.add_note(text)
            raise
    assert opened


def test_a_jobs_output_that_was_cut_short_gives_whole_pieces_and_nothing_else(project):
    rng, path, lengths = random.Random(2), Path(project, ".co", JOB, "0.out"), set()
    whole = path.read_bytes()
    for _ in range(100 * SCALE):
        path.write_bytes(whole[: rng.randint(0, len(whole))])
        [job] = (job for job in loaded_jobs(project) if job.record.id == "migrate-42")
        pieces = list(OutputReader(job, 0).pieces())
        assert pieces == [(0, 1, b"out\n"), (4, 2, b"err\n")][: len(pieces)]
        lengths.add(len(pieces))
    assert lengths == {0, 1, 2}
