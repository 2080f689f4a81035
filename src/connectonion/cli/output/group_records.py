"""The output of `co --on @GROUP VERB --json`: one object a line, each with its host's name."""

import json
from collections import defaultdict

from connectonion.cli.output.group_console import Console
from connectonion.cli.output.group_views import LineView
from connectonion.core.result import ExecResult


class RecordView(LineView):
    """Adds `host` to each object that a host prints, alone or in an array. All other text goes to stderr."""

    def __init__(self, console: Console, addresses: dict[str, str], folder: str | None) -> None:
        super().__init__(console, addresses, folder)
        self._unread: defaultdict[str, bytes] = defaultdict(bytes)

    def _show(self, name: str, fd: int, data: bytes) -> None:
        if fd != 1:
            super()._show(name, fd, data)
            return
        *lines, rest = (self._unread[name] + data).split(b"\n")
        value: list[bytes] = []  # the lines of one value, which has several if it is indented
        for line in lines:
            value.append(line)
            if line.endswith((b"}", b"]")) and not line.startswith(b" "):
                self._show_value(name, b"\n".join(value))
                value = []
        self._unread[name] = b"\n".join([*value, rest])

    def _show_value(self, name: str, text: bytes) -> None:
        try:
            value = json.loads(text)
            records = [{**record, "host": name} for record in (value if isinstance(value, list) else [value])]
        except (ValueError, TypeError, RecursionError):
            super()._show(name, 2, text + b"\n")
        else:
            self._console.write(1, "".join(f"{json.dumps(record)}\n" for record in records).encode())

    def _conclude(self, name: str, result: ExecResult) -> None:
        if rest := self._unread.pop(name, b"").strip():
            self._show_value(name, rest)
        super()._conclude(name, result)
