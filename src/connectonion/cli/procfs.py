"""What Linux tells about a launcher's process."""

import os


class Standing:
    """Where a process stands in job control and with the scheduler."""

    def __init__(self, fields: list[bytes]) -> None:
        self.is_stopped = fields[0] == b"T"
        self.group, self.terminal = int(fields[2]), int(fields[4])  # its controlling terminal's device, or 0
        self.is_in_background = bool(self.terminal) and int(fields[5]) != self.group
        self.ignored_signals = int(fields[30])  # a bit for each, from signal 1 up
        self.priority = fields[16], fields[38]  # its niceness and its policy


def standing_of(pid: int) -> Standing:
    return Standing(stat_of(pid))


def environment_of(pid: int) -> bytes:
    return read_proc(pid, "environ")


def stat_of(pid: int) -> list[bytes]:
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def read_proc(pid: int, name: str) -> bytes:
    fd, data = os.open(f"/proc/{pid}/{name}", os.O_RDONLY), b""
    try:
        while piece := os.read(fd, 1 << 14):
            data += piece
    finally:
        os.close(fd)
    return data
