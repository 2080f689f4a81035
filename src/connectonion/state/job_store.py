"""Named jobs on disk, under `.co/jobs/`: a folder for each, with its record and its output.

The record, `job.json`, is written before the job starts and again when it ends. The output is in segment files,
each named by the offset of its first byte, so that the oldest output can be dropped while the job runs. A segment is
a series of pieces: a stream's number, a length of four bytes, and the data.
"""

import hashlib
import json
import os
import shutil
import struct
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Literal

from connectonion.core import store
from connectonion.core.errors import ERROR_KINDS, UserError
from connectonion.core.result import Outcome

_VERSION = 1
_HEAD = struct.Struct("!BI")
_SEGMENT_BYTES = 2 << 20
_LATEST_TIME = 1e11  # in seconds since the epoch: any time before it can be shown as a date
LOST = Outcome("transport", "the job was lost: the host stopped while it ran. It may have done a part of its work")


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


@dataclass
class _Segment:
    offset: int  # of its first byte, in the job's output
    size: int  # of the file


class StoredJob:
    """One job's record and output."""

    def __init__(self, folder: str, record: JobRecord) -> None:
        self.folder, self.record = folder, record
        self.segments: deque[_Segment] = deque()
        self._fd: int | None = None  # the last segment's, while it may still grow

    def save(self) -> None:
        """Write the record, and wait until it is on the disk."""
        fields = asdict(self.record) | {"outcome": self.record.outcome._asdict()}
        store.write_atomic(os.path.join(self.folder, "job.json"), json.dumps({"version": _VERSION, **fields}).encode())
        for folder in (self.folder, os.path.dirname(self.folder)):  # otherwise a power cut could free the name again
            fd = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def append(self, stream: int, data: bytes, segment_bytes: int) -> int:
        """Store a piece, and return the bytes that it took on disk. If the disk is full, readers find a gap."""
        piece, written = _HEAD.pack(stream, len(data)) + data, 0
        with suppress(OSError):
            if self._fd is None or self.segments[-1].size >= segment_bytes:
                self.close()
                self._fd = os.open(self.path(self.record.output_bytes), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                self.segments.append(_Segment(self.record.output_bytes, 0))
            written = os.write(self._fd, piece)
            self.segments[-1].size += written
        if written < len(piece):
            self.close()
        self.record.output_bytes += len(data)
        return written

    def drop_oldest(self) -> int:
        """Delete the first segment, and return its size."""
        segment = self.segments.popleft()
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


class JobStore:
    """A project's named jobs, oldest first, and the disk that each caller's share takes."""

    def __init__(self, project: str) -> None:
        self._folder = os.path.join(project, ".co", "jobs")
        self.jobs: dict[tuple[str, str], StoredJob] = {}
        self.names: Counter[str] = Counter()  # how many jobs each share has
        self._used: Counter[str] = Counter()  # the bytes of each share's output

    def load(self) -> None:
        """Read what earlier runs of the host left. A job that was running then is lost."""
        if not os.path.exists(self._folder):
            return
        found = [job for entry in os.scandir(self._folder) if entry.is_dir() and (job := _read(entry.path))]
        for job in sorted(found, key=lambda job: job.record.started):
            self._index(job)
            self._used[job.record.share] += sum(segment.size for segment in job.segments)
            if job.record.state == "running":
                job.record.state, job.record.ended = "lost", time.time()
                with suppress(UserError, OSError):  # it will be found lost again
                    job.save()

    def new(self, record: JobRecord) -> StoredJob:
        """Take a name. Nothing is written until the job's `save`."""
        name = hashlib.sha256(json.dumps([record.caller, record.id]).encode()).hexdigest()[:32]
        return self._index(StoredJob(os.path.join(self._folder, name), record))

    def remove(self, job: StoredJob) -> None:
        """Free a job's name, and delete its files."""
        del self.jobs[job.record.caller, job.record.id]
        self.names[job.record.share] -= 1
        self._used[job.record.share] -= sum(segment.size for segment in job.segments)
        job.segments.clear()
        shutil.rmtree(job.folder, ignore_errors=True)

    def write(self, job: StoredJob, stream: int, data: bytes, limit: int) -> None:
        """Store output. Past `limit`, the share's finished jobs lose theirs first, and then its largest running one."""
        share, segment_bytes = job.record.share, max(1, min(_SEGMENT_BYTES, limit // 8))
        for start in range(0, len(data), segment_bytes):
            self._used[share] += job.append(stream, data[start : start + segment_bytes], segment_bytes)
            while self._used[share] > limit:
                holders = [each for each in self.jobs.values() if each.segments and each.record.share == share]
                finished = (each for each in holders if each.record.state != "running")
                victim = next(finished, None) or max(holders, key=lambda each: len(each.segments))
                self._used[share] -= victim.drop_oldest()

    def _index(self, job: StoredJob) -> StoredJob:
        self.jobs[job.record.caller, job.record.id] = job
        self.names[job.record.share] += 1
        return job


def _read(folder: str) -> StoredJob | None:
    """The job in a folder. A damaged record raises UserError, since forgetting it could run its job a second time."""
    path = os.path.join(folder, "job.json")
    fields = store.read_json(path, _VERSION)
    del fields["version"]
    if not fields:  # the host died before the record was written, so the job never started
        shutil.rmtree(folder, ignore_errors=True)
        return None
    try:
        fields["outcome"] = Outcome(**fields["outcome"])
        record = JobRecord(**fields)
    except (KeyError, TypeError):
        record = None
    if record is None or not _is_well_formed(record):
        raise UserError(f"{path} is damaged. Mend it, or delete its folder to free the job's name.")
    job = StoredJob(folder, record)
    files = [(entry.name.removesuffix(".out"), entry) for entry in os.scandir(folder)]
    segments = [_Segment(int(name), entry.stat().st_size) for name, entry in files if name.isdecimal()]
    job.segments.extend(sorted(segments, key=lambda segment: segment.offset))
    return job


def _is_well_formed(record: JobRecord) -> bool:
    """Whether each value from a file has its field's type, and a size that listing and attaching can use."""
    outcome = record.outcome
    texts = (record.caller, record.id, record.share, record.fingerprint, record.command)
    times = (record.started,) if record.ended is None else (record.started, record.ended)
    return (
        all(isinstance(text, str) for text in texts)
        and all(isinstance(seconds, int | float) and 0 <= seconds < _LATEST_TIME for seconds in times)
        and record.state in ("running", "done", "lost")
        and isinstance(record.output_bytes, int)
        and record.output_bytes >= 0
        and outcome.error_kind in (None, *ERROR_KINDS)
        and isinstance(outcome.error, str | None)
        and all(isinstance(number, int | None) for number in (outcome.exit_code, outcome.duration_ms))
    )


def _pieces_in(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The pieces in part of a segment, with neighbours of one stream joined. A torn last one is left out."""
    position, stream, run = 0, 0, list[bytes]()
    while position + _HEAD.size <= len(data):
        following, size = _HEAD.unpack_from(data, position)
        position += _HEAD.size + size
        if not size or position > len(data):
            break
        if run and following != stream:
            yield stream, b"".join(run)
            run = []
        stream = following
        run.append(data[position - size : position])
    if run:
        yield stream, b"".join(run)
