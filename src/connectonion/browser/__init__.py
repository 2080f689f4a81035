"""`co browser`: one Chromium that a daemon keeps alive.

`protocol` and `client` are on the path of every command, so they import next to nothing.
"""
