"""Commits which sites are out of reach, so that MQTT groups get their messages at the others."""

from meshmq_mesh.topology import Routes
from meshmq_node.cluster.batching import Batcher
from meshmq_node.statemachine.commands import OutOfReach
from meshmq_node.statemachine.state import State


class ReachReporter:
    """The leader's task for one term."""

    def __init__(self, state: State, batcher: Batcher) -> None:
        self._state = state
        self._batcher = batcher
        self._is_waiting = False

    def step(self, routes: Routes) -> None:
        state = self._state
        if self._is_waiting or not state.sites or state.version < 2:
            return
        lost = [
            name
            for name, site in state.sites.items()
            if site.is_known and not _would_store(routes, name)
        ]
        if (sites := tuple(sorted(lost))) != state.remote_sites.out_of_reach:
            self._is_waiting = True
            self._batcher.submit_as_leader(OutOfReach(sites), self._answered)

    def _answered(self, _: object) -> None:
        self._is_waiting = False


def _would_store(routes: Routes, site: str) -> bool:
    if not (site in routes.sites and routes.is_led(site)):
        return False
    return not routes.is_quiet(routes.representatives[site].node)
