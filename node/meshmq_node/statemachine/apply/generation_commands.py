"""Begins a new generation of this site, and remembers those of other sites."""

from meshmq_mesh.generations import Generation, news_in
from meshmq_node.statemachine.commands import RememberGeneration
from meshmq_node.statemachine.salvage import forks
from meshmq_node.statemachine.state import State

_GENERATIONS_KEPT = 16  # An old node's folder can be salvaged for this many.


def begin(state: State, generation: Generation, first_index: int, *, is_in_doubt: bool) -> None:
    """The new incarnation keeps ids, outbox numbers and epochs apart from the old nodes' own.

    `is_in_doubt` says that those nodes may have replaced the last entries that it began with.
    """
    state.raise_version(2)  # Version 1 cannot store a generation.
    state.generations = (*state.generations, generation)[-_GENERATIONS_KEPT:]
    state.begin(generation.incarnation, first_index)
    state.advance_epochs(generation.started_ms)
    if is_in_doubt:
        # They may then have sent other messages under the same outbox numbers. Other sites would
        # drop ours as repeats, so none of ours may be reported as already accepted.
        state.producers.doubt_exports_after(generation.fork.committed)
        state.accepted_keys.forget_exports_after(generation.fork.committed)
        # They may also have activated a consumer at another site, whose lease is still running.
        for queue in state.queues():
            if queue.settings.remote_sites and queue.has_owners:
                queue.fences.append(queue.epoch)
                state.dirty_queues[queue] = None
    forks.record_fork(state, generation.incarnations[-2], generation.fork, is_in_doubt=is_in_doubt)


def remember(state: State, command: RememberGeneration) -> None:
    known = state.site_generations
    if news := news_in({command.site: command.generation}, known):
        state.site_generations = known | news
