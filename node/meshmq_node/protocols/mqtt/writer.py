"""Writes one client's PUBLISH packets, in order."""

from typing import Final

from meshmq.envelope import Stamp
from meshmq.envelope_bytes import BYTES
from meshmq_node.base.memory import Piece
from meshmq_node.protocols.mqtt import message_mapping
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import DeliveryOptions, Retain
from meshmq_node.protocols.mqtt.fields import encode_properties, varying_number
from meshmq_node.protocols.mqtt.message_mapping import MappedHead
from meshmq_node.protocols.mqtt.packets import V5, Property
from meshmq_node.statemachine.mqtt.commands import Exchanges
from meshmq_node.statemachine.mqtt.filters import Filter

_ALIASES_MAX: Final = 128
_SHARED_BYTES_MIN: Final = 2**17  # A body of this size is not copied, so its subscribers share it.
_PIECE_NS: Final = 60
_EXPIRES_AT_ONCE: Final = encode_properties({Property.MESSAGE_EXPIRY: 0})


class Writer:
    __slots__ = (
        "_alias_maximum",
        "_aliases",
        "_client",
        "_held_back",
        "_held_back_bytes",
        "_pieces",
        "_small",
    )

    def __init__(self, client: Client, alias_maximum: int) -> None:
        self._client = client
        self._alias_maximum = min(alias_maximum, _ALIASES_MAX)
        self._aliases: dict[bytes, bytes] = {}  # Each topic's alias, encoded as a property.
        self._pieces: list[Piece] = []
        self._small: list[bytes] = []  # Small pieces, to be joined and put after `_pieces`.
        # Output that is held back. A QoS 2 message waits until its id is in the log, and all later
        # output waits behind it.
        self._held_back: list[list[Piece]] = []
        self._held_back_bytes = 0

    @property
    def unwritten_bytes(self) -> int:
        return self._held_back_bytes + self._client.socket.unwritten_bytes

    @property
    def has_aliases(self) -> bool:
        return self._alias_maximum > 0

    def map_head(self, envelope: bytes, queue_filter: Filter | None = None) -> MappedHead:
        return message_mapping.map_head(envelope, self._client.dialect.version == V5, queue_filter)

    def add(
        self,
        stamp: Stamp,
        mapped: MappedHead,
        options: DeliveryOptions,
        envelope: bytes,
        qos: int = 0,
        packet_id: int = 0,
        dup: bool = False,
    ) -> bool:
        """Encode a message. Returns False if it is over the client's size limit."""
        name, properties, body_bytes = mapped.name, b"", len(envelope) - mapped.size
        if self._client.dialect.version == V5:
            name, properties = self._with_properties(stamp, mapped, options, qos, body_bytes)
            if not self._fits(qos, name, properties, body_bytes):
                return False
        first, small = 0x30 | qos << 1 | (8 if dup else 0), self._small
        if options.retain is Retain.ALWAYS or (
            mapped.header.retain and options.retain is Retain.AS_PUBLISHED
        ):
            first |= 1
        small.append(BYTES[first])
        small.append(varying_number(_remaining_length(qos, name, properties, body_bytes)))
        small.append(BYTES[len(name) >> 8])
        small.append(BYTES[len(name) & 0xFF])
        small.append(name)
        if qos:
            small.append(BYTES[packet_id >> 8])
            small.append(BYTES[packet_id & 0xFF])
        if properties:
            small.append(properties)
        if body_bytes < _SHARED_BYTES_MIN:
            small.append(envelope[mapped.size :])
        else:
            self._pieces += b"".join(small), memoryview(envelope)[mapped.size :]
            self._small = []
        return True

    def _with_properties(
        self, stamp: Stamp, mapped: MappedHead, options: DeliveryOptions, qos: int, body_bytes: int
    ) -> tuple[bytes, bytes]:
        """Return a message's topic name, which an alias makes empty, and its properties."""
        name, header = mapped.name, mapped.header
        properties = mapped.properties + options.identifiers
        if header.is_immediate:
            properties += _EXPIRES_AT_ONCE
        elif header.timing is not None:
            now_ms = self._client.gateway.wall_ms
            properties += message_mapping.expiry_property(header.timing, stamp.time_ms, now_ms)
        if self._aliases and (alias := self._aliases.get(name)) is not None:
            name, properties = b"", properties + alias
        elif len(self._aliases) < self._alias_maximum:
            alias = encode_properties({Property.ALIAS: len(self._aliases) + 1})
            if self._fits(qos, name, _with_length(properties + alias), body_bytes):
                self._aliases[name], properties = alias, properties + alias
        return name, _with_length(properties)

    def take(self) -> list[Piece]:
        """Return the packets that have been added."""
        pieces, self._pieces = self._pieces, []
        if self._small:
            self._client.gateway.count_delivery(len(self._small) * _PIECE_NS)
            pieces.append(b"".join(self._small))
            self._small = []
        return pieces

    def send(self, pieces: list[Piece], begun: list[tuple[int, int]] | None = None) -> None:
        """`begun` has the id and the sequence of each new QoS 2 message."""
        client = self._client
        if begun and client.is_persistent:
            self._held_back.append([])
            client.commit(Exchanges(client.attachment.client, begun=begun), self._release_held_back)
        for piece in pieces:
            if self._held_back:
                self._held_back[-1].append(piece)
                self._held_back_bytes += len(piece)
                client.socket.hold_output(len(piece))
            else:
                client.socket.write(piece)

    def _release_held_back(self, _: object) -> None:
        for piece in self._held_back.pop(0):
            self._held_back_bytes -= len(piece)
            self._client.socket.hold_output(-len(piece))
            self._client.socket.write(piece)

    def _fits(self, qos: int, name: bytes, properties: bytes, body_bytes: int) -> bool:
        size = _remaining_length(qos, name, properties, body_bytes)
        bytes_max = self._client.dialect.packet_bytes_max
        return size + 5 <= bytes_max or size + 1 + len(varying_number(size)) <= bytes_max


def _remaining_length(qos: int, name: bytes, properties: bytes, body_bytes: int) -> int:
    return 2 + len(name) + (2 if qos else 0) + len(properties) + body_bytes


def _with_length(properties: bytes) -> bytes:
    return varying_number(len(properties)) + properties if properties else b"\0"
