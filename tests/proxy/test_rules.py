"""What the proxy makes of a request, a list, a credential and host.yaml. Nothing here opens a connection."""

import json

import h11
import pytest

from connectonion.access.credentials import gives_all_of, why_not_for
from connectonion.access.network import is_listed, is_local, lists_all_of
from connectonion.config.parse import parse_settings
from connectonion.config.settings import Credential
from connectonion.core.errors import UserError
from connectonion.proxy.wire import read_target

LISTED = ("mirror.example.com", "*.example.org:443", "192.0.2.7:8080", "[2001:db8::1]:80", "*.7")


@pytest.mark.parametrize(
    ("target", "listed"),
    [
        ("CONNECT mirror.example.com:8443", True),
        ("GET http://MIRROR.example.com./a", True),
        ("CONNECT a.b.example.org:443", True),
        ("GET http://192.0.2.7:8080", True),
        ("GET http://[2001:db8::1]/", True),
        ("CONNECT example.org:443", False),
        ("CONNECT badexample.org:443", False),
        ("GET http://a.example.org/", False),
        ("GET http://192.0.2.7/", False),
        ("GET http://mirror.example.com@other.test/", False),
        ("GET http://mirror.example.com.other.test/", False),
        ("GET http://other.test#@mirror.example.com/", False),
    ],
)
def test_the_list(target, listed):
    assert is_listed(*target_of(target), LISTED) == listed


def target_of(line):
    method, target = line.split()
    return read_target(h11.Request(method=method, target=target, headers=[("Host", "mirror.example.com")]))[0]


@pytest.mark.parametrize(
    "line", ["GET /", "GET ftp://a/", "CONNECT a:x", "CONNECT a:0", "CONNECT a/b", "CONNECT *.a:1"]
)
def test_anything_else_is_an_error(line):
    with pytest.raises(ValueError):
        target_of(line)


def test_local_addresses():
    assert all(map(is_local, ["127.0.0.2", "::1", "0.0.0.0", "::", "169.254.0.9", "fe80::1%lo", "::ffff:127.0.0.1"]))
    assert not any(map(is_local, ["192.0.2.7", "10.0.0.5", "2001:db8::1"]))


def test_one_list_against_another():
    assert lists_all_of(LISTED, ["mirror.example.com:1", "*.a.example.org:443", "[2001:db8:0::1]:80"])
    assert not any(lists_all_of(LISTED, [each]) for each in ("*.example.com", "a.example.org", "192.0.2.7"))


NARROW = Credential("T", ("a.test",), "T", methods=("GET",), paths=("/v1/", "/repos/*/app", "/@me%2fpkg"))


@pytest.mark.parametrize("path", ["/v1", "/v1/a/b.c?next=../..", "/repos/me/app/issues", "/v1/a%20b", "/@me%2Fpkg"])
def test_a_path_at_or_below_a_listed_one(path):
    assert why_not_for(NARROW, "GET", path) is None
    assert "methods GET" in why_not_for(NARROW, "POST", path)


@pytest.mark.parametrize(
    "path",
    [
        *("/", "/v10", "/V1", "//v1", "/x?/v1", "/repos/a/b/app", "/repos/me/app2", "/repos/a%2fb/app", "/v1%2fa"),
        *("/v1/..", "/v1/../x", "/v1/%2e%2E/x", "/v1/..%2fx", "/v1/%252e%252e/x", "/v1/..;/x", "/v1/..\\x"),
        *("/v1/%c0%ae%c0%ae/x", "/repos/me#/app", "/repos//app", "/repos/me%00/app"),
    ],
)
def test_a_path_that_some_server_would_read_as_another(path):
    assert "only for the paths" in why_not_for(NARROW, "GET", path)


def test_one_credential_against_another():
    whole, less = (
        Credential("T", ("a.test",), "T"),
        Credential("T", ("a.test",), "T", methods=("GET",), paths=("/v1/users",)),
    )
    assert gives_all_of(whole, NARROW) and gives_all_of(NARROW, NARROW) and gives_all_of(NARROW, less)
    assert not gives_all_of(NARROW, whole) and not gives_all_of(less, NARROW)
    assert not gives_all_of(Credential("T", ("a.test:443",), "T"), whole)


def credential(**keys):
    return {"credentials": {"T": {"hosts": ["a.test"], "from_env": "REAL", **keys}}}


@pytest.mark.parametrize(
    ("role", "problem"),
    [
        ({"env": ["A=b"]}, "`name: value` pairs"),
        ({"env": {"A=b": None}}, "cannot be a variable's name"),
        ({"env": {"A": ["b"]}}, "one piece of text"),
        ({"env": {"A": "b" * (128 << 10)}}, "less than 128 KiB"),
        ({"env": {"HOME": "/tmp"}}, "`HOME` of its own"),
        ({"pass_env": ["A=b"]}, "only the names"),
        ({"credentials": {"T": {"from_env": "REAL"}}}, "needs the hosts"),
        ({"credentials": {"T": {"hosts": "a.test"}}}, "needs one source"),
        ({"credentials": {"T": {"hosts": "a.test", "from_file": "keys/*"}}}, "one file"),
        (credential(hosts=True), "needs the hosts"),
        (credential(hosts=["https://a.test/"]), "is not a host"),
        (credential(from_file="token"), "needs one source"),
        (credential(from_env="$REAL"), "with no `$`"),
        (credential(header="Host"), "carries the token"),
        (credential(method=["GET"]), "Did you mean `methods`"),
        (credential(methods=[]), "[GET, HEAD]"),
        (credential(paths="/a, /b"), "a list of paths"),
        (credential(paths=["/v2", "v1"]), "cannot hold `v1`. Write a list of paths from `/`"),
        (credential(paths=[]), "`paths` is empty"),
        ({"forward": ["8080:80"]}, "names two ports"),
        ({"forward": [5432, "6379:6379"]}, "as in [6379]"),
    ],
)
def test_a_mistake_in_a_role_is_named(role, problem):
    with pytest.raises(UserError, match="line 1") as caught:
        parse_settings(json.dumps({"roles": {"coder": role}}).encode(), "host.yaml")
    assert problem in str(caught.value)


@pytest.mark.parametrize("line", ["draft: false", "env: {CI: true}", "credentials: {T: {hosts: [a.test]}}"])
def test_a_roles_key_at_the_top_of_the_file_is_pointed_to_its_place(line):
    [warning] = parse_settings(f"port: 1\n{line}\n".encode(), "host.yaml").warnings
    assert "line 2" in warning and "Move it under `roles:" in warning


@pytest.mark.parametrize("source", ["from_env: CANARY-0123", "from_env: REAL, header: 'Authorization: CANARY'"])
def test_a_token_that_was_pasted_in_is_not_repeated(source):
    """Callers are told why host.yaml is broken."""
    with pytest.raises(UserError) as caught:
        parse_settings(b"roles: {coder: {credentials: {T: {hosts: [a.test], %s}}}}" % source.encode(), "host.yaml")
    assert "CANARY" not in str(caught.value)
