"""Whether a disk is too full for what the host can do without, by the limit `disk_free_bytes`."""

import os

DISK_FREE_BYTES = 256 << 20


def floor_bytes(folder: str, disk_free_bytes: int) -> int:
    """How much of the folder's disk must stay free. On a small disk the default is a twentieth. Raises OSError."""
    if disk_free_bytes != DISK_FREE_BYTES:
        return disk_free_bytes
    disk = os.statvfs(folder)
    return min(disk_free_bytes, disk.f_blocks * disk.f_frsize // 20)


def is_low(folder: str, disk_free_bytes: int, more: int = 0) -> bool:
    """Whether writing `more` bytes would leave less than that. False if the disk does not say."""
    try:
        disk = os.statvfs(folder)
        return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize - more < floor_bytes(folder, disk_free_bytes)
    except OSError:
        return False
