"""One TCP connection between two nodes: its handshake, then its frames."""

import asyncio
import ssl
import struct
import time
import zlib
from collections import Counter
from typing import Protocol, cast

from meshmq.addresses import is_loopback
from meshmq.errors import MeshMQError, Problem, invalid
from meshmq.framing import LENGTH, frame
from meshmq_mesh import handshake, tls_acceptor
from meshmq_mesh.handshake import Handshake, Hello
from meshmq_mesh.keyring import Keyring
from meshmq_mesh.large_reads import LargeReads
from meshmq_mesh.network import Plane

FRAME_BYTES_MAX = 128 * 2**20
_WAITING_BYTES_MAX = 256 * 2**20
_COMPRESSED = 0x80  # Added to the plane.
_COMPRESSED_BYTES = range(200, 2**20)  # Less gains nothing, and more would hold up the loop.
_PING = struct.Struct("!?d")  # Whether it is the answer, and the asker's time.

_NOT_ENCRYPTED = Problem(
    "tls-required",
    "The connection between the two nodes is not on loopback, and has no TLS.",
    "Give both --tls-cert and --tls-ca (see `meshmq certs`), or both --allow-plain-links.",
)
_NOT_A_NODE = Problem(
    "tls-failed",
    "The certificate of the dialling node names no host, so it is a client's.",
    "Give it one from `meshmq certs node`.",
)


class Owner(Protocol):
    def channel_ready(self, channel: "Channel", other: Hello) -> None: ...

    def channel_frame(self, channel: "Channel", plane: int, payload: memoryview) -> None: ...

    def channel_closed(self, channel: "Channel") -> None: ...


class Channel(LargeReads):
    def __init__(self, owner: Owner, greeting: Handshake, *, allows_plain: bool = False) -> None:
        self.greeting = greeting
        self.problem: Problem | None = None  # Why it closed.
        self.settled = asyncio.Event()  # The handshake is over, one way or the other.
        self.closed = asyncio.Event()
        self.silent_s = 0.0  # Counted in ticks, so that a node that was frozen blames nobody.
        self.age_s = 0.0
        self.unproven_s: float | None = None  # Since the two ends last had a secret in common.
        self.remote = ""
        self.round_trip_s: float | None = None
        self.counters: Counter[str] = Counter()  # The owner may put a longer-lived one here.
        self._owner = owner
        self._allows_plain = allows_plain
        self._proof = b""  # The last that the other end was told since the handshake.
        self._reader = handshake.new_reader()
        self._transport: asyncio.Transport | None = None
        self._pieces: list[bytes] = []
        self._piece_bytes = 0

    @property
    def peer_id(self) -> str | None:
        other = self.greeting.other
        return other.node if other is not None and self.greeting.is_done else None

    @property
    def waiting_bytes(self) -> int:
        buffered = self._transport.get_write_buffer_size() if self._transport else 0
        return buffered + self._piece_bytes

    def send(self, plane: int, payload: bytes, *, compress: bool = False) -> None:
        if compress and len(payload) in _COMPRESSED_BYTES:
            packed = zlib.compress(payload, 1)
            if len(packed) < len(payload):
                plane, payload = plane | _COMPRESSED, packed
        self._pieces += LENGTH.pack(len(payload) + 1) + bytes((plane,)), payload
        self._piece_bytes += len(payload)
        if plane != Plane.KEEP_ALIVE:
            self.counters["bytes_sent"] += len(payload)

    def keep_alive(self) -> None:
        """On a link's urgent connection, it also measures the round trip."""
        own = self.greeting.own
        is_timed = own.is_link and own.urgent
        self.send(Plane.KEEP_ALIVE, _PING.pack(False, time.monotonic()) if is_timed else b"")
        self.flush()

    def rekey(self, keyring: Keyring) -> None:
        """Secrets are proved again in place, so that replacing one breaks no connection."""
        self.greeting.keyring = keyring
        if self.greeting.is_done:
            self._prove_again()

    def _prove_again(self) -> None:
        if (proof := self.greeting.proof()) and proof != self._proof:
            self._proof = proof
            self.send(Plane.KEEP_ALIVE, proof)
            self.flush()
        self.unproven_s = None if self.greeting.shared_keys() else self.unproven_s or 0.0

    def flush(self) -> None:
        if not self._pieces or self._transport is None:
            return
        pieces, self._pieces, self._piece_bytes = self._pieces, [], 0
        if self.waiting_bytes > _WAITING_BYTES_MAX:
            self.close(Problem("peer-too-slow", "The other node does not read what it is sent."))
        elif not self._transport.is_closing():
            self._transport.write(b"".join(pieces))

    def close(self, problem: Problem) -> None:
        """The owner hears of it in a later turn, so this is safe to call from anywhere."""
        self.problem = self.problem or problem
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.remote = (transport.get_extra_info("peername") or ("",))[0]
        refusal = self._judge(self._transport)
        pending = [handshake.refusal_frame(refusal)] if refusal else self.greeting.start()
        self._transport.write(self._reader.preamble + b"".join(map(frame, pending)))
        if problem := self.problem or refusal:
            self.close(problem)

    def _judge(self, transport: asyncio.Transport) -> Problem | None:
        tls: ssl.SSLObject | None = transport.get_extra_info("ssl_object")
        if tls is None:
            return None if self._allows_plain or is_loopback(self.remote) else _NOT_ENCRYPTED
        # The dialler's Finished message. In TLS 1.3 it covers both key shares and certificates.
        self.greeting.binding = tls.get_channel_binding("tls-unique") or b""
        if not self.greeting.binding:
            return tls_acceptor.failure(ssl.SSLError())
        names = transport.get_extra_info("peercert").get("subjectAltName", ())
        is_node = any(kind in ("DNS", "IP Address") for kind, _ in names)
        return None if is_node or self.greeting.is_dialler else _NOT_A_NODE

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
                if not self.greeting.is_done:
                    self._advance_handshake(payload)
                elif payload:
                    self._receive(payload[0], memoryview(payload)[1:])
        except MeshMQError as error:
            if self._transport is not None and not self.greeting.is_done:
                self._transport.write(frame(handshake.refusal_frame(error.problem)))
            self.close(error.problem)

    def _receive(self, plane: int, payload: memoryview) -> None:
        if plane != Plane.KEEP_ALIVE:
            self.counters["bytes_received"] += len(payload)
            if plane & _COMPRESSED:
                payload = memoryview(_decompress(payload))
            self._owner.channel_frame(self, plane & ~_COMPRESSED, payload)
        elif len(payload) == _PING.size:
            is_answer, asked_at = _PING.unpack(payload)
            if not is_answer:
                self.send(Plane.KEEP_ALIVE, _PING.pack(True, asked_at))
                self.flush()
            elif 0 <= (seconds := time.monotonic() - asked_at) < 3600:
                self.round_trip_s = seconds
        elif payload and len(payload) % handshake.DIGEST_BYTES == 0:
            self.greeting.hear(bytes(payload))
            self._prove_again()

    def _advance_handshake(self, payload: bytes) -> None:
        replies = self.greeting.receive(payload)
        if self._transport is not None:
            self._transport.write(b"".join(map(frame, replies)))
        if self.greeting.is_done and self.greeting.other is not None:
            self._reader.frame_bytes_max = FRAME_BYTES_MAX
            self.settled.set()
            self._prove_again()  # The keyring may have changed during the handshake.
            self._owner.channel_ready(self, self.greeting.other)


def _decompress(packed: memoryview) -> bytes:
    stream = zlib.decompressobj()
    try:
        payload = stream.decompress(packed, _COMPRESSED_BYTES.stop)
    except zlib.error as error:
        raise invalid("frame", f"A compressed frame is malformed: {error}.") from None
    if not stream.eof:
        raise invalid("frame", "A compressed frame is cut short, or expands past 1 MiB.")
    return payload
