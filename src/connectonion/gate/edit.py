"""What `co allow`, `co deny` and a caller's new name do to host.yaml."""

import os
from collections.abc import Sequence
from dataclasses import replace

from connectonion.config.edit import SettingsEdit, editing
from connectonion.config.pattern import Pattern, parse_pattern
from connectonion.config.settings import DEFAULT_READ, SHIPPED_ROLES, Entry, Role
from connectonion.core.errors import UserError
from connectonion.gate.roles import resolve_role
from connectonion.gate.rules import SHIPPED, WRITING_TOOLS, to_rule


def put_entry(edit: SettingsEdit, new: Entry, role: str | None = None) -> None:
    """Add an entry to host.yaml, in place of one for the same pattern and callers."""
    pattern = parse_pattern(new.pattern, deny=not new.allowed)
    old = edit.entries(pattern, role)
    entries = _merged(new, old)
    if new.allowed and (new.callers or new.expires_at is not None):
        _refuse_if_denied(new, old)
        # The owner's entry takes the place of a shipped one with its pattern. This entry is for some callers or for
        # a time, so a plain copy of the shipped one is added, and nobody loses what they had.
        resolved = resolve_role(edit.settings, role)
        was_shipped = pattern in SHIPPED and resolved and resolved.defaults and not _any_replaces_shipped(old)
        # A plain `write` would also give everyone a Python tool by that name, which the shipped entry never does.
        if was_shipped and _any_replaces_shipped(entries) and (role or pattern.tool not in WRITING_TOOLS):
            entries.insert(0, Entry(new.pattern))
    edit.set_entries(pattern, entries, role)


def remove_entries(
    edit: SettingsEdit, pattern: Pattern, callers: Sequence[str], role: str | None, *, allowed: bool
) -> None:
    """Remove a pattern's allow or deny entries: all of them, or with `callers`, what names those callers."""
    old = edit.entries(pattern, role)
    kept = []
    for entry in old:
        others = tuple(caller for caller in entry.callers if caller not in callers)
        if entry.allowed != allowed or (callers and others == entry.callers):
            kept.append(entry)
        elif callers and others:
            kept.append(replace(entry, callers=others))
    if kept != old:
        edit.set_entries(pattern, kept, role)
        return
    fix = "Nothing was changed."
    if any(entry.allowed != allowed for entry in old):
        fix = f"Its other entries go with: co {'deny' if allowed else 'allow'} --remove"
    elif allowed and not old and (pattern in SHIPPED or _is_inherited(edit, pattern, role)):
        fix = "It is shipped or inherited: switch it off with co deny."
    where = f"the role `{role}`" if role else "host.yaml"
    raise UserError(f"{where} has no such {'allow' if allowed else 'deny'} entry for `{pattern}`. {fix}")


def change_paths(edit: SettingsEdit, key: str, paths: Sequence[str], role: str | None, *, remove: bool) -> None:
    """Add to a list such as `read`, `public` or `forward`, or take them out."""
    section = edit.section(role)
    current = getattr(section, key)
    if current is None and isinstance(section, Role) and section.extends:
        current = getattr(resolve_role(edit.settings, role), key)  # the new key replaces the inherited one
    if current is None and key == "read" and role is None and not remove:
        current = (DEFAULT_READ,)  # a list of the new paths alone would take the rest away
    current = current or ()
    if not remove:
        edit.set_paths(key, tuple(dict.fromkeys((*current, *paths))), role)
        return
    gone = set(map(os.path.normpath, paths))
    if missing := gone - set(map(os.path.normpath, current)):
        if role in SHIPPED_ROLES and key in ("read", "write"):
            raise UserError(
                f"host.yaml does not add `{min(missing)}` to the role `{role}`, and what that ships with stays. "
                f"For less, write a role of your own, with `extends: {role}` and its own `{key}`."
            )
        raise UserError(f"`{min(missing)}` is not under `{key}`, which lists: {', '.join(current) or 'nothing'}.")
    edit.set_paths(key, [path for path in current if os.path.normpath(path) not in gone], role)


def rename_caller(project: str, old: str, new: str) -> int:
    """Replace a name or an address in every entry's `callers`, and in `browser.shared`. Returns how many changed."""

    def renamed(entry: Entry) -> Entry:
        return replace(entry, callers=tuple(dict.fromkeys(new if each == old else each for each in entry.callers)))

    count = 0
    with editing(project) as edit:
        for role in (None, *edit.settings.roles):
            naming = [entry for entry in edit.section(role).permissions if old in entry.callers]
            count += len(naming)
            for pattern in {parse_pattern(entry.pattern, deny=True) for entry in naming}:
                edit.set_entries(pattern, [*map(renamed, edit.entries(pattern, role))], role)
        if old in (shared := edit.settings.browser.shared):
            edit.set_browser_shared([new if each == old else each for each in shared])
            count += 1
    return count


def _is_inherited(edit: SettingsEdit, pattern: Pattern, role: str | None) -> bool:
    resolved = resolve_role(edit.settings, role)
    return any(to_rule(entry).pattern == pattern for entry in resolved.permissions) if resolved else False


def _any_replaces_shipped(entries: Sequence[Entry]) -> bool:
    return any(to_rule(entry).replaces_shipped for entry in entries)


def _merged(new: Entry, old: list[Entry]) -> list[Entry]:
    """The old entries with the new one in place of the first that it replaces, and without the others that it does."""
    for index, entry in enumerate(old):
        if _replaces(new, entry):
            later = [each for each in old[index + 1 :] if not _replaces(new, each)]
            return [*old[:index], replace(new, reason=new.reason or entry.reason), *later]
    return [*old, new]


def _replaces(new: Entry, old: Entry) -> bool:
    if set(new.callers) != set(old.callers) or old.when:
        return False
    # An entry with an expiry goes beside one that gives something else, so that the old one applies again afterwards.
    return new.expires_at is None or _gives(old) == _gives(new)


def _gives(entry: Entry) -> tuple[bool, ...]:
    return entry.allowed, entry.any_args, entry.sandbox, entry.tty


def _refuse_if_denied(new: Entry, old: list[Entry]) -> None:
    for entry in old:
        is_lasting = not entry.allowed and not entry.when and entry.expires_at is None
        if is_lasting and not _replaces(new, entry) and (not entry.callers or entry.callers == new.callers):
            raise UserError(
                f"`{entry.pattern}` is denied on line {entry.line} of host.yaml, and a denial wins. "
                "Remove that entry first. Nothing was changed."
            )
