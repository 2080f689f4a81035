"""One sandbox's certificate authority, with which the proxy ends TLS for the hosts that have a credential.

Only that sandbox trusts it, and its key is never on a disk.
"""

import ipaddress
import os
import ssl
import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID

from connectonion.access.credentials import JAVA_STORE_PASSWORD
from connectonion.access.network import is_address

_PEM = serialization.Encoding.PEM
_USES = (
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "encipher_only",
    "decipher_only",
)


class Authority:
    """`saved` is the `pem` of the one that an earlier process made for this sandbox, or empty."""

    def __init__(self, saved: str) -> None:
        if saved:
            key = serialization.load_pem_private_key(saved.encode(), None)
            assert isinstance(key, ec.EllipticCurvePrivateKey)
            self._key, self._certificate = key, x509.load_pem_x509_certificate(saved.encode())
        else:
            self._key = ec.generate_private_key(ec.SECP256R1())
            name = _named("connectonion-exec sandbox proxy")
            self._certificate = self._sign(_builder(name, name, self._key, 3650, is_authority=True))
        self.pem = _pem(self._key, self._certificate).decode()
        self._context_on = lru_cache(256)(self._new_context)

    def context_for(self, host: str) -> ssl.SSLContext:
        """What the proxy answers with as this host."""
        return self._context_on(host, date.today())

    def trust_stores(self, trusted: ssl.SSLContext) -> tuple[bytes, bytes]:
        """This authority with those that the host trusts: as PEM, and in Java's format."""
        with warnings.catch_warnings(action="ignore"):  # some old authorities have serial numbers that are deprecated
            everyone = [self._certificate, *dict.fromkeys(_certificates_of(trusted))]
        named = [pkcs12.PKCS12Certificate(each, str(number).encode()) for number, each in enumerate(everyone)]
        store = pkcs12.serialize_java_truststore(
            named, serialization.BestAvailableEncryption(JAVA_STORE_PASSWORD.encode())
        )
        return b"".join(each.public_bytes(_PEM) for each in everyone), store

    def _new_context(self, host: str, _day: date) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.IPAddress(ipaddress.ip_address(host)) if is_address(host) else x509.DNSName(host)
        builder = _builder(_named(host[-64:]), self._certificate.subject, key, 30, is_authority=False)
        builder = builder.add_extension(x509.SubjectAlternativeName([name]), False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:  # `ssl` loads a key only from a file
            file.write(_pem(key, self._sign(builder)))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _sign(self, builder: x509.CertificateBuilder) -> x509.Certificate:
        identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return builder.add_extension(identifier, False).sign(self._key, hashes.SHA256())


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int, *, is_authority: bool
) -> x509.CertificateBuilder:
    """With the key identifiers and uses that a strict client, such as Python 3.13, wants on both certificates."""
    now, public = datetime.now(UTC), key.public_key()
    uses = {"digital_signature": True, "key_cert_sign": is_authority, "crl_sign": is_authority}
    return (
        x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(x509.KeyUsage(**uses, **dict.fromkeys(_USES, False)), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
    )


def _certificates_of(trusted: ssl.SSLContext) -> Iterator[x509.Certificate]:
    """Those of the host's bundle, and of its folder of certificates, which OpenSSL reads only on demand."""
    loader, folder = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.get_default_verify_paths().capath
    for name in os.listdir(folder) if folder else ():
        with suppress(OSError):
            if name.rpartition(".")[2].isdigit():
                loader.load_verify_locations(f"{folder}/{name}")
    for der in (*trusted.get_ca_certs(True), *loader.get_ca_certs(True)):
        with suppress(ValueError):
            yield x509.load_der_x509_certificate(der)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(_PEM)
