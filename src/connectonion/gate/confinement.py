"""Choose how the kernel confines a command, from the kinds that a probe has found to work on this machine."""

from typing import Any, NamedTuple

from connectonion.access.paths import within
from connectonion.access.scope import Scope
from connectonion.core.result import BLOCKED_PREFIX
from connectonion.gate.guards.request import Guarded
from connectonion.gate.permit import Confinement, Refusal

_LANDLOCK_GAPS = {3: "truncation", 4: "TCP"}  # what Landlock cannot stop, by the first ABI that can


class Support(NamedTuple):
    """Which kinds of confinement work on this machine."""

    landlock: int = 0  # the ABI; 0 for none
    bubblewrap: str | None = None  # its path, if it works
    problem: str | None = None  # why it does not, and the fix

    def status(self, mode: str) -> dict[str, Any]:
        """The fields of `co status`."""
        enforced = ["sandbox_processes", "sandbox_memory_bytes", "sandbox_tmp_bytes"] if self.bubblewrap else []
        return {"sandbox": self.describe(mode), "sandbox_limits": enforced, "sandbox_problem": self.problem}

    def describe(self, mode: str) -> str:
        """The confinement that shipped entries get, in words. `mode` is host.yaml's `sandbox` setting."""
        gaps = " or ".join(gap for abi, gap in _LANDLOCK_GAPS.items() if self.landlock < abi)
        if mode == "off":
            return "off (set in host.yaml)"
        if self.bubblewrap:
            return "bubblewrap and landlock" if self.landlock else "bubblewrap (this system has no Landlock)"
        if not self.landlock:
            return "unavailable (this system has no Landlock), so the guards stand alone"
        return f"landlock (files only: this kernel cannot stop {gaps})" if gaps else "landlock"

    def why_no_sandbox(self) -> str:
        """The refusal of a call that needs a sandbox, where none can be built."""
        return f"blocked: this runs only in a sandbox, and {self.problem}."

    def unmet_requirement(self, mode: str) -> str | None:
        """Why a host with this `sandbox` setting must not start, or None."""
        if mode == "required" and not (self.landlock or self.bubblewrap):
            return f"host.yaml has `sandbox: required`, but this system has no Landlock, and {self.problem}"
        return None


class Needs(NamedTuple):
    """What the gate knows about one command, as far as its confinement goes."""

    sandbox: bool = False  # its entry says `sandbox: true`
    guarded: Guarded | None = None  # what its guard said. None for an owner's entry or an approval.
    needs_the_machine: bool = False  # it reports on the machine, so a sandbox would give a wrong answer
    repository: str | None = None  # as `containment.writable_repository` returns it


def choose(needs: Needs, scope: Scope, writers: list[Scope], mode: str, support: Support) -> Confinement | Refusal:
    """The confinement for one command, or a refusal if the one that it needs does not work here.

    `writers` are the scopes of the roles that may write, and `mode` is host.yaml's `sandbox` setting.
    """
    guarded, has_views = needs.guarded, bool(support.bubblewrap)
    if needs.sandbox or (guarded and _must_be_sandboxed(needs, guarded, scope, writers)):
        return "sandbox" if has_views else Refusal(support.why_no_sandbox())
    if guarded is None or guarded.is_test_runner:
        return "none"
    # A guard looks at files before its program does, and a caller that writes can swap a link in between.
    can_swap_links = scope.write and scope.read is not None and guarded.shows_contents and not needs.needs_the_machine
    if has_views and (can_swap_links or needs.repository):
        return "sandbox"
    if unmet := support.unmet_requirement(mode):
        return Refusal(unmet, "failed")
    if guarded.needs_full_rights and mode == "required":
        reason = "This gives a true answer only when it is not confined, and host.yaml has `sandbox: required`."
        return Refusal(f"{BLOCKED_PREFIX} {reason}", approvable=True)
    if mode == "off" or guarded.needs_full_rights:
        return "none"
    if has_views and (guarded.shows_contents or (mode == "required" and not support.landlock)):
        return "view"
    if support.landlock:
        return "landlock" if guarded.shows_contents else "no_write"
    return "none"


def _must_be_sandboxed(needs: Needs, guarded: Guarded, scope: Scope, writers: list[Scope]) -> bool:
    """Whether a shipped command may run nowhere else."""
    if guarded.is_test_runner:  # it runs the project's code, which can read anything
        roots = [root for writer in writers for root in writer.in_place]
        is_writable = any(within(root, scope.project) or within(scope.project, root) for root in roots)
        return scope.is_guest or is_writable or scope.read is not None
    return needs.repository == "callers" or (scope.draft and not needs.needs_the_machine)
