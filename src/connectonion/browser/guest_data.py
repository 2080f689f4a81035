"""Close, move or delete a guest's own browser, from outside the daemon."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from connectonion.address import is_address
from connectonion.browser.profile import CLOSE_REQUEST, LOCK
from connectonion.browser_grammar.callers import guest_profile
from connectonion.core import store
from connectonion.core.errors import UserError

_CLOSE_SECONDS = 20
_KEPT_SECONDS = 7 * 86400  # long enough for the owner to renew a guest who has expired
_MOST_KEPT = 64  # under `trust: open`, anyone can make any number of keys


def move(project: str, old: str, new: str) -> None:
    """Give a guest's logins to its new key, in place of any that this key had. Its open tabs close."""
    source = guest_profile(project, old)
    if os.path.isdir(source):
        with _closed(source):
            delete(project, new)
            os.rename(source, guest_profile(project, new))


def delete(project: str, address: str) -> bool:
    """Close a guest's browser, and delete all that it kept. False if it had none."""
    folder = guest_profile(project, address)
    if not os.path.isdir(folder):
        return False
    with _closed(folder):
        shutil.rmtree(folder)
    return True


def close(project: str, address: str) -> None:
    """End a guest's pages, as when it loses access. Its logins stay."""
    if os.path.isdir(folder := guest_profile(project, address)):
        with _closed(folder):
            pass


def addresses(project: str) -> list[str]:
    """The guests who have a profile."""
    with suppress(OSError):
        return list(filter(is_address, os.listdir(guest_profile(project, ""))))
    return []


def prune(project: str, outsiders: Iterable[str]) -> None:
    """Of the profiles of strangers and of guests whose access has ended, delete all but those lately in use."""
    folders = sorted((guest_profile(project, address) for address in outsiders), key=_last_use, reverse=True)
    for place, folder in enumerate(folders):
        if place >= _MOST_KEPT or time.time() - _last_use(folder) > _KEPT_SECONDS:
            with suppress(OSError), open(os.path.join(folder, LOCK), "ab") as lock:
                if store.try_lock(lock.fileno(), 0):  # otherwise its browser is open
                    shutil.rmtree(folder)


def _last_use(folder: str) -> float:
    """When a profile's browser last opened or closed, each of which writes to the lock."""
    for path in (os.path.join(folder, LOCK), folder):
        with suppress(OSError):
            return os.path.getmtime(path)
    return 0


@contextmanager
def _closed(folder: str) -> Iterator[None]:
    """Hold a profile's lock, once the daemon has closed its Chromium.

    The request is a file in the profile, since the daemon may listen on a socket that this process does not know.
    """
    give_up = time.monotonic() + _CLOSE_SECONDS
    try:
        with open(os.path.join(folder, LOCK), "ab") as lock:
            while not store.try_lock(lock.fileno(), 0.1):
                if time.monotonic() > give_up:
                    raise UserError(f"the browser that uses {folder} does not close. End it with: co browser close")
                open(os.path.join(folder, CLOSE_REQUEST), "wb").close()
            yield
    except OSError as error:
        raise UserError(f"cannot change the browser's data in {folder}: {error.strerror}") from None
