"""What a terminal or a job carries over a lost link, with the stream cut at random."""

import os
import random
import re

import pytest

from connectonion.cli.terminal import _Keyboard
from connectonion.core.terminal import ScreenModes
from connectonion.protocol.stdin import OutgoingStdin

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))


def pieces_of(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(8)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def test_stdin_arrives_once_and_in_order_however_often_the_link_is_lost():
    rng = random.Random(1)
    for _ in range(200 * SCALE):
        stdin, written, on_the_way, arrived, confirmed = OutgoingStdin(resumes=True), b"", b"", b"", 0
        for step in rng.choices(["write", "send", "arrive", "confirm", "lose"], k=40):
            if step == "write":
                stdin.write(piece := rng.randbytes(rng.randint(1, 9)))
                written += piece
            elif step == "send":
                on_the_way += stdin.take(rng.randint(0, stdin.unsent_bytes))
            elif step == "arrive":
                size = rng.randint(0, len(on_the_way))
                arrived, on_the_way = arrived + on_the_way[:size], on_the_way[size:]
            elif step == "confirm":
                stdin.confirm(size := rng.randint(0, len(arrived) - confirmed))
                confirmed += size
            else:
                stdin.rewind(confirmed := len(arrived))
                on_the_way = b""
        assert arrived + on_the_way + stdin.take(stdin.unsent_bytes) == written


def test_the_last_switch_of_each_mode_counts_wherever_the_output_is_cut():
    rng, numbers = random.Random(2), [b"1", b"1049", b"1000", b"2004"]
    for _ in range(500 * SCALE):
        output, last = b"", {}
        for _ in range(rng.randrange(8)):
            chosen, letter = rng.sample(numbers, rng.randint(1, 3)), rng.choice([b"h", b"l"])
            output += b"\x1b[?" + b";".join(chosen) + letter + rng.choice([b"", b"\x1b[?1", b"1049h", b"." * 45]) + b" "
            last |= dict.fromkeys(chosen, letter)
        modes = ScreenModes()
        for piece in pieces_of(output, rng):
            modes.watch(piece)
        assert {*re.findall(rb"(\d+)h", modes.switches())} == {mode for mode in last if last[mode] == b"h"}, output


def test_only_a_tilde_at_the_start_of_a_line_is_an_escape():
    rng = random.Random(3)
    for _ in range(1000 * SCALE):
        typed, keyboard, sent = (
            bytes(rng.choices(b"~~.\ra", k=rng.randrange(10))) + b"a",
            _Keyboard(has_keys=False),
            b"",
        )
        for piece in pieces_of(typed, rng):
            sent += b"" if keyboard.has_left else keyboard._without_escapes(piece)
        before, *after = re.split(rb"(?<![^\r])~\.", typed, maxsplit=1)
        assert (sent, keyboard.has_left) == (re.sub(rb"(?<![^\r])~~", b"~", before), bool(after)), typed
