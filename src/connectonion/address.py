"""Identities: an address is `0x` and an Ed25519 public key in hex. Keys on disk are laid out as upstream's."""

import os
import re
from typing import NotRequired, TypedDict

from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from connectonion.core import store
from connectonion.core.errors import UsageError, UserError

__all__ = ["Keys", "generate", "load", "recover", "save", "sign", "verify"]

_KEY_PREFIX = "cokey1_"
_SLIP10_PATH = (13, 2107038128, 851645955, 1509754396, 381167091)


class Keys(TypedDict):
    """An identity: a private key and its address."""

    address: str
    short_address: str
    signing_key: SigningKey
    email: str | None  # upstream's hosted mailbox, which this implementation does not have
    email_active: bool
    seed_phrase: NotRequired[str]


def generate() -> Keys:
    """A new identity, with the twelve words that recover it."""
    from mnemonic import Mnemonic

    return recover(Mnemonic("english").generate(128))


def recover(phrase: str) -> Keys:
    """The identity behind a BIP-39 phrase."""
    import hmac

    from mnemonic import Mnemonic

    phrase = " ".join(phrase.lower().split())
    if not Mnemonic("english").check(phrase):
        raise UsageError("that is not a valid recovery phrase: check its words and their order")
    node = hmac.digest(b"ed25519 seed", Mnemonic.to_seed(phrase), "sha512")
    for index in _SLIP10_PATH:
        node = hmac.digest(node[32:], b"\0" + node[:32] + (index | 1 << 31).to_bytes(4), "sha512")
    return {**from_seed(node[:32]), "seed_phrase": phrase}


def from_seed(seed: bytes) -> Keys:
    key = SigningKey(seed)
    address = "0x" + bytes(key.verify_key).hex()
    return Keys(address=address, short_address=short(address), signing_key=key, email=None, email_active=False)


def to_text(keys: Keys) -> str:
    """A private key as one word, as `CO_KEY` takes it. The prefix carries the format's version."""
    return _KEY_PREFIX + bytes(keys["signing_key"]).hex()


def from_text(text: str, origin: str) -> Keys:
    """The reverse of `to_text`. An error names `origin`, and never repeats the text."""
    match = re.fullmatch(_KEY_PREFIX + "([0-9a-f]{64})", text.strip())
    if match is None:
        found = "an address" if is_address(text) else "something else" if text.strip() else "nothing"
        raise UsageError(f"{origin} must hold a private key as `co key new` prints it, but holds {found}")
    return from_seed(bytes.fromhex(match[1]))


def key_path(co_dir: store.StrPath) -> str:
    return os.path.join(co_dir, "keys", "agent.key")


def load(co_dir: store.StrPath) -> Keys | None:
    """The identity in a `.co` folder, or None if it has none."""
    path = key_path(co_dir)
    try:
        with open(path, "rb") as file:
            seed = file.read(4096)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read the key {path}: {error.strerror}") from None
    if len(seed) != 32:
        raise UserError(
            f"the key {path} is corrupt: it holds {len(seed)} bytes, not 32. "
            "Restore it from a backup, or move it away to get a new address."
        )
    keys = from_seed(seed)
    try:
        with open(os.path.join(co_dir, "keys", "recovery.txt"), encoding="utf-8") as phrase:
            keys["seed_phrase"] = phrase.read().strip()
    except (OSError, UnicodeError):
        pass  # the key alone decides the identity
    return keys


def save(keys: Keys, co_dir: store.StrPath) -> None:
    """Store an identity. Another one that is already there is never overwritten."""
    if not _create(keys, co_dir) and (load(co_dir) or keys)["address"] != keys["address"]:
        raise UserError(f"{co_dir} already holds another identity. Move its keys folder away first.")


def load_or_create(co_dir: store.StrPath) -> Keys:
    """Of several processes that race to make the key, all end up with the same one."""
    keys = load(co_dir)
    if keys is None:
        _create(generate(), co_dir)
        keys = load(co_dir)
    if keys is None:
        raise UserError(f"cannot make a key in {co_dir}: keys/agent.key is a link to nothing")
    return keys


def _create(keys: Keys, co_dir: store.StrPath) -> bool:
    folder = os.path.join(co_dir, "keys")
    store.write_atomic(os.path.join(folder, ".gitignore"), b"*\n", replace=False)
    if not store.write_atomic(key_path(co_dir), bytes(keys["signing_key"]), replace=False):
        return False
    if "seed_phrase" in keys:
        store.write_atomic(os.path.join(folder, "recovery.txt"), keys["seed_phrase"].encode())
    return True


def sign(keys: Keys, message: bytes) -> bytes:
    return keys["signing_key"].sign(message).signature


def verify(address: str, message: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(bytes.fromhex(parse(address)[2:])).verify(message, signature)
    except (CryptoError, ValueError, TypeError):
        return False
    return True


def is_address(text: str) -> bool:
    text = text.strip().lower()
    return len(text) == 66 and text.startswith("0x") and not text[2:].strip("0123456789abcdef")


def parse(text: str) -> str:
    """The canonical form of an address that was typed in either case, or with spaces around it."""
    if not is_address(text):
        raise UsageError(f"{text[:80]!r} is not an address: expected 0x and 64 hex digits, as `co status` prints")
    return text.strip().lower()


def short(address: str) -> str:
    return f"{address[:6]}...{address[-4:]}"
