"""Where the log's files are, and the version of their records. The writer and the reader share these.

`audit.jsonl` is the file being written. `audit.N.jsonl` are full ones, and the highest N is the newest.
"""

import os
import re

VERSION = 1


def current_path(project: str) -> str:
    return os.path.join(project, ".co", "audit", "audit.jsonl")


def archive_path(project: str, number: int) -> str:
    return os.path.join(project, ".co", "audit", f"audit.{number}.jsonl")


def archive_numbers(project: str) -> list[int]:
    try:
        names = os.listdir(os.path.dirname(current_path(project)))
    except FileNotFoundError:
        return []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"audit\.([1-9][0-9]*)\.jsonl", name)))
