"""What nodes say on the mesh plane, within a site and across links."""

import msgspec
from msgspec import Struct

from meshmq.envelope import Stamp

HOPS_MAX = 32

Version = tuple[int, int]  # The owner's boot, and a count of its changes since.
Subscription = tuple[str, str]  # tenant, subscription


class Base(Struct, array_like=True):
    pass


class Advert(Base, tag=1):
    """A node's own account of where it is. Flooded to every node of the mesh."""

    node: str
    version: Version
    name: str
    site: str
    incarnation: str
    neighbours: tuple[str, ...]


class Interest(Base, tag=2):
    """A change to a node's direct subscriptions or, with no base, all of them. Flooded."""

    node: str
    base: Version | None
    version: Version
    added: list[Subscription]
    removed: list[Subscription]


class Digest(Base, tag=3):
    """The versions that the sender holds. Its neighbour answers with whatever is newer."""

    adverts: dict[str, Version]
    interests: dict[str, Version]


class Direct(Base, tag=4):
    """Direct messages. A frame is split where the paths to its destinations part."""

    tenant: str
    stamp: Stamp
    envelopes: list[bytes]
    sites: tuple[str, ...]
    nodes: tuple[str, ...]  # Of the site that the frame is in.
    hops: int = 0


class Letter(Base, tag=5):
    """From one site's leader to another's. Sites in between relay it, and store nothing."""

    site: str
    origin: str
    incarnation: str  # Of the origin.
    urgent: bool
    payload: bytes
    hops: int = 0


Frame = Advert | Interest | Digest | Direct | Letter

decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)
