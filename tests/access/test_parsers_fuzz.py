"""The readers of git's settings and objects, of globs and of keys, on random input. git and bash are the judges."""

import base64
import os
import random
import re
import subprocess
import zlib
from posixpath import normpath
from urllib.parse import unquote

import pytest

from connectonion.access.credentials import why_not_for
from connectonion.access.git import repository_at
from connectonion.access.git_layout import Index
from connectonion.access.git_logins import Logins
from connectonion.access.git_objects import ObjectStore
from connectonion.access.git_settings import SettingsError, cleaned_settings, parse_settings
from connectonion.access.globs import PathGlob, expand_braces
from connectonion.access.rules import is_private_key
from connectonion.config.settings import Credential

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))

HEADERS = ["[core]", "[Remote.Origin]", '[remote "a b"]', '[url "x\\"\\\\y"]', '[a.b\t"C"] ', '[a ""]']
VALUES = [*'ab  \t"#;=[]é', '"a;b"', '" a "', '""', '\\"', "\\\\", "\\n", "\\t", "\\\n", "\\\r\n"]
NOISE = [*'"\\#;[]= \t\r\n\f\v.-_', "\ufeff", "\udcff"]
LOGINS = [
    '[remote "o"]\n\turl = https://me:CANARY@git.test/a',
    '[remote "o"] pushurl="https://CANARY@git.test/a" ; https://me:CANARY@old.test',
    "[remote.o]\nurl = https://me:CAN\\\nARY@git.test/a",
    '[remote "o"]\nurl = https://me:"CAN"ARY"@"git.test/a',
    '[url "https://me:CANARY@git.test/"]\ninsteadOf = x',
    "[http]\n extraHeader = Authorization: Bearer CANARY",
    "[sendemail]\nsmtpPass = CANARY",
    '[credential]\nhelper = "!f() { echo password=CANARY; }; f"',
]


def git(folder, *args, stdin=b""):
    return subprocess.run(["git", *args], cwd=folder, input=stdin, capture_output=True, check=True).stdout


def settings_text(rng):
    lines = [rng.choice(HEADERS)]
    for _ in range(rng.randint(1, 4)):
        value = "".join(rng.choices(VALUES, k=rng.randrange(5)))
        lines.append(rng.choice([rng.choice(HEADERS), "# a \\", "\tBare", f"k-1 = {value}", f"Key={value}"]))
    return rng.choice(["\n", "\n", "\r\n"]).join(lines) + rng.choice(["\n", ""])


def listed_by_git(text):
    """Each name with its value, or None if git refuses the file."""
    done = subprocess.run(["git", "config", "-f", "-", "-lz"], input=os.fsencode(text), capture_output=True)
    rows = os.fsdecode(done.stdout).split("\0")[:-1]
    return None if done.returncode else [row.partition("\n")[::2] for row in rows]


def spaced(settings):
    """git before 2.45 turns each blank inside a value into a space, and drops those that follow empty quotes."""
    return [(name, re.sub(r"[ \t\r]", " ", value).strip(" ")) for name, value in settings]


def test_settings_are_read_as_git_reads_them_or_are_refused():
    rng, read = random.Random(1), 0
    for _ in range(150 * SCALE):
        text, is_damaged = settings_text(rng), rng.random() < 0.5
        if is_damaged:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(NOISE) + text[at + rng.randrange(2) :]
        if (expected := listed_by_git(text)) is not None:
            try:
                found = [(setting.name.removeprefix("."), setting.value) for setting in parse_settings(text, "config")]
            except SettingsError:
                assert is_damaged, text
                continue
            assert spaced(found) == spaced((name.removeprefix("."), value) for name, value in expected), text
            read += 1
    assert read > 50


def test_cleaned_settings_lose_each_login_and_keep_the_rest():
    rng = random.Random(2)
    for _ in range(60 * SCALE):
        before, after = f"{settings_text(rng)}\n\n", f"\n{settings_text(rng)}"
        if (rest := listed_by_git(before + after)) is not None:
            cleaned = cleaned_settings(before + rng.choice(LOGINS) + after, "config")
            assert "ARY" not in cleaned, cleaned
            kept = iter(listed_by_git(cleaned))
            assert all(setting in kept for setting in rest), cleaned


def test_the_logs_of_a_damaged_reftable_raise_nothing_and_never_stay_in_its_copy(tmp_path):
    rng, header, cleaned = random.Random(3), b"REFT\1" + bytes(19), 0
    git(tmp_path, "init", "-q", "--template=")
    (table := tmp_path / ".git/reftable/1.ref").parent.mkdir()
    log = zlib.compress(b"clone: from https://me:CANARY@git.test/a\n", 0)
    whole = header + b"r" * 20 + b"g\0\0\0" + log + header + bytes(24) + (44).to_bytes(8) + bytes(12)
    for number in range(200 * SCALE):
        data, at = bytearray(whole), rng.randrange(len(whole))
        if number:
            data[at : at + rng.choice([0, 1, 1, 100])] = rng.randbytes(rng.randrange(3))
        table.write_bytes(data)
        copies = Logins(repository_at(str(tmp_path))).files
        assert (number or copies) and not any(b"CANARY" in copy for copy in copies.values()), data
        cleaned += bool(copies)
    assert cleaned > 20


def odd_name(rng):
    return "".join(rng.choices([*'a :\n\t"\\é', "\udcff", "R1", "0a 0b\n", ":1 100644 0 0 A"], k=rng.randint(1, 3)))


def commit_of(rng, paths):
    """A commit on some branch, in the words of `git fast-import`."""
    text = b"commit refs/heads/b%d\ncommitter a <a@a> 0 +0000\ndata 0\n" % rng.randrange(3)
    for path in rng.sample(paths, rng.randint(1, 3)):
        quoted = b'"%b"' % b"".join(b"\\%03o" % byte for byte in os.fsencode(path))
        mode, digit = rng.choice([b"100644", b"100755", b"120000"]), rng.randrange(10)
        text += b"D %b\n" % quoted if rng.random() < 0.3 else b"M %b inline %b\ndata 1\n%d\n" % (mode, quoted, digit)
    return text + b"\n"


def files_in(folder, commit):
    rows = (row.split("\t", 1) for row in os.fsdecode(git(folder, "ls-tree", "-rz", commit)).split("\0")[:-1])
    return {(path, details.split()[2]) for details, path in rows if details.startswith("100")}


def pairs(versions):
    return {(path, blob) for path, blobs in versions.items() for blob in blobs}


def test_every_version_of_every_file_is_found_whatever_its_name(tmp_path):
    rng = random.Random(4)
    for number in range(2 * SCALE):
        (folder := tmp_path / str(number)).mkdir()
        git(folder, "init", "-q", "--template=", f"--object-format={['sha1', 'sha256'][number % 2]}")
        paths = ["/".join(odd_name(rng) for _ in range(rng.randint(1, 3))) for _ in range(8)]
        store, expected = ObjectStore(str(folder / ".git")), set()
        for most_loose in rng.sample([0, 1000], 2):  # the second import abandons commits of the first
            script = b"".join(commit_of(rng, paths) for _ in range(6))
            git(folder, "-c", f"fastimport.unpackLimit={most_loose}", "fast-import", "--force", stdin=script)
            commits = git(folder, "rev-list", "--all").decode().split()
            expected = expected.union(*(files_in(folder, commit) for commit in commits))
            store.refresh()
            assert pairs(store.versions) == expected, script
        git(folder, "read-tree", commits[0])
        assert pairs(Index(repository_at(str(folder))).versions) == files_in(folder, commits[0])


def test_a_glob_covers_what_a_regular_expression_for_it_matches():
    rng, covered = random.Random(5), 0
    meanings = {"a": "a", "b": "b", ".": r"\.", "*b": "[^/]*b", "?": "[^/]", "[!a]": "[^/a]"}
    for _ in range(1500 * SCALE):
        parts = [rng.choices(list(meanings), k=rng.randint(1, 2)) if rng.random() < 0.7 else None for _ in range(3)]
        parts = [*parts[: rng.randrange(3)], ["*b"], *parts[: rng.randrange(2)]]
        glob = "/p/" + "/".join("".join(part) if part else "**" for part in parts)
        steps = "".join("/" + "".join(map(meanings.get, part)) if part else "(/[^/]+)*" for part in parts)
        path = "/p/" + "/".join(rng.choices(["a", "b", "ab", ".b", "\nb", "*"], k=rng.randint(1, 4)))
        expected = bool(re.fullmatch(f"/p{steps}(/.*)?", path, re.DOTALL))
        assert PathGlob(glob).covers(path) == expected, (glob, path)
        covered += expected
    assert covered > 100


def test_braces_expand_as_in_bash():
    rng = random.Random(6)

    def word(depth):
        choices = (word(depth - 1) for _ in range(rng.randint(2, 3)))
        middle = f"{{{','.join(choices)}}}" if depth and rng.random() < 0.7 else ""
        return rng.choice(["", "a", "b/"]) + middle + rng.choice(["", "c"])

    words = [f"x{word(2)}" if n % 2 else f"x{word(1)}{word(1)}" for n in range(300 * SCALE)]
    script = "".join(f"echo {each}\n" for each in words)
    lines = subprocess.run(["bash"], input=script, text=True, capture_output=True, check=True).stdout.splitlines()
    for each, line in zip(words, lines, strict=True):
        if each.count("{") <= 3:  # with more, the ways to choose may pass the limit
            assert set(expand_braces(each)) == set(line.split()), each


def test_a_private_key_is_found_among_certificates_in_any_encoding():
    rng = random.Random(7)

    def block(label):
        return f"-----BEGIN {label}-----\n{base64.encodebytes(rng.randbytes(90)).decode()}-----END {label}-----\n"

    for _ in range(500 * SCALE):
        blocks = [block(rng.choice(["CERTIFICATE", "PUBLIC KEY", "EC PARAMETERS"])) for _ in range(rng.randint(1, 3))]
        if has_key := rng.random() < 0.5:
            kind = rng.choice(["", "RSA ", "EC ", "OPENSSH ", "ENCRYPTED ", "PGP "])
            blocks.insert(rng.randint(0, len(blocks)), block(f"{kind}PRIVATE KEY"))
        text = rng.choice(["", "Bag Attributes\n", "# é\n"]) + "".join(blocks)
        text = text.replace("\n", rng.choice(["\n", "\r\n", "\\n", "\n  "]))
        assert is_private_key(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]))) == has_key, text


def test_a_credential_goes_to_no_path_that_a_server_could_read_as_another():
    rng, credential, sent = random.Random(8), Credential("T", (), "REAL", paths=("/repos/me",)), 0
    pieces = [*"//.;\\a", "..", "%2e", "%2F", "%5c", "%25", "2e", "%c0%ae", "%00", "%20"]
    for _ in range(4000 * SCALE):
        path = rng.choice(["/repos/me/", "/repos/me", "/repos/"]) + "".join(rng.choices(pieces, k=rng.randrange(6)))
        if why_not_for(credential, "GET", path) is None:
            sent += 1
            for decoded in (path, unquote(path), unquote(unquote(path))):
                for reading in (decoded, decoded.replace("\\", "/"), re.sub(";[^/]*", "", decoded)):
                    assert f"{normpath(reading)}/".startswith("/repos/me/"), path
    assert sent > 200
