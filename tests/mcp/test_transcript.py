import tracemalloc

import pytest

from connectonion import Chunk, ExecResult
from connectonion.mcp.transcript import IMAGE_BYTES, Excerpt, Transcript

IMAGE = b"data:image/jpeg;base64,QUJD"


@pytest.mark.parametrize("piece", [1, 3, 7, 100])
def test_an_excerpt_is_exact_up_to_its_limit_however_the_bytes_arrive(piece):
    def shown(data):
        excerpt = Excerpt(10)
        for at in range(0, len(data), piece):
            excerpt.add(data[at : at + piece])
        return excerpt.text()

    assert shown("1234é7890".encode()) == "1234é7890"
    head, note, tail = shown(b"abcdefghijklmnopqrstuvwxyz").splitlines()
    assert (head, tail) == ("abcde", "vwxyz")
    assert "16 of 26 bytes" in note


@pytest.mark.parametrize("chunk", [("stdout", False), ("stderr", False), ("stdout", True)])
def test_memory_is_bounded_whatever_a_call_writes(chunk):
    transcript, data = Transcript(), b"A" * (256 << 10)
    tracemalloc.start()
    try:
        for _ in range(1024):
            transcript.add(Chunk(chunk[0], data, chunk[1]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * IMAGE_BYTES
    [block] = transcript.conclude(ExecResult()).content
    assert "left out" in block.text


def test_images_keep_their_place_and_their_type():
    transcript = Transcript()
    for data, image in [(b"one\n", False), (IMAGE[:9], True), (IMAGE[9:] + b"\n", True), (IMAGE, False)]:
        transcript.add(Chunk("stdout", data, image))
    text, image = transcript.conclude(ExecResult()).content
    assert (text.text, image.mime_type, image.data) == (f"one\n[image 1]\n{IMAGE.decode()}", "image/jpeg", "QUJD")


def test_an_image_that_was_cut_off_is_not_shown():
    transcript = Transcript()
    transcript.add(Chunk("stdout", IMAGE, True))
    result = transcript.conclude(ExecResult(None, "error", error="the connection was lost", error_kind="transport"))
    assert [block.text for block in result.content] == ["the connection was lost"]
