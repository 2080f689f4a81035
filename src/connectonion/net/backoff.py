"""How long to wait before trying a lost peer again."""

import os


def backoff(outage: float, shortest: float, longest: float) -> float:
    """Seconds until the next try, once the peer has been lost for `outage` seconds.

    It is a fifth of the outage, within the bounds, less up to a half at random, so that peers do not return as one.
    """
    chance = int.from_bytes(os.urandom(2)) / 0xFFFF  # importing `random` would slow a cold call
    return min(max(outage / 5, shortest), longest) * (1 - chance / 2)
