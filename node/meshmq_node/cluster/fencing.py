"""What a node does when it hears of a later generation of its site: it follows, or it is fenced."""

from collections.abc import Callable

import structlog

from meshmq_consensus.elections import era_of
from meshmq_consensus.log import Log
from meshmq_consensus.replica import Replica
from meshmq_mesh.generations import TERMS_MAX, Fork, Generation
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_node.cluster import identity
from meshmq_node.cluster.identity import Identity
from meshmq_node.statemachine.effects import Published, Result
from meshmq_node.statemachine.producers import doubt_exports
from meshmq_node.statemachine.salvage.forks import doubt_refusals
from meshmq_node.statemachine.state import State

log = structlog.get_logger()


def fork_of(stored: Log, committed: int) -> Fork:
    """Describe a log from which a new generation begins."""
    return Fork(committed, stored.last_index, tuple(stored.terms_after(committed)[-TERMS_MAX:]))


def is_in_doubt(stored: Log, fork: Fork) -> bool:
    """Whether the old voters could commit without the standby, as far as its log shows.

    They may have lost or replaced a change to sync mode that is not known to be committed.
    """
    return not all(stored.membership_at(at).awaits_standby for at in (fork.committed, fork.last))


def generation_of(state: State) -> Generation:
    """A site stores no record of its first generation, nor of those that version 1 began."""
    if state.generations:
        return state.generations[-1]
    return Generation(tuple(name for _, name in state.incarnations), len(state.incarnations))


class Fencing:
    def __init__(
        self,
        me: Identity,
        replica: Replica,
        link_state: LinkStateDatabase,
        state: Callable[[], State],
    ) -> None:
        # This node was still empty when its region was left behind, so it must not get a vote.
        self.is_left_behind = False
        self._me = me
        self._replica = replica
        self._link_state = link_state
        self._state = state
        self._shared: tuple[object, ...] = ()  # What the link-state database was last given.

    @property
    def generation(self) -> Generation:
        """The generation that this node follows. Its state may not have reached it yet."""
        me, state = self._me, self._state()
        if me.generation is not None:
            return me.generation
        return generation_of(state) if state.incarnations else Generation((me.incarnation,))

    @property
    def is_isolated(self) -> bool | None:
        """None until this node has applied the beginning of its generation."""
        state = self._state()
        is_committed = state.incarnations and state.incarnation == self._me.incarnation
        return state.is_isolated if is_committed else None

    @property
    def is_established(self) -> bool:
        """Whether this node's generation is committed and live, and so may fence others."""
        return self.is_isolated is False

    def step(self) -> None:
        """Call before links are opened, so that their greetings name every generation."""
        me, state, link_state = self._me, self._state(), self._link_state
        if me.generation is not None:
            self._replica.enter_era(me.generation.term)
        shared = state.site_generations, state.generations, state.is_isolated
        if shared != self._shared:
            self._shared = shared
            link_state.learn_generations(state.site_generations)
            if state.generations and not state.is_isolated:
                link_state.learn_generations({me.site: state.generations[-1]})
        if (heard := link_state.generations.get(me.site)) is not None:
            self.hear(heard, is_established=True)

    def hear(self, heard: Generation, *, is_established: bool) -> None:
        """The caller repeats what it has heard, since a busy node puts it off."""
        me, replica = self._me, self._replica
        if me.fenced_by or not me.incarnation or heard.incarnation == me.incarnation:
            return
        is_later = is_established and heard.supersedes(self.generation)
        is_empty = replica.store.header is None and replica.store.damage is None
        if self._may_inherit(heard) or (is_later and is_empty):
            if not (replica.is_catching_up and replica.store.jobs):
                self.is_left_behind = bool(heard.heirs) and me.id not in heard.heirs
                self.enter(heard)
        elif is_later:
            # Pass the news on, since the other old nodes could go on without this one.
            self._link_state.learn_generations({me.site: heard})
            me.fenced_by = heard
            identity.save(replica.store.disk, me)

    def enter(self, generation: Generation) -> None:
        me, replica = self._me, self._replica
        replica.forget_download()
        me.generation, me.incarnation, me.founders = generation, generation.incarnation, ()
        identity.save(replica.store.disk, me)
        replica.enter_era(generation.term)
        log.warning("following a new generation of the site", generation=generation.number)

    def doubt_inherited(self, results: list[Result]) -> None:
        """Call with the results of an entry that comes before this node's generation began.

        That generation's first command doubts them in the state, but this node answers sooner.
        """
        if (generation := self._me.generation) is None:
            return
        for each in results:
            if isinstance(each, Published):
                each.outcomes[:] = doubt_refusals(each.outcomes)
                if is_in_doubt(self._replica.log, generation.fork):
                    each.outcomes[:] = doubt_exports(each.outcomes, generation.fork.committed)

    def _may_inherit(self, heard: Generation) -> bool:
        """Whether this node was promoted, and the new log has all that is committed here."""
        me, replica, state = self._me, self._replica, self._state()
        if me.id not in heard.heirs or era_of(heard.term) < era_of(replica.log.term):
            return False
        # A takeover that came to nothing leaves the state in the incarnation before it.
        own = me.incarnation, *(name for _, name in state.incarnations[-1:])
        index = replica.commit_index
        return any(each in own for each in heard.incarnations[-2:-1]) and heard.fork.includes(
            replica.log.term_at(index) or 0, index
        )
