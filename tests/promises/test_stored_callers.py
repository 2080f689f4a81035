"""Roles, expiry and a remote's own key open today, and the release refuses them: it would widen those callers."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from connectonion import address
from connectonion.state import remotes
from connectonion.trust import Trust
from support.hosts import co

SAMPLES = Path(__file__).with_name("stored") / "0.2"
RELEASED_CO = Path(__file__).parents[2] / ".peers/release-f3925cd/bin/co"
ALICE, BOB, EVE, CAROL = (address.from_seed(bytes([n]) * 32)["address"] for n in (1, 2, 3, 5))
CODE = "33cb84a0ba75d9657bd63f0f4982e2b5"


def released(*words, cwd):
    return subprocess.run([RELEASED_CO, *words], cwd=cwd, capture_output=True, text=True, timeout=60)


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
    assert "from a newer release" in released("remote", "list", cwd=private_home).stderr


@pytest.mark.parametrize(
    "words", [f"add {BOB} --role reader", f"add {BOB} --expires 1d", "invite --role coder", "invite --expires 1d"]
)
def test_the_release_does_not_serve_a_project_that_limits_a_caller(tmp_path, words):
    co("init", cwd=tmp_path)
    assert co("trust", *words.split(), "--name", "bob", cwd=tmp_path).returncode == 0
    refused = released("host", "--port", "0", "--bind", "127.0.0.1", cwd=tmp_path)
    assert refused.returncode == 1
    assert "trust.json has format 2, from a newer release" in refused.stderr
    co("trust", "remove", "bob", cwd=tmp_path)
    assert json.loads(released("trust", "list", "--json", cwd=tmp_path).stdout) == []
