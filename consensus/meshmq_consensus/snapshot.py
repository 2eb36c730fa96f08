"""The snapshot file: the application's state at one log index, and the entries that it needs."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from meshmq_consensus import records
from meshmq_consensus.disk import Bytes, Files
from meshmq_consensus.membership import Membership

NAME = "snapshot"
_KIND = b"MMQ-SNAP"


class SnapshotHeader(Struct, frozen=True, array_like=True):
    index: int
    term: int
    membership: Membership
    parts: int  # So that a file cut between two records is not taken as whole.
    # These two describe the node's own files, and are replaced when a snapshot is transferred.
    log_serial: int = 1  # Segments before this one only hold bodies.
    first_serial: int = 1  # Segments before this one are of no use.


@dataclass(frozen=True, slots=True)
class Snapshot:
    header: SnapshotHeader
    needs: "array[int]"  # Rising indexes of the entries whose bodies the state refers to.
    state: Sequence[Bytes]  # Opaque. Empty when the site is founded.


def encode(snapshot: Snapshot) -> Iterator[Bytes]:
    yield records.preamble(_KIND)
    needs = memoryview(snapshot.needs).cast("B") if snapshot.needs else b""
    for payload in (msgspec.msgpack.encode(snapshot.header), needs, *snapshot.state):
        yield records.record_header(payload)
        yield payload


def read(disk: Files, name: str = NAME) -> Snapshot:
    """Raises Damaged or NewerFormat."""
    found = records.read_records(disk, name, _KIND)
    header = records.read_header(found, SnapshotHeader, disk.path(name))
    payloads = [payload for _, payload in found]
    if len(payloads) != 1 + header.parts:
        raise records.Damaged(disk.path(name), disk.size(name), "the file ends too soon")
    return Snapshot(header, array("Q", payloads[0]), payloads[1:])
