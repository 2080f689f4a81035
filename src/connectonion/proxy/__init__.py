"""A sandbox's only way out to the network: a process of its own, which adds credentials and holds no key of the host's.

`handle` and `clients` run in the host. The rest runs in that process, with a thread for each connection.
"""
