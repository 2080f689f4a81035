"""The words of `co browser`: its verbs, their parser, and the URLs that a remote caller may name.

The gate and the browser both read commands with this package, so they cannot disagree about what one means.
"""
