"""`input()` lets a stranger in, on a host with no model."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.scripts import on_a_terminal
from connectonion import address
from connectonion.protocol import invitation
from support.stripe_standin import StripeStandIn

PAID = "onboard:\n  payment: {amount: 5, link: 'https://pay.example/abc'}\n"


def invite(host):
    return host.co("trust", "invite").out.strip()


def with_code(code):
    return lambda methods, amount: {"invite_code": code}


def typing(host, home, typed):
    script = f"import connectonion as c; print(c.connect({host.address!r}, url={host.url!r}).input('hi').text)"
    return on_a_terminal([sys.executable, "-c", script], typed, home=home)


def test_an_invite_onboards_for_good(start_host):
    host = start_host()
    token, remote = invite(host), host.connect(keys=address.generate())
    assert "run input() once to onboard" in remote.call("bash", command="pwd").error
    with pytest.raises(ConnectionError, match="on_onboard="):
        remote.input("hi")
    with pytest.raises(ConnectionError, match="Auth error: Invalid invite code"):
        remote.input("hi", on_onboard=with_code("wrong"))
    elsewhere = invitation.decode(token)._replace(address=address.generate()["address"]).encode()
    with pytest.raises(ConnectionError, match="for another host"):
        remote.input("hi", on_onboard=with_code(elsewhere))

    response = remote.input("hi", on_onboard=with_code(token))
    assert response.done and "no model" in response.text and "`model:`" in response.text
    assert remote.call("bash", command="echo in").text == "in\n"
    host.stop()
    host.start()
    assert remote.call("bash", command="echo still").text == "still\n"


def test_one_of_two_racing_callers_gets_the_invite(start_host):
    host = start_host()
    code, together = invitation.decode(invite(host)).code, threading.Barrier(2)

    def on_onboard(methods, amount):
        together.wait(30)
        return {"invite_code": code}

    def enter(remote):
        try:
            return remote.input("hi", on_onboard=on_onboard).done
        except ConnectionError:
            return False

    remotes = [host.connect(keys=address.generate()) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        entered = list(pool.map(enter, remotes))
    assert sorted(entered) == [False, True]
    assert [remote.call("bash", command="pwd").ok for remote in remotes] == entered


def test_a_payment_onboards_once_it_was_made(start_host, tmp_path):
    with StripeStandIn() as stripe:
        host, keys, offers = start_host(yaml=PAID, env=stripe.environment), address.generate(), []
        remote = host.connect(keys=keys)

        def pay(methods, amount):
            offers.append((methods, amount))
            return {"payment": amount}

        with pytest.raises(ConnectionError, match="No unused payment of 5"):
            remote.input("hi", on_onboard=pay)
        stripe.pay(keys["address"], 500)
        assert "no model" in remote.input("hi", on_onboard=pay).text
        assert offers == [(["payment"], 5)] * 2
        assert remote.call("bash", command="co status").ok
        assert remote.call("bash", command="ls").error_kind == "blocked"

        payer = address.load_or_create(tmp_path / ".co")["address"]
        stripe.pay(payer, 500)
        done = typing(host, tmp_path, "\n")
        assert f"https://pay.example/abc?client_reference_id={payer}" in done.stderr
        assert "no model" in done.stdout


def test_a_terminal_prompts_for_the_token(start_host, tmp_path):
    host = start_host()
    done = typing(host, tmp_path, invite(host) + "\n")
    assert "invite code or token" in done.stderr
    assert "no model" in done.stdout
