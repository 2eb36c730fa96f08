"""Frames as a later release might send them: with more fields, or of a new kind."""

from msgspec import Raw
from msgspec.msgpack import decode, encode

from meshmq_mesh.frames import Origin

ORIGIN = Origin("a", "a-life", None)
ADVERT, INTEREST, DIRECT, SITE_TO_SITE, GREETING, NEW_KIND = 1, 2, 4, 5, 6, 99
NEW_SUBJECT = 77
LATER = [{"trace": b"\x01"}, "more"]
LONG_ZERO = Raw(b"\xcd\x00\x00")  # Decoding it and encoding it again would shorten it.


def longer(frame, later=LATER) -> bytes:
    return encode([*decode(encode(frame)), *later])


def site_to_site(tag=SITE_TO_SITE, subject=NEW_SUBJECT, *, hops=0, site="c", later=()) -> bytes:
    return encode([tag, ORIGIN, site, "", subject, False, b"body", hops, *later])


def new_kind(hops=0, site="c") -> bytes:
    return encode([NEW_KIND, ORIGIN, site, "", {"x": LONG_ZERO}, False, [1], hops, LONG_ZERO])
