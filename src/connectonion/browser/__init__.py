"""`co browser`: the owner's Chromium and one for each guest, which a daemon keeps alive.

A command goes from `client` (through `remote`, on a host) to `daemon`, which gives it to the `handler` of its caller's
browser. That finds its tab in `registry` and runs it with `verbs.perform`. A `tab` has `page`s, and each of their
frames has a `document`. `embedded` does the same in one process. `protocol` and `client` load for every command, so
they import next to nothing.
"""
