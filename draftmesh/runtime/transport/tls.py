"""Reads certificates and keys. gRPC would only say that it cannot listen, or never connect."""

import ssl
from pathlib import Path

from draftmesh.errors import DraftmeshError


def _reason(error: OSError) -> object:
    return (error.reason or "not PEM") if isinstance(error, ssl.SSLError) else error.strerror


def read_identity(certificate: str | Path, key: str | Path) -> tuple[bytes, bytes]:
    """The key and the chain, in the order in which gRPC takes them."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return Path(key).read_bytes(), Path(certificate).read_bytes()
    except OSError as error:
        raise DraftmeshError(
            f"cannot use the certificate {certificate} with the key {key} ({_reason(error)}); "
            "give a PEM certificate and its key, without a password"
        ) from None


def front_identity(certificate: str | None, key: str | None) -> tuple[bytes, bytes] | None:
    if key and not certificate:
        raise DraftmeshError("--ssl-keyfile needs its certificate; give --ssl-certfile too")
    return read_identity(certificate, key or certificate) if certificate else None


def read_authority(certificates: str | Path) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificates)
        return Path(certificates).read_bytes()
    except OSError as error:
        raise DraftmeshError(
            f"cannot trust {certificates} ({_reason(error)}); give a PEM file of certificates"
        ) from None
