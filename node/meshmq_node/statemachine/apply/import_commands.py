"""The command that takes messages from other sites."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from meshmq.envelope_bytes import by_topic, count_topics
from meshmq.topics import QUEUE_PREFIX
from meshmq.wire import DeadLetter
from meshmq_node.statemachine.apply import exclusions, message_lifecycle, publish_commands
from meshmq_node.statemachine.commands import Import
from meshmq_node.statemachine.effects import ImportGap
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.mqtt import retained_commands
from meshmq_node.statemachine.queues import attribute_reading
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, Run
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.rules import seen_topics
from meshmq_node.statemachine.sites import remote_queues
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

_MISSED_MAX = 2**62  # Another site supplies the numbers, and a snapshot must be able to hold them.
_UNWANTED = DeadLetter("unwanted", "")


def import_messages(state: State, command: Import, arrival: Run) -> None:
    """Take another site's messages, each once and in order. They are never exported again."""
    if (repeats := _count_repeats(state, command)) is None:
        return
    tenant = state.tenants[command.tenant]
    site, stamp, flags = state.sites[command.site], command.stamp, command.note
    origin = tenant.name, stamp.incarnation, 0
    origin_position = stamp.index << ORDINAL_BITS | stamp.ordinal
    # An origin whose clock is ahead must not be able to stretch a delay.
    counted_from = replace(stamp, time_ms=min(stamp.time_ms, state.now_ms))
    is_bare = not attribute_reading.any_in(command.envelopes)
    for route, first, end in _runs(state, tenant, command, repeats):
        is_untaken = not (route.queues or flags.is_optional)
        # A message that a selector rejected still had a subscriber, so it is no dead letter.
        is_dead = is_untaken and not route.is_selective
        copies = len(route.queues) + is_dead
        some = command.envelopes[first:end]
        attributes = publish_commands.attributes_for(route, some, counted_from, is_bare=is_bare)
        whole = tenant.has_import_room(arrival.cut(first, end).size * copies)
        for start, stop in [(first, end)] if whole else [(n, n + 1) for n in range(first, end)]:
            run = arrival.cut(start, stop)
            # One message always fits into empty queues, or a large one would wait for ever.
            if tenant.queued_bytes and not tenant.has_import_room(run.size * copies):
                return
            state.history.count(stop - start)
            seen: dict[bytes, int] = {}
            count_topics(command.envelopes[start:stop], seen)
            seen_topics.record(tenant.rule_table.seen, list(seen.items()), state.now_ms)
            low, high = origin_position + start, origin_position + stop
            state.history.record(Event.IMPORTED, origin, low, high, run.position)
            if route.unselected:
                exclusions.record_unselected(state, tenant.name, route, run)
            own = attributes if is_bare else attributes.cut(start - first, stop - first)
            publish_commands.put(state, tenant, route, run, own)
            if is_dead:
                message_lifecycle.enqueue(state, tenant.dead_queue, run, dead_letter=_UNWANTED)
            elif is_untaken and state.version > 1:
                site.unselected += stop - start
            if flags.is_retained:
                kept = command.envelopes[start:stop]
                retained_commands.keep(state, tenant, stamp.skip(start), kept, run, flags)
            site.imported[command.tenant, command.stream] = command.number + stop


def keep_as_dead(state: State, command: Import, arrival: Run) -> None:
    """Dead-letter an import that cannot be applied, since its origin has accepted the messages."""
    if (repeats := _count_repeats(state, command)) is not None:
        count, dead_queue = len(command.envelopes), state.tenants[command.tenant].dead_queue
        message_lifecycle.enqueue(
            state, dead_queue, arrival.cut(repeats, count), dead_letter=_UNWANTED
        )
        state.sites[command.site].imported[command.tenant, command.stream] = command.number + count


def _count_repeats(state: State, command: Import) -> int | None:
    """Record any gap in the stream, and return how many of the messages were imported before.

    Returns None if none of the messages is to be stored.
    """
    if command.tenant not in state.tenants:
        return None  # The messages wait at their origin until a tenant of this name exists here.
    site, key = state.site(command.site), (command.tenant, command.stream)
    if command.term > site.terms.get(command.stream, 0):
        site.terms[command.stream] = command.term
    first_number, lowest = command.held
    expected = site.imported.get(key, first_number)
    if expected < lowest:
        state.effects.append(ImportGap(site.name, command.tenant, lowest - expected))
        site.missed = min(site.missed + lowest - expected, _MISSED_MAX)
        if state.generations:
            state.salvage.record_gap((site.name, *key), expected, lowest)
        expected = lowest
    site.imported[key] = expected
    end = command.number + len(command.envelopes)
    if not command.number <= expected < end:
        return None  # If earlier ones were lost on the way, the origin will send all again.
    if is_for_deleted_tenant(state, command):
        site.imported[key] = site.refused[key] = end  # The origin keeps them as dead letters.
        return None
    return expected - command.number


def is_for_deleted_tenant(state: State, command: Import) -> bool:
    """Whether the origin routed them by the subscriptions of an earlier tenant of this name."""
    routing, deletion = command.routing, state.deleted_tenants.get(command.tenant)
    if routing is None or deletion is None:
        return False
    if routing.incarnation == deletion.incarnation:
        return routing.version < deletion.version
    known = [name for _, name in state.incarnations]
    if routing.incarnation not in known:
        # That incarnation was lost in a restore, and may never have seen the deletion. The origin
        # keeps the messages.
        return True
    return known.index(routing.incarnation) < known.index(deletion.incarnation)


def _runs(
    state: State, tenant: Tenant, command: Import, start: int
) -> Iterator[tuple[Route, int, int]]:
    """Yield runs of imported messages with their local routes.

    The origin accepted them, so one that is no longer wanted or allowed gets an empty route, and
    becomes a dead letter.
    """
    policy, envelopes, flags = state.remote_sites.policy, command.envelopes, command.note
    if command.queue:
        yield from by_topic(envelopes, partial(_addressed_route, state, tenant, command), start)
        return
    for route, first, end in publish_commands.routed_runs(
        state, tenant, envelopes, command.stamp, start
    ):
        local = route
        if flags.is_copy:
            local = Route()
        elif route.sites or flags.passed_over:
            # The origin has chosen each MQTT group's site, so this site's own choice is void.
            matching = route.queues + route.passed_over
            queues = tuple(each for each in matching if each.name not in flags.passed_over)
            local = route._replace(queues=queues, sites=(), flags=())
        is_turned_down = local.is_selective and not local.queues and state.version > 1
        may_be_bound = not (local.queues or flags.is_copy) and tenant.exchanges.binding_count > 0
        if policy.imports is None and not (is_turned_down or may_be_bound):
            yield local, first, end
            continue
        for topic, low, high in by_topic(envelopes[first:end], str):
            if not policy.may_import(topic):
                yield Route(), first + low, first + high
            elif is_turned_down or (may_be_bound and tenant.exchanges.may_turn_down(topic)):
                # A binding, like a selector, may turn down what its patterns have asked for.
                is_lost = _may_have_lost_its_queue(state, tenant, command, topic)
                yield local._replace(is_selective=not is_lost), first + low, first + high
            else:
                yield local, first + low, first + high


def _addressed_route(state: State, tenant: Tenant, command: Import, topic: str) -> Route:
    queue = tenant.queues.get(command.queue)
    is_refused = remote_queues.refusal(queue, command.queue, command.site) is not None
    if is_refused or not state.remote_sites.policy.may_import(topic):
        return Route()
    route = tenant.route(own_topic := QUEUE_PREFIX + command.queue)
    # A message with another topic was moved here, and a move adds nothing to the replay log.
    return route if topic == own_topic else route._replace(is_logged=False)


def _may_have_lost_its_queue(state: State, tenant: Tenant, command: Import, topic: str) -> bool:
    if (routing := command.routing) is None:
        return tenant.withdrawn.was_wanted_at(topic, command.stamp.time_ms)
    if routing.incarnation != state.incarnation:
        return True  # A restore may have taken the queue away without a trace.
    return tenant.withdrawn.may_have_been_wanted(topic, routing.version)
