"""The handshake in which two nodes prove a secret to each other without sending it. No I/O.

Both send a Hello with a fresh nonce. The dialler then sends a keyed hash of the two, and the
listener answers with its own only if that was right, so a stranger who dials learns nothing. Over
TLS the hash covers that connection too, so nobody in between can pass a proof on.
"""

import hmac

import msgspec
from msgspec import Struct

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq.framing import FrameReader
from meshmq.wire import Name, decode
from meshmq_mesh.keyring import KEYS_MAX, Keyring

VERSION = 2
PORT = 5551
DIGEST_BYTES = 32
_HANDSHAKE_FRAME_BYTES_MAX = 4096


class Base(Struct, array_like=True):
    pass


class Hello(Base, tag=1):
    is_link: bool  # The dialler chooses this and `urgent`, and the listener repeats them.
    urgent: bool
    site: Name
    node: Name
    name: Name
    address: Name
    boot: int
    nonce: bytes


class Proof(Base, tag=2):
    digests: bytes  # One for each secret, end to end.


class Refusal(Base, tag=3):
    problem: Problem


_decoder: msgspec.msgpack.Decoder[Hello | Proof | Refusal] = msgspec.msgpack.Decoder(
    Hello | Proof | Refusal
)


class HandshakeFailed(MeshMQError):
    pass


def new_reader() -> FrameReader:
    return FrameReader(b"MMQ-PEER", VERSION, _HANDSHAKE_FRAME_BYTES_MAX)


def refusal_frame(problem: Problem) -> bytes:
    return msgspec.msgpack.encode(Refusal(problem))


class Handshake:
    """One end of a handshake. If the keyring changes later, each end sends its new `proof`."""

    def __init__(self, own: Hello, is_dialler: bool, keyring: Keyring) -> None:
        self.own = own
        self.other: Hello | None = None
        self.is_done = False
        self.is_dialler = is_dialler
        self.keyring = keyring
        self.binding = b""  # The TLS channel binding, which only the two ends know.
        self.expected_site: str | None = None
        self.takes_links = True
        self._transcript = b""
        self._heard: list[bytes] = []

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
                self.hear(message.digests)
                if not self.shared_keys():
                    raise HandshakeFailed(self.wrong_secret())
                self._check_site(self.other)
                self.is_done = True
                return [] if self.is_dialler else [self._proof()]
        raise HandshakeFailed(Problem("invalid-frame", "The handshake came out of order."))

    def hear(self, proof: bytes) -> None:
        starts = range(0, min(len(proof), KEYS_MAX * DIGEST_BYTES), DIGEST_BYTES)
        self._heard = [proof[start : start + DIGEST_BYTES] for start in starts]

    def shared_keys(self) -> list[bytes]:
        """Return those of this node's keys that the other end has proved that it holds."""
        theirs = {key: self._digest(key, not self.is_dialler) for key in self._keys()}
        return [
            key
            for key, digest in theirs.items()
            if any(hmac.compare_digest(digest, heard) for heard in self._heard)
        ]

    def proof(self) -> bytes:
        keys = self._keys() if self.is_dialler else self.shared_keys()
        return b"".join(self._digest(key, self.is_dialler) for key in keys)

    def _greet(self, other: Hello, payload: bytes) -> list[bytes]:
        self.other = other
        if self.is_dialler:
            if self.expected_site not in (None, other.site):
                message = (
                    f"The link's secret is for site {quoted(str(self.expected_site))}, "
                    f"and the node is in site {quoted(other.site)}."
                )
                remedy = "Name a link that has a secret after the site that it leads to."
                raise HandshakeFailed(Problem("other-site", message, remedy))
            self._transcript = msgspec.msgpack.encode(self.own) + payload
            return [self._proof()]
        if other.is_link and not self.takes_links:
            raise HandshakeFailed(
                Problem("not-ready", "The node has yet to catch up with its site.")
            )
        self.own = msgspec.structs.replace(self.own, is_link=other.is_link, urgent=other.urgent)
        reply = msgspec.msgpack.encode(self.own)
        self._transcript = payload + reply
        return [reply]

    def _keys(self) -> tuple[bytes, ...]:
        site = self.other.site if self.other else ""
        return self.keyring.keys_for(site, is_link=self.own.is_link)

    def _digest(self, key: bytes, of_dialler: bool) -> bytes:
        role = b"dialler" if of_dialler else b"listener"
        return hmac.digest(key, role + self._transcript + self.binding, "sha256")

    def _proof(self) -> bytes:
        return msgspec.msgpack.encode(Proof(self.proof()))

    def wrong_secret(self) -> Problem:
        # A stranger is told this too, so it does not say which sites have a secret of their own.
        name = "MESHMQ_SECRET"
        if self.own.is_link:
            name = "MESHMQ_LINK_SECRET (or MESHMQ_SECRET), or the same secret for this link"
        relayed = " A proxy between them must pass TLS through." if self.binding else ""
        remedy = f"Give both the same {name}.{relayed}"
        return Problem("wrong-secret", "The two nodes' secrets differ.", remedy)

    def _check_site(self, other: Hello) -> None:
        if self.own.is_link and other.site == self.own.site:
            message = f"Both ends of the link are in a site named {quoted(other.site)}."
            remedy = "Give each site its own --site name. Nodes of one site use --peer, not --link."
            raise HandshakeFailed(Problem("same-site", message, remedy))
        if not self.own.is_link and other.site != self.own.site:
            sites = " and ".join(sorted(map(quoted, (self.own.site, other.site))))
            remedy = "Give peers the same --site name. To join two sites, use --link."
            raise HandshakeFailed(Problem("other-site", f"The peers are in sites {sites}.", remedy))
