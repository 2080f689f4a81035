"""Say whose sandbox a command's edit ends, by the rule that the running host applies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from connectonion import address
from connectonion.cli.common import note
from connectonion.core import store
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.drafts.kept import all_kept
from connectonion.state import running
from connectonion.trust.store import TrustStore

if TYPE_CHECKING:  # the gate is loaded only where a sandbox could end
    from connectonion.gate.policy import Policy


@contextmanager
def said() -> Iterator[None]:
    """Goes around a command that may change the policy or the callers."""
    before = _standing()
    yield
    if before and (after := _standing()):
        from connectonion.gate.losses import loss

        for key, caller in before[1].items():
            now = after[1].get(key)
            lost = loss(before[0], caller, after[0], now) if now else "its access"
            if lost:
                who = "The owner" if caller.role == "owner" else caller.name or key
                note(printable(f"{who} lost {lost}, so the processes and terminals in its sandbox are ended."))


def _standing() -> tuple["Policy", dict[str, Caller]] | None:
    """The policy, and the callers that have had a sandbox. None if there are none, or if no host runs."""
    with suppress(UserError):  # the command itself reports a broken file
        if (project := store.find_project()) and running.serving(project) and (kept := all_kept(project)):
            from connectonion.cli.project import current_policy

            known, owner = TrustStore.read(project), address.load(store.user_dir())
            callers = {each.address: known.caller(each.address) for each in kept if each.address in known.callers}
            if owner and any(each.address == owner["address"] for each in kept):
                callers[owner["address"]] = Caller(owner["address"], "owner")
            return current_policy(project), {key: each for key, each in callers.items() if each.role != "blocked"}
    return None
