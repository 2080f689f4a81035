"""How a host is to run: the arguments of `host()`, over host.yaml, over the defaults."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from connectonion import address
from connectonion.audit import changes
from connectonion.config.settings import Settings
from connectonion.core import store
from connectonion.core.errors import UsageError, UserError
from connectonion.core.url import Url
from connectonion.state import remotes
from connectonion.trust.admission import Trust
from connectonion.trust.levels import TrustSetting
from connectonion.trust.payment import PaymentVerifier

AddressSource = Iterable[str] | store.StrPath | None


@dataclass(frozen=True)
class HostOptions:
    """What `host()` or `co host` was given. None leaves a setting to host.yaml."""

    port: int | None = None
    bind: str | None = None
    trust: TrustSetting | None = None
    relay_url: str | None = None
    relay_only: bool = False
    allow_unsealed: bool = False
    whitelist: AddressSource = None
    blacklist: AddressSource = None
    payment_verifier: PaymentVerifier | None = None

    def __post_init__(self) -> None:
        for name in ("whitelist", "blacklist"):
            if isinstance(addresses := getattr(self, name), Iterator):  # it is read again when host.yaml changes
                object.__setattr__(self, name, list(addresses))

    def make_trust(self, project: str, host_address: str, settings: Settings) -> Trust:
        owners, problem = [], None
        try:
            owners.append(address.load_or_create(store.user_dir())["address"])
        except UserError as error:
            problem = f"your own identity is not an owner of this host: {error}"
        trust = Trust(
            project,
            owners=owners,
            level=self.trust or settings.trust,
            whitelist=settings.whitelist if self.whitelist is None else self.whitelist,
            blacklist=settings.blacklist if self.blacklist is None else self.blacklist,
            payment=settings.payment,
            host_address=host_address,
            verifier=self.payment_verifier,
            recording=partial(changes.recording, project, by="onboarding"),
        )
        if problem:
            trust.warnings.append(problem)
        return trust

    def relay(self, settings: Settings, level: str) -> str | None:
        """An `open` host lets in whoever reaches it, so it uses no relay but one named for it. "" means none."""
        relay = settings.relay_url if self.relay_url is None else self.relay_url
        if relay is None and level != "open":
            relay = remotes.default_relay()
        if self.relay_only and not relay:
            raise UsageError("--relay-only needs a relay. Name one with: --relay ws://HOST:PORT")
        return str(Url.parse(relay)) if relay else None

    def interface(self, settings: Settings, level: str) -> str | None:
        """None means every one."""
        if self.relay_only:
            return "127.0.0.1"
        return self.bind or settings.bind or ("127.0.0.1" if level == "open" else None)


def project_for(co_dir: store.StrPath | None) -> str:
    if co_dir is None:
        return store.find_project() or os.getcwd()
    folder, name = os.path.split(os.path.abspath(co_dir))
    if name != ".co":
        raise UsageError(f"co_dir must be a folder named .co, not {os.fspath(co_dir)!r}: only those are kept secret")
    return os.path.realpath(folder)
