"""How two nodes meet, and prove a secret to each other without sending it. No I/O.

Both send a Hello with a fresh nonce. The dialler then sends a keyed hash of the two, and the
listener answers with its own only if that was right, so a stranger who dials learns nothing.
"""

import hmac

import msgspec
from msgspec import Struct

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq.framing import FrameReader
from meshmq.wire import Name, decode

VERSION = 1
PORT = 5551
_HANDSHAKE_FRAME_BYTES_MAX = 4096


class Base(Struct, array_like=True):
    pass


class Hello(Base, tag=1):
    is_link: bool  # These two are the dialler's choice, and the listener repeats them.
    urgent: bool
    site: Name
    node: Name
    name: Name
    address: Name
    boot: int
    nonce: bytes


class Proof(Base, tag=2):
    digest: bytes


class Refusal(Base, tag=3):
    problem: Problem


_decoder: msgspec.msgpack.Decoder[Hello | Proof | Refusal] = msgspec.msgpack.Decoder(
    Hello | Proof | Refusal
)


class HandshakeFailed(MeshMQError):
    pass


def reader() -> FrameReader:
    return FrameReader(b"MMQ-PEER", VERSION, _HANDSHAKE_FRAME_BYTES_MAX)


def refusal(problem: Problem) -> bytes:
    return msgspec.msgpack.encode(Refusal(problem))


class Handshake:
    def __init__(self, own: Hello, is_dialler: bool, site_secret: str, link_secret: str) -> None:
        self.own = own
        self.other: Hello | None = None
        self.is_done = False
        self.is_dialler = is_dialler
        self._secrets = {False: site_secret, True: link_secret}
        self._transcript = b""

    def start(self) -> list[bytes]:
        return [msgspec.msgpack.encode(self.own)] if self.is_dialler else []

    def receive(self, payload: bytes) -> list[bytes]:
        """Return the frames to send. Raises HandshakeFailed or InvalidInput."""
        match message := decode(_decoder, payload):
            case Refusal():
                raise HandshakeFailed(message.problem)
            case Hello() if self.other is None:
                return self._greet(message, payload)
            case Proof() if self.other is not None:
                if not hmac.compare_digest(message.digest, self._digest(not self.is_dialler)):
                    raise HandshakeFailed(self._wrong_secret())
                self._check_site(self.other)
                self.is_done = True
                return [] if self.is_dialler else [self._proof()]
        raise HandshakeFailed(Problem("invalid-frame", "The handshake came out of order."))

    def _greet(self, other: Hello, payload: bytes) -> list[bytes]:
        self.other = other
        if self.is_dialler:
            self._transcript = msgspec.msgpack.encode(self.own) + payload
            return [self._proof()]
        self.own = msgspec.structs.replace(self.own, is_link=other.is_link, urgent=other.urgent)
        reply = msgspec.msgpack.encode(self.own)
        self._transcript = payload + reply
        return [reply]

    def _digest(self, of_dialler: bool) -> bytes:
        role = b"dialler" if of_dialler else b"listener"
        secret = self._secrets[self.own.is_link].encode(errors="surrogateescape")
        return hmac.digest(secret, role + self._transcript, "sha256")

    def _proof(self) -> bytes:
        return msgspec.msgpack.encode(Proof(self._digest(self.is_dialler)))

    def _wrong_secret(self) -> Problem:
        name = "MESHMQ_LINK_SECRET (or MESHMQ_SECRET)" if self.own.is_link else "MESHMQ_SECRET"
        return Problem(
            "wrong-secret", "The two nodes' secrets differ.", f"Give both the same {name}."
        )

    def _check_site(self, other: Hello) -> None:
        if self.own.is_link and other.site == self.own.site:
            message = f"Both ends of the link are in a site named {quoted(other.site)}."
            remedy = "Give each site its own --site name. Nodes of one site use --peer, not --link."
            raise HandshakeFailed(Problem("same-site", message, remedy))
        if not self.own.is_link and other.site != self.own.site:
            sites = " and ".join(sorted(map(quoted, (self.own.site, other.site))))
            remedy = "Give peers the same --site name. To join two sites, use --link."
            raise HandshakeFailed(Problem("other-site", f"The peers are in sites {sites}.", remedy))
