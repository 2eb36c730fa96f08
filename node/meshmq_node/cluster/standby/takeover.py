"""A forced promotion: the standby node with the longest log begins a generation without the rest.

In sync mode, most standby nodes have every accepted message. Most of them also vote for the winner,
and from then on refuse the old leader. So the winner has it all, and the old region adds nothing.
"""

from random import Random

from msgspec.structs import replace

from meshmq.errors import Problem
from meshmq_consensus.elections import era_of, takeover_term
from meshmq_consensus.membership import is_majority
from meshmq_consensus.replica import Replica
from meshmq_mesh.generations import Generation
from meshmq_node.cluster import fencing
from meshmq_node.cluster.fencing import Fencing
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.site_frames import Position, TakeOver
from meshmq_node.cluster.standby import problems
from meshmq_node.statemachine import commands, formats
from meshmq_node.statemachine.entries import make_entry

ATTEMPT_S = 1.5  # How long a candidate is given, before it or another may try again.


def _could_win(node: str, here: dict[str, Position], standbys: list[str]) -> bool:
    """A node that lost entries to damage neither stands, nor votes for a log without them."""
    last = here[node].last
    voters = [each for each in here if last >= max(here[each].last, here[each].floor)]
    return node in voters and is_majority(voters, standbys)


class Takeover:
    def __init__(
        self, status: NodeStatus, replica: Replica, fence: Fencing, random: Random
    ) -> None:
        self.positions: dict[str, Position] = {}  # Of the other standby nodes that are connected.
        self._status = status
        self._replica = replica
        self._fencing = fence
        self._random = random
        self._busy_until = 0.0

    @property
    def position(self) -> Position:
        stored = self._replica.log
        is_undecided = era_of(stored.term) > era_of(stored.last[0])
        backs = stored.vote if is_undecided and stored.vote != self._replica.id else None
        return Position(stored.last, stored.floor, self._status.state.now_ms, backs)

    @property
    def is_in_doubt(self) -> bool:
        replica = self._replica
        return fencing.is_in_doubt(replica.log, fencing.fork_of(replica.log, replica.commit_index))

    def choose(self) -> tuple[str, Position] | Problem:
        """Return the node that should take over. The election would fail for a shorter log."""
        me, membership = self._status.me, self._replica.log.membership
        if not membership.standbys:
            return problems.NO_STANDBY
        names = {each: membership.by_id[each].name for each in membership.standbys}
        if not membership.is_standby(me.id):
            return problems.not_standby(me.name, names.values())
        known = self.positions | {me.id: self.position}
        here = {node: known[node] for node in names if node in known}
        able = [node for node in here if _could_win(node, here, membership.standbys)]
        # A vote may yet make its candidate the winner, which a voter that had since stood in a
        # later era could never follow. So it is that candidate which tries again.
        if free := [node for node in able if here[node].backs not in able]:
            node = max(free, key=lambda each: (here[each].last, each))
            return node, here[node]
        if able:  # Some of the positions are out of date.
            return problems.UNDER_WAY
        absent = [name for node, name in names.items() if node not in here]
        return problems.too_few(absent or ["a sound copy"])

    def begin(self, request: TakeOver) -> Problem | None:
        status, replica = self._status, self._replica
        membership, now = replica.log.membership, status.clock.now
        if request.incarnation != status.me.incarnation or now < self._busy_until:
            return problems.UNDER_WAY
        if replica.id not in membership.standbys or replica.leading or replica.is_catching_up:
            return problems.BUSY
        if self.position.backs is not None:  # Whoever chose this node may not know of its vote.
            chosen = self.choose()
            if isinstance(chosen, Problem) or chosen[0] != replica.id:
                return problems.UNDER_WAY
        self._busy_until = now + ATTEMPT_S / 2
        generation = self._parent().successor(
            self._random.randbytes(8).hex(),
            status.clock.wall_ms,
            fencing.fork_of(replica.log, replica.commit_index),
            takeover_term(replica.log.term),
            tuple(each.id for each in membership.members if each.is_standby),
        )
        command = commands.BeginGeneration(generation, self.is_in_doubt)
        batch = commands.Batch(replica.id, 0, commands.UNNUMBERED, [command])
        entry = make_entry(status.state.now_ms, formats.encode(batch, 2))
        replica.take_over(entry, lambda: self._fencing.enter(generation))
        return None

    def _parent(self) -> Generation:
        """The generation whose log this node has. Salvage looks for it in the new one's record."""
        followed = self._fencing.generation
        # A takeover's command follows the no-op that opens its term. If this log lacks it, that
        # winner was lost before it had committed anything.
        if followed.heirs and self._replica.log.last < (followed.term, followed.fork.last + 2):
            earlier = followed.incarnations[:-1]
            return replace(followed, incarnations=earlier, number=followed.number - 1)
        return followed
