"""TLS certificates for the server's side, and a node's two keys."""

import datetime
import hashlib
import ipaddress
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    load_pem_public_key,
    load_ssh_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedpriv.deploy.layout import AUTHORITY_FILE, NodeFolder
from fedpriv.errors import InputError
from fedpriv.files import read_bytes, write_atomically

K = TypeVar("K")

_LIFETIME = datetime.timedelta(days=3650)
_AUTHORITY_NAME = "fedpriv deployment authority"


@dataclass(frozen=True)
class Authority:
    """Signs one deployment's certificates. Its key is never stored, so it signs no others."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    earlier: tuple[x509.Certificate, ...] = ()  # still trusted while owners install the new one

    @classmethod
    def create(cls, earlier: Iterable[x509.Certificate] = ()) -> "Authority":
        key = _new_key()
        signs_certificates = x509.KeyUsage(
            key_cert_sign=True,
            crl_sign=True,
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        draft = (
            _draft(_AUTHORITY_NAME, key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_certificates, critical=True)
        )
        return cls(key, draft.sign(key, hashes.SHA256()), tuple(earlier))

    def write_certificate(self, folder: Path) -> None:
        trusted = (one.public_bytes(Encoding.PEM) for one in (self.certificate, *self.earlier))
        write_atomically(folder / AUTHORITY_FILE, b"".join(trusted))

    def issue(self, folder: Path, hosts: Iterable[str]) -> None:
        """Write tls.key, tls.crt for `hosts`, and the authority's own certificate."""
        key = _new_key()
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        extensions = (
            x509.SubjectAlternativeName([_host(host) for host in dict.fromkeys(hosts)]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.BasicConstraints(ca=False, path_length=None),
            signer,
        )
        draft = _draft("fedpriv server", key)
        for extension in extensions:
            draft = draft.add_extension(extension, critical=False)
        certificate = draft.sign(self.key, hashes.SHA256())
        secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        write_atomically(folder / "tls.key", secret, secret=True)
        write_atomically(folder / "tls.crt", certificate.public_bytes(Encoding.PEM))
        self.write_certificate(folder)


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(read_bytes(path))
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{path} holds no certificate. Ask the operator for ca.crt") from None


def fingerprint(content: bytes) -> str:
    """128 bits of a hash, in groups that two people can read to each other."""
    return hashlib.sha256(content).digest()[:16].hex(" ", 2)


def write_node_key(node: NodeFolder) -> None:
    """The key with which a node signs in, in the format of Flower's SuperNode."""
    secret = _new_key().private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    write_atomically(node.key, secret, secret=True)


def read_node_key(node: NodeFolder) -> ec.EllipticCurvePrivateKey:
    return _read_key(node.key, load_ssh_private_key, ec.EllipticCurvePrivateKey)  # type: ignore[type-abstract]


def public_text(node: NodeFolder) -> str:
    return _pem(read_node_key(node).public_key())


def checked_public_text(text: str, source: Path) -> str:
    """The key in the one spelling that the SuperLink knows it by."""
    try:
        key = load_pem_public_key(text.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise InputError(f"{source} holds no node's public key. Ask its owner to send it again")
    return _pem(key)


def exchange_public(node: NodeFolder) -> str:
    """The node's public X25519 key, for a secure sum, in hex. The pair is made if there is none."""
    if not node.exchange_key.exists():
        key = x25519.X25519PrivateKey.generate()
        secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        write_atomically(node.exchange_key, secret, secret=True)
    return read_exchange_key(node).public_key().public_bytes_raw().hex()


def read_exchange_key(node: NodeFolder) -> x25519.X25519PrivateKey:
    return _read_key(node.exchange_key, load_pem_private_key, x25519.X25519PrivateKey)  # type: ignore[type-abstract]


def _read_key(path: Path, load: Callable[[bytes, None], object], kind: type[K]) -> K:
    content = read_bytes(path)
    try:
        key = load(content, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, kind):
        raise InputError(f"{path} is damaged. Restore it, or join anew with --ledger")
    return key


def _pem(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    # Valid since yesterday, for hosts whose clocks run behind.
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    return x509.CertificateBuilder(
        issuer_name=_name(_AUTHORITY_NAME),
        subject_name=_name(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=start,
        not_valid_after=start + _LIFETIME,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
