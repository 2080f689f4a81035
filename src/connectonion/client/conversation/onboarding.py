"""What a stranger offers a host that asks for an invite or a payment."""

import re
import sys
from collections.abc import Callable, Mapping

from connectonion.core.errors import UsageError
from connectonion.core.text import printable
from connectonion.protocol import invitation
from connectonion.protocol.frames import Frame

OnOnboard = Callable[[list[str], float | None], object]


def credentials_for(offer: Frame, host: str, on_onboard: OnOnboard | None) -> Frame:
    if on_onboard:
        given = on_onboard(_methods(offer), offer.get("payment_amount"))
    else:
        given = _prompt(offer) if sys.stdin and sys.stdin.isatty() else None
    if not given:
        raise ConnectionError(
            f"Auth error: this host lets a stranger in {_terms(offer)}. Run this on a terminal, use `co join TOKEN`, "
            'or pass on_onboard=lambda methods, amount: {"invite_code": CODE} (or {"payment": amount}) to input().'
        )
    if isinstance(given, Mapping) and given.get("invite_code"):
        return {"invite_code": _code_in(str(given["invite_code"]), host)}
    if isinstance(given, Mapping) and given.get("payment"):
        return {"payment": given["payment"] if isinstance(given["payment"], int | float) else str(given["payment"])}
    raise UsageError('on_onboard must return {"invite_code": CODE} or {"payment": AMOUNT}')


def _code_in(text: str, host: str) -> str:
    """A whole token is opened here, so that one host is never handed the invite of another."""
    if not re.match(r"\s*co\d+_", text):
        return text.strip()
    invite = invitation.decode(text)
    if invite.address != host:
        raise ConnectionError(f"Auth error: that invite is for another host, {invite.address}, so it was not sent")
    return invite.code


def _methods(offer: Frame) -> list[str]:
    methods = offer.get("methods")
    return [str(method) for method in methods] if isinstance(methods, list) else []


def _terms(offer: Frame) -> str:
    link = f" at {offer['payment_link']}" if offer.get("payment_link") else ""
    ways = {"invite_code": "with an invite", "payment": f"for a payment of {offer.get('payment_amount')}{link}"}
    return printable(", or ".join(ways.get(method, f"by {method}") for method in _methods(offer)))


def _prompt(offer: Frame) -> Frame | None:
    methods = _methods(offer)
    wanted = {"invite_code": "paste an invite code or token", "payment": "press Enter once you have paid"}
    print(f"This host lets a stranger in {_terms(offer)}", file=sys.stderr)
    print(", or ".join(wanted[m] for m in methods if m in wanted).capitalize(), end=": ", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    typed = line.strip()
    if typed and "invite_code" in methods:
        return {"invite_code": typed}
    return {"payment": typed or offer.get("payment_amount")} if line and "payment" in methods else None
