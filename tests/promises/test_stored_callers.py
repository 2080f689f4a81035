"""Roles, expiry and a remote's own key open as they were stored."""

import shutil
from pathlib import Path

import pytest

from connectonion import address
from connectonion.state import remotes
from connectonion.trust.admission import Trust

SAMPLES = Path(__file__).with_name("stored") / "0.2"
ALICE, BOB, EVE, CAROL = (address.from_seed(bytes([n]) * 32)["address"] for n in (1, 2, 3, 5))
CODE = "33cb84a0ba75d9657bd63f0f4982e2b5"


def test_roles_and_expiry(tmp_path):
    (tmp_path / ".co").mkdir()
    shutil.copy(SAMPLES / "project/trust.json", tmp_path / ".co")
    trust = Trust(str(tmp_path), owners=[], level="careful", host_address="0x" + "1" * 64)
    assert trust.admit(ALICE).role == "admin"
    assert (trust.admit(BOB).role, trust.admit(BOB).expires) == ("reader", pytest.approx(4951814005, abs=1))
    assert trust.admit(EVE) is None
    assert trust.onboard(CAROL, {"invite_code": CODE}, "ip").role == "operator"


def test_a_remotes_own_key(private_home):
    shutil.copytree(SAMPLES / "user", private_home / ".co")
    assert remotes.keys_for(remotes.find("box"))["address"] == BOB
