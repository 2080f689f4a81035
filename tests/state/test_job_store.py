import json
import os
import random

import pytest

from connectonion import UserError
from connectonion.core.result import Outcome
from connectonion.state.job_store import JobRecord, JobStore, OutputReader


def new_job(store, name, share="me"):
    job = store.new(JobRecord("0x1", name, share, "", "make", 0))
    job.save()
    return job


def reloaded(tmp_path):
    store = JobStore(str(tmp_path))
    store.load()
    return store


def text_of(job, offset=0):
    return b"".join(data for _, _, data in OutputReader(job, offset).pieces())


def disk_used(tmp_path):
    return sum(file.stat().st_size for file in tmp_path.rglob("*.out"))


@pytest.mark.fuzz
def test_every_reader_gets_each_kept_byte_once_at_its_true_offset(tmp_path):
    rng, store, written = random.Random(4), JobStore(str(tmp_path)), []
    job, readers = new_job(store, "a"), []
    for _ in range(300 * int(os.environ.get("FUZZ_SCALE", 1))):
        stream, data = rng.choice([1, 2]), rng.randbytes(rng.choice([1, 10, 700, 3000]))
        store.write(job, stream, data, 8000)
        written += [(stream, byte) for byte in data]
        offset = rng.randint(max(0, len(written) - 10_000), len(written))
        readers = [*readers[-5:], [OutputReader(job, offset), offset]]
        state = rng.choice(readers)
        for start, stream, piece in state[0].pieces():
            assert start == state[1] or (start > state[1] and state[1] < len(written) - 6000)
            assert [(stream, byte) for byte in piece] == written[start : start + len(piece)]
            state[1] = start + len(piece)
        assert state[1] == len(written)
    assert disk_used(tmp_path) <= 8000


def test_finished_jobs_lose_their_output_first_and_other_shares_none(tmp_path):
    store = JobStore(str(tmp_path))
    running, theirs, finished, busy = (new_job(store, n, "you" if n == "b" else "me") for n in "abcd")
    for job in (running, theirs, finished):
        store.write(job, 1, b"x" * 1000, 8000)
    store.end(finished, Outcome())
    store.write(busy, 1, b"y" * 6500, 8000)
    assert [len(text_of(job)) for job in (running, theirs, finished, busy)] == [1000, 1000, 0, 6500]
    store.write(busy, 1, b"z" * 5000, 8000)
    assert (len(text_of(running)), text_of(busy)[-5001:]) == (1000, b"y" + b"z" * 5000)
    assert disk_used(tmp_path) <= 8000 + 1005


def test_while_the_disk_is_nearly_full_new_output_takes_the_place_of_the_oldest(tmp_path):
    store, data = JobStore(str(tmp_path)), os.urandom(3 << 20)
    job = new_job(store, "a")
    store.write(job, 1, data[: 1 << 20], 1 << 30)
    for start in range(1 << 20, len(data), 1 << 16):
        store.write(job, 1, data[start : start + (1 << 16)], 1 << 30, disk_free_bytes=1 << 60)
        assert disk_used(tmp_path) <= (1 << 20) + 5
    assert len(text_of(job)) > 900_000 and data.endswith(text_of(job))


def test_one_write_deletes_only_a_few_files_and_the_rest_follow(tmp_path):
    store = JobStore(str(tmp_path))
    for number in range(100):
        job = store.new(JobRecord("0x1", str(number), "me", "", "make", 0))
        os.makedirs(job.folder)
        store.write(job, 1, b"x", 8000)
        store.end(job, Outcome())
    store.write(last := new_job(store, "last"), 1, b"y" * 10, 100)
    assert not store.has_room(last) and disk_used(tmp_path) > 400
    while not store.make_room(last):
        pass
    assert (disk_used(tmp_path) <= 100, text_of(last)) == (True, b"y" * 10)


def test_a_job_that_was_running_is_lost_with_its_output_less_a_torn_piece(tmp_path):
    store = JobStore(str(tmp_path))
    job = new_job(store, "a")
    for data in (b"whole", b"torn"):
        store.write(job, 1, data, 8000)
    os.truncate(job.path(0), os.path.getsize(job.path(0)) - 1)
    [found] = reloaded(tmp_path).jobs.values()
    assert (found.record.state, text_of(found)) == ("lost", b"whole")


@pytest.mark.parametrize(("then", "state"), [("killed", "done"), ("settled", "done"), ("torn", "lost")])
def test_a_jobs_end_outlives_the_host_unless_a_power_cut_tore_it(tmp_path, then, state):
    store = JobStore(str(tmp_path))
    store.end(job := new_job(store, "a"), Outcome(exit_code=0))
    job.save_end()
    if then == "settled":
        job.settle()
        assert os.listdir(job.folder) == ["job.json"]
    elif then == "torn":
        os.truncate(f"{job.folder}/ended.json", 20)
    for _ in range(2):
        [found] = reloaded(tmp_path).jobs.values()
        assert found.record.state == state


@pytest.mark.parametrize("text", ['{"version": 3}', '{"version": 1, "id": "a"}', "{"])
def test_a_record_that_cannot_be_read_is_never_forgotten(tmp_path, text):
    record = tmp_path / new_job(JobStore(str(tmp_path)), "a").folder / "job.json"
    record.write_text(text)
    with pytest.raises(UserError, match=r"job\.json"):
        reloaded(tmp_path)
    assert record.read_text() == text


@pytest.mark.parametrize(
    "change",
    [
        {"caller": []},
        {"started": None},
        {"ended": 1e308},
        {"state": "paused"},
        {"output_bytes": -1},
        {"outcome": {"exit_code": []}},
        {"outcome": {"error_kind": "odd"}},
    ],
    ids=str,
)
def test_a_record_with_a_wrong_value_is_named_as_damaged(tmp_path, change):
    record = tmp_path / new_job(JobStore(str(tmp_path)), "a").folder / "job.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(UserError, match=r"job\.json is damaged"):
        reloaded(tmp_path)
