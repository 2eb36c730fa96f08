"""Dials a node's links, and advertises them so that a removed link is not reported as down."""

from collections.abc import Callable
from math import inf

from meshmq.addresses import Address
from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_mesh.frames import DIALS_MAX
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.link_status import is_fault
from meshmq_mesh.network import Peer
from meshmq_node.cluster.node_status import NodeStatus

_PARTING_S = 0.3  # A removed link stays open this long, so that the news can cross it.


class LinkDialler:
    def __init__(
        self,
        status: NodeStatus,
        link_state: LinkStateDatabase,
        connection_manager: ConnectionManager,
        wake: Callable[[], None],
    ) -> None:
        self._status = status
        self._link_state = link_state
        self._wake = wake
        self._connection_manager = connection_manager
        self._hang_up_at = -inf

    def keep(self, addresses: set[Address]) -> None:
        """Call often, with the addresses of every link."""
        link_state, manager = self._link_state, self._connection_manager
        dials = {each.address: each for each in manager.dials.values() if each.is_link}
        links = (manager.links.get(dials[each].node or "") for each in addresses & dials.keys())
        sites = tuple(sorted({each.peer.site for each in links if each and each.peer})[:DIALS_MAX])
        if sites != link_state.own.dials:
            self._wake()
            if set(link_state.own.dials or ()) - set(sites):
                self._hang_up_at = self._status.clock.now + _PARTING_S
            link_state.advertise(dials=sites)
        is_parting = self._status.clock.now < self._hang_up_at
        manager.dial(addresses | dials.keys() if is_parting else addresses, is_link=True)
        for link in manager.links.values():
            if link.has_called and link.peer and link.problem and not is_fault(link.problem):
                link.has_called = self._may_call_again(link.peer)

    def _may_call_again(self, caller: Peer) -> bool:
        if caller.site not in self._status.known_sites():
            return False
        advert = self._link_state.adverts.get(caller.id)
        if advert is None:  # The caller has been gone for so long that its advert has expired.
            return caller.site not in self._status.routes.representatives
        return advert.dials is None or self._status.me.site in advert.dials
