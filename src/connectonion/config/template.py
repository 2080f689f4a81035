"""What a new project starts with."""

import os

from connectonion.config.load import settings_path
from connectonion.core.errors import UserError
from connectonion.state import store

TEMPLATE = """\
# This host's settings. The whitelist applies to the next call, with no restart.
version: 1

# Who gets in: open, careful or strict.
trust: careful
port: 8000
# relay_url: wss://relay.example.com
# model: claude-sonnet-4-5

# Paths that no shipped entry may read, beyond .co/, .env, ~/.ssh and their like.
# secrets: [config/credentials.json]

# Variables that the commands of your own entries get from the host's environment.
# pass_env: [KUBECONFIG]

# Drop the shipped list of read-only commands, and keep only the entries below.
# defaults: false

# What runs with no human in the loop. `co allow` and `co deny` edit this, and `co check` tries it.
permissions:
  # "Bash(git fetch)": {allowed: true, reason: exactly these words}
  # "Bash(kubectl get *)": {allowed: true, reason: these words and any more}
  # "extract_data": {allowed: true, reason: a Python tool}
  # "Bash(ps *)": {allowed: false, reason: switch a shipped entry off}
"""

_GITIGNORE = b"# Keys, callers and logs stay on this machine.\n*\n!.gitignore\n!host.yaml\n"


def init_project(folder: str) -> bool:
    """Make what is missing and overwrite nothing. True if host.yaml is new."""
    path = settings_path(folder)
    if os.path.realpath(os.path.dirname(path)) == os.path.realpath(store.user_dir()):
        raise UserError("~/.co is your own folder, so your home cannot be a project. Run this in another folder.")
    ignore = os.path.join(os.path.dirname(path), ".gitignore")
    if not os.path.lexists(ignore):
        store.write_atomic(ignore, _GITIGNORE, 0o644, replace=False)
    return not os.path.lexists(path) and store.write_atomic(path, TEMPLATE.encode(), 0o644, replace=False)
