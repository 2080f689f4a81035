"""The secrets that are known by where they are, whatever their names.

These are the machine's and the homes' usual places, the paths on the owner's list, what a secret links to, and each of
those as a second mount shows it.
"""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from connectonion.access import known
from connectonion.access.globs import fold, in_real_folder
from connectonion.access.paths import (
    UnknowableError,
    by_folder,
    lstat,
    nearest,
    prefixes,
    real_path,
    scan_folder,
    within,
)
from connectonion.access.rules import SecretRules, Verdict

_SYSTEM_HOMES = ("/usr", "/bin", "/sbin", "/dev", "/proc")  # accounts such as `bin` have these for a home


class Places:
    """Real paths that are secrets, whether they exist or not. It never changes, so any thread may ask it."""

    def __init__(self, outranks_public: Mapping[str, bool]) -> None:
        """`outranks_public` has each path, and whether `public:` cannot lift it."""
        self.paths = outranks_public.keys()
        self._outranks = {fold(path): outranks for path, outranks in outranks_public.items()}
        self._names_in = by_folder(self._outranks)

    def __contains__(self, path: str) -> bool:
        return fold(path) in self._outranks

    def names_in(self, folder: str) -> Collection[str]:
        """The folded names of the places in a folder."""
        return self._names_in.get(fold(folder), ())

    def hide(self, path: str, verdict: Verdict, rules: SecretRules) -> bool:
        """Whether they make a secret of a real path, on which the rules alone gave this verdict."""
        if not nearest(folded := fold(path), self._outranks):
            return False
        holding = [place for place in prefixes(folded) if place in self._outranks]
        if any(map(self._outranks.get, holding)):
            return True
        if verdict == "public" or (verdict == "harmless" and holding == [folded]):
            return False
        return not (rules.public.leads_to(path) and os.path.isdir(path))

    def renewed(self, rules: SecretRules, links: Mapping[str, str], inner_targets: Iterable[str]) -> "Places":
        """The places as they are now.

        `links` has each secret that is a link, with its target. `inner_targets` are of the links in secret folders.
        """
        places = dict.fromkeys(map(in_real_folder, (*rules.places, *_places_in_homes(users_homes(rules)))), False)
        places |= dict.fromkeys(inner_targets, False)
        for link, target in links.items():
            outranks = rules.is_beyond_public(link) or any(map(self._outranks.get, prefixes(fold(link))))
            places[target] = places.get(target) or outranks
        places |= dict.fromkeys(map(in_real_folder, rules.listed.paths), True)
        return Places(places | _under_second_mounts(places, rules))


def users_homes(rules: SecretRules) -> list[str]:
    """The home folders, less those that are the system's own folders."""
    return [home for home in rules.homes if not any(within(home, system) for system in _SYSTEM_HOMES)]


def link_target(link: str, rules: SecretRules) -> str | None:
    """The path that is secret because a secret links to it. None for a device, or a folder that holds too much."""
    target = real_path(link)
    with suppress(UnknowableError):
        if (status := lstat(target)) is None or stat.S_ISREG(status.st_mode):  # a missing one counts once it is there
            return target
        if stat.S_ISDIR(status.st_mode) and not within(rules.project, target) and not within(rules.home, target):
            return target
    return None


def inner_link_target(link: str, rules: SecretRules) -> str | None:
    """The same for a link inside a secret folder. None also for a program: cloud tools link to their interpreter."""
    is_program = real_path(link).startswith("/usr/") or (os.path.isfile(link) and os.access(link, os.X_OK))
    return link_target(link, rules) if not is_program and os.path.exists(link) else None


def _places_in_homes(homes: Iterable[str]) -> Iterator[str]:
    """The known places in each home folder, less those whose first folder it lacks, which for most users is all."""
    for home in homes:
        present = {entry.name for entry in scan_folder(home)}
        yield from (f"{home}/{path}" for path in known.IN_HOME if path.partition("/")[0] in present)


def _under_second_mounts(places: Mapping[str, bool], rules: SecretRules) -> dict[str, bool]:
    """The other paths of each place, and each mount that shows a part of a secret."""
    mounts, found = rules.mounts, {}
    for point in mounts.by_point:
        for alias in mounts.aliases(point):
            if rules.judge(alias) == "secret" or not places.keys().isdisjoint(prefixes(alias)):
                found[point] = False
    if mounts.has_aliases:
        found |= {alias: outranks for place, outranks in places.items() for alias in mounts.aliases(place)}
    return found
