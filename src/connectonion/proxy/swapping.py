"""Put a credential's value in the place of its placeholder in a request, and take it out of the reply again."""

import base64
import html
import json
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from urllib.parse import quote

from connectonion.access.credentials import placeholder
from connectonion.config.settings import Credential
from connectonion.proxy.wire import Headers, RefusedError, values_of

_LONGEST_VALUE = 16 << 10
_SHORTEST_ENCODED = 8  # a shorter piece of base64 would turn up in replies by chance
_PIECE_BYTES = 1 << 18


class Values:
    """The real values of one sandbox's credentials. `variables` are those of the host's that they come from."""

    def __init__(self) -> None:
        self.variables: Mapping[str, str] = {}
        self._spellings: dict[bytes, bytes] = {}  # of each value so far, since a server may repeat an earlier one

    def read(self, credential: Credential) -> bytes:
        """A credential's value. A file is read each time, so that a token can be rotated. Raises RefusedError."""
        if credential.from_env:
            source = f"the host's variable {credential.from_env}"
            if credential.from_env not in self.variables:
                raise _unusable(credential, f"{source} is not set. The owner must set it, and start the host again")
            value = os.fsencode(self.variables[credential.from_env])
        else:
            source = f"the host's file {credential.from_file}"
            try:
                value = _read_file(str(credential.from_file))
            except OSError as error:
                raise _unusable(credential, f"{source} cannot be read: {error.strerror}") from None
        if len(value) > _LONGEST_VALUE or not re.fullmatch(b"[ -~]+", value := value.strip()):
            raise _unusable(credential, f"{source} must hold the token alone: one line of ASCII, up to 16 KiB")
        if value not in self._spellings:
            self._spellings.update(_spellings(value, placeholder(credential.name).encode()))
        return value

    def swap(self, headers: Headers, credentials: Sequence[Credential]) -> tuple[Headers, "Scrubber"]:
        """The headers with each credential's value in them, and what takes the values out of the reply."""
        changed, logins = [], {}
        for name, text in headers:
            here = [each for each in credentials if each.header.encode() == name.lower()]
            login = _basic_login(text)
            swapped = login or text
            for credential in here:
                if (stand_in := placeholder(credential.name).encode()) in swapped:
                    swapped = swapped.replace(stand_in, self.read(credential))
            if login and swapped != login:
                logins[encoded := base64.b64encode(swapped)] = text.split()[1]
                text = b"Basic " + encoded
            changed.append((name, text if login else swapped))
        return changed, Scrubber({**self._spellings.copy(), **logins})


def is_in(credential: Credential, headers: Headers) -> bool:
    """Whether a request has a credential's placeholder in the header that is for it."""
    texts = values_of(headers, credential.header.encode())
    return any(placeholder(credential.name).encode() in (_basic_login(text) or text) for text in texts)


class Scrubber:
    """Replaces each spelling of a value with the same spelling of its placeholder."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = replacements
        # Data that holds any spelling holds one of these, which are fewer to look for.
        self._shortest = [each for each in replacements if sum(other in each for other in replacements) == 1]
        self._longest = max(map(len, replacements), default=1)

    def clean(self, data: bytes) -> bytes:
        return self._clean(data, len(data))[0]

    def clean_stream(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """The cleaned pieces. A value may be split between two, so the end of an unfinished line waits for the next.

        What waits must not depend on the value, or a caller who has its guesses echoed could tell the right ones.
        """
        held = b""
        for piece in pieces:
            data = held + piece
            start = max(len(data) - self._longest + 1, 0)
            cleaned, held = self._clean(data, max(start, data.rfind(b"\n", start) + 1, data.rfind(b"\r", start) + 1))
            yield cleaned
        yield self.clean(held)

    def _clean(self, data: bytes, end: int) -> tuple[bytes, bytes]:
        """Replace the spellings that begin before `end`. Returns what is clean, and the rest."""
        parts, done = [], 0
        if any(each in data for each in self._shortest):
            present = sorted((each for each in self._replacements if each in data), key=len, reverse=True)
            for found in re.finditer(b"|".join(map(re.escape, present)), data):
                if found.start() >= end:
                    break
                parts += [data[done : found.start()], self._replacements[found[0]]]
                done = found.end()
        return b"".join([*parts, data[done:end]]), data[max(done, end) :]


def decompressed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A gzip or deflate body as plain bytes, in pieces of a bounded size. Raises zlib.error."""
    stream = None
    for data in pieces:
        while data:
            if stream is None or stream.eof:  # gzip allows several streams in a row
                stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
            yield stream.decompress(data, _PIECE_BYTES)
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
    if stream and not stream.eof:
        yield stream.flush()
        if not stream.eof:
            raise zlib.error("the reply is cut short")


def _spellings(value: bytes, stand_in: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A value as it is, and as a URL, JSON, HTML or base64 has it, each with the placeholder in that form."""
    text = value.decode()
    in_url, in_json = quote(text, safe=""), json.dumps(text)[1:-1]
    lower_hex = re.sub("%..", lambda found: found[0].lower(), in_url)
    for each in (text, in_url, lower_hex, quote(text), in_json, in_json.replace("/", "\\/"), html.escape(text)):
        yield each.encode(), stand_in
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        if len(value) >= _SHORTEST_ENCODED:
            yield encode(value), encode(stand_in)
        # Inside a longer text, base64 spells a value in one of three ways, by its offset. These are their whole groups.
        for skipped in range(3):
            middle, other = (each[skipped : len(each) - (len(each) - skipped) % 3] for each in (value, stand_in))
            if len(middle) >= _SHORTEST_ENCODED:
                yield encode(middle), encode(other)


def _basic_login(header: bytes) -> bytes | None:
    """The `user:password` of a Basic login, which is how git and pip send a token."""
    scheme, _, encoded = header.partition(b" ")
    with suppress(ValueError):
        if scheme.lower() == b"basic":
            return base64.b64decode(encoded.strip(), validate=True)
    return None


def _read_file(path: str) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(_LONGEST_VALUE + 1) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""


def _unusable(credential: Credential, why: str) -> RefusedError:
    return RefusedError(f"the credential {credential.name} was not sent, because {why}", 502)
