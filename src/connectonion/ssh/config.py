"""The block for `~/.ssh/config`, and the key that it names."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

import asyncssh

from connectonion.core import store
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.state.remotes import SavedRemote

_ALIAS = "connectonion-exec"  # the name under which ssh knows the key, whichever remote it asks for


def host_name(remote: SavedRemote) -> str:
    return f"{remote.name}.co"


def block(remotes: Sequence[SavedRemote], co: Sequence[str]) -> str:
    """Each remote by its whole name and never by a pattern, so that no other `.co` name is captured."""
    if not remotes:
        return ""
    own_key()
    text = "\n# From `co ssh-config`. Print it again after you add a remote.\n"
    for remote in remotes:
        proxy = shlex.join([*co, "ssh-config", "--proxy", remote.name])
        # `.invalid` never resolves, so a program that ignores the ProxyCommand dials no stranger. The address keeps
        # apart the shared connections of names that differ only by case.
        text += f"Host {host_name(remote)}\n  HostName {remote.name}.{remote.address[2:10]}.invalid\n"
        text += f"  ProxyCommand {_escaped(proxy)}\n"
    # paramiko tries no login without a key, so one is named, though none is asked for.
    return text + (
        f"Host {' '.join(map(host_name, remotes))}\n"
        f'  IdentityFile "{_escaped(_path("key"))}"\n'
        f'  UserKnownHostsFile "{_escaped(_path("known_hosts"))}"\n'
        f"  HostKeyAlias {_ALIAS}\n"
        "  UpdateHostKeys no\n"
        "  Ciphers aes128-gcm@openssh.com,aes128-ctr\n"  # AsyncSSH is twice as fast with these as with ChaCha20
    )


def real_domains(remotes: Sequence[SavedRemote]) -> list[SavedRemote]:
    """The remotes whose `NAME.co` is a real server that this user has logged in to, such as `hf.co`."""
    lines = []
    with suppress(OSError), open(os.path.expanduser("~/.ssh/known_hosts"), errors="replace") as file:
        lines = [line for line in file if not line.lstrip().startswith("@")]
    known = asyncssh.SSHKnownHosts()
    for line in lines:
        with suppress(ValueError):  # ssh skips such a line too
            known.load(line)
    return [remote for remote in remotes if known.match(host_name(remote).lower(), "", None)[0]]


def own_key() -> asyncssh.SSHKey:
    """The key that the proxy shows to ssh, made if need be. It opens nothing: a host knows only the caller's own."""
    path = _path("key")
    if not os.path.exists(path):
        store.write_atomic(path, asyncssh.generate_private_key("ssh-ed25519").export_private_key(), replace=False)
    try:
        key = asyncssh.read_private_key(path)
    except asyncssh.KeyImportError:
        raise UserError(f"{path} is damaged. Delete it, and a new one is made.") from None
    line = f"{_ALIAS} ".encode() + key.export_public_key()
    with suppress(OSError), open(_path("known_hosts"), "rb") as file:
        if file.read() == line:
            return key
    store.write_atomic(_path("known_hosts"), line)
    return key


def _path(name: str) -> str:
    return os.path.join(store.user_dir(), "ssh", name)


def _escaped(text: str) -> str:
    if not text.isprintable() or re.search(r'\\|\$\{|(?<!\')"(?!\')', text):
        raise UserError(f"ssh's config cannot hold {printable(text)}. Use a path with no \\, \", ${{ or line break.")
    return text.replace("%", "%%")
