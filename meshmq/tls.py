"""TLS helpers for both clients and nodes: reading certificate files, and explaining failures."""

import functools
import os
import re
import ssl
from os.path import expanduser
from typing import NamedTuple

from meshmq.errors import invalid

_FILE_BYTES_MAX = 4 * 2**20
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_UNKNOWN_AUTHORITY_CODES = 2, 18, 19, 20, 21  # OpenSSL's X509_V_ERR_ numbers.
_EXPLANATIONS = {
    "WRONG_VERSION_NUMBER": "the other end does not use TLS",
    "RECORD_LAYER_FAILURE": "the other end does not use TLS, or its bytes were changed on the way",
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "the other end showed no certificate",
    "TLSV1_ALERT_UNKNOWN_CA": "the other end does not trust our certificate's authority",
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": "the other end says that our certificate has expired",
    "SSLV3_ALERT_BAD_CERTIFICATE": "the other end refused our certificate",
    "SSLV3_ALERT_UNSUPPORTED_CERTIFICATE": "our certificate is not meant for this use",
    "TLSV13_ALERT_CERTIFICATE_REQUIRED": "the other end requires a certificate",
}


class Files(NamedTuple):
    """A client's TLS files. With no authority, it trusts those that the system does."""

    ca: str = ""
    cert: str = ""
    key: str = ""  # By default, the key is in the certificate's file.


def client_context(files: Files) -> ssl.SSLContext:
    """Return a cached context, reading again any file that has changed. Raises InvalidInput."""
    return _client_context(files, tuple(map(_stamp, files)))


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=16)
def _client_context(files: Files, stamps: object) -> ssl.SSLContext:
    context = _verifying_context()
    if files.ca:
        load_authorities(context, files.ca)
    else:
        context.load_default_certs()
    if files.cert:
        load_identity(context, files.cert, files.key or files.cert)
    return context


@functools.lru_cache(maxsize=64)
def trusting(ca_pem: str | None) -> ssl.SSLContext:
    """A client context that trusts only these authorities, or with None, the system's.

    The context is shared, so do not change it. Raises InvalidInput.
    """
    context = _verifying_context()
    if ca_pem is None:
        context.load_default_certs()
    else:
        _add_authorities(context, ca_pem.encode(errors="replace"), "The ca")
    return context


def _verifying_context() -> ssl.SSLContext:
    # ssl.create_default_context() is avoided because its flags differ between releases of Python:
    # 3.11 refuses an intermediate authority, and 3.13 refuses many private ones as not strict.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def load_authorities(context: ssl.SSLContext, path: str) -> None:
    """The file is PEM in any encoding, or DER. Raises InvalidInput."""
    _add_authorities(context, _read(path), path)


def _add_authorities(context: ssl.SSLContext, content: bytes, source: str) -> None:
    blocks = _CERTIFICATE.findall(content.replace(b"\0", b""))  # This undoes UTF-16.
    try:
        context.load_verify_locations(cadata=b"\n".join(blocks).decode() or content)
    except (ssl.SSLError, ValueError, TypeError):
        remedy = "Give the authority's certificate, such as the ca.crt of `meshmq certs`."
        raise invalid("certificate", f"{source} holds no valid certificate.", remedy) from None


def load_identity(context: ssl.SSLContext, certificate: str, key: str, password: str = "") -> None:
    """Raises InvalidInput."""
    remedy = "Give a PEM file, saved as ASCII or UTF-8."
    if not _CERTIFICATE.search(_read(certificate)):
        raise invalid("certificate", f"{certificate} holds no certificate.", remedy)
    if b"PRIVATE KEY-----" not in (key_content := _read(key)):
        raise invalid("certificate", f"{key} holds no private key.", remedy)
    try:
        # With no password at all, OpenSSL would ask for one on the terminal, and wait.
        context.load_cert_chain(expanduser(certificate), expanduser(key), lambda: password)
    except (OSError, ValueError) as error:
        reason = getattr(error, "reason", None) or "malformed"
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED", "KEY_TYPE_MISMATCH"):
            fault, remedy = "they do not belong together", "Give the certificate's own key."
        elif b"ENCRYPTED" in key_content:
            fault = "the key is encrypted, and its password is missing or wrong"
            remedy = "A node takes it from MESHMQ_TLS_KEY_PASSWORD; a client, from an ssl_context."
        else:
            fault = reason.lower().replace("_", " ")
        message = f"The certificate {certificate} and the key {key} cannot be used: {fault}."
        raise invalid("certificate", message, remedy) from None


def _read(path: str) -> bytes:
    try:
        with open(expanduser(path), "rb") as file:
            return file.read(_FILE_BYTES_MAX)
    except (OSError, ValueError) as error:
        message = f"{path} cannot be read: {getattr(error, 'strerror', error)}."
        raise invalid("certificate", message, "Correct the path, or its permissions.") from None


def explain(error: ssl.SSLError) -> str:
    """Why TLS failed, as a clause."""
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _UNKNOWN_AUTHORITY_CODES:
            return "its certificate is from an authority that is not trusted"
        return f"its certificate was refused: {error.verify_message.rstrip('.')}"
    reason = getattr(error, "reason", None) or "the connection broke"
    return _EXPLANATIONS.get(reason, reason.lower().replace("_", " "))
