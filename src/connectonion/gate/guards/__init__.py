"""The guards, which hold each shipped entry to its program's read-only uses. Start at `shipped.py`."""
