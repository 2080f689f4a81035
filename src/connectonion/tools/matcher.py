"""Find the lines of a text that match, and print them as grep does.

A caller's regular expression can take for ever, and Python's engine stops every thread while it works. So for one of
those this file runs as a script, with the standard library alone. It reads the settings from stdin, and then answers
each list of blocks with their matching lines. Both directions use `marshal`.
"""

import marshal
import re
import signal
import sys
from collections import deque
from collections.abc import Callable

Block = tuple[str, int, bytes]  # a file's path, the number of the block's first line, and whole lines


class Matcher:
    """Picks the matching lines out of blocks of text. With `context`, it needs every block of a file, in order."""

    def __init__(self, matches: Callable[[str], object], context: int = 0) -> None:
        self._matches, self._context = matches, context
        self._before: deque[tuple[int, str]] = deque(maxlen=context)
        self._after = 0  # how many more lines the last match shows
        self._next: tuple[str, int] | None = None  # the line that would follow the last one shown with no gap

    def feed(self, block: Block) -> bytes:
        path, first, data = block
        if first == 1:
            self._before.clear()
            self._after = 0
        shown: list[str] = []
        for number, line in enumerate(data.decode("utf-8-sig", "replace").removesuffix("\n").split("\n"), first):
            if self._matches(line.removesuffix("\r")):
                if self._context and self._next not in (None, (path, number - len(self._before))):
                    shown.append("--\n")
                shown += [f"{path}-{earlier}-{text}\n" for earlier, text in self._before]
                shown.append(f"{path}:{number}:{line}\n")
                self._before.clear()
                self._after, self._next = self._context, (path, number + 1)
            elif self._after:
                shown.append(f"{path}-{number}-{line}\n")
                self._after, self._next = self._after - 1, (path, number + 1)
            elif self._context:
                self._before.append((number, line))
        return "".join(shown).encode(errors="replace")


def main() -> None:
    """Answer requests until killed. A `str` in place of bytes says why the pattern is not a regular expression."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    pattern, ignore_case, context, seconds = marshal.load(requests)
    # The kernel ends this process when its time is up, even if the host is gone.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        matcher = Matcher(re.compile(pattern, re.IGNORECASE if ignore_case else 0).search, context)
    except (re.error, OverflowError, RecursionError) as error:
        marshal.dump(str(error), answers)
        return
    blocks: list[Block] = []  # the first answer, which is empty, accepts the pattern
    while True:
        marshal.dump(b"".join(map(matcher.feed, blocks)), answers)
        answers.flush()
        blocks = marshal.load(requests)
        signal.setitimer(signal.ITIMER_PROF, seconds)


if __name__ == "__main__":
    main()
