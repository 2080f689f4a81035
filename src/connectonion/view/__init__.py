"""What a command sees of the machine's files, as the kernel enforces it.

A view is a mount namespace that bubblewrap makes: a caller's sandbox, or the whole machine read-only. A mask is a mount
that covers a secret. A view's keeper is the process outside it that places the mounts.
"""
