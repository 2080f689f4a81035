"""Match lines against a caller's regex, in a process of its own.

A regex can take for ever, and Python's engine stops every thread while it works. This file is run as a script, with
the standard library alone: it reads the pattern and then blocks of text from stdin, and prints the matching lines.
"""

import marshal
import re
import signal
import sys
from collections.abc import Callable, Iterator

BAD_PATTERN = 2
TOO_MUCH_OUTPUT = 3

Block = tuple[str, int, str]  # a file's name, the number of the first line, and whole lines


def matching_lines(block: Block, matches: Callable[[str], object]) -> Iterator[bytes]:
    name, first, text = block
    for number, line in enumerate(text.removesuffix("\n").split("\n"), first):
        if matches(line.removesuffix("\r")):
            yield f"{name}:{number}:{line}\n".encode(errors="replace")


def main() -> int:
    pattern, seconds, room = marshal.load(sys.stdin.buffer)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)  # the kernel ends this process, even if the host is gone
    try:
        search = re.compile(pattern).search
    except (re.error, OverflowError, RecursionError) as error:
        print(error)
        return BAD_PATTERN
    while block := marshal.load(sys.stdin.buffer):
        for line in matching_lines(block, search):
            if (room := room - len(line)) < 0:
                return TOO_MUCH_OUTPUT
            sys.stdout.buffer.write(line)
    return 0


if __name__ == "__main__":
    sys.exit(main())
