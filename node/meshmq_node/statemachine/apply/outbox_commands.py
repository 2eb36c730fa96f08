"""Commands that empty an outbox, by forwarding or dead-lettering, and that send dead letters back.

No limit refuses such a dead letter, since the tenant holds no more than before.
"""

from collections.abc import Iterator

from meshmq.wire import DeadLetter
from meshmq_node.statemachine import problems, work
from meshmq_node.statemachine.apply import message_lifecycle
from meshmq_node.statemachine.commands import Move, Reclaim, Release, Withhold
from meshmq_node.statemachine.effects import Moved
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.sites.forwarding_flags import NO_FLAGS, Addressed
from meshmq_node.statemachine.sites.remote_sites import Outbox, Review
from meshmq_node.statemachine.state import State


def release(state: State, command: Release) -> None:
    if (outbox := _find(state, command)) is not None:
        withheld = outbox.withheld
        _release_prefix(state, outbox, command, Event.ACKNOWLEDGED)
        state.sites[command.site].discarded += withheld - outbox.withheld


def reclaim(state: State, command: Reclaim) -> None:
    if (outbox := _find(state, command)) is None:
        return
    start, end = outbox.lowest, outbox.releasable_end(command.stream, command.end)
    if command.is_forgotten:
        dead_letter = DeadLetter("site-forgotten", outbox.place[1])
    else:
        dead_letter = DeadLetter("unwanted", "")
    runs = list(_dead_letters(outbox, start, end, dead_letter, keeps_optional=command.is_forgotten))
    _release_prefix(state, outbox, command, Event.DEAD_LETTERED)
    state.sites[command.site].discarded += outbox.lowest - start
    dead_queue = state.tenants[command.tenant].dead_queue
    for run, mark in runs:
        message_lifecycle.enqueue(state, dead_queue, run, dead_letter=mark)


def withhold(state: State, command: Withhold) -> None:
    outbox = _find(state, command)
    if outbox is None or (review := outbox.review) is None or review.index != command.review:
        return  # The export list has changed again, and the review has started over.
    start = max(review.start, command.end)
    outbox.review = Review(review.index, start, review.end) if start < review.end else None
    tenant, dead_letter = state.tenants[command.tenant], DeadLetter("not-exported", outbox.place[1])
    for span in [each for barred in command.ranges for each in outbox.backlog.held.within(*barred)]:
        state.work.add(work.RUN_NS)
        runs = list(_dead_letters(outbox, *span, dead_letter, keeps_optional=True))
        state.history.record(Event.DEAD_LETTERED, outbox.place, *span)
        tenant.outbox_bytes -= outbox.withhold(*span)
        for run, mark in runs:
            message_lifecycle.enqueue(state, tenant.dead_queue, run, dead_letter=mark)


def move_to_outbox(state: State, source: Queue, command: Move) -> Moved:
    """Move dead letters back into an outbox.

    The leader reviews them, so any that the export list still forbids are withheld again.
    """
    tenant, name = state.tenants[source.tenant], QueueKind.OUTBOX.short_name(command.target)
    if name not in state.sites or not state.sites[name].is_known:
        return Moved(0, problems.origin_gone(command.target))
    state.outbox(name, tenant.name)
    count, problem = 0, None
    for sequence in (at for start, end, _ in command.messages for at in range(start, end)):
        if sequence in source.backlog.held:
            (run,) = source.backlog.runs(sequence, sequence + 1)
            refusal = tenant.refusal(Route(sites=(name,)), run.sizes)
            if refusal is not None and refusal.code != problems.TENANT_FULL:
                problem = problems.left_in_place(refusal)
                break
            message_lifecycle.force_remove(state, source, sequence, sequence + 1, Event.MOVED)
            state.export(tenant, name, run, NO_FLAGS)
            count += 1
    state.review_newest(name, tenant.name, count)
    return Moved(count, problem)


def _dead_letters(
    outbox: Outbox, start: int, end: int, mark: DeadLetter, *, keeps_optional: bool
) -> Iterator[tuple[Run, DeadLetter]]:
    """Yield the outbox's messages that should become dead letters.

    A copy of a retained message never should, since this site still retains the original. One that
    was sent to a remote queue names that as its origin, so that it can be sent back there.
    """
    for number, stop in outbox.backlog.held.within(start, end):
        while number < stop:
            flags, flags_end = outbox.flags.at(number)
            if not flags.is_copy and (keeps_optional or not flags.is_optional):
                own = DeadLetter(mark.reason, flags.name) if isinstance(flags, Addressed) else mark
                for run in outbox.backlog.runs(number, min(flags_end, stop)):
                    yield run, own
            number = flags_end


def _find(state: State, command: Release | Reclaim | Withhold) -> Outbox | None:
    site = state.sites.get(command.site) if command.tenant in state.tenants else None
    return site.outboxes.get(command.tenant) if site else None


def _release_prefix(state: State, outbox: Outbox, command: Release | Reclaim, event: Event) -> None:
    end = outbox.releasable_end(command.stream, command.end)
    for span in outbox.backlog.held.within(outbox.lowest, end):
        state.history.record(event, outbox.place, *span)
    state.tenants[command.tenant].outbox_bytes -= outbox.release(command.stream, command.end)
