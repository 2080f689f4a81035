"""The variables and files by which unchanged programs in a sandbox find its proxy, and trust its certificates."""

import os
from collections.abc import Mapping
from functools import lru_cache

from connectonion.access.credentials import JAVA_STORE_PASSWORD, placeholder
from connectonion.access.network import host_and_port, means_this_machine
from connectonion.access.scope import Scope

FOLDER = "/.sandbox/proxy"  # read-only, inside the sandbox
BUNDLE, JAVA_STORE, NODE_SCRIPT = "authorities.pem", "authorities.p12", "fetch.cjs"
WGET_SETTINGS = "wgetrc"

_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
    *("PIP_CERT", "npm_config_cafile", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT"),
)
_OWN_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
# Java reads no proxy variable. Maven 3.9 and 4 heed Java's settings only when they are told to.
_MAVEN = ("aether.connector.http.useSystemProperties=true", "aether.transport.apache.useSystemProperties=true")


def node_script() -> bytes:
    with open(os.path.join(os.path.dirname(__file__), NODE_SCRIPT), "rb") as file:
        return file.read()


def wget_settings() -> bytes:
    """wget is usually built on GnuTLS, which reads none of the variables that name a bundle."""
    return f"ca_certificate = {FOLDER}/{BUNDLE}\n".encode()


def variables(port: int, login: str, scope: Scope, own: Mapping[str, str]) -> dict[str, str]:
    """The variables for a sandbox with this scope. `own` are the command's own, whose options are kept."""
    url = f"http://{login}@127.0.0.1:{port}" if login else f"http://127.0.0.1:{port}"
    # Where the list names the host's loopback, the proxy decides which `localhost` is meant.
    names_loopback = _names_loopback(scope.hosts)
    found = {"http_proxy": url, "https_proxy": url, "no_proxy": "0.0.0.0" if names_loopback else ",".join(_OWN_MACHINE)}
    found |= {name.upper(): value for name, value in found.items()}
    if not (scope.network or scope.credentials):
        return found  # the rest makes Java and some versions of Node print a line each time they start
    java = [f"{scheme}.proxy{part}" for scheme in ("http", "https") for part in ("Host=127.0.0.1", f"Port={port}")]
    java += _MAVEN
    if login and names_loopback:  # on the host's network the proxy cannot listen on a listed port itself
        java.append("http.nonProxyHosts=")
    if scope.credentials:
        found |= {credential.name: placeholder(credential.name) for credential in scope.credentials}
        found |= dict.fromkeys(_BUNDLE_VARIABLES, f"{FOLDER}/{BUNDLE}")
        found["SYSTEM_WGETRC"] = f"{FOLDER}/{WGET_SETTINGS}"
        store = (f"={FOLDER}/{JAVA_STORE}", "Type=PKCS12", f"Password={JAVA_STORE_PASSWORD}")
        java += [f"javax.net.ssl.trustStore{setting}" for setting in store]
    options = {
        "JAVA_TOOL_OPTIONS": [f"-D{each}" for each in java],
        "NODE_OPTIONS": [f"--require={FOLDER}/{NODE_SCRIPT}"],
    }
    joined = {name: " ".join([*ours, own.get(name, "")]).strip() for name, ours in options.items() if ours}
    return {**found, **joined, "NODE_USE_ENV_PROXY": "1"}


@lru_cache(256)  # each command asks
def _names_loopback(hosts: tuple[str, ...]) -> bool:
    return any(means_this_machine(host_and_port(entry)[0]) for entry in hosts)
