"""The frames that nodes exchange on the mesh plane, within a site and across links."""

from enum import IntEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from meshmq.envelope import Stamp
from meshmq.wire import Number
from meshmq_mesh.generations import SITES_MAX, Generation
from meshmq_mesh.policy import Patterns

HOPS_MAX = 64  # A frame that has passed this many nodes is in a routing loop, and is dropped.
DIALS_MAX = 1000

Version = tuple[Number, Number]  # The owner's boot, and a count of its changes since.
Subscription = tuple[str, str]  # tenant, subscription
# One chosen receiver: its site, its node, and its shared subscription ("" for a reply).
Pick = tuple[str, str, str]
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,63}\Z")]
Hops = Annotated[int, Meta(ge=0)]
GenerationsBySite = Annotated[dict[Name, Generation], Meta(max_length=SITES_MAX)]


class Base(Struct, array_like=True):
    pass


class Advert(Base, tag=1):
    """A link-state advertisement: a node's site and neighbours. It is flooded to every node."""

    node: Name
    version: Version
    name: Name
    site: Name
    incarnation: Name
    neighbours: tuple[str, ...]
    suspects: tuple[str, ...] = ()  # Silent neighbours, which routes avoid if they can.
    leads: int = 0  # The term in which the node leads its site, or 0 if it does not.
    imports: Patterns | None = None
    relays: Patterns | None = None
    # The sites that the node dials, up or down, once they have answered. A node at version 1 sends
    # None.
    dials: Annotated[tuple[Name, ...], Meta(max_length=DIALS_MAX)] | None = None
    is_standby: bool = False  # Routes enter the site at another node, if they can.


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


class Origin(Struct, frozen=True, array_like=True):
    """The site where a frame began, and the sites that may relay it (None for any).

    The frame carries this list itself, so a relay with an outdated view cannot break the rule.
    """

    site: str
    incarnation: str
    relays: tuple[str, ...] | None


class Direct(Base, tag=4):
    """Direct messages. A frame is split where the paths to its destinations part."""

    origin: Origin
    tenant: str
    stamp: Stamp
    envelopes: list[bytes]
    sites: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()  # Nodes of the site that the frame is now in.
    picks: tuple[Pick, ...] = ()
    hops: Hops = 0


class Subject(IntEnum):
    FORWARDING = 0
    TRACING = 1
    TRAFFIC = 2
    QUEUES = 3


# A node at version 1 closes the connection on any other subject, even if it would only relay the
# frame.
SUBJECTS_OF_VERSION_1 = frozenset({Subject.FORWARDING, Subject.TRACING, Subject.TRAFFIC})


class SiteToSite(Base, tag=5):
    """From a node of one site to a node of another. Sites in between store nothing."""

    origin: Origin
    site: str
    node: str  # "" means the site's leader.
    subject: Subject
    urgent: bool
    payload: bytes
    hops: Hops = 0


class Greeting(Base, tag=6):
    """The first frame on a link: the incarnation of every site that the sender can reach.

    The sender's own site is included.
    """

    sites: dict[Name, Name]
    versions: tuple[Number, Number] = (1, 1)  # The oldest and the newest that the sender can run.
    is_isolated: bool = False  # The sender's site was restored, and takes no link yet.
    generations: GenerationsBySite = {}


class Generations(Base, tag=7):
    """The latest generations of the sites that have had several. Flooded, from version 2 on."""

    by_site: GenerationsBySite


Frame = Advert | Interest | Digest | Direct | SiteToSite | Greeting | Generations

decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)
