"""Check what stands around a command's words: the variables in front of it, and its redirects."""

import os
import re

from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError
from connectonion.gate import refusals
from connectonion.gate.permit import Redirect, Refusal
from connectonion.shell.expand import Expander
from connectonion.shell.tree import Command

_SOCKETS = ("/dev/tcp/", "/dev/udp/")  # bash opens a connection for these
# The C library reads a file for a locale or a zone, and takes a path for either. These match only plain names.
_LOCALE = re.compile(r"(?!\.)[A-Za-z0-9_.@+-]{0,64}")
_ZONE = re.compile(r"(?!:?/|.*\.\.)[A-Za-z0-9_+:,./<>-]{0,128}")


def checked_prefixes(command: Command, argv: tuple[str, ...], expander: Expander) -> dict[str, str] | Refusal:
    prefixes = {name: expander.text(word).removeprefix(f"{name}=") for name, word in command.prefixes}
    if prefixes and not argv:
        return refusals.blocked("A variable assignment on its own is not supported. Put it in front of a command.")
    for name, value in prefixes.items():
        if name != "NO_COLOR" and not (_ZONE if name == "TZ" else _LOCALE).fullmatch(value):
            example = "Asia/Tokyo" if name == "TZ" else "C.UTF-8"
            return refusals.blocked(f"The prefix {refusals.shown([f'{name}={value}'])} must give a name, as {example}.")
    return prefixes


def checked_redirects(
    command: Command, cwd: str, expander: Expander, scope: Scope, advisor: refusals.Advisor
) -> tuple[Redirect, ...] | Refusal:
    redirects = []
    for redirection in command.redirections:
        target = redirection.target
        if target is not None and not isinstance(target, int):
            paths = expander.arguments([target])
            if len(paths) != 1:
                return refusals.failed(f"ambiguous redirect: the word after `<` names {len(paths)} files, not one")
            target = paths[0]
            if target.startswith(_SOCKETS):
                return refusals.blocked("A redirect from /dev/tcp or /dev/udp is not supported.")
            expander.budget.spend(20 + target.count(os.sep))
            try:
                real = scope.secrets.require_public(target, cwd).path
            except SecretError:
                return refusals.blocked(f"{refusals.shown([target])} after `<` is a secret, and stays on the host.")
            if why := scope.why_unreadable(real):
                return advisor.out_of_scope(f"{refusals.shown([target])} after `<` {why}", "read")
        redirects.append(Redirect(redirection.fd, target))
    return tuple(redirects)
