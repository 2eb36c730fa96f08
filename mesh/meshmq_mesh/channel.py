"""One TCP connection between two nodes: its handshake, then its frames."""

import asyncio
import ssl
import struct
import time
import zlib
from collections import Counter
from typing import Final, Protocol, cast

from meshmq.addresses import is_loopback
from meshmq.errors import MeshMQError, Problem, invalid
from meshmq.framing import frame
from meshmq_mesh import tls_acceptor
from meshmq_mesh.handshake import DIGEST_BYTES, Handshake, Hello, new_reader, refusal_frame
from meshmq_mesh.keyring import Keyring
from meshmq_mesh.large_reads import LargeReads
from meshmq_mesh.network import Plane

FRAME_BYTES_MAX = 128 * 2**20
_WAITING_BYTES_MAX: Final = 256 * 2**20
_COMPRESSED: Final = 0x80  # Added to the plane.
_COMPRESSED_BYTES: Final = range(200, 2**20)  # Smaller gains nothing, and larger stalls the loop.
_KEEP_ALIVE: Final = Plane.KEEP_ALIVE.value
_pack_header: Final = struct.Struct("!IB").pack  # A frame's length, and its plane.
_PING: Final = struct.Struct("!?d")  # Whether it is the answer, and the asker's time.

_NOT_ENCRYPTED: Final = Problem(
    "tls-required",
    "The connection between the two nodes is not on loopback, and has no TLS.",
    "Give both --tls-cert and --tls-ca (see `meshmq certs`), or both --allow-plain-links.",
)
_NOT_A_NODE: Final = Problem(
    "tls-failed",
    "The certificate of the dialling node names no host, so it is a client's.",
    "Give it one from `meshmq certs node`.",
)


class ChannelOwner(Protocol):
    def channel_ready(self, channel: "Channel", other: Hello) -> None: ...

    def channel_frame(self, channel: "Channel", plane: int, payload: memoryview) -> None: ...

    def channel_drained(self) -> None:
        """Called after the last frame of each read."""

    def channel_closed(self, channel: "Channel") -> None: ...


class Channel(LargeReads):
    def __init__(
        self, owner: ChannelOwner, handshake: Handshake, *, allows_plain: bool = False
    ) -> None:
        self.handshake = handshake
        self.problem: Problem | None = None  # Why the channel closed.
        self.settled = asyncio.Event()  # The handshake is over, one way or the other.
        self.closed = asyncio.Event()
        # Counted in ticks, so that a node's own freeze is not its peer's silence.
        self.silent_s = 0.0
        self.age_s = 0.0
        self.unproven_s: float | None = None  # Since the two ends last had a secret in common.
        self.remote = ""
        self.round_trip_s: float | None = None
        self.counters: Counter[str] | None = None  # If the owner sets this, bytes are counted.
        self.peer_id: str | None = None  # Set once the handshake is done.
        self._owner = owner
        self._allows_plain = allows_plain
        self._proof = b""  # The last proof sent since the handshake.
        self._reader = new_reader()
        self._transport: asyncio.Transport | None = None
        self._pieces: list[bytes] = []
        self._piece_bytes = 0

    @property
    def waiting_bytes(self) -> int:
        buffered = self._transport.get_write_buffer_size() if self._transport else 0
        return buffered + self._piece_bytes

    def send(self, plane: int, payload: bytes, *, compress: bool = False) -> None:
        if compress and len(payload) in _COMPRESSED_BYTES:
            packed = zlib.compress(payload, 1)
            if len(packed) < len(payload):
                plane, payload = plane | _COMPRESSED, packed
        self._pieces.append(_pack_header(len(payload) + 1, plane))
        self._pieces.append(payload)
        self._piece_bytes += len(payload)
        if self.counters is not None and plane != _KEEP_ALIVE:
            self.counters["bytes_sent"] += len(payload)

    def keep_alive(self) -> None:
        """Send a keep-alive. On a link's urgent connection, it also measures the round trip."""
        own = self.handshake.own
        is_timed = own.is_link and own.urgent
        self.send(_KEEP_ALIVE, _PING.pack(False, time.monotonic()) if is_timed else b"")
        self.flush()

    def rekey(self, keyring: Keyring) -> None:
        """Prove the new secrets on the open connection, so that rotating one breaks nothing."""
        self.handshake.keyring = keyring
        if self.handshake.is_done:
            self._prove_again()

    def _prove_again(self) -> None:
        if (proof := self.handshake.proof()) and proof != self._proof:
            self._proof = proof
            self.send(_KEEP_ALIVE, proof)
            self.flush()
        self.unproven_s = None if self.handshake.shared_keys() else self.unproven_s or 0.0

    def flush(self) -> None:
        if not self._pieces or self._transport is None:
            return
        pieces, self._pieces, self._piece_bytes = self._pieces, [], 0
        if self.waiting_bytes > _WAITING_BYTES_MAX:
            self.close(Problem("peer-too-slow", "The other node does not read what it is sent."))
        elif not self._transport.is_closing():
            self._transport.write(b"".join(pieces))

    def close(self, problem: Problem) -> None:
        """Abort the connection. The owner is told in a later turn, so any code may call this."""
        self.problem = self.problem or problem
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.remote = (transport.get_extra_info("peername") or ("",))[0]
        refusal = self._check_transport(self._transport)
        first_frames = [refusal_frame(refusal)] if refusal else self.handshake.start()
        self._transport.write(self._reader.preamble + b"".join(map(frame, first_frames)))
        if problem := self.problem or refusal:
            self.close(problem)

    def _check_transport(self, transport: asyncio.Transport) -> Problem | None:
        tls: ssl.SSLObject | None = transport.get_extra_info("ssl_object")
        if tls is None:
            return None if self._allows_plain or is_loopback(self.remote) else _NOT_ENCRYPTED
        # The dialler's Finished message. In TLS 1.3 it covers both key shares and certificates.
        self.handshake.binding = tls.get_channel_binding("tls-unique") or b""
        if not self.handshake.binding:
            return tls_acceptor.failure(ssl.SSLError())
        names = transport.get_extra_info("peercert").get("subjectAltName", ())
        is_node = any(kind in ("DNS", "IP Address") for kind, _ in names)
        return None if is_node or self.handshake.is_dialler else _NOT_A_NODE

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, ssl.SSLError):
            self.problem = self.problem or tls_acceptor.failure(exc)
        self.problem = self.problem or Problem("closed", "The other node closed the connection.")
        self._transport = None
        self.settled.set()
        self.closed.set()
        self._owner.channel_closed(self)

    def data_received(self, data: bytes) -> None:
        self.silent_s = 0.0
        self._reader.feed(data)
        try:
            while self.problem is None and (payload := self._reader.take()) is not None:
                if not self.handshake.is_done:
                    self._advance_handshake(payload)
                elif payload:
                    self._receive(payload[0], memoryview(payload)[1:])
        except MeshMQError as error:
            if self._transport is not None and not self.handshake.is_done:
                self._transport.write(frame(refusal_frame(error.problem)))
            self.close(error.problem)
        self._owner.channel_drained()

    def _receive(self, plane: int, payload: memoryview) -> None:
        if plane != _KEEP_ALIVE:
            if self.counters is not None:
                self.counters["bytes_received"] += len(payload)
            if plane & _COMPRESSED:
                payload = memoryview(_decompress(payload))
            self._owner.channel_frame(self, plane & ~_COMPRESSED, payload)
        elif len(payload) == _PING.size:
            is_answer, asked_at = _PING.unpack(payload)
            if not is_answer:
                self.send(_KEEP_ALIVE, _PING.pack(True, asked_at))
                self.flush()
            elif 0 <= (seconds := time.monotonic() - asked_at) < 3600:
                self.round_trip_s = seconds
        elif payload and len(payload) % DIGEST_BYTES == 0:
            self.handshake.hear(bytes(payload))
            self._prove_again()

    def _advance_handshake(self, payload: bytes) -> None:
        replies = self.handshake.receive(payload)
        if self._transport is not None:
            self._transport.write(b"".join(map(frame, replies)))
        if self.handshake.is_done and self.handshake.other is not None:
            self.peer_id = self.handshake.other.node
            self._reader.frame_bytes_max = FRAME_BYTES_MAX
            self.settled.set()
            self._prove_again()  # The keyring may have changed during the handshake.
            self._owner.channel_ready(self, self.handshake.other)


def _decompress(packed: memoryview) -> bytes:
    stream = zlib.decompressobj()
    try:
        payload = stream.decompress(packed, _COMPRESSED_BYTES.stop)
    except zlib.error as error:
        raise invalid("frame", f"A compressed frame is malformed: {error}.") from None
    if not stream.eof:
        raise invalid("frame", "A compressed frame is cut short, or expands past 1 MiB.")
    return payload
