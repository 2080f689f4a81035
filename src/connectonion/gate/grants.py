"""Grants: the calls that a human answered "always" to. Each is one exact call, and outranks host.yaml."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from connectonion.core import store
from connectonion.core.calls import Call
from connectonion.core.errors import UserError
from connectonion.core.records import checked
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import utc_time


@dataclass(frozen=True, slots=True)
class Grant:
    """One exact call that one caller may make without asking again. `by` is who approved it."""

    id: str
    caller: str
    name: str | None
    tool: str
    args: Mapping[str, Any]
    by: str
    time: str


def grants_path(project: str) -> str:
    return os.path.join(project, ".co", "grants.json")


def fingerprint(tool: str, args: Mapping[str, Any]) -> str:
    """Text that is equal for calls that do the same thing."""
    return json.dumps([tool, _significant_args(tool, args)], sort_keys=True)


def digest(tool: str, args: Mapping[str, Any]) -> str:
    """A call's `fingerprint` at a fixed length, for storing."""
    return hashlib.sha256(fingerprint(tool, args).encode()).hexdigest()


def read_grants(project: str) -> list[Grant]:
    return _parse(store.read_json(grants_path(project)), project)


def grant(project: str, call: Call, *, by: str) -> str:
    """Store a grant for a call, and return its id. A call that was granted before keeps its old one."""
    wanted = (call.caller.address, fingerprint(call.tool, call.args))
    with store.edit_json(grants_path(project)) as stored:
        for known in _parse(stored, project):
            if (known.caller, fingerprint(known.tool, known.args)) == wanted:
                return known.id
        now = utc_time(time.time())
        args = _significant_args(call.tool, call.args)
        new = Grant(os.urandom(4).hex(), call.caller.address, call.caller.name, call.tool, args, by, now)
        stored.setdefault("grants", []).append(asdict(new))
    return new.id


def revoke(project: str, grant_id: str) -> None:
    with store.edit_json(grants_path(project)) as stored:
        grants = _parse(stored, project)
        stored["grants"] = [asdict(kept) for kept in grants if kept.id != grant_id]
        if len(stored["grants"]) == len(grants):
            raise UserError(f"there is no grant {grant_id!r}. `co grants list` shows them.")


def revoke_all(project: str, address: str) -> int:
    """Take back one address's grants, and say how many there were."""
    if count := sum(grant.caller == address for grant in read_grants(project)):
        with store.edit_json(grants_path(project)) as stored:
            stored["grants"] = [asdict(each) for each in _parse(stored, project) if each.caller != address]
    return count


def move(project: str, old: str, new: str) -> None:
    """Give one address's grants to another."""
    if any(grant.caller == old for grant in read_grants(project)):
        with store.edit_json(grants_path(project)) as stored:
            moved = (replace(each, caller=new) if each.caller == old else each for each in _parse(stored, project))
            stored["grants"] = list(map(asdict, moved))


def _significant_args(tool: str, args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that change what a call does. A command's `description` does not."""
    if tool != SHELL_TOOL:
        return dict(args)
    return {name: args[name] for name in ("command", "cwd") if args.get(name)}


def _parse(stored: Mapping[str, Any], project: str) -> list[Grant]:
    if (records := stored.get("grants", [])) == []:
        return []  # as in most projects, which then never import pydantic
    return checked(list[Grant], records, grants_path(project), "Mend it, or move it away to start afresh.")
