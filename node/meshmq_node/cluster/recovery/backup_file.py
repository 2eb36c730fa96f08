"""The backup file: a header, the state, and each log entry that holds one of its messages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import msgspec
from msgspec import Struct

from meshmq_consensus import records
from meshmq_consensus.disk import Bytes, Files
from meshmq_consensus.records import Damaged
from meshmq_consensus.segment import Entry

_KIND = b"MMQ-BACK"
_entry_decoder: msgspec.msgpack.Decoder[Entry] = msgspec.msgpack.Decoder(Entry)


class Header(Struct, frozen=True):
    site: str
    incarnation: str
    index: int
    term: int
    time_ms: int
    queues: int
    messages: int
    parts: int  # The counts reveal a file that was truncated between two records.
    entries: int


@dataclass(frozen=True, slots=True)
class Archive:
    header: Header
    state: list[bytes]
    entries: Iterator[Entry]  # Read lazily, so iterating may raise Damaged.


def encode(header: Header, state: Sequence[Bytes], entries: Iterable[Entry]) -> Iterator[Bytes]:
    yield records.preamble(_KIND)
    for payload in (msgspec.msgpack.encode(header), *state):
        yield records.record_header(payload)
        yield payload
    for entry in entries:
        yield records.record(msgspec.msgpack.encode(entry))


def read(files: Files, name: str) -> Archive:
    """Raises Damaged or NewerFormat."""
    found = records.read_records(files, name, _KIND)
    header = records.read_header(found, Header, files.path(name))
    cut_short = Damaged(files.path(name), files.size(name), "the file ends too soon")
    state = [payload for _, payload in islice(found, header.parts)]
    if len(state) < header.parts:
        raise cut_short

    def entries() -> Iterator[Entry]:
        count = 0
        for _, payload in found:
            count += 1
            yield _entry_decoder.decode(payload)
        if count != header.entries:
            raise cut_short

    return Archive(header, state, entries())
