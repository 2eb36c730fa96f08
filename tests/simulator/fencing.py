"""Checks that a node of an earlier generation stops once it has a path to news of a later one."""

from tests.simulator.events import Violation

PATIENCE_S = 2.0
_ROUND_S = 0.25


class FencingWatch:
    def __init__(self, world):
        self._world = world
        self._since = {}  # When each end of a connection was first seen to lead to the news.
        self._watch()

    @property
    def is_waiting(self):
        """Whether a running node has a path to the news, and has yet to act on it."""
        return bool(self._informed_ends())

    def _watch(self):
        events = self._world.events
        events.after(_ROUND_S, self._watch)
        self._since = {end: self._since.get(end, events.now) for end in self._informed_ends()}
        for end, since in self._since.items():
            if events.now - since > PATIENCE_S:
                raise Violation(
                    f"fencing: {end.host} goes on in an old generation, which {end.other.host} "
                    "knows to have ended"
                )

    def _informed_ends(self):
        network = self._world.network
        if not network.has_lost_a_site:
            return []
        hosts = [each for each in self._world.hosts if each.is_up and not each.is_fenced]
        return [
            end
            for host in hosts
            for end in network.clear_ends(host)
            if (news := _news_for(host, end.other.host))
            and news.supersedes(host.core.fencing.generation)
        ]


def _news_for(host, far):
    """Return the generation of the host's site that the far end should tell it of."""
    if far.site is host.site:
        return far.core.fencing.generation if far.core.fencing.is_established else None
    # A node that is isolated or has no state opens no link. The second serves nobody, either.
    if host.core.status.is_isolated is False and far.core.status.is_isolated is False:
        return far.core.link_state.generations.get(host.site.name)
    return None
