"""`host()`: serve an agent's tools until told to stop."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from connectonion.agent import Agent
from connectonion.core.errors import UsageError, UserError
from connectonion.core.store import StrPath
from connectonion.server.lifecycle import serve
from connectonion.server.options import AddressSource, HostOptions, project_for
from connectonion.trust.levels import TrustSetting
from connectonion.trust.payment import PaymentVerifier


def host(
    create_agent: Agent | Callable[[], Agent],
    port: int | None = None,
    trust: TrustSetting | None = None,
    result_ttl: object = None,
    workers: object = None,
    reload: object = None,
    *,
    relay_url: str | None = None,
    bind: str | None = None,
    relay_only: bool = False,
    allow_unsealed: bool = False,
    blacklist: AddressSource = None,
    whitelist: AddressSource = None,
    payment_verifier: PaymentVerifier | None = None,
    co_dir: StrPath | None = None,
    **upstream_options: object,
) -> None:
    """Serve `create_agent` (an agent, or a function that makes one) until SIGTERM or Ctrl-C.

    Arguments left out come from `.co/host.yaml`; the defaults there are port 8000 and `careful` trust.
    A host that cannot start exits with one line that says why.
    """
    ignored = {"result_ttl": result_ttl, "workers": workers, "reload": reload, **upstream_options}
    for name in (name for name, value in ignored.items() if value is not None):
        warnings.warn(f"host({name}=...) has no meaning in connectonion-exec, and is ignored", stacklevel=2)
    options = HostOptions(
        port, bind, trust, relay_url, relay_only, allow_unsealed, whitelist, blacklist, payment_verifier
    )
    _note_unloaded_env_files()
    try:
        agent = create_agent() if callable(create_agent) else create_agent
        if not isinstance(agent, Agent):
            raise UsageError("host() takes an Agent, or a function that returns one: host(Agent('box', tools=[...]))")
        serve(agent, project_for(co_dir), options)
    except UserError as error:
        raise SystemExit(f"co: {error}") from None


def _note_unloaded_env_files() -> None:
    """Upstream loads these files into the environment, so a script written for it may count on their variables."""
    for shown in ("./.env", "~/.co/keys.env"):
        path = Path(shown).expanduser()
        with suppress(OSError):
            text = path.read_text("utf-8-sig", "replace") if path.is_file() else ""
            if any(name not in os.environ for name in re.findall(r"(?m)^(?:export )?([A-Z_a-z]\w*) *=.", text)):
                how = f"run `set -a; . {shown}; set +a` first, or call python-dotenv's load_dotenv()"
                print(f"note: {shown} is not loaded. If your tools need its variables, {how}.", file=sys.stderr)
