import json
import time

import pytest
from nacl import bindings

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.protocol import frames, handshake, signing

HOST, CLIENT, OTHER = (address.from_seed(bytes([n]) * 32) for n in (1, 2, 3))


def shake(supported=handshake.EXTENSIONS, alter_hello=dict, alter_reply=dict):
    offer = handshake.SealOffer(CLIENT, HOST["address"])
    reply, host = handshake.accept_seal(HOST, alter_hello(offer.hello), supported)
    return offer.finish(alter_reply(reply)), host


@pytest.fixture(params=["aegis", "xchacha", "box"])
def seals(request, monkeypatch):
    monkeypatch.setattr(handshake, "has_aes_instructions", lambda: request.param == "aegis")
    return [channel.cipher for channel in shake(() if request.param == "box" else handshake.EXTENSIONS)]


@pytest.mark.parametrize("client_has_aes", [True, False])
@pytest.mark.parametrize("host_has_aes", [True, False])
def test_xchacha_is_agreed_if_either_end_lacks_aes(monkeypatch, client_has_aes, host_has_aes):
    monkeypatch.setattr(handshake, "has_aes_instructions", iter([client_has_aes, host_has_aes]).__next__)
    client, host = shake()
    handshake.accept_connect(handshake.connect_frame(CLIENT, HOST["address"], client), HOST["address"], host)
    sealed = client.cipher.encrypt(b"")
    assert host.cipher.decrypt(bytes(sealed)) == b""
    aegis, xchacha = bindings.crypto_aead_aegis256_ABYTES, bindings.crypto_aead_xchacha20poly1305_ietf_ABYTES
    assert len(sealed) == (aegis if client_has_aes and host_has_aes else xchacha)


def test_a_replayed_frame_is_refused(seals):
    client, host = seals
    message = client.encrypt(b"once")
    assert host.decrypt(message) == b"once"
    with pytest.raises(ProtocolError):
        host.decrypt(message)


def test_a_gap_is_refused(seals):
    client, host = seals
    client.encrypt(b"lost")
    with pytest.raises(ProtocolError):
        host.decrypt(client.encrypt(b"next"))


def test_a_reflected_frame_is_refused(seals):
    client, _ = seals
    with pytest.raises(ProtocolError):
        client.decrypt(client.encrypt(b"mine"))


def test_an_altered_frame_is_refused(seals):
    client, host = seals
    message = client.encrypt(b"x" * 40)
    with pytest.raises(ProtocolError):
        host.decrypt(message[:-12] + message[-8:-4] + message[-12:-8] + message[-4:])


@pytest.mark.parametrize("message", [b"", b"short", "[]", '{"type":"EXEC"}', '{"type":"SEALED","n":1,"c":5}'])
def test_junk_is_refused(seals, message):
    with pytest.raises(ProtocolError):
        seals[1].decrypt(message)


def test_another_key_cannot_answer_for_the_host():
    offer = handshake.SealOffer(CLIENT, HOST["address"])
    reply, _ = handshake.accept_seal(OTHER, handshake.SealOffer(CLIENT, OTHER["address"]).hello)
    for forged in (reply, reply | {"from": HOST["address"], "client_ephemeral": offer.hello["ephemeral"]}):
        with pytest.raises(ProtocolError, match="did not prove"):
            offer.finish(forged)


def without_binary(frame):
    return frame | {"ext": [handshake.STREAM]}


@pytest.mark.parametrize("change", [{"alter_hello": without_binary}, {"alter_reply": without_binary}])
def test_extensions_cannot_be_stripped_unnoticed(change):
    client, host = shake(**change)
    with pytest.raises(ProtocolError, match="altered"):
        handshake.accept_connect(handshake.connect_frame(CLIENT, HOST["address"], client), HOST["address"], host)


def test_connect_must_come_from_the_sealed_peer():
    client, host = shake()
    with pytest.raises(ProtocolError, match="sealed peer"):
        handshake.accept_connect(handshake.connect_frame(OTHER, HOST["address"], client), HOST["address"], host)


def test_a_signature_is_used_once_in_any_spelling():
    cache = signing.ReplayCache()
    assert [cache.is_replay(text) for text in ("ab" * 64, "0x" + "AB" * 64, "ab " * 64)] == [False, True, True]


def test_chunks_and_frames_are_told_apart():
    for frame in (frames.Data(frames.STDERR, "id", b"{\xff"), frames.Data(frames.STDIN, "", b""), {"type": "PING"}):
        assert frames.decode(frames.encode(frame)) == frame
    assert frames.decode(b"\n " + json.dumps({"type": "PING"}).encode()) == {"type": "PING"}


def test_our_connect_is_fresh_by_its_challenge_and_any_other_by_the_clock(monkeypatch):
    offer, now = handshake.SealOffer(CLIENT, HOST["address"]), time.time()
    reply, first = handshake.accept_seal(HOST, offer.hello)
    client = offer.finish(reply)
    connect = handshake.connect_frame(CLIENT, HOST["address"], client)
    unbound = handshake.connect_frame(CLIENT, HOST["address"], client._replace(challenge=None))
    monkeypatch.setattr(time, "time", lambda: now + 600)
    assert handshake.accept_connect(connect, HOST["address"], first)[0] == CLIENT["address"]
    for another in (handshake.accept_seal(HOST, offer.hello)[1], handshake.UNSEALED):
        with pytest.raises(ProtocolError, match="another connection"):
            handshake.accept_connect(connect, HOST["address"], another)
    with pytest.raises(ProtocolError, match=r"\(10 min\) behind"):
        handshake.accept_connect(unbound, HOST["address"], first)
    with pytest.raises(ProtocolError, match=r"\(10 min\) behind"):
        handshake.accept_seal(HOST, offer.hello | {"ext": []})
