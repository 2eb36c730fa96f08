"""A private certificate authority, kept in a folder."""

import ipaddress
import os
import re
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from meshmq.errors import MeshMQError, Problem, invalid, quoted

AUTHORITY_DAYS = 3650
_CLOCK_SKEW = timedelta(days=1)
_NAME_BYTES_MAX = 64  # RFC 5280's limit on a common name.


class Issued(NamedTuple):
    certificate: Path
    key: Path
    expires: datetime


class Authority:
    """Methods raise MeshMQError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path, key_path = _paths(folder, "ca")
        remedy = "Use the folder in which `meshmq certs` made the authority, or a new one."
        try:
            self._certificate = x509.load_pem_x509_certificate(self.path.read_bytes())
            key = serialization.load_pem_private_key(key_path.read_bytes(), None)
        except OSError as error:
            message = f"{error.filename} cannot be read: {error.strerror}."
            raise invalid("certificate", message, remedy) from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey) or (
            key.public_key() != self._certificate.public_key()
        ):
            message = f"{self.path} and {key_path} are not an authority and its key."
            raise invalid("certificate", message, remedy)
        self._key = key
        self.files = Issued(self.path, key_path, self._certificate.not_valid_after_utc)

    @staticmethod
    def is_in(folder: Path) -> bool:
        return any(map(os.path.lexists, _paths(folder, "ca")))

    @classmethod
    def create(cls, folder: Path, days: int = AUTHORITY_DAYS) -> Self:
        if cls.is_in(folder):
            message = f"{folder} has an authority already. Nothing was changed."
            raise MeshMQError(Problem("file-exists", message, "For a new one, use another folder."))
        key = ec.generate_private_key(ec.SECP256R1())
        name = _named(f"MeshMQ authority {os.urandom(4).hex()}")  # A node may trust several.
        certificate = (
            _builder(name, key, datetime.now(UTC) + timedelta(days), is_authority=True)
            .issuer_name(name)
            .sign(key, hashes.SHA256())
        )
        _save(folder, "ca", certificate, key)
        return cls(folder)

    def hosts_of(self, name: str) -> list[str]:
        """Return the hosts in the folder's certificate for this name, if it has a readable one."""
        try:
            text = _paths(self.folder, file_stem(name))[0].read_bytes()
            extensions = x509.load_pem_x509_certificate(text).extensions
            names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except (OSError, ValueError, x509.ExtensionNotFound):
            return []
        return [str(each.value) for each in names if type(each) in (x509.DNSName, x509.IPAddress)]

    def issue(
        self, name: str, hosts: Sequence[str] = (), *, days: int = 365, replace: bool = False
    ) -> Issued:
        """Issue a certificate: with hosts a node's, for both ends of TLS, or else a client's."""
        stem = file_stem(name)
        if not replace and any(map(os.path.lexists, _paths(self.folder, stem))):
            message = f"{self.folder} has files for {quoted(name)} already. Nothing was changed."
            raise MeshMQError(Problem("file-exists", message, "To renew them, add --replace."))
        if self.files.expires < datetime.now(UTC):
            message = f"The authority in {self.folder} has expired."
            raise invalid("certificate", message, "Make a new one, in another folder.")
        key = ec.generate_private_key(ec.SECP256R1())
        expires = min(datetime.now(UTC) + timedelta(days), self.files.expires)
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = _builder(_named(name), key, expires, is_authority=False)
        builder = builder.issuer_name(self._certificate.subject).add_extension(
            issuer, critical=False
        )
        if hosts:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
            names = x509.SubjectAlternativeName(map(_host_name, dict.fromkeys(hosts)))
            builder = builder.add_extension(names, critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        _save(self.folder, stem, builder.sign(self._key, hashes.SHA256()), key)
        return Issued(*_paths(self.folder, stem), expires)


def file_stem(name: str) -> str:
    """Raises InvalidInput, if no certificate can have that name."""
    if not name.isprintable() or not 0 < len(name.encode()) <= _NAME_BYTES_MAX:
        message = f"{quoted(name)} cannot be the name of a certificate."
        raise invalid("name", message, f"Use 1 to {_NAME_BYTES_MAX} bytes of printable text.")
    if name.lower() == "ca":
        raise invalid("name", "The files named 'ca' are the authority's.", "Use another name.")
    return re.sub(r"^[.-]|[^\w.@-]", "_", name)


def _paths(folder: Path, stem: str) -> tuple[Path, Path]:
    return folder / f"{stem}.crt", folder / f"{stem}.key"


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.rstrip("."))


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, expires: datetime, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(min(datetime.now(UTC), expires) - _CLOCK_SKEW)
        .not_valid_after(expires)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _save(
    folder: Path, stem: str, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey
) -> None:
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    certificate_path, key_path = _paths(folder, stem)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _write(key_path, key.private_bytes(pem, pkcs8, serialization.NoEncryption()), 0o600)
        _write(certificate_path, certificate.public_bytes(pem), 0o644)
    except OSError as error:
        message = f"{folder} cannot be written to: {error.strerror}."
        raise MeshMQError(Problem("output-failed", message, "Choose another --folder.")) from None


def _write(path: Path, content: bytes, mode: int) -> None:
    """Replace a file atomically, since a running node may be watching it."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
