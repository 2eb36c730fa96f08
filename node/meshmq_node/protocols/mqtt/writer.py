"""Writes one client's PUBLISH packets, in order."""

from collections.abc import Iterable
from itertools import repeat

from meshmq.envelope import Stamp
from meshmq_node.base.memory import Piece
from meshmq_node.protocols.mqtt import message_mapping
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import DeliveryOptions, Retain
from meshmq_node.protocols.mqtt.encoding import publish_head
from meshmq_node.protocols.mqtt.fields import encode_properties, varying_number
from meshmq_node.protocols.mqtt.message_mapping import MappedHead
from meshmq_node.protocols.mqtt.packets import V5, Property
from meshmq_node.statemachine.mqtt.commands import Exchanges
from meshmq_node.statemachine.mqtt.filters import Filter

_ALIASES_MAX = 128
_SHARED_BYTES_MIN = 2**17  # A body of this size is not copied, so its subscribers share it.
_PIECE_NS = 400
_NO_NAME = b"\0\0"
_EXPIRES_AT_ONCE = encode_properties({Property.MESSAGE_EXPIRY: 0})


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

    def map_head(self, head: bytes, queue_filter: Filter | None = None) -> MappedHead:
        return message_mapping.map_head(head, self._client.dialect.version == V5, queue_filter)

    def add(
        self,
        stamp: Stamp,
        mapped: MappedHead,
        options: DeliveryOptions,
        envelopes: list[bytes],
        body_at: int,
        qos: int = 0,
        ids: Iterable[int] = (),
        dup: bool = False,
    ) -> bool:
        """Encode messages of one size. Returns False if they are over the client's size limit."""
        retain = options.retain is Retain.ALWAYS or (
            mapped.retain and options.retain is Retain.AS_PUBLISHED
        )
        name, properties, size = mapped.name, b"", len(envelopes[0]) - body_at
        if self._client.dialect.version == V5:
            properties = mapped.properties + options.identifiers
            if mapped.is_immediate:
                properties += _EXPIRES_AT_ONCE
            elif mapped.timing is not None:
                now_ms = self._client.gateway.wall_ms
                properties += message_mapping.expiry_property(mapped.timing, stamp.time_ms, now_ms)
            if (alias := self._aliases.get(name)) is not None:
                name, properties = _NO_NAME, properties + alias
            elif len(self._aliases) < self._alias_maximum:
                alias = encode_properties({Property.ALIAS: len(self._aliases) + 1})
                if self._fits(qos, name, _with_length(properties + alias), size):
                    self._aliases[name], properties = alias, properties + alias
            properties = _with_length(properties)
            if not self._fits(qos, name, properties, size):
                return False
        head = publish_head(qos, retain, dup, name, len(properties) + size)
        if size >= _SHARED_BYTES_MIN:
            for packet_id, each in zip(ids if qos else repeat(0), envelopes, strict=bool(qos)):
                self._small += head, packet_id.to_bytes(2) if qos else b"", properties
                self._pieces += b"".join(self._small), memoryview(each)[body_at:]
                self._small = []
        elif qos:
            for packet_id, each in zip(ids, envelopes, strict=True):
                self._small += head, packet_id.to_bytes(2), properties, each[body_at:]
        else:
            head += properties
            self._small += head, head.join([each[body_at:] for each in envelopes])
        return True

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
        size = len(name) + (2 if qos else 0) + len(properties) + body_bytes
        bytes_max = self._client.dialect.packet_bytes_max
        return size + 5 <= bytes_max or size + 1 + len(varying_number(size)) <= bytes_max


def _with_length(properties: bytes) -> bytes:
    return varying_number(len(properties)) + properties if properties else b"\0"
