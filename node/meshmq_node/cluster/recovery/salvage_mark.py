"""Marks a message as salvaged, with a property that consumers see on every protocol."""

from functools import lru_cache

import msgspec

from meshmq import envelope
from meshmq.envelope import SALVAGED_PROPERTY
from meshmq.envelope_bytes import body_start, header_bytes_of, topic_of

_PROPERTIES_KEY = "p"
_decode = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode


def marked(packed: bytes) -> bytes:
    return envelope.pack(
        topic_of(packed), _marked_header(header_bytes_of(packed)), packed[body_start(packed) :]
    )


@lru_cache(256)
def _marked_header(header: bytes) -> bytes:
    """The other fields keep their bytes, since a node passes on keys that it does not know.

    A header that has no room for the mark stays as it is.
    """
    fields = _decode(header) if header else {}
    given = fields.get(_PROPERTIES_KEY)
    pairs = msgspec.msgpack.decode(given, type=list[tuple[str, msgspec.Raw]]) if given else []
    if pairs and pairs[-1][0] == SALVAGED_PROPERTY:
        pairs.pop()
    new = msgspec.msgpack.encode(fields | {_PROPERTIES_KEY: [*pairs, (SALVAGED_PROPERTY, True)]})
    return new if len(new) <= envelope.HEADER_BYTES_MAX else header
