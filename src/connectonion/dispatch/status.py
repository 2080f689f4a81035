"""What `co status` says about a project, at its shell and through `co --on`."""

import os
from collections.abc import Callable

from connectonion import address
from connectonion.config.load import load_settings
from connectonion.config.settings import Settings
from connectonion.core.errors import UserError
from connectonion.drafts import kept
from connectonion.gate.policy import Policy
from connectonion.state import running
from connectonion.trust import levels, lists
from connectonion.view.probe import probe


def project_status(
    project: str, policy_for: Callable[[Settings], Policy], note: Callable[[str], None]
) -> dict[str, object]:
    keys = address.load(os.path.join(project, ".co"))
    own = keys["address"] if keys else None
    if own is None:
        note("co: this project has no key. Restore .co/keys to keep its address, or make a new one with: co init")
    status: dict[str, object] = {"address": own, "project": project}
    status["kept"] = [each._asdict() for each in kept.all_kept(project)]
    host = running.find(own) if own else None
    try:
        settings = load_settings(project)
    except UserError as error:
        if host is None:
            raise
        note(f"co: the host refuses every call until this is mended: {error}")
    else:
        try:
            for file in lists.configured(project, settings):
                file.read()
        except UserError as error:
            note(f"co: callers are refused until this is mended: {error}")
        policy = policy_for(settings)  # a search of the history takes time, so only where it matters
        status["history"] = policy.secrets.why_no_history() if policy.uses_sandbox else None
    if host:
        details: dict[str, object] = {"url": host.url, "relay": host.relay, "pid": host.pid, "sandbox": host.sandbox}
        details |= {"sandbox_limits": [*host.sandbox_limits], "sandbox_problem": host.sandbox_problem}
        return {**status, "trust": host.trust, "running": True, **details}
    sandbox = probe(project).status(settings.sandbox)
    # Trust rules that are written out in host.yaml may hold an invite code, so only their level is shown.
    trust = levels.load(settings.trust, project).level if "\n" in settings.trust else settings.trust
    return {**status, "trust": trust, "running": running.is_claimed(project), **sandbox}
