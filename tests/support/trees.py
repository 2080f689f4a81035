"""Folders made from, and read into, a mapping of relative paths."""

import os
from pathlib import Path


def plant(root, files):
    """A value is a file's text or bytes, None for a folder, or a Path for a link to it."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir(exist_ok=True)
        elif isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def contents(root):
    """The reverse of `plant`, with text in Latin-1. Of the folders, it lists only the empty ones."""
    found = {}
    for folder, folders, names in os.walk(root):
        for path in (Path(folder, name) for name in folders + names):
            if path.is_symlink():
                found[str(path.relative_to(root))] = path.readlink()
            elif path.is_file():
                found[str(path.relative_to(root))] = path.read_bytes().decode("latin-1")
            elif path.is_dir() and not any(path.iterdir()):
                found[str(path.relative_to(root))] = None
    return found
