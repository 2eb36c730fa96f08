"""Keeps a node connected to the addresses that it is given, with a pause between attempts."""

import asyncio
import random
from dataclasses import dataclass, field
from typing import Protocol

import structlog

from meshmq.addresses import Address, why_unusable
from meshmq.errors import MeshMQError, Problem
from meshmq_mesh.channel import Channel
from meshmq_mesh.handshake import Hello
from meshmq_mesh.link_status import LinkTable, is_fault
from meshmq_mesh.tls_acceptor import TlsAcceptor

log = structlog.get_logger()

CONNECT_S = 5.0
_BACK_OFF_MIN_S = 0.02
_BACK_OFF_MAX_S = 0.5
_REFUSED_BACK_OFF_S = 5.0


@dataclass(slots=True)
class Dial:
    """An address that this node keeps connected to."""

    address: Address
    is_link: bool
    problem: Problem | None = None
    node: str | None = None  # The node's id, once it has answered.
    is_up: bool = False
    tasks: list["asyncio.Task[None]"] = field(default_factory=list)


class ConnectionOwner(Protocol):
    """What the dialler needs from the connection manager."""

    own: Hello
    acceptor: TlsAcceptor
    links: LinkTable

    @property
    def is_suspended(self) -> bool: ...

    def open_dialled(self, dial: Dial, urgent: bool) -> Channel: ...

    def forget(self, channel: Channel) -> None: ...

    def address_reached(self, address: str, node: str) -> None: ...


class Dialler:
    def __init__(self, owner: ConnectionOwner, host: str) -> None:
        self.dials: dict[tuple[Address, bool], Dial] = {}  # By address, and whether it is a link.
        self._owner = owner
        self._host = host

    def close(self) -> None:
        for key in list(self.dials):
            self._stop_dialling(key)

    def keep(self, addresses: set[Address], *, is_link: bool) -> None:
        """Dial exactly these peers, or these links, and stop dialling the others of that kind."""
        for address, link in list(self.dials):
            if link == is_link and address not in addresses:
                self._stop_dialling((address, link))
        for address in addresses:
            if (address, is_link) not in self.dials:
                dial = self.dials[address, is_link] = Dial(address, is_link)
                dial.tasks = [
                    asyncio.create_task(self._redial(dial, urgent)) for urgent in (False, True)
                ]

    def _stop_dialling(self, key: tuple[Address, bool]) -> None:
        for task in self.dials.pop(key).tasks:
            task.cancel()

    async def _redial(self, dial: Dial, urgent: bool) -> None:
        pause = _BACK_OFF_MIN_S
        while True:
            channel = await self._connect(dial, urgent)
            if channel.peer_id == self._owner.own.node:
                return
            link = self._owner.links.get(channel.peer_id or "")
            problem = link.problem if link and link.problem else channel.problem
            is_refusal = problem is not None and is_fault(problem)
            if not urgent and problem is not None:
                if problem != dial.problem and not self._owner.is_suspended:
                    event = "link is down" if dial.is_link else "peer is down"
                    report = log.warning if is_refusal or dial.is_up else log.info
                    report(event, address=str(dial.address), reason=str(problem))
                dial.problem, dial.is_up = problem, False
            limit = _REFUSED_BACK_OFF_S if is_refusal else _BACK_OFF_MAX_S
            has_lasted = channel.peer_id and channel.age_s >= 1
            pause = _BACK_OFF_MIN_S if has_lasted else min(pause * 1.5, limit)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _connect(self, dial: Dial, urgent: bool) -> Channel:
        """Return the connection once it has closed. The name is resolved anew each time."""
        owner = self._owner
        channel = owner.open_dialled(dial, urgent)
        # Nodes that share a machine then show under their own loopback addresses.
        is_local = all(host.startswith("127.") for host in (self._host, dial.address.host))
        try:
            async with asyncio.timeout(CONNECT_S):
                await owner.acceptor.dial(
                    channel, dial.address, (self._host, 0) if is_local else None
                )
            await self._follow(dial, channel, urgent)
        except MeshMQError as error:
            channel.close(error.problem)
        except OSError as error:
            channel.close(Problem("unreachable", f"It cannot be reached: {why_unusable(error)}."))
        finally:
            channel.close(Problem("stopping", "This node no longer dials it."))
            owner.forget(channel)
        return channel

    async def _follow(self, dial: Dial, channel: Channel, urgent: bool) -> None:
        await channel.settled.wait()
        other = channel.handshake.other
        if channel.peer_id is not None and other is not None and not urgent:
            dial.node, dial.problem, dial.is_up = other.node, None, True
            if not dial.is_link:
                self._owner.address_reached(str(dial.address), other.node)
        await channel.closed.wait()
