"""A node's connections to other nodes: who is at the other end, and detecting who has gone.

Each pair has a connection for data, and one for urgent frames that must not wait behind data. If
both ends dial there are two of each. Either will do, as every connection carries frames both ways.
"""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

import structlog
from msgspec.structs import replace

from meshmq.addresses import Address
from meshmq.errors import Problem, invalid
from meshmq_mesh.channel import Channel
from meshmq_mesh.dialler import CONNECT_S, Dial, Dialler
from meshmq_mesh.handshake import Handshake, Hello
from meshmq_mesh.keyring import Keyring
from meshmq_mesh.link_status import Link, LinkTable, is_fault
from meshmq_mesh.network import Peer, Plane
from meshmq_mesh.tls_acceptor import TlsAcceptor

log = structlog.get_logger()

_TICK_S: Final = 0.25
_PEER_SILENCE_S: Final = 3.0
_LINK_SILENCE_S: Final = 5.0
_LINK_QUIET_S: Final = 1.0  # Routes then avoid the link if they can, though it is not yet given up.
_CHANNEL_SILENCE_S: Final = 15.0  # For one connection, while the peer's others still work.
_HANDSHAKE_S: Final = 2 * CONNECT_S
_HANDSHAKES_MAX: Final = 256
_UNPROVEN_S: Final = 3.0  # Time for the other end to learn of the same change of secrets.
_BACKED_UP_BYTES: Final = 2**20
_FROZEN_S: Final = 0.75
_CONGESTED_BYTES: Final = 16 * 2**20
_JAMMED_BYTES: Final = 32 * 2**20
_PLANES: Final = list(Plane)
_MESH: Final = Plane.MESH.value


class PeerListener(Protocol):
    def peer_up(self, peer: Peer) -> None: ...

    def peer_down(self, peer: str) -> None: ...

    def peer_quiet(self, peer: str, is_quiet: bool) -> None: ...

    def peer_frame(self, peer: str, plane: Plane, payload: memoryview) -> None:
        """May raise InvalidInput, which closes the connection."""

    def peer_drained(self) -> None:
        """Called once every frame of one read has been passed to `peer_frame`."""

    def address_reached(self, address: str, node: str) -> None:
        """Report which node, perhaps this one, answers at the address of a peer."""


@dataclass(slots=True)
class _Neighbour:
    peer: Peer
    boot: int
    refusal: Problem | None = None  # If set, the neighbour is disconnected at the next tick.
    data: list[Channel] = field(default_factory=list)
    urgent: list[Channel] = field(default_factory=list)


class ConnectionManager:
    def __init__(self, own: Hello, host: str, keyring: Keyring) -> None:
        self.acceptor = TlsAcceptor("node")  # Also dials, with TLS if it has a context.
        self.allows_plain = False  # Whether a connection beyond loopback may go without TLS.
        self.takes_links = True
        self.compress = False  # Whether to compress what is sent across links.
        self.waiting_bytes_max = 2**62  # For all connections together.
        self.links = LinkTable()
        self.own = own
        self._dialler = Dialler(self, host)
        self._keyring = keyring
        self._listener: PeerListener
        self._suspended: Problem | None = None
        self._channels: dict[Channel, None] = {}
        self._neighbours: dict[str, _Neighbour] = {}
        self._unflushed: dict[Channel, None] = {}
        self._waiting_bytes = 0  # The last count, plus all that was sent since.
        self._last_refusal: tuple[str, Problem] | None = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def dials(self) -> dict[tuple[Address, bool], Dial]:
        return self._dialler.dials

    @property
    def is_suspended(self) -> bool:
        return self._suspended is not None

    def start(self, listener: PeerListener) -> None:
        self._listener = listener
        self._watcher = asyncio.create_task(self._watch())

    def close(self) -> None:
        self.suspend(Problem("stopping", "This node is stopping."))
        self._dialler.close()
        if self._watcher is not None:
            self._watcher.cancel()

    def suspend(self, problem: Problem | None) -> None:
        """Close all connections, so that the others carry on without this node. None resumes."""
        self._suspended = problem
        if problem is not None:
            for channel in self._channels:
                channel.close(problem)

    def rekey(self, keyring: Keyring) -> None:
        if keyring != self._keyring:
            self._keyring = keyring
            for channel in list(self._channels):
                channel.rekey(keyring)

    def accept(self) -> Channel:
        """The protocol factory for the peer port."""
        return self._open_channel(self.own, is_dialler=False)

    def dial(self, addresses: set[Address], *, is_link: bool) -> None:
        """Keep connected to exactly these peers, or these nodes of other sites."""
        self._dialler.keep(addresses, is_link=is_link)

    def send(self, peer: str, plane: Plane, payload: bytes, *, urgent: bool = False) -> None:
        neighbour = self._neighbours.get(peer)
        if neighbour is not None and neighbour.data:
            channel = (neighbour.urgent if urgent and neighbour.urgent else neighbour.data)[0]
            channel.send(plane, payload, compress=self.compress and neighbour.peer.is_link)
            self._unflushed[channel] = None
            self._waiting_bytes += len(payload)

    def is_congested(self, peer: str) -> bool:
        return self._has_waiting(peer, _CONGESTED_BYTES)

    def is_jammed(self, peer: str) -> bool:
        return self._has_waiting(peer, _JAMMED_BYTES)

    def is_site_backed_up(self, may_fall_behind: Callable[[str], bool]) -> bool:
        """Whether the log's frames would wait long for a peer. Frozen peers do not count."""
        return self._waiting_bytes > _BACKED_UP_BYTES and any(
            data.waiting_bytes > _BACKED_UP_BYTES and data.silent_s < _FROZEN_S
            for each in self._neighbours.values()
            if not (each.peer.is_link or may_fall_behind(each.peer.id))
            for data in each.data[:1]
        )

    def _has_waiting(self, peer: str, size: int) -> bool:
        neighbour = self._neighbours.get(peer)
        if not neighbour or not neighbour.data:
            return True
        if (waiting := neighbour.data[0].waiting_bytes) > size:
            return True
        # A connection may hold up to twice what is still free of the total limit, so that a few
        # slow peers cannot use it all up.
        limit = self.waiting_bytes_max
        return waiting > 2 * (limit - self._waiting_bytes) and waiting > max(
            2 * (limit - self.count_waiting()), 0
        )

    def count_waiting(self) -> int:
        self._waiting_bytes = sum(channel.waiting_bytes for channel in self._channels)
        return self._waiting_bytes

    def count(self, peer: str, what: str, amount: int) -> None:
        if peer in self.links:
            self.links[peer].counters[what] += amount

    def refuse(self, peer: str, problem: Problem) -> None:
        # Do not close yet: the other end needs our greeting to find the same problem.
        if peer in self._neighbours:
            self._neighbours[peer].refusal = self.links[peer].problem = problem

    def show_version(self, peer: str, version: int) -> None:
        if peer in self.links:
            self.links[peer].version = version

    def describe_links(self) -> list[dict[str, Any]]:
        """Each address that this node dials, and then each node of another site that dialled it."""
        dials = [self.dials[key] for key in sorted(self.dials) if self.dials[key].is_link]
        dialled = {dial.node for dial in dials}
        callers = [
            link for node, link in self.links.items() if link.has_called and node not in dialled
        ]
        return [
            *(
                self.links.get(dial.node or "", Link()).describe(str(dial.address), dial.problem)
                for dial in dials
            ),
            *(link.describe(None, None) for link in callers),
        ]

    def flush(self) -> None:
        """Write what this turn has sent, with one call for each connection."""
        if self._unflushed:
            unflushed, self._unflushed = self._unflushed, {}
            for channel in unflushed:
                channel.flush()

    def send_keep_alives(self) -> None:
        """Show every other node that this one is alive, in the midst of long work."""
        self.flush()
        for neighbour in self._neighbours.values():
            for channel in neighbour.urgent[:1]:
                channel.send(Plane.KEEP_ALIVE, b"")
                channel.flush()

    def _open_channel(self, own: Hello, *, is_dialler: bool) -> Channel:
        handshake = Handshake(replace(own, nonce=os.urandom(16)), is_dialler, self._keyring)
        handshake.takes_links = self.takes_links
        channel = Channel(self, handshake, allows_plain=self.allows_plain)
        in_handshake = sum(not other.handshake.is_done for other in self._channels)
        if self._suspended is not None:
            channel.close(self._suspended)
        elif in_handshake >= _HANDSHAKES_MAX and not is_dialler:
            channel.close(Problem("closed", "Too many connections are in their handshake."))
        self._channels[channel] = None
        return channel

    def open_dialled(self, dial: Dial, urgent: bool) -> Channel:
        own = replace(self.own, is_link=dial.is_link, urgent=urgent)
        channel = self._open_channel(own, is_dialler=True)
        if dial.is_link:
            channel.handshake.expected_site = self._keyring.site_at.get(dial.address)
        return channel

    def forget(self, channel: Channel) -> None:
        self._channels.pop(channel, None)

    def address_reached(self, address: str, node: str) -> None:
        self._listener.address_reached(address, node)

    def channel_ready(self, channel: Channel, other: Hello) -> None:
        if other.node == self.own.node:
            channel.close(Problem("closed", "The node dialled itself."))
            return
        own = channel.handshake.own
        peer = Peer(other.node, other.name, other.site, other.address, own.is_link)
        neighbour = self._neighbours.get(peer.id)
        if neighbour is not None and peer.is_link and not neighbour.peer.is_link:
            channel.close(Problem("closed", "A node cannot be both a peer and a link."))
            return
        # Start afresh if the node has restarted. Do so too if a node that proved only the link
        # secret took the id of this peer while it was down.
        if neighbour is not None and (neighbour.boot, neighbour.peer.is_link) != (
            other.boot,
            peer.is_link,
        ):
            self._drop(neighbour, Problem("closed", "It has restarted."))
        neighbour = self._neighbours.setdefault(peer.id, _Neighbour(peer, other.boot))
        (neighbour.urgent if own.urgent else neighbour.data).append(channel)
        if peer.is_link and not own.urgent and neighbour.refusal is None:
            link = self.links.connected(peer)
            link.has_called |= not channel.handshake.is_dialler
            channel.counters = link.counters
        if neighbour.data == [channel]:
            log.info(
                "linked" if peer.is_link else "peer is up", peer=peer.name, peer_site=peer.site
            )
            self._listener.peer_up(peer)

    def channel_frame(self, channel: Channel, plane: int, payload: memoryview) -> None:
        neighbour = self._neighbours.get(channel.peer_id or "")
        if neighbour is None or not neighbour.data or neighbour.refusal:
            return  # An urgent frame can outrun the data connection. Its sender repeats it.
        if plane > _MESH or (plane != _MESH and neighbour.peer.is_link):
            raise invalid("frame", f"This connection may not carry frames of plane {plane}.")
        self._listener.peer_frame(neighbour.peer.id, _PLANES[plane], payload)

    def channel_drained(self) -> None:
        self._listener.peer_drained()

    def channel_closed(self, channel: Channel) -> None:
        self.forget(channel)
        self._report_refusal(channel)
        neighbour = self._neighbours.get(channel.peer_id or "")
        if neighbour is None:
            return
        if channel in neighbour.data:
            # Frames may have been lost, so both ends must start afresh. On a connection that was
            # kept, our new greeting could arrive before the other end knew, and be forgotten.
            self._drop(neighbour, channel.problem or Problem("closed", "A connection broke."))
        elif channel in neighbour.urgent and channel.problem and is_fault(channel.problem):
            self._drop(neighbour, channel.problem)  # So that the link's state shows it.
        elif channel in neighbour.urgent:
            neighbour.urgent.remove(channel)
            if not (neighbour.data or neighbour.urgent):
                del self._neighbours[neighbour.peer.id]

    def _report_refusal(self, channel: Channel) -> None:
        problem = channel.problem
        if problem is None or channel.handshake.is_dialler:
            return  # A dialler reports through its Dial.
        if is_fault(problem) and self._last_refusal != (channel.remote, problem):
            self._last_refusal = channel.remote, problem
            log.warning("refused a node", address=channel.remote, reason=str(problem))

    def _drop(self, neighbour: _Neighbour, problem: Problem) -> None:
        del self._neighbours[neighbour.peer.id]
        problem = neighbour.refusal or problem
        if (link := self.links.get(neighbour.peer.id)) is not None:
            link.problem, link.is_quiet, link.version = link.problem or problem, False, None
        for channel in neighbour.data + neighbour.urgent:
            channel.close(problem)
        if neighbour.data:
            self._listener.peer_down(neighbour.peer.id)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            for channel in list(self._channels):
                channel.silent_s += _TICK_S
                channel.age_s += _TICK_S
                if not channel.handshake.is_done:
                    if channel.age_s > _HANDSHAKE_S:
                        channel.close(Problem("closed", "It did not finish the handshake."))
                elif channel.silent_s > _CHANNEL_SILENCE_S:
                    channel.close(Problem("closed", "The connection fell silent."))
                elif not channel.waiting_bytes:
                    channel.keep_alive()
                if channel.unproven_s is not None:
                    channel.unproven_s += _TICK_S
                    if channel.unproven_s > _UNPROVEN_S:
                        channel.close(channel.handshake.wrong_secret())
            for neighbour in list(self._neighbours.values()):
                self._check_silence(neighbour)

    def _check_silence(self, neighbour: _Neighbour) -> None:
        peer, channels = neighbour.peer, neighbour.data + neighbour.urgent
        silent_s = min(channel.silent_s for channel in channels)
        limit = _LINK_SILENCE_S if peer.is_link else _PEER_SILENCE_S
        if neighbour.refusal is not None or silent_s > limit:
            self._drop(neighbour, Problem("closed", f"It was silent for {limit:g} s."))
        elif peer.is_link and neighbour.data:
            link = self.links[peer.id]
            link.round_trip_s = next(filter(None, (each.round_trip_s for each in channels)), None)
            if link.is_quiet != (silent_s > _LINK_QUIET_S):
                link.is_quiet = not link.is_quiet
                self._listener.peer_quiet(peer.id, link.is_quiet)
