"""Throwaway certificates for TLS on loopback."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

import pytest


class Certificates(NamedTuple):
    ca: Path
    cert: Path  # for 127.0.0.1 and replay.test, good for a server or a client
    key: Path


def make_certificates(folder):
    """A new CA, and one certificate that it signed."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day, pem = (
        datetime.datetime.now(datetime.timezone.utc),
        datetime.timedelta(1),
        serialization.Encoding.PEM,
    )

    def sign(name, subject_key, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={common}") for common in ("CA", name))
        draft = x509.CertificateBuilder(
            issuer, subject, subject_key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return draft.add_extension(extension, critical=True).sign(ca_key, hashes.SHA256()).public_bytes(pem)

    folder.mkdir(parents=True, exist_ok=True)
    files = Certificates(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
    names = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("replay.test")]
    files.ca.write_bytes(sign("CA", ca_key, x509.BasicConstraints(ca=True, path_length=None)))
    files.cert.write_bytes(sign("leaf", key, x509.SubjectAlternativeName(names)))
    files.key.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return files
