"""Whether a disk is too full for what the host can do without, by the limit `disk_free_bytes`."""

import os

DISK_FREE_BYTES = 256 << 20


def is_low(folder: str, disk_free_bytes: int, more: int = 0) -> bool:
    """Whether writing `more` bytes would leave too little. On a small disk the default is a twentieth of it."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    if disk_free_bytes == DISK_FREE_BYTES:
        disk_free_bytes = min(disk_free_bytes, disk.f_blocks * disk.f_frsize // 20)
    return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize - more < disk_free_bytes
