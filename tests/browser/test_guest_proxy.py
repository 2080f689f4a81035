"""What a guest may reach. Addresses here are only given to the rules, as text, but for the tests' own servers."""

import asyncio
from urllib.parse import urlsplit

import pytest

from connectonion.browser import guest_proxy, resolver
from connectonion.browser.guest_proxy import GuestProxy
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.config.parse import parse_settings
from connectonion.core.errors import UserError

GUEST = UrlPolicy(public_only=True)


@pytest.mark.parametrize(
    "host",
    [
        *(
            "127.1",
            "2130706433",
            "0177.0.0.1",
            "0",
            "LOCALHOST.",
            "app.localhost",
            "ｌocalhost",
            "10.1.2.3",
            "172.31.0.1",
        ),
        *("192.168.0.1:8080", "100.64.0.1", "224.0.0.1", "255.255.255.255", "[::]", "[::1]", "[fd12::1]", "[fec0::1]"),
        *("[::ffff:10.0.0.1]", "[64:ff9b::7f00:1]", "[2002:c0a8:1::]", "a.example@10.0.0.1"),
    ],
)
def test_private_addresses_are_known_in_every_spelling(host):
    assert "loopback or private" in GUEST.objection(f"http://{host}/")
    assert UrlPolicy().objection(f"http://{host}/") is None


def test_local_opens_what_it_names_and_shuts_out_nothing():
    policy = GUEST._replace(local=("localhost:3000", "10.0.0.5", "*.corp.example", "169.254.1.2"))
    for url in (
        "http://localhost:3000",
        "https://10.0.0.5",
        "http://172.32.0.1",
        "http://[2600::1]",
        "http://a.example",
    ):
        assert policy.objection(url) is None
    assert all(map(policy.objection, ("http://localhost:3001", "http://10.0.0.6", "http://169.254.1.2")))
    assert policy.objection("http://wiki.corp.example", ["10.9.9.9"]) is None
    assert policy.objection("http://wiki.example", ["10.0.0.5"]) is None
    assert policy.objection("http://wiki.example", ["10.9.9.9"])


@pytest.mark.parametrize("text", ["local: [3000]", "local: 10.0.0.0/8", "local: a, b", "shared: true", "shared: a, b"])
def test_a_mistyped_setting_is_an_error(text):
    with pytest.raises(UserError, match="such as"):
        parse_settings(f"browser:\n  {text}\n".encode(), "host.yaml")


async def _serve(on_client):
    async def serve(reader, writer):
        await on_client(reader, writer)
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    return server, server.sockets[0].getsockname()[1]


async def _fetch(proxy, host, port):
    """What the server says, or the proxy's reason for not connecting."""
    url = urlsplit(await proxy.start())
    try:
        reader, writer = await guest_proxy._tunnel(url, host, port)
        said = await reader.read()
        writer.close()
        return said.decode()
    except OSError:
        return str(proxy.failures[host])
    finally:
        proxy.close()


def test_a_name_is_judged_by_the_address_that_is_dialled(monkeypatch):
    monkeypatch.setattr(resolver, "_look_up", lambda _: ["127.0.0.1"])

    async def greet(_, writer):
        writer.write(b"hello")

    async def check():
        server, port = await _serve(greet)
        async with server:
            assert "loopback or private" in await _fetch(GuestProxy(GUEST, None), "app.test", port)
            listed = GUEST._replace(local=("app.test",))
            assert await _fetch(GuestProxy(listed, None), "app.test", port) == "hello"
        assert "cannot connect to app.test" in await _fetch(GuestProxy(listed, None), "app.test", port)

    asyncio.run(check())


def test_the_owners_proxy_gets_only_checked_addresses_and_listed_names(monkeypatch):
    known = {"app.test": ["127.0.0.2", "127.0.0.3"]}
    monkeypatch.setattr(resolver, "_look_up", lambda host: known.get(host, []))
    policy = GUEST._replace(local=("127.0.0.3", "listed.test"))

    async def echo_request(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + await reader.readuntil(b"\r\n\r\n"))

    async def check():
        server, port = await _serve(echo_request)
        onward = urlsplit(f"http://ada:p%40ss@127.0.0.1:{port}")
        async with server:
            return [await _fetch(GuestProxy(policy, onward), host, 443) for host in (*known, "listed.test", "x.test")]

    by_address, by_name, unknown = asyncio.run(check())
    assert by_address.startswith("CONNECT 127.0.0.3:443 ") and "Basic YWRhOnBAc3M=" in by_address
    assert by_name.startswith("CONNECT listed.test:443 ") and "no address" in unknown
