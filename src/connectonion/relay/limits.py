"""What bounds a relay."""

from dataclasses import dataclass

FIRST_FRAME_BYTES = 256 << 10  # until a host has announced, or a client has named its host


@dataclass(frozen=True, slots=True)
class Limits:
    message_bytes: int = 32 << 20  # a request of 16 MiB, with room for the base64 of upstream's seal
    buffer_bytes: int = 64 << 20  # held for one connection, beyond one message
    total_buffer_bytes: int = 1 << 30
    hosts: int = 50_000
    clients: int = 50_000
    waiting: int = 4096  # sockets that have not yet said who they are, or whom they want
    handshake_seconds: float = 10
