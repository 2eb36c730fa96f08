"""Who a node is. It is stored with the data, so a wiped node is a new node."""

import msgspec
from msgspec import Struct

from consensus import mark, records, snapshot
from consensus.disk import Disk, replace_file
from consensus.membership import Member
from consensus.segment import serial_of
from meshmq.errors import quoted
from node.context import Halt

NAME = "identity"
DEFAULT_SITE = "default"
_KIND = b"MMQ-NODE"


class Identity(Struct):
    id: str
    name: str
    site: str
    starts: int = 0  # Rises with each run, so that every boot has a higher number than the last.
    incarnation: str = ""  # The id of the site, once this node has founded or joined it.
    founders: tuple[Member, ...] = ()  # Only a proposal, until there is an incarnation.


def save(disk: Disk, identity: Identity) -> None:
    stored = records.record(msgspec.msgpack.encode(identity))
    replace_file(disk, NAME, [records.preamble(_KIND), stored])


def read(disk: Disk) -> Identity:
    """Raises Damaged or NewerFormat."""
    return records.read_header(records.read_records(disk, NAME, _KIND), Identity, disk.path(NAME))


def start(disk: Disk, site: str | None, name: str | None, new_id: str) -> Identity:
    """Count one more run of the folder's node, or make the node if the folder has none."""
    folder = disk.path("")
    if NAME in disk.names():
        identity = read(disk)
    else:
        _check_unused(disk)
        identity = Identity(new_id, name or f"node-{new_id[:6]}", site or DEFAULT_SITE)
        mark.create(disk, mark.Mark())
    if site is not None and site != identity.site:
        raise Halt(
            f"The data folder {folder} belongs to site {identity.site!r}, not {site!r}. "
            f"Pass --site {identity.site}, or choose another --data folder."
        )
    if name is not None and name != identity.name:
        raise Halt(
            f"The data folder {folder} belongs to node {identity.name!r}, not {name!r}. "
            f"Pass --name {identity.name}, or choose another --data folder."
        )
    identity.starts += 1
    save(disk, identity)
    return identity


def _check_unused(disk: Disk) -> None:
    for name in disk.names():
        if name == snapshot.NAME or serial_of(name) is not None:
            raise Halt(
                f"The data folder {disk.path('')} holds {quoted(name)} but no {NAME} file. "
                "Restore that file, or choose an empty --data folder."
            )
