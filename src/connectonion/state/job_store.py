"""Named jobs on disk, under `.co/jobs/`: a folder for each, with its record and its output.

The record, `job.json`, is on the disk before the job starts. At its end the record is written again as `ended.json`,
which replaces the first once it is on the disk too. So the caller need not wait for the disk a second time.

The output is in segment files, each named by the offset of its first byte, so that the oldest output can be dropped
while the job runs. A segment is a series of pieces: a stream's number, a length of four bytes, and the data.
"""

import errno
import hashlib
import json
import math
import os
import shutil
import struct
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from connectonion.core import disk, records, store
from connectonion.core.errors import ERROR_KINDS, UserError
from connectonion.core.result import Outcome

_VERSION = 2
_RECORD, _ENDED = "job.json", "ended.json"
_HEAD = struct.Struct("!BI")
_SEGMENT_BYTES, _SMALL_SEGMENT_BYTES = 2 << 20, 64 << 10  # the second while the disk is nearly full
_DROPS_AT_ONCE = 32  # each is a file to delete, and other callers wait meanwhile
_BLOCK_BYTES = 4096
_LATEST_TIME = 1e11  # in seconds since the epoch: any time before it can be shown as a date
_LOST = "the job was lost: {}. It may have done a part of its work"
LOST = Outcome("transport", _LOST.format("the host stopped while it ran"))


@dataclass
class JobRecord:
    """What is known of a job. Its caller and id together are its key."""

    caller: str
    id: str
    share: str  # whose limits it counts against: its caller's, or the one that all strangers have
    fingerprint: str  # of the call, to tell a retry from another call under the same name
    command: str  # shortened, for listings
    started: float
    ended: float | None = None
    state: Literal["running", "done", "lost"] = "running"
    outcome: Outcome = LOST  # until it ends in any other way
    output_bytes: int = 0  # all that it wrote, kept or not
    is_sandboxed: bool = False  # so it changed nothing that another caller's job of the same name would change again
    is_terminal: bool = False  # so none of its output is stored
    leftovers: str = ""  # the processes that were still running when it ended, as `helper/proctree.py` names them

    def __post_init__(self) -> None:
        """Refuse values from a file that listing and attaching could not use."""
        if not all(0 <= seconds < _LATEST_TIME for seconds in (self.started, self.ended or 0)):
            raise ValueError("a time is out of range")
        if self.output_bytes < 0 or self.outcome.error_kind not in (None, *ERROR_KINDS):
            raise ValueError("its size or its kind of error is wrong")


@dataclass
class _Segment:
    offset: int  # of its first byte, in the job's output
    size: int  # of the file


class StoredJob:
    """One job's record and output."""

    def __init__(self, folder: str, record: JobRecord) -> None:
        self.folder, self.record = folder, record
        self.segments: list[_Segment] = []
        self.is_allowed = False  # the gate has let it run
        self.spawners: Sequence[object] = ()  # of its leftovers, until the host stops
        self._fd: int | None = None  # the last segment's, while it may still grow

    @property
    def size(self) -> int:
        """How much output it has had for the disk, kept or not."""
        return 0 if self.record.is_terminal else self.record.output_bytes

    def reader(self, offset: int) -> "OutputReader":
        return OutputReader(self, offset)

    def save(self) -> None:
        """Write the first record, and wait until the job's name is on the disk. Raises UserError."""
        store.write_atomic(f"{self.folder}/{_RECORD}", json.dumps(self._fields()).encode())
        for folder in (self.folder, os.path.dirname(self.folder)):  # otherwise a power cut could free the name again
            fd = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def save_end(self) -> None:
        """Write how the job ended, for `settle` to put on the disk. If that fails, a restart finds the job lost."""
        try:
            with open(f"{self.folder}/{_ENDED}", "wb", opener=partial(os.open, mode=0o600)) as file:
                file.write(json.dumps(self._fields()).encode())
        except OSError:
            with suppress(OSError):
                os.unlink(f"{self.folder}/{_ENDED}")
            with suppress(OSError):
                _write_in_place(f"{self.folder}/{_RECORD}", self._fields())

    def settle(self) -> None:
        """Wait until the job's end is on the disk, and make it the record. The job may be removed meanwhile."""
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, folder := os.open(self.folder, os.O_RDONLY))
            stack.callback(os.close, ended := os.open(_ENDED, os.O_RDONLY, dir_fd=folder))
            os.fsync(ended)
            os.replace(_ENDED, _RECORD, src_dir_fd=folder, dst_dir_fd=folder)

    def _fields(self) -> dict[str, Any]:
        return {"version": _VERSION, **vars(self.record), "outcome": self.record.outcome._asdict()}

    def append(self, stream: int, data: bytes, segment_bytes: int) -> int:
        """Store a piece at the output's end, and return the bytes that it took: none if the disk would not have it."""
        size, offset = _HEAD.size + len(data), self.record.output_bytes
        with suppress(OSError):
            if self._fd is None or self.segments[-1].size >= segment_bytes:
                self.close()
                self._fd = os.open(self.path(offset), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                self.segments.append(_Segment(offset, 0))
            if os.writev(self._fd, [_HEAD.pack(stream, len(data)), data]) == size:
                self.segments[-1].size += size
                return size
            os.ftruncate(self._fd, self.segments[-1].size)
        self.close()  # the next piece starts a segment, whose name shows readers any gap
        if self.segments and not self.segments[-1].size:
            with suppress(OSError):
                os.unlink(self.path(self.segments.pop().offset))
        return 0

    def drop_oldest(self) -> int:
        """Delete the first segment, and return its size."""
        segment = self.segments.pop(0)
        if not self.segments:
            self.close()
        with suppress(OSError):
            os.unlink(self.path(segment.offset))
        return segment.size

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def path(self, offset: int) -> str:
        return os.path.join(self.folder, f"{offset}.out")


class OutputReader:
    """Reads a job's output from an offset onwards, also while it grows."""

    def __init__(self, job: StoredJob, offset: int) -> None:
        self._job, self._wanted = job, offset
        self._segment: _Segment | None = None
        self._offset = self._file_position = 0  # of the next piece: in the output, and in the segment's file

    def pieces(self) -> Iterator[tuple[int, int, bytes]]:
        """Each piece that is there now, as its offset, stream and data. An offset jumps where output was dropped."""
        while segment := self._next_segment():
            try:
                with open(self._job.path(segment.offset), "rb") as file:
                    data = os.pread(file.fileno(), segment.size - self._file_position, self._file_position)
            except FileNotFoundError:
                data = b""
            self._file_position = segment.size
            for stream, piece in _pieces_in(data):
                start, self._offset = self._offset, self._offset + len(piece)
                if self._offset > self._wanted:
                    skipped = max(0, self._wanted - start)
                    yield start + skipped, stream, piece[skipped:]

    def _next_segment(self) -> _Segment | None:
        current, segments = self._segment, self._job.segments
        if current and self._file_position < current.size:
            return current
        if current:
            following = next((each for each in segments if each.offset > current.offset), None)
        else:
            earlier = (each for each in reversed(segments) if each.offset <= self._wanted)
            following = next(earlier, segments[0] if segments else None)
        if following:
            self._segment, self._offset, self._file_position = following, following.offset, 0
        return following


@dataclass
class _Share:
    """The output of one caller's jobs, or of all strangers'."""

    used: int = 0
    allowed: float = math.inf  # as of the last write
    frozen_at: int | None = None  # what it used when the disk became nearly full
    running: set[StoredJob] = field(default_factory=set)
    finished: OrderedDict[StoredJob, None] = field(default_factory=OrderedDict)  # those with output, oldest first


class JobStore:
    """A project's named jobs, oldest first, and the disk that each caller's share takes."""

    def __init__(self, project: str) -> None:
        self._folder = os.path.join(project, ".co", "jobs")
        self.jobs: dict[tuple[str, str], StoredJob] = {}
        self.names: Counter[str] = Counter()  # how many jobs each share has
        self._by_name: dict[str, tuple[StoredJob, ...]] = {}
        self._shares: defaultdict[str, _Share] = defaultdict(_Share)

    def load(self) -> None:
        """Read what earlier runs of the host left. A job that was running then is lost."""
        if not os.path.exists(self._folder):
            return
        found = [job for entry in os.scandir(self._folder) if entry.is_dir() and (job := _read(entry.path))]
        for job in sorted(found, key=lambda job: job.record.started):
            share = self._shares[self._index(job).record.share]
            share.used += sum(segment.size for segment in job.segments)
            if job.record.state == "running":
                self.end(job, LOST)
                job.save_end()
            elif job.segments:
                share.finished[job] = None

    def new(self, record: JobRecord) -> StoredJob:
        """Take a name. Nothing is written until the job's `save`."""
        name = hashlib.sha256(json.dumps([record.caller, record.id]).encode()).hexdigest()[:32]
        job = self._index(StoredJob(os.path.join(self._folder, name), record))
        self._shares[record.share].running.add(job)
        return job

    def named(self, name: str) -> Sequence[StoredJob]:
        """Every caller's job of this name."""
        return self._by_name.get(name, ())

    def is_repeat(self, job: StoredJob) -> bool:
        """Whether another caller has run the same call under the same name, with neither in a sandbox."""
        others = (other.record for other in self.named(job.record.id) if other is not job and other.is_allowed)
        same = (other for other in others if other.fingerprint == job.record.fingerprint)
        return not job.record.is_sandboxed and any(not other.is_sandboxed for other in same)

    def end(self, job: StoredJob, outcome: Outcome) -> None:
        """Note how a job ended. One that the host cut short is lost."""
        record, share = job.record, self._shares[job.record.share]
        is_cut = outcome.error_kind == "transport" or outcome.ended_by not in (None, "refused_midway")
        if outcome.ended_by == "host_stopped":
            outcome = LOST
        elif is_cut and outcome is not LOST:
            outcome = Outcome("transport", _LOST.format(str(outcome.error).rstrip(".")))
        record.state, record.ended = "lost" if is_cut else "done", time.time()
        record.outcome = outcome._replace(error=outcome.error and outcome.error[:2000])
        job.close()
        share.running.discard(job)
        if job.segments:
            share.finished[job] = None

    def remove(self, job: StoredJob) -> str | None:
        """Free a job's name. Returns the folder that its files were moved to, which the caller deletes."""
        record, share = job.record, self._shares[job.record.share]
        if self.jobs.get((record.caller, record.id)) is not job:
            return None
        del self.jobs[record.caller, record.id]
        if others := tuple(other for other in self._by_name.pop(record.id) if other is not job):
            self._by_name[record.id] = others
        self.names[record.share] -= 1
        share.used -= sum(segment.size for segment in job.segments)
        share.running.discard(job)
        share.finished.pop(job, None)
        job.segments.clear()
        for name in (_ENDED, _RECORD):  # first, so that a restart deletes what is left
            with suppress(OSError):
                os.unlink(f"{job.folder}/{name}")
        try:
            os.rename(job.folder, moved := f"{job.folder}.{os.urandom(4).hex()}")
        except OSError:
            shutil.rmtree(job.folder, ignore_errors=True)
            return None
        return moved

    def write(self, job: StoredJob, stream: int, data: bytes, limit: int, disk_free_bytes: int = 0) -> None:
        """Store output. Past `limit`, and while the disk is nearly full, it takes the place of the share's oldest."""
        share = self._shares[job.record.share]
        if not disk.is_low(self._folder, disk_free_bytes, len(data)):
            share.frozen_at = None
        elif share.frozen_at is None:
            share.frozen_at = max(share.used, 2 * _SMALL_SEGMENT_BYTES)
        share.allowed = min(limit, share.frozen_at or limit)
        segment_bytes = max(1, min(_SMALL_SEGMENT_BYTES if share.frozen_at else _SEGMENT_BYTES, limit // 8))
        for start in range(0, len(data), segment_bytes):
            piece = data[start : start + segment_bytes]
            written = job.append(stream, piece, segment_bytes)
            if not written and job.segments:  # the disk is quite full, so the job's own oldest makes way
                share.used -= job.drop_oldest()
                written = job.append(stream, piece, segment_bytes)
            share.used += written
            job.record.output_bytes += len(piece)
            self.make_room(job)

    def has_room(self, job: StoredJob) -> bool:
        share = self._shares[job.record.share]
        return share.used <= share.allowed

    def make_room(self, job: StoredJob) -> bool:
        """Drop some of the oldest output of this job's share, and say whether the share now fits."""
        for _ in range(_DROPS_AT_ONCE):
            if self.has_room(job) or not self._drop_oldest(self._shares[job.record.share]):
                return True
        return self.has_room(job)

    def _drop_oldest(self, share: _Share) -> bool:
        """Finished jobs lose their output first, and then the largest running one. False if there is none."""
        victim = next(iter(share.finished), None) or max(share.running, key=_segment_count, default=None)
        if victim is None or not victim.segments:
            return False
        share.used -= victim.drop_oldest()
        if not victim.segments:
            share.finished.pop(victim, None)
        return True

    def _index(self, job: StoredJob) -> StoredJob:
        self.jobs[job.record.caller, job.record.id] = job
        self._by_name[job.record.id] = (*self.named(job.record.id), job)
        self.names[job.record.share] += 1
        return job


def _segment_count(job: StoredJob) -> int:
    return len(job.segments)


def _write_in_place(path: str, fields: dict[str, Any]) -> None:
    """Write a record over its own file, in the one block that it has, which a full disk allows. Raises OSError."""
    fields["outcome"]["error"] = fields["outcome"]["error"] and fields["outcome"]["error"][:100]
    with open(path, "r+b", buffering=0) as file:
        data = json.dumps(fields).encode().ljust(os.fstat(file.fileno()).st_size)
        if len(data) > _BLOCK_BYTES:  # a part of it would be worse than the old record
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.write(data)
        os.fsync(file.fileno())


def _read(folder: str) -> StoredJob | None:
    """The job in a folder. A damaged record raises UserError, since forgetting it could run its job a second time."""
    if not (record := _record_in(f"{folder}/{_RECORD}")):  # the host died before it was written, so nothing started
        shutil.rmtree(folder, ignore_errors=True)
        return None
    if record.state == "running":
        with suppress(UserError):  # a power cut tore it, so the job counts as lost
            record = _record_in(f"{folder}/{_ENDED}") or record
    job = StoredJob(folder, record)
    job.is_allowed = True
    files = [(entry.name.removesuffix(".out"), entry) for entry in os.scandir(folder)]
    segments = [_Segment(int(name), entry.stat().st_size) for name, entry in files if name.isdecimal()]
    job.segments.extend(sorted(segments, key=lambda segment: segment.offset))
    return job


def _record_in(path: str) -> JobRecord | None:
    fields = store.read_json(path, _VERSION)
    del fields["version"]
    advice = "Mend it, or delete its folder to free the job's name."
    return records.checked(JobRecord, fields, path, advice) if fields else None


def _pieces_in(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The pieces in part of a segment, with small neighbours of one stream joined. A torn last one is left out."""
    position, stream, run = 0, 0, list[memoryview]()
    while position + _HEAD.size <= len(data):
        following, size = _HEAD.unpack_from(data, position)
        position += _HEAD.size + size
        if not size or position > len(data):
            break
        if run and (following != stream or size > _SMALL_SEGMENT_BYTES):
            yield stream, b"".join(run)
            run = []
        stream = following
        run.append(memoryview(data)[position - size : position])
    if run:
        yield stream, b"".join(run)
