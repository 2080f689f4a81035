"""Byte-exact examples that upstream produced."""

import json
import time
from pathlib import Path

import pytest

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.protocol import handshake, signing

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "vectors.json").read_text())
HOST, CLIENT = (address.from_seed(bytes.fromhex(VECTORS["identities"][who]["seed"])) for who in ("host", "client"))
SEAL = VECTORS["seal"]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: VECTORS["now"])


def test_addresses():
    for keys, expected in zip((HOST, CLIENT), VECTORS["identities"].values(), strict=True):
        assert (keys["address"], keys["short_address"]) == (expected["address"], expected["short_address"])


def test_a_phrase_gives_upstreams_address():
    recovery = VECTORS["recovery"]
    assert address.recover(recovery["phrase"])["address"] == recovery["1.9.2"]["address"]


@pytest.mark.parametrize("case", VECTORS["canonical_json"])
def test_canonical_json(case):
    assert signing.canonical(case["value"]).decode() == case["text"]
    assert signing.signature(CLIENT, case["value"]) == case["signature_by_client"]


@pytest.mark.parametrize("version", ["1.3.0", "1.9.2"])
def test_connect(version):
    frame = VECTORS["connect"][version]["frame"]
    assert handshake.accept_connect(frame, HOST["address"], handshake.UNSEALED) == (CLIENT["address"], frame["payload"])
    with pytest.raises(ProtocolError, match="wrong recipient"):
        handshake.accept_connect(frame, CLIENT["address"], handshake.UNSEALED)


def test_signed_command(monkeypatch):
    frame = VECTORS["signed_command"]["frame"]
    monkeypatch.setattr(signing, "nonce", lambda: frame["nonce"])
    command = {name: frame[name] for name in ("type", "exec_id", "tool", "args")}
    assert signing.sign_command(CLIENT, HOST["address"], command) == frame
    assert signing.open_command(frame | {"tool": "other"}, CLIENT["address"], HOST["address"])["tool"] == "bash"


def test_onboard_submit():
    frame = VECTORS["onboard_submit"]["frame"]
    assert {"type": "ONBOARD_SUBMIT", **signing.envelope(CLIENT, frame["payload"])} == frame


def test_seal_from_both_sides():
    offer = handshake.SealOffer(CLIENT, HOST["address"], bytes.fromhex(SEAL["client_ephemeral_secret"]))
    assert offer.hello == SEAL["hello"]["frame"] | {"ext": list(handshake.EXTENSIONS)}
    secret = bytes.fromhex(SEAL["host_ephemeral_secret"])
    reply, host = handshake.accept_seal(HOST, SEAL["hello"]["frame"], secret=secret)
    assert reply == SEAL["reply"]["frame"]
    client = offer.finish(reply)
    for sender, receiver, direction in ((client, host, "client_to_host"), (host, client, "host_to_client")):
        for step in SEAL[direction]:
            message = sender.cipher.encrypt(step["plaintext"].encode())
            assert json.loads(message) == step["frame"]
            assert receiver.cipher.decrypt(message).decode() == step["plaintext"]
