"""The two ends of a copy, joined with no connection between them, and fed what a dishonest peer might send."""

import os
import random
import stat
from pathlib import Path

import pytest

from connectonion.access.secrets import Secrets
from connectonion.core.errors import ConnectOnionError, ProtocolError, UserError
from connectonion.protocol import files
from connectonion.protocol.files import END, FileEntry, LinkEntry
from connectonion.tools.bounds import AccessError, NoSecrets, OpenScope
from connectonion.tools.receiver import Receiver
from connectonion.tools.sender import Sender, Source
from connectonion.tools.transfer import name_of, writing_below
from support.file_tools import Tools
from support.trees import contents, plant

SCALE = int(os.environ.get("FUZZ_SCALE", 1))


def file(name, data=b"new", mode=0o644):
    return FileEntry(name, False, mode, 0).record() + b"".join(files.content_records([data]))


def link(name, text):
    return LinkEntry(name, text).record()


def folder(name, *inside):
    return FileEntry(name, True, 0o755, 0).record() + b"".join(inside) + END


def receive(root, target, names, pieces, *, recursive=True, may_be_glob=False):
    scope = writing_below(str(root), str(root / "home"), target)
    links = OpenScope(Secrets(str(root), str(root / "home")))
    receiver = Receiver(scope, target, names, recursive=recursive, may_be_glob=may_be_glob, link_scope=links)
    receiver.receive(pieces)
    return receiver.tally.notes().decode()


def sender(root, *paths):
    scope = OpenScope(NoSecrets(str(root), str(root / "home")))
    return Sender([Source(scope, path) for path in paths], recursive=True)


def copy(root, *paths):
    *sources, target = paths
    receive(root, target, list(map(name_of, sources)), sender(root, *sources).stream())


BEFORE = {"a": "A", "b": "B", "dir/c": "C", "dir/sub/d": "D", "old": "old", "into/dir/kept": "K"}


@pytest.mark.parametrize(
    "words",
    [
        *("a new", "a old", "a into", "a into/", "a into/.", "a b into", "a missing/", "a missing/a", "a old/"),
        *("a b old", "a b missing", "dir new", "dir new/", "dir into", "dir/ into", "dir/. into", "dir/. new"),
        *("dir old", "dir missing/new", "dir a into", "dir/sub/.. into", "dir/sub into/dir", "missing into"),
    ],
)
def test_targets_are_read_as_cp_reads_them(tmp_path, words):
    ours, theirs = plant(tmp_path / "ours", BEFORE), plant(tmp_path / "theirs", BEFORE)
    if os.system(f"cd {theirs} && cp -r {words} 2> /dev/null"):
        with pytest.raises(UserError):
            copy(ours, *words.split())
    else:
        copy(ours, *words.split())
    assert contents(ours) == contents(theirs)


@pytest.mark.parametrize(
    ("source", "old", "expected"),
    [
        (0o600, None, 0o600),
        (0o777, None, 0o755),
        (0o6755, None, 0o755),
        (0o444, None, 0o644),
        (0o644, 0o600, 0o600),
        (0o755, 0o640, 0o750),
        (0o644, 0o755, 0o644),
    ],
)
def test_permissions_and_time(tmp_path, source, old, expected):
    plant(tmp_path, {"from/f": "new", "to": None} | ({"to/f": "old"} if old else {}))
    (tmp_path / "from/f").chmod(source)
    os.utime(tmp_path / "from/f", ns=(0, 1_600_000_000_123_456_789))
    if old:
        (tmp_path / "to/f").chmod(old)
    umask = os.umask(0o022)
    try:
        copy(tmp_path, "from/.", "to")
    finally:
        os.umask(umask)
    status = (tmp_path / "to/f").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (expected, 1_600_000_000_123_456_789)


def test_a_name_that_is_a_tilde_is_not_the_home_folder(tmp_path):
    plant(tmp_path, {"home": None, "from/~/f": "x", "to/~": Path("real"), "to/real": None})
    receive(tmp_path / "to", ".", [""], sender(tmp_path, "from/.").stream())
    assert contents(tmp_path / "to") == {"~": Path("real"), "real/f": "x"}


def test_the_kernels_files_are_read_to_their_end(tmp_path):
    copy(tmp_path, "/proc/version", ".")
    assert (tmp_path / "version").read_text() == Path("/proc/version").read_text() != ""


CHANGES = {  # how the file is opened, what is written, and whether the copy is still of one version
    "grows": ("ab", b"y", True),
    "shrinks": ("wb", b"y", False),
    "is written over": ("r+b", b"y", False),
    "is rewritten, longer": ("wb", b"y" * (4 * files.BLOCK_BYTES + 1), False),
    "is written over, past its end": ("r+b", b"y" * (5 * files.BLOCK_BYTES), False),
    "is written over, and keeps its time": ("r+b", b"y" * (4 * files.BLOCK_BYTES), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_while_it_is_read(tmp_path, change):
    size, (mode, written, is_whole) = 4 * files.BLOCK_BYTES, CHANGES[change]
    plant(tmp_path, {"from/big": b"x" * size, "from/later": "later", "to/big": "old"})
    os.utime(tmp_path / "from/big", (0, 0))
    source = sender(tmp_path, "from/.")
    pieces = source.stream()
    first = [next(pieces), next(pieces)]
    with open(tmp_path / "from/big", mode) as changing:
        changing.write(written)
    if "keeps its time" in change:
        os.utime(tmp_path / "from/big", (0, 0))
    receive(tmp_path, "to", [""], [*first, *pieces])
    assert contents(tmp_path / "to") == {"big": "x" * size if is_whole else "old", "later": "later"}
    problem = "cannot read `from/./big`: it changed while it was being read. The rest was copied."
    assert (source.failed and source.failed.error) == (None if is_whole else problem)


def test_links_inside_a_tree_arrive_as_links_and_others_as_what_they_lead_to(tmp_path):
    inside = {".bin/tool": Path("../tool/cli.js"), "a": Path("b/cli.js"), "b": Path("tool"), "self": Path(".")}
    inside |= {"dangling": Path("not/built/yet"), "detour": Path("tool/../tool/cli.js"), "tool/cli.js": "js"}
    others = {"absolute": tmp_path / "from/tool/cli.js", "round": Path("../from/tool/cli.js"), "out": Path("../shared")}
    plant(tmp_path, {"shared/f": "f", "shared/g": Path("f"), "shared/h": Path("../from/a")})
    plant(tmp_path / "from", inside | others)
    for _ in range(2):
        copy(tmp_path, "from/.", "to")
        followed = {"absolute": "js", "round": "js", "out/f": "f", "out/g": Path("f"), "out/h": "js"}
        assert contents(tmp_path / "to") == inside | followed


def test_a_key_inside_a_tree_is_left_out_once_it_has_arrived(tmp_path):
    key = b"-----BEGIN EC PRIVATE KEY-----\nplanted\n-----END EC PRIVATE KEY-----\n"
    receiver = Receiver(Tools(tmp_path).scope, "to", ["to"], recursive=True)
    receiver.receive([folder("to", file("a.pem", key), file("b.pem"), link("c", "b.pem")) + END])
    assert contents(tmp_path) == {"to/b.pem": "new", "to/c": Path("b.pem")}
    assert receiver.tally.notes() == b"left out 1 secret: to/a.pem\n"


def test_a_secret_shows_under_no_other_name_while_it_arrives(tmp_path):
    plant(tmp_path, {"old.tfstate": "old"})
    stream = folder("", file(".env"), file("old.tfstate")) + END

    def bytes_one_by_one():
        for at in range(len(stream)):
            assert set(os.listdir(tmp_path)) <= {".env", "old.tfstate"}
            yield stream[at : at + 1]

    scope = writing_below(str(tmp_path), "/nowhere", ".")
    Receiver(scope, ".", [""], recursive=True, takes_secrets=True).receive(bytes_one_by_one())
    assert contents(tmp_path) == {".env": "new", "old.tfstate": "new"}


def test_a_link_that_became_a_file_overwrites_no_other(tmp_path):
    plant(tmp_path, {"from/a": "A", "from/b": "B", "from/c": Path("a"), "to/b": Path("a"), "to/c": "C"})
    copy(tmp_path, "from/.", "to")
    assert contents(tmp_path / "to") == contents(tmp_path / "from")


@pytest.mark.parametrize(
    ("links", "made", "says"),
    [
        ({"x": "/etc/passwd"}, [], "out of bounds: to/x"),
        ({"x": "../outside"}, [], "out of bounds: to/x"),
        ({"x": "../to/plain"}, [], "out of bounds: to/x"),
        ({"x": "way-out/victim"}, [], "out of bounds: to/x"),
        ({"x": "y/..", "y": "."}, ["y"], "out of bounds: to/x"),
        ({"x": "missing/../plain"}, [], "out of bounds: to/x"),
        ({"x": "y", "y": "x"}, [], "out of bounds: to/x, to/y"),
        ({"x": ".env"}, [], "secret: to/x"),
        ({"x": "y/.env", "y": "."}, ["y"], "secret: to/x"),
        ({"x": "y/way-out", "y": "."}, ["y"], "out of bounds: to/x"),
        ({"folder": "plain"}, [], "a folder has: to/folder"),
    ],
)
def test_a_link_is_judged_in_the_finished_tree(tmp_path, links, made, says):
    plant(tmp_path, {"outside/victim": "safe"})
    before = {".env": "TOKEN=1", "plain": "p", "folder/f": "f", "way-out": Path("../outside")}
    plant(tmp_path / "to", before)
    assert says in receive(tmp_path, "to", [""], [folder("", *map(link, links, links.values())) + END])
    assert contents(tmp_path / "to") == before | {name: Path(links[name]) for name in made}


def test_depth_has_one_limit_at_both_ends(tmp_path):
    deepest = "/".join("d" * files.DEEPEST)
    plant(tmp_path, {f"{deepest}/f": "x", "to": None})
    copy(tmp_path, "d", "to")
    assert (tmp_path / "to" / deepest / "f").exists()
    with pytest.raises(UserError, match="folders deep"):
        list(sender(tmp_path, "to").stream())
    with pytest.raises(ProtocolError, match="folders deep"):
        receive(tmp_path, "to", ["d"], [FileEntry("d", True, 0o755, 0).record()] * 1000)


OUTSIDE = {"outside/victim": "safe", "to/asked": None, "to/other": "safe", "to/.hidden.log": "safe"}
LINKS = {"to/asked/file-link": Path("../../outside/victim"), "to/asked/folder-link": Path("../../outside")}
DISHONEST = {
    "another name": (file("other"), {}),
    "the target's own contents": (folder("", file("other")), {}),
    "the name twice": (folder("asked") + folder("asked"), {}),
    "a folder without -r": (folder("asked", file("x")), {"recursive": False}),
    "nothing": (b"", {}),
    "a path": (folder("asked", file("../other")), {}),
    "the parent": (folder("asked", folder("..", file("other"))), {}),
    "no name": (folder("asked", folder("", file("x"))), {}),
    "a NUL": (folder("asked", file("x\0")), {}),
    "one end too many": (folder("asked", END) + file("other"), {}),
    "a link by itself": (link("asked", "other"), {}),
    "a link with a path": (folder("asked", link("../other", "x")), {}),
    "a wrong digest": (folder("asked", file("x").replace(b"new", b"bad")), {}),
    "a file on a link": (folder("asked", file("file-link")), {}),
    "a folder on a link": (folder("asked", folder("folder-link", file("victim"))), {}),
}


@pytest.mark.parametrize("case", DISHONEST)
def test_a_dishonest_sender_changes_nothing(tmp_path, case):
    before = contents(plant(tmp_path, OUTSIDE | LINKS))
    stream, options = DISHONEST[case]
    try:
        receive(tmp_path, "to", ["asked"], [stream + END], may_be_glob=True, **options)
        assert case == "one end too many"  # the stream ends there, and a download refuses what follows
    except (ProtocolError, AccessError):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["other", ".hidden.log"])
def test_a_glob_admits_only_what_it_matches(tmp_path, name):
    before = contents(plant(tmp_path, OUTSIDE))
    with pytest.raises(ProtocolError, match="not asked for"):
        receive(tmp_path, "to", ["*.log"], [file("a.log") + file(name) + END], may_be_glob=True)
    assert contents(tmp_path) == before | {"to/a.log": "new"}


def in_pieces(rng, data):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(8)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.fuzz
def test_any_tree_arrives_however_the_stream_is_cut(tmp_path):
    rng = random.Random(1)
    names = ["a", "b c", "-r", "*", "é", "\n", "\udcff", "~", "x" * 255, "...", "a:b", "\\"]
    for number in range(40 * SCALE):
        tree = {"/".join(rng.choices(names, k=3)): rng.choice([None, b"", rng.randbytes(300)]) for _ in range(5)}
        root = tmp_path / str(number)
        plant(root / "from", tree)
        receive(root, "to", ["from"], in_pieces(rng, b"".join(sender(root, "from").stream(with_total=True))))
        assert contents(root / "to") == contents(root / "from")


@pytest.mark.fuzz
def test_no_listing_and_no_damage_writes_outside_the_target_or_half_a_file(tmp_path):
    rng, outcomes = random.Random(2), set()
    names = ["asked", "x", "y", "victim", "file-link", "folder-link"] * 4
    names += ["", ".", "..", "../other", f"{tmp_path}/outside/victim", "~", "other", "x\0", "n" * 300]

    def entries(depth):
        for _ in range(rng.randrange(4)):
            name = rng.choice(names)
            yield folder(name, *entries(depth + 1)) if rng.random() < 0.5 / depth else file(name, b"whole", 0o7777)

    def outside(found):
        return {path: content for path, content in found.items() if not path.startswith("to/asked")}

    before = contents(plant(tmp_path, OUTSIDE | LINKS))
    for _ in range(500 * SCALE):
        stream = bytearray(folder(rng.choice(["asked"] * 30 + names), *entries(1)) + END)
        for _ in range(rng.choice([0, 0, 1, 3])):
            at = rng.randrange(len(stream) + 1)
            stream[at : at + rng.choice([0, 1, 1, 8, 1000])] = rng.randbytes(rng.choice([0, 1, 1, 8]))
        try:
            receive(tmp_path, "to", ["asked"], in_pieces(rng, bytes(stream)), may_be_glob=True)
            outcomes.add(None)
        except ConnectOnionError as error:
            outcomes.add(type(error))
            assert str(error).isprintable()
        after = contents(tmp_path)
        assert outside(after) == outside(before)
        assert {after[path] for path in after.keys() - before.keys()} <= {"whole", None}
    assert outcomes == {None, ProtocolError, AccessError, UserError}
