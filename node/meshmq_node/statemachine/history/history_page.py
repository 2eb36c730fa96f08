"""A page of the history, as it is stored."""

import zlib
from array import array

import msgspec
from msgspec import Struct

from meshmq_node.statemachine.queues.backlog import Place

FIELDS = 6  # event, place, start, count, time, position


class Summary(Struct, array_like=True, forbid_unknown_fields=True):
    since_ms: int = 0
    last_index: int = 0  # The log entry that wrote the page's last record.
    messages: int = 0
    imports: dict[str, tuple[int, int]] = {}  # The span of origin positions, by incarnation.
    # The lowest position of a message that arrived. An old message may arrive again.
    lowest_position: int = 2**63


class Page(Struct, frozen=True):
    summary: Summary
    packed: bytes

    @classmethod
    def pack(cls, summary: Summary, places: list[Place], records: "array[int]") -> "Page":
        # The bytes at one offset in neighbouring records are nearly equal, so they compress far
        # better side by side.
        raw, width = records.tobytes(), FIELDS * records.itemsize
        columns = [raw[offset::width] for offset in range(width)]
        return cls(summary, zlib.compress(msgspec.msgpack.encode((places, columns)), 1))

    def unpack(self) -> tuple[list[Place], "array[int]"]:
        places, columns = msgspec.msgpack.decode(
            zlib.decompress(self.packed), type=tuple[list[Place], list[bytes]]
        )
        raw = bytearray(sum(map(len, columns)))
        for offset, column in enumerate(columns):
            raw[offset :: len(columns)] = column
        return places, array("Q", raw)
