"""Random SFTP packets: at their reader, and in a guest's session at a real host."""

import os
import random
import struct

import pytest

from connectonion.client.call import CallHandle, new_request
from connectonion.core.errors import ProtocolError
from connectonion.protocol.sftp import PacketReader
from support.ports import add_caller
from support.trees import plant

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
STEPS = [
    b"uploads",
    b"uploads",
    b"a",
    b"b",
    b"..",
    b".",
    b"",
    b".env",
    b"link",
    b"notes",
    b"\xff",
    b"\0",
    b"-r",
    b"x" * 300,
]
NUMBERS = [0, 0, 1, 7, 1 << 16, (1 << 32) - 1]
# Each request's fields: a path, a handle, a number, an offset, a text, flags, attributes.
FIELDS = {3: "pfa", 4: "h", 5: "hon", 6: "hot", 7: "p", 8: "h", 9: "pa", 10: "ha", 11: "p", 12: "h", 13: "p", 14: "pa"}
FIELDS |= {15: "p", 16: "p", 17: "p", 18: "pp", 19: "p", 20: "pp", 200: "epp", 99: "n"}


def string(data):
    return len(data).to_bytes(4) + data


def field(rng, kind, handles):
    match kind:
        case "p":  # it stays inside the test's own folder
            start = rng.choice([b"uploads", b"uploads", b"."])
            return string(b"/".join([start, *rng.choices(STEPS, k=rng.choice([1, 1, 1, 2]))]))
        case "h":
            return string(b"%d" % rng.randrange(handles))
        case "n":
            return rng.choice(NUMBERS).to_bytes(4)
        case "o":
            return rng.choice([0, 0, 5, (1 << 63) - 1, (1 << 64) - 1]).to_bytes(8)
        case "t":
            return string(rng.randbytes(rng.randrange(9)))
        case "f":
            return rng.choice([1, 1, 0x1A, rng.randrange(64)]).to_bytes(4)
        case "e":
            return string(rng.choice([b"posix-rename", b"hardlink", b"fsync", b"statvfs", b"limits"]) + b"@openssh.com")
    present = rng.choice([0, rng.randrange(16)])
    sizes = [size for bit, size in enumerate([8, 8, 4, 8]) if present >> bit & 1]
    return present.to_bytes(4) + b"".join(rng.choice([0, 0o755, (1 << 8 * size) - 1]).to_bytes(size) for size in sizes)


def request(rng, number):
    kind = rng.choice([3, 3, 3, *FIELDS])
    body = b"".join(field(rng, each, handles=6) for each in FIELDS[kind])
    if rng.random() < 0.1:
        body = body[: rng.randrange(len(body))]
    return string(struct.pack(">BI", kind, number) + body)


def test_packets_are_the_same_wherever_the_stream_is_cut_and_a_wrong_length_is_refused():
    rng = random.Random(1)
    for _ in range(200 * SCALE):
        sent, reader, found = [request(rng, number) for number in range(5)], PacketReader(), []
        stream = b"".join(sent)
        while stream:
            size = rng.choice([1, 3, 20, 500])
            found += [(packet.kind, packet.id) for packet in reader.feed(stream[:size])]
            stream = stream[size:]
        assert found == [struct.unpack_from(">BI", packet, 4) for packet in sent]
        with pytest.raises(ProtocolError):
            list(reader.feed(rng.choice([rng.randrange(5), rng.randrange(1 << 19, 1 << 32)]).to_bytes(4)))


def outside_uploads(top):
    files = (path for path in top.rglob("*") if not {"uploads", ".co"} & {*path.relative_to(top).parts})
    return {path: (status.st_mode, status.st_nlink, status.st_ctime_ns) for path in files if (status := path.lstat())}


def test_each_request_is_answered_and_none_leaves_the_scope(start_host, tmp_path):
    rng, project, kinds = random.Random(2), tmp_path / "above/top/project", set()
    plant(project, {".env": "CANARY", "notes": "public", "../notes": "CANARY", "uploads/.env": "CANARY"})
    (project / "uploads/link").symlink_to("../../notes")
    host = start_host(project=project, yaml="write: [uploads]\n")
    remote, before = host.connect(keys=add_caller(host, "guest")), outside_uploads(tmp_path)
    for _ in range(4 * SCALE):
        sent = b"".join(request(rng, number) for number in range(100))
        result = CallHandle(remote._connector, new_request("sftp", {}, 60, kind="sftp", stdin=True), stdin=sent).wait()
        assert result.ok and b"CANARY" not in result.stdout + result.stderr, result.error
        replies = list(PacketReader().feed(result.stdout))
        assert [reply.id for reply in replies] == list(range(100))
        kinds |= {reply.kind for reply in replies}
    assert kinds >= {101, 102, 104, 105}  # a status, a handle, a name and attributes
    assert outside_uploads(tmp_path) == before and (project / "uploads/.env").read_text() == "CANARY"
