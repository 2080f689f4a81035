"""A bound on the work of checking one line."""

from connectonion.shell.tree import TooBig

# One unit is about a microsecond: looking at one name in a folder.
_UNITS = 350_000


class Budget:
    def __init__(self) -> None:
        self._left = _UNITS

    def spend(self, units: int) -> None:
        self._left -= units
        if self._left < 0:
            raise TooBig(
                "the line expands to too much work (the limit on globs and variables). "
                "Narrow the pattern, or let the program walk the folders, as `grep -r` and `ls -R` do"
            )
