from concurrent.futures import ThreadPoolExecutor

import pytest

from connectonion import address
from connectonion.core.errors import UserError


def test_a_bare_key_file_as_upstream_writes_it_loads(tmp_path):
    assert address.load(tmp_path) is None
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys" / "agent.key").write_bytes(b"\x11" * 32)
    assert address.load(tmp_path)["short_address"] == "0xd04a...8737"


def test_a_new_key_is_private_ignored_by_git_and_recoverable(tmp_path):
    keys = address.load_or_create(tmp_path / ".co")
    folder = tmp_path / ".co" / "keys"
    assert {(folder / name).stat().st_mode & 0o777 for name in ("agent.key", "recovery.txt")} == {0o600}
    assert (folder / ".gitignore").read_text() == "*\n"
    assert address.recover(keys["seed_phrase"].upper())["address"] == keys["address"]


def test_racing_first_uses_agree(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        found = {keys["address"] for keys in pool.map(address.load_or_create, [tmp_path] * 8)}
    assert found == {address.recover(address.load(tmp_path)["seed_phrase"])["address"]}


def test_save_never_overwrites_another_identity(tmp_path):
    first = address.generate()
    address.save(first, tmp_path)
    address.save(first, tmp_path)
    with pytest.raises(UserError, match="another identity"):
        address.save(address.generate(), tmp_path)
    assert address.load(tmp_path)["address"] == first["address"]


def test_sign_and_verify():
    keys = address.generate()
    signature = address.sign(keys, b"text")
    assert address.verify(f" {keys['address'].upper()} ", b"text", signature)
    assert not address.verify(keys["address"], b"other", signature)
    assert not address.verify("0x12", b"text", signature)
