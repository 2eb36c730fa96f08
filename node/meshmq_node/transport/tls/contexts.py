"""Builds a node's `ssl.SSLContext` objects from its settings."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from meshmq import tls
from meshmq_mesh.tls_state import TlsState
from meshmq_node.base.settings import Settings


@dataclass(frozen=True, slots=True)
class Contexts:
    """A node's TLS contexts. Each is None if that kind of connection has no TLS."""

    clients: ssl.SSLContext | None
    listening: ssl.SSLContext | None  # This and `dialling` are for connections between nodes.
    dialling: ssl.SSLContext | None


def files_of(settings: Settings) -> list[Path]:
    own = settings.tls_cert, settings.tls_key, settings.tls_peer_cert, settings.tls_peer_key
    return [path for path in (*own, settings.tls_ca, settings.tls_client_ca) if path]


def load(settings: Settings) -> Contexts:
    """Raises InvalidInput."""
    clients = listening = dialling = None
    certificate, key, password = settings.tls_cert, settings.tls_key, settings.tls_key_password
    if certificate:
        clients = _context(ssl.PROTOCOL_TLS_SERVER, certificate, key, password)
        if settings.tls_client_ca:
            clients.verify_mode = ssl.CERT_OPTIONAL
            _trust(clients, settings.tls_client_ca)
    if settings.tls_peer_cert:
        certificate, key = settings.tls_peer_cert, settings.tls_peer_key
    if certificate and settings.tls_ca:
        listening = _context(ssl.PROTOCOL_TLS_SERVER, certificate, key, password)
        dialling = _context(ssl.PROTOCOL_TLS_CLIENT, certificate, key, password)
        for context in (listening, dialling):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            _trust(context, settings.tls_ca)
    return Contexts(clients, listening, dialling)


def _trust(context: ssl.SSLContext, authorities: Path) -> None:
    """Trust the authorities in a file. Listing an intermediate one does not trust its root."""
    tls.load_authorities(context, str(authorities))
    counts = context.cert_store_stats()
    # Set the flag only if the file holds nothing but authorities. Otherwise it would also let in
    # any node or client whose own certificate was put in the file by mistake.
    if counts["x509"] == counts["x509_ca"]:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN


def _context(
    side: "ssl._SSLMethod", certificate: Path, key: Path | None, password: str
) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # Renegotiating would be a handshake on the event loop, and resuming would skip the checks.
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    if side == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    tls.load_identity(context, str(certificate), str(key or certificate), password)
    return context


def self_check(contexts: Contexts, host: str) -> str | None:
    """Return why a peer with the same settings would refuse this node, by a handshake in memory."""
    if contexts.dialling is None or contexts.listening is None:
        return None
    sender, receiver = (
        TlsState(contexts.dialling, host.rstrip(".")),
        TlsState(contexts.listening, None),
    )
    for _ in range(4):
        if isinstance(outcome := sender.advance_handshake(), ssl.SSLError):
            return tls.explain(outcome)
        receiver.incoming.write(sender.outgoing.read())
        sender, receiver = receiver, sender
    return None
