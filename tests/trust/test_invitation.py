import base64
import json
import os
import shlex
import textwrap
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connectonion.core.errors import UserError
from connectonion.protocol.invitation import Invitation, decode
from trust.people import HOST

SAMPLE = Invitation(HOST, "0123456789abcdef" * 2, ("ws://[::1]:8000/ws",), "wss://relay.example", "büro box")
fuzz = settings(derandomize=True, deadline=None, database=None, max_examples=100 * int(os.environ.get("FUZZ_SCALE", 1)))
urls = st.from_regex(r"wss?://[a-z0-9]{1,12}(:[1-9][0-9]{0,3})?(/[!-~]{0,20})?", fullmatch=True)
values = st.recursive(st.none() | st.integers() | st.text(max_size=5) | urls, st.lists, max_leaves=4)


def test_a_token_survives_being_wrapped():
    assert decode(" " + "\r\n".join(textwrap.wrap(SAMPLE.encode(), 40)) + "\n") == SAMPLE


def test_every_cut_and_every_changed_character_is_noticed():
    token = SAMPLE.encode()
    cut = [token[:end] for end in range(len(token))]
    changed = [
        token[:at] + other + token[at + 1 :] for at in range(len(token)) for other in "Ab-é" if other != token[at]
    ]
    for damaged in [*cut, *changed, token + "A", token + "."]:
        with pytest.raises(UserError):
            decode(damaged)


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(UserError, match="newer release"):
        decode("co2_" + SAMPLE.encode()[4:])


@pytest.mark.parametrize("url", ["file:///etc/hosts", "ws://a\r\nHeader: b", "ws://\x1b[2J"])
def test_a_token_holds_only_usable_urls(url):
    for invitation in (SAMPLE._replace(urls=(url,)), SAMPLE._replace(relay=url)):
        with pytest.raises(UserError):
            decode(invitation.encode())


@pytest.mark.fuzz
@fuzz
@given(
    st.binary(min_size=32, max_size=32), st.text(min_size=1), st.lists(urls), st.none() | urls, st.none() | st.text()
)
def test_any_invitation_is_one_shell_word_that_decodes_to_itself(key, code, routes, relay, name):
    invitation = Invitation("0x" + key.hex(), code, tuple(routes), relay, name)
    token = invitation.encode()
    assert shlex.quote(token) == token
    assert decode(token) == invitation


def with_good_checksum(fields):
    body = bytes(32) + json.dumps(fields, separators=(",", ":")).encode()
    return "co1_" + base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4)).decode().rstrip("=")


@pytest.mark.fuzz
@fuzz
@given(st.text() | st.text().map("co1_".__add__) | st.lists(values, min_size=3, max_size=5).map(with_good_checksum))
def test_any_text_gives_an_invitation_or_a_plain_error(text):
    try:
        assert decode(text).encode() == text
    except UserError as error:
        assert str(error).isprintable()
