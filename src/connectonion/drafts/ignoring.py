"""Asking git which paths some ignore rules match, without letting it near the folder that they came from."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import IO

from connectonion.access.paths import prefixes
from connectonion.drafts.folder import join
from connectonion.drafts.git import GitError, Store

RULES_BYTES = 1 << 20


class IgnoreRules:
    """git looks at a private tree of empty folders, into which each folder's rules are copied when first needed."""

    def __init__(self, store: Store, prefix: str, rules_in: Callable[[str], bytes], stack: ExitStack) -> None:
        self._store, self._prefix, self._rules_in, self._stack = store, prefix, rules_in, stack
        self._copied: set[str] = set()
        self._top = ""
        self._pipes: tuple[IO[bytes], IO[bytes]] | None = None

    def match(self, path: str, *, is_folder: bool = False) -> bool:
        if self._pipes is None:
            self._top = self._stack.enter_context(self._store.scratch())
            args = ("-C", self._top, "check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching")
            self._pipes = self._stack.enter_context(self._store.running(*args, ok=(0, 1), GIT_WORK_TREE=self._top))
        path = join(self._prefix, path)
        if ".gitignore" in path.split("/")[: None if is_folder else -1]:
            return True  # a folder of that name has no place in the private tree
        for folder in ("", *reversed(list(prefixes(path.rpartition("/")[0])))):
            self._copy_rules(folder)
        if is_folder:
            os.makedirs(f"{self._top}/{path}", exist_ok=True)
        questions, answers = self._pipes
        questions.write(b"./%b\0" % os.fsencode(path))
        questions.flush()
        answer = b""
        while answer.count(b"\0") < 4:  # the rule's file, its line, its pattern, and the path
            if not (more := os.read(answers.fileno(), 1 << 16)):
                raise GitError("git could not tell which files are ignored")
            answer += more
        return answer.split(b"\0")[2][:1] not in (b"", b"!")

    def _copy_rules(self, folder: str) -> None:
        if folder not in self._copied:
            self._copied.add(folder)
            if rules := self._rules_in(folder):
                os.makedirs(f"{self._top}/{folder}", exist_ok=True)
                with open(f"{self._top}/{folder}/.gitignore", "wb") as file:
                    file.write(rules)


@contextmanager
def ignore_rules(store: Store, prefix: str, rules_in: Callable[[str], bytes]) -> Iterator[IgnoreRules]:
    """The rules for paths below `prefix` in a repository. `rules_in` gives those of one of the repository's folders."""
    with ExitStack() as stack:
        yield IgnoreRules(store, prefix, rules_in, stack)


def rules_below(rules: bytes, folder: str) -> bytes:
    """A file of rules, rewritten to mean the same in a repository that starts at one of the folders below it."""
    found = []
    for line in os.fsdecode(rules).splitlines():
        negation, pattern = ("!", line[1:]) if line.startswith("!") else ("", line)
        if line.startswith("#") or "/" not in pattern.rstrip("/ "):
            found.append(line)
            continue
        parts = pattern.removeprefix("/").split("/")
        for name in folder.split("/") if folder else ():
            if parts[:1] not in ([], ["**"]):
                parts = parts[1:] if fnmatchcase(name, parts[0]) else []
        if any(parts):
            found.append(f"{negation}/{'/'.join(parts)}")
    return os.fsencode("".join(f"{line}\n" for line in found))
