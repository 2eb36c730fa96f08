"""The leader's measure of how far behind the standby is, and whether it is in reach."""

from bisect import bisect_right
from operator import itemgetter

from meshmq_consensus.leader import Leader
from meshmq_consensus.membership import Membership, held_by_most, is_majority
from meshmq_node.cluster.site_frames import StandbyReport

_SILENCE_S = 1.5
_SAMPLES_MAX = 1024


class LagMeter:
    """Every node has one, so that a new leader knows how far an absent standby had come."""

    def __init__(self) -> None:
        self._held: dict[str, int] = {}
        self._samples: list[tuple[int, float]] = []  # A commit index, and when it was first seen.

    def note(self, report: StandbyReport, now: float) -> None:
        self._held = report.held
        samples = self._samples
        if not samples or report.commit_index > samples[-1][0]:
            samples.append((report.commit_index, now))
        del samples[: bisect_right(samples, report.held_by_most, key=itemgetter(0))]
        if len(samples) > _SAMPLES_MAX:
            del samples[1::2]

    def measure(
        self,
        leader: Leader,
        membership: Membership,
        connected: dict[str, None],
        commit_index: int,
        now: float,
    ) -> StandbyReport:
        held, heard = {}, set()
        for node in (each.id for each in membership.members if each.is_standby):
            if (progress := leader.followers.get(node)) is None:  # It leads, during a swap.
                held[node] = commit_index
                heard.add(node)
                continue
            # After a reconnection the leader knows nothing until its probe is answered.
            held[node] = progress.match_index or self._held.get(node, 0)
            if node in connected and now - progress.heard_at < _SILENCE_S:
                heard.add(node)
        group = membership.standbys or list(held)
        most = held_by_most([held[each] for each in group])
        since = next((at for index, at in self._samples if index > most), now)
        return StandbyReport(
            held, most, commit_index, now - since, is_in_reach=is_majority(heard, group)
        )
