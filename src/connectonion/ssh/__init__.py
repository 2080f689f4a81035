"""Lets programs that speak ssh reach a host: SSH ends on the caller's machine, and goes on as ordinary calls."""

import warnings

# AsyncSSH names old ciphers as it loads, and what cryptography says of that would be printed by every `ssh`.
warnings.filterwarnings("ignore", module=r"asyncssh\.")
