"""Refuse a command that would run a caller's file outside the sandbox, as `write` plus another entry could."""

import os
from itertools import pairwise

from connectonion.access.paths import within
from connectonion.access.scope import Scope
from connectonion.gate.guards.shipped import plain_form
from connectonion.gate.permit import Launch
from connectonion.gate.policy import Policy


def writable_repository(argv: tuple[str, ...], cwd: str, scope: Scope, policy: Policy) -> str | None:
    """Whose repository git would use: "owners", or "callers" if the caller could have made it.

    None unless the command is git, in a folder that the caller can write.
    """
    if argv[0] != "git" or not _is_callers_folder(folder := _git_folder(argv, cwd), scope):
        return None
    return "owners" if _is_owners_repository(folder, policy) else "callers"


def why_not_outside(launch: Launch, cwd: str, policy: Policy) -> str | None:
    """Why a command that is not in the sandbox would run what a caller wrote, or None."""
    scope, project = launch.scope, policy.project
    if launch.confinement == "sandbox" or launch.program is None or not (scope.write or policy.uses_sandbox):
        return None
    files = [launch.program] if launch.guarded else policy.environment.code_of(launch.argv, cwd)
    for file in files:
        if any(writer.can_change(file) for writer in (scope, *policy.writers)):
            return f"a caller can write `{os.path.normpath(file)}`"
    if launch.guarded:
        return None
    # An entry names no folder, so `cd uploads && make deploy` would run the caller's Makefile.
    if cwd != project and _is_callers_folder(cwd, scope):
        return f"it would start in `{cwd}`, whose files this caller can write"
    if os.path.basename(launch.program) == "git" and scope.in_place:
        folder = _git_folder(launch.argv, cwd)
        if not scope.draft and scope.why_unwritable(os.path.join(project, ".git", "config")) is None:
            return "this caller can write the repository's hooks and settings"
        if not _is_owners_repository(folder, policy) and _is_callers_folder(folder, scope):
            return f"this caller could have made the repository in `{folder}`"
    return None


def _git_folder(argv: tuple[str, ...], cwd: str) -> str:
    """Where git looks for its repository, after each `-C`."""
    plain = plain_form(("git", *argv[1:]))  # the command without the options before its verb
    options = argv[1 : len(argv) - len(plain) + 1] if plain else ()
    return os.path.join(cwd, *(value for option, value in pairwise(options) if option == "-C"))


def _is_owners_repository(folder: str, policy: Policy) -> bool:
    """Whether a folder is the project's top, and had its `.git` before any caller could have made one."""
    return os.path.realpath(folder) == policy.project and policy.had_repository


def _is_callers_folder(folder: str, scope: Scope) -> bool:
    """Whether a caller could put files in a folder, or in one above it, where programs also look for settings."""
    is_in_write_scope = any(within(os.path.realpath(folder), root) and scope.can_change(root) for root in scope.write)
    return is_in_write_scope or scope.can_change(folder)
