"""The guards, which hold each shipped entry to its program's read-only uses. `shipped` is the way in."""
