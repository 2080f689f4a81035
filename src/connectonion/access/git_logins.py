"""Find the logins that git has written into its own files: settings, the record of the last fetch, and reflogs."""

import os
import re
import struct
import zlib
from contextlib import suppress

from connectonion.access.git import Repository
from connectonion.access.git_layout import layout_of
from connectonion.access.git_settings import (
    SettingsError,
    cleaned_settings,
    included_file,
    parse_settings,
    read_text,
    without_logins,
)
from connectonion.access.paths import scan_folder, within
from connectonion.access.stamps import Stamps, kept
from connectonion.core.quick_work import may_take_long

_FOOTER = struct.Struct(">5QI")  # of a reftable's file: where each section starts, and a checksum
_MOST_BLOCK_BYTES = 1 << 18


class Logins:
    """The files in a repository's git folders that hold a login, each with a copy that holds none."""

    def __init__(self, repository: Repository) -> None:
        may_take_long()
        self.stamps = Stamps()
        self.files: dict[str, bytes] = {}
        layouts = [layout_of(part) for part in (repository, *layout_of(repository).modules)]
        for layout in layouts:
            self.stamps.include(layout.stamps)
        for folder in dict.fromkeys(tree.git_dir for layout in layouts for tree in layout.trees):
            self._add_git_folder(folder)

    def _add_git_folder(self, folder: str) -> None:
        self.stamps.add(folder)  # the folder's stamp changes when a file is added
        entries = {entry.name: entry for entry in scan_folder(folder)}
        configs = [entry.path for name, entry in entries.items() if name.startswith("config") and entry.is_file()]
        for path in configs:
            self._add_settings(path, folder, configs)
        if "FETCH_HEAD" in entries:
            self._add_text(f"{folder}/FETCH_HEAD")
        if "reftable" in entries:
            self._add_tables(f"{folder}/reftable")
        for name in entries.keys() & {"logs", "remotes", "branches", "refs"}:
            self._add_folder(f"{folder}/{name}", is_read=name != "refs")

    def _add_settings(self, path: str, folder: str, configs: list[str]) -> None:
        self.stamps.add(path)
        text = read_text(path)
        try:
            cleaned = cleaned_settings(text, path)
            for setting in parse_settings(text, path):
                included = included_file(setting, os.path.expanduser("~"))
                if included and within(included, folder) and included not in configs:
                    configs.append(included)
        except SettingsError:  # git could not use this file either, so an empty copy loses nothing
            cleaned = ""
        if cleaned is not None:
            self.files[path] = os.fsencode(cleaned)

    def _add_folder(self, root: str, *, is_read: bool) -> None:
        """Add a folder's files. A ref's log grows only as the ref is replaced, so the folders' stamps tell of that."""
        self.stamps.add(root)
        for parent, folders, names in os.walk(root):
            for name in folders:
                self.stamps.add(f"{parent}/{name}")
            for name in names if is_read else ():
                self._add_text(f"{parent}/{name}", is_stamped=parent == root)

    def _add_tables(self, folder: str) -> None:
        """Add the files of a reftable, in which git's newer format keeps refs and their logs. None is ever changed."""
        self.stamps.add(folder)
        for entry in scan_folder(folder):
            if entry.name.endswith((".ref", ".log")):
                table, logs = _split_table(os.fsencode(read_text(entry.path)))
                if _without_url_logins(text := os.fsdecode(logs)) != text:
                    self.files[entry.path] = table

    def _add_text(self, path: str, *, is_stamped: bool = True) -> None:
        if is_stamped:
            self.stamps.add(path)
        text = read_text(path)
        cleaned = _without_url_logins(text)
        if cleaned != text:
            self.stamps.add(path)
            self.files[path] = os.fsencode(cleaned)


logins_of = kept(Logins)


def _without_url_logins(text: str) -> str:
    return re.sub(r"://[^\s\0]+", lambda url: without_logins(url[0]), text)


def _split_table(data: bytes) -> tuple[bytes, bytes]:
    """A reftable's file as it would be with no logs, and those logs uncompressed. See git's `reftable.adoc`."""
    header = data[: 24 if data[4:5] == b"\1" else 28]
    end = len(data) - len(header) - _FOOTER.size
    if end < len(header):
        return data, b""
    *ref_positions, log_position, _, _ = _FOOTER.unpack_from(data, len(data) - _FOOTER.size)
    start = len(header) if data[len(header) : len(header) + 1] == b"g" else log_position or end
    blocks, rest = [], data[start:end]
    with suppress(zlib.error):
        while rest.startswith(b"g"):  # then three bytes of length, and a zlib stream
            stream = zlib.decompressobj()
            blocks.append(stream.decompress(rest[4:], _MOST_BLOCK_BYTES))
            rest = stream.unused_data
    footer = header + _FOOTER.pack(*ref_positions, 0, 0, 0)[:-4]
    return data[:start] + footer + zlib.crc32(footer).to_bytes(4, "big"), b"".join(blocks)
