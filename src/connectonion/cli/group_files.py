"""The files of a group call: each host's stdout under `--out DIR`, and its images."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from connectonion.cli.outfile import OutFile, save_images
from connectonion.errors import USAGE, UserError
from connectonion.result import IMAGE_URL, ExecResult


class HostFiles:
    def __init__(self, folder: str | None, names: Sequence[str]) -> None:
        """Tries every path now, so that one that cannot be written stops the call from running."""
        self.folder = folder
        self._open: dict[str, OutFile] = {}
        self._image_text: defaultdict[str, bytearray] = defaultdict(bytearray)
        if folder is None:
            return
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot use {folder!r} as a folder: {error.strerror}. Nothing was run.", USAGE) from None
        for name in names:
            OutFile(os.path.join(folder, name)).discard()

    def write(self, name: str, data: bytes) -> None:
        if name not in self._open:
            # The group's own bar has the terminal's last line.
            self._open[name] = OutFile(os.path.join(self.folder or "", name), progress=False)
        self._open[name].write(data)

    def hold_image(self, name: str, data: bytes) -> None:
        self._image_text[name] += data

    def finish(self, name: str, result: ExecResult) -> bytes:
        """The text of the host's image result, with the paths of the saved images in their place."""
        image_text = self._image_text.pop(name, None)
        if self.folder and not image_text:
            self.write(name, b"")  # a host with no output has its file too
        if file := self._open.get(name):
            file.finish(succeeded=result.ok)
            self._open.pop(name).discard()
        is_whole = result.ok or result.exit_code is not None
        return self._save_images(name, bytes(image_text)) if image_text and is_whole else b""

    def discard(self) -> None:
        for file in self._open.values():
            file.discard()

    def _save_images(self, name: str, text: bytes) -> bytes:
        stem = os.path.join(self.folder, name) if self.folder else f"screenshot-{name}"
        # No name holds a +, so the second image of `web` cannot take the file of `web-2`.
        paths = (f"{stem}.png" if number == 1 else f"{stem}+{number}.png" for number in itertools.count(1))
        text = re.sub(IMAGE_URL.encode(), lambda match: save_images(match[0], next(paths), 0)[0], text)
        return text.removesuffix(b"\n") + b"\n"
