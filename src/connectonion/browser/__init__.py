"""`co browser`: one Chromium that a daemon keeps alive.

`grammar`, `verbs`, `urls`, `protocol` and `client` are on the path of every command, so they import next to nothing.
"""
