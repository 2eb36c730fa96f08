"""Reads and writes mesh frames, keeping whatever a later release put in them for the next node.

A later release may rely on these rules, which every relay from version 2 on follows:

- Fields appended to a SiteToSite, Direct, Advert or Interest frame are passed on as they came. They
  must stay true when a Direct is split, and when an Interest is merged into its node's whole set.
- A SiteToSite frame is passed on whatever its subject.
- A new kind of frame is passed on if it has `origin`, `site`, `node`, `urgent` and `hops` in the
  same positions as a SiteToSite frame.

msgspec drops the fields that it does not know, so this module finds and copies their bytes itself.
"""

import struct
from typing import Any, get_args

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict, astuple

from meshmq import wire
from meshmq.errors import InvalidInput
from meshmq_mesh import frames
from meshmq_mesh.frames import Advert, Direct, Frame, Hops, Interest, Origin, SiteToSite


class Appended(Struct, frozen=True):
    """The fields that follow the last one that this release knows, still encoded."""

    count: int = 0
    packed: bytes = b""


# These are subclasses so that `replace` keeps the fields, and ordinary frames pay nothing for them.
class _LongAdvert(Advert):
    appended: Appended = Appended()


class _LongInterest(Interest):
    appended: Appended = Appended()


class _LongDirect(Direct):
    appended: Appended = Appended()


class _LongSiteToSite(SiteToSite):
    appended: Appended = Appended()


class Opaque(Struct):
    """A frame from a later release, of which this one can read only the destination."""

    origin: Origin
    site: str
    node: str
    urgent: bool
    hops: int
    before_hops: bytes
    after_hops: bytes


class _Routing(Struct, array_like=True):
    tag: Raw
    origin: Origin
    site: str
    node: str
    subject: Raw
    urgent: bool
    payload: Raw
    hops: Hops = 0


class _Tagged(Struct, array_like=True):
    tag: int | str


class _AnySubject(Struct, array_like=True):
    """A SiteToSite that is well formed, though its subject may be unknown."""

    tag: int
    origin: Origin
    site: str
    node: str
    subject: int
    urgent: bool
    payload: bytes
    hops: Hops = 0


_LONG: dict[type[Struct], Any] = {
    Advert: _LongAdvert,
    Interest: _LongInterest,
    Direct: _LongDirect,
    SiteToSite: _LongSiteToSite,
}
_LONG_KINDS = frozenset(_LONG.values())
_TAGS = frozenset(kind.__struct_config__.tag for kind in get_args(Frame))
_LENGTHS = {kind: 1 + len(kind.__struct_fields__) for kind in _LONG}  # The tag comes first.
_HOPS_AT = _Routing.__struct_fields__.index("hops")
_SHORT_ARRAY, _ARRAY_16, _ARRAY_32 = 0x90, 0xDC, 0xDD  # How MessagePack begins an array.
_NOTHING = Appended()

# Fields past these are skipped and not built, so a frame with millions of them costs no memory.
_Leading = msgspec.defstruct(
    "_Leading", [(f"at{at}", Raw, Raw()) for at in range(max(_LENGTHS.values()))], array_like=True
)
_leading_decoder = msgspec.msgpack.Decoder(_Leading)
_routing_decoder = msgspec.msgpack.Decoder(_Routing)
_tag_decoder = msgspec.msgpack.Decoder(_Tagged)
_any_subject_decoder = msgspec.msgpack.Decoder(_AnySubject)


def decode(payload: bytes | memoryview) -> Frame | Opaque | None:
    """Return None for an unknown kind that has no destination. Raises InvalidInput."""
    try:
        frame = wire.decode(frames.decoder, payload)
    except InvalidInput:
        tag = wire.decode(_tag_decoder, payload).tag
        if tag == SiteToSite.__struct_config__.tag:
            return _opaque(wire.decode(_any_subject_decoder, payload), payload)
        if tag in _TAGS:
            raise
        try:
            return _opaque(wire.decode(_routing_decoder, payload), payload)
        except InvalidInput:
            return None
    known = _LENGTHS.get(type(frame))
    if known is None or payload[0] <= _SHORT_ARRAY + known:
        return frame
    if (count := _open_array(payload)[0] - known) <= 0:
        return frame
    appended = Appended(count, bytes(payload[_offset_of(known, payload) :]))
    long: Frame = _LONG[type(frame)](*astuple(frame), appended)
    return long


def encode(frame: Frame | Opaque) -> bytes:
    if type(frame) in _LONG_KINDS:
        *known, appended = astuple(frame)
        fields = frame.__struct_config__.tag, *known
        header = _array_header(len(fields) + appended.count)
        return b"".join((header, *map(msgspec.msgpack.encode, fields), appended.packed))
    if type(frame) is Opaque:
        return frame.before_hops + msgspec.msgpack.encode(frame.hops) + frame.after_hops
    return msgspec.msgpack.encode(frame)


def appended_to(frame: Frame) -> Appended:
    return getattr(frame, "appended", _NOTHING)


def with_appended(change: Interest, appended: Appended) -> Interest:
    return _LongInterest(**asdict(change), appended=appended) if appended.count else change


def _opaque(routing: _Routing | _AnySubject, payload: bytes | memoryview) -> Opaque:
    count, first = _open_array(payload)
    start, end = _offset_of(_HOPS_AT, payload), _offset_of(_HOPS_AT + 1, payload)
    # A hop count of 0 may be left out, and the next node's cannot be.
    header = bytes(payload[:first]) if count > _HOPS_AT else _array_header(_HOPS_AT + 1)
    before, after = header + payload[first:start], bytes(payload[end:])
    return Opaque(
        routing.origin, routing.site, routing.node, routing.urgent, routing.hops, before, after
    )


def _offset_of(field: int, payload: bytes | memoryview) -> int:
    leading = astuple(wire.decode(_leading_decoder, payload))
    return _open_array(payload)[1] + sum(map(len, leading[:field]))


def _open_array(payload: bytes | memoryview) -> tuple[int, int]:
    """Return how many fields a frame has, and the offset of the first."""
    if payload[0] < _ARRAY_16:
        return payload[0] - _SHORT_ARRAY, 1
    first = 3 if payload[0] == _ARRAY_16 else 5
    return int.from_bytes(payload[1:first], "big"), first


def _array_header(count: int) -> bytes:
    if count < 16:
        return bytes((_SHORT_ARRAY + count,))
    if count < 2**16:
        return struct.pack("!BH", _ARRAY_16, count)
    return struct.pack("!BI", _ARRAY_32, count)
