"""Mutants: deliberate bugs that only a run with exchanges can show.

Each takes a pytest MonkeyPatch, and returns a pattern for the violation that must catch it.
"""

from msgspec.structs import replace

from meshmq_node.gateway.declarations import Declarations
from meshmq_node.statemachine.apply import dead_letter_exchanges, message_lifecycle
from meshmq_node.statemachine.exchanges import apply_commands, routes
from meshmq_node.statemachine.exchanges.dead_letters import PENDING_QUEUE
from meshmq_node.statemachine.exchanges.patterns import KeyTest
from meshmq_node.statemachine.exchanges.table import ExchangeTable
from meshmq_node.statemachine.history.message_history import Event


def leaving_a_published_dead_letter_pending(patch):
    remove = message_lifecycle.remove

    def remove_unless_published(state, queue, start, end, event):
        if (queue.name, event) != (PENDING_QUEUE, Event.ACKNOWLEDGED):
            remove(state, queue, start, end, event)

    patch.setattr(message_lifecycle, "remove", remove_unless_published)
    return "dead letter: .* be pending"


def dropping_a_dead_letter_that_no_queue_takes(patch):
    def drop(state, tenant, pending, start, end):
        message_lifecycle.remove(state, pending, start, end, Event.DROPPED)

    patch.setattr(dead_letter_exchanges, "_keep", drop)
    return "loss: the dead-letter queue lacks"


def losing_a_binding_from_a_snapshot(patch):
    capture = ExchangeTable.capture

    def capture_all_but_one(table):
        whole = capture(table)
        return whole and replace(whole, bindings=whole.bindings[1:])

    patch.setattr(ExchangeTable, "capture", capture_all_but_one)
    return "(snapshot|bindings|agreement):"


def exporting_from_a_local_exchange(patch):
    extended = routes._extended

    def extended_with_sites(route, *rest):
        return extended(route, *rest)._replace(sites=route.sites, flags=route.flags)

    patch.setattr(routes, "_extended", extended_with_sites)
    return "mesh: .* left its site"


def telling_no_site_of_a_binding(patch):
    patch.setattr(apply_commands, "interest_of", lambda *_: [])
    return "loss: .* was not sent to"


def matching_a_key_only_up_to_its_first_hash(patch):
    patch.setattr(KeyTest, "passes", lambda *_: True)
    return "routing:"


def keeping_an_exclusive_queue_past_its_connection(patch):
    patch.setattr(Declarations, "release", lambda *_: None)
    return "lifetime: .* outlives its connection"


MUTANTS = [
    leaving_a_published_dead_letter_pending,
    dropping_a_dead_letter_that_no_queue_takes,
    losing_a_binding_from_a_snapshot,
    exporting_from_a_local_exchange,
    telling_no_site_of_a_binding,
    matching_a_key_only_up_to_its_first_hash,
    keeping_an_exclusive_queue_past_its_connection,
]
