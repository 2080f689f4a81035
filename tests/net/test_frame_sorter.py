"""The sorter and the library together must read any stream just as the library does alone."""

import os
import random

import pytest
from websockets.frames import Opcode
from websockets.protocol import Protocol, Side

from connectonion.net.frame_sorter import FrameSorter
from connectonion.protocol.websocket import frame_head

LIMIT = 66_000


def any_frame(rng, is_masked):
    """Most are ours. The others are text, fragments, pings, masked in earnest, too long or malformed."""
    size = rng.choice([0, 1, 125, 126, 127, 300, 65535, 65536, LIMIT] * 3 + [LIMIT + 1])
    first = rng.choice([0x82] * 12 + [0x81, 0x02, 0x00, 0x80, 0x89, 0x88, 0xC2, 0x83])
    size = size % 100 if first in (0x88, 0x89) else size
    mask = rng.choice([bytes(4)] * 9 + [b"mask"]) if is_masked != (rng.random() < 0.03) else b""
    return bytes([first]) + frame_head(0, size, 0x80 if mask else 0)[1:] + mask + rng.randbytes(size)


def read(pieces, side):
    """What a handler would get, and why the connection failed."""
    core, got = Protocol(side, max_size=LIMIT), []
    for piece in pieces:
        if isinstance(piece, bytes):
            core.receive_data(piece)
            got += [(frame.opcode, frame.fin, bytes(frame.data)) for frame in core.events_received()]
        elif core.state.name == "OPEN":
            got.append((Opcode.BINARY, True, piece))
    return got, core.data_to_send() if side is Side.SERVER else str(core.parser_exc)


@pytest.mark.fuzz
@pytest.mark.parametrize("side", [Side.SERVER, Side.CLIENT])
def test_sorting_changes_nothing_however_the_stream_is_cut(side):
    taken = 0
    for seed in range(200 * int(os.environ.get("FUZZ_SCALE", "1"))):
        rng, sorter = random.Random(seed), FrameSorter(lambda: LIMIT, expects_mask=side is Side.SERVER)
        frames, cuts, start = [any_frame(rng, side is Side.SERVER) for _ in range(6)], {0}, 0
        for frame in frames:
            cuts |= {start + rng.randrange(min(len(frame), most)) for most in (15, LIMIT) if rng.random() < 0.5}
            start += len(frame)
        stream, cuts = b"".join(frames), sorted(cuts)
        pieces = [piece for a, b in zip(cuts, [*cuts[1:], None], strict=True) for piece in sorter.sort(stream[a:b])]
        assert read(pieces, side) == read([stream], side), seed
        taken += sum(isinstance(piece, bytearray) for piece in pieces)
    assert taken > 300
