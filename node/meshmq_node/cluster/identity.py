"""A node's identity file. It is stored with the data, so a wiped node becomes a new node."""

import shlex

import msgspec
from msgspec import Struct

from meshmq_consensus import hard_state, records, snapshot
from meshmq_consensus.disk import Disk, replace_file
from meshmq_consensus.membership import Member
from meshmq_consensus.segment import serial_of
from meshmq_mesh.generations import Generation
from meshmq_node.base.context import Halt

NAME = "identity"
DEFAULT_SITE = "default"
_KIND = b"MMQ-NODE"


class Identity(Struct, omit_defaults=True, forbid_unknown_fields=True):
    id: str
    name: str
    site: str
    starts: int = 0  # Rises with each run, so that every boot has a higher number than the last.
    incarnation: str = ""  # The id of the site, once this node has founded or joined it.
    founders: tuple[Member, ...] = ()  # Only a proposal, until `incarnation` is set.
    peers: tuple[str, ...] = ()  # The other members' addresses, for use if the log is damaged.
    version: int = 1  # The site's version, which is also this file's format version.
    generation: Generation | None = None  # The record of `incarnation`, unless that is the first.
    fenced_by: Generation | None = None  # A later generation, for which this node has stopped.
    is_salvaged: bool = False  # The live site has taken what only this fenced node had.

    @property
    def first_incarnation(self) -> str:
        return self.generation.incarnations[0] if self.generation else self.incarnation

    @property
    def must_return_as_standby(self) -> bool:
        """Whether this node's region was left behind by a promotion."""
        heirs = self.fenced_by.heirs if self.fenced_by else ()
        return bool(heirs) and self.id not in heirs

    def successor(self, new_id: str) -> "Identity":
        """The empty node that replaces this fenced one. It can join, but never found a site."""
        later = self.fenced_by
        incarnation = later.incarnation if later else ""
        return Identity(new_id, self.name, self.site, incarnation=incarnation, generation=later)


class Fenced(Halt):
    def __init__(self, me: Identity, later: Generation, folder: str) -> None:
        flag = " --standby" if me.must_return_as_standby else ""
        steps = f"start it with{flag} --peer and the address of a live node."
        if me.is_salvaged:
            steps = f"To join the site again, {steps}"
        else:
            steps = (
                f"Run `meshmq standby salvage --data {shlex.quote(folder)} --url LIVE_NODE` to "
                f"publish what only this node has. Then {steps}"
            )
        super().__init__(
            f"Node {me.name} is fenced: site {me.site} has gone on without it, in generation "
            f"{later.number}. Its files are kept. {steps}"
        )


def save(disk: Disk, identity: Identity) -> None:
    stored = records.record(msgspec.msgpack.encode(identity))
    # Version 1 has no generations, so it must refuse the folder rather than ignore them.
    version = max(identity.version, 2 if identity.generation or identity.fenced_by else 1)
    replace_file(disk, NAME, [records.preamble(_KIND, version), stored])


def read(disk: Disk) -> Identity:
    """Raises Damaged or NewerFormat."""
    if NAME not in disk.names():
        raise records.Damaged(disk.path(NAME), 0, "the file is missing")
    return records.read_header(records.read_records(disk, NAME, _KIND), Identity, disk.path(NAME))


def start(disk: Disk, site: str | None, name: str | None, new_id: str) -> Identity:
    """Count one more start of the folder's node, or create an identity if the folder has none."""
    folder = disk.path("")
    if is_used(disk):
        identity = read(disk)
    else:
        identity = Identity(new_id, "", DEFAULT_SITE)
        hard_state.create(disk, hard_state.HardState())
    if identity.fenced_by is not None:
        raise Fenced(identity, identity.fenced_by, folder)
    if not (identity.incarnation or identity.founders):
        identity.site = site or identity.site  # A node that never joined may have had it wrong.
    if not identity.name:  # A new or restored folder gets its name at its first start.
        identity.name, identity.site = name or f"node-{identity.id[:6]}", site or identity.site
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


def is_used(disk: Disk) -> bool:
    return any(name in (NAME, snapshot.NAME) or serial_of(name) for name in disk.names())
