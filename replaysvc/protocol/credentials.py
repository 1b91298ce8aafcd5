"""TLS settings, and the tokens that both ends check."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from replaysvc.core.errors import SettingsError
from replaysvc.core.paths import FilePath


@dataclass(frozen=True)
class TLS:
    """How a client secures its connection. Pass it to `connect` as `tls`.

    Args:
        ca: The PEM file of the CA that signed the server's certificate. None is the system's roots.
        cert: For mutual TLS, the PEM file of this client's certificate.
        key: The PEM file of that certificate's key.
        server_name: The name in the server's certificate, if it is not the address's host.
    """

    ca: FilePath | None = None
    cert: FilePath | None = None
    key: FilePath | None = None
    server_name: str | None = None


def read_pems(tls: TLS) -> tuple[bytes | None, bytes | None, bytes | None]:
    """The contents of `ca`, `cert` and `key`, checked here since gRPC would only fail to connect."""
    if (tls.cert is None) != (tls.key is None):
        raise SettingsError("A TLS certificate and its key must be given together.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    files = [tls.ca]
    try:
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
        if tls.cert is not None:
            files = [tls.cert, tls.key]
            context.load_cert_chain(tls.cert, tls.key, password="")
        ca, cert, key = (Path(path).read_bytes() if path else None for path in (tls.ca, tls.cert, tls.key))
    except OSError as error:
        names = " and ".join(map(str, files))
        raise SettingsError(f"Cannot use {names} for TLS: {error.strerror or error}.") from None
    return ca, cert, key


def check_token(token: str) -> str:
    """Strip the line end that a file leaves. The token itself is never put in a message."""
    token = token.lstrip("\ufeff").strip() if isinstance(token, str) else ""
    if not (0 < len(token) <= 4096 and token.isascii() and token.isprintable()):
        raise SettingsError("A token must be one line of 1 to 4096 printable ASCII characters.")
    return token
