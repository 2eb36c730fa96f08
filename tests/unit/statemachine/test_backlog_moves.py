"""A step of moving a whole backlog loses nothing, doubles nothing, and keeps the order."""

import pytest

from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply.backlog_moves import HOLD_LAPSED, HOLD_MS
from meshmq_node.statemachine.effects import Moved
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.settings import TenantSettings
from tests.support.state_machine import BYTES, TENANT, Site, bind, far_interest

OUTBOX = "#OUTBOX/far"


@pytest.fixture
def site():
    site = Site()
    site.run(commands.RaiseVersion(2))
    site.put("q")
    site.put("to", subscriptions=())
    return site


def step(site, start, end, name="q", *, is_last=False, attributes=NO_ATTRIBUTES):
    queue_id = 0 if name == OUTBOX else site.state.find_queue(TENANT, name).id
    messages = [(start, end, attributes)] if start < end else []
    return site.run(commands.MoveBacklog(TENANT, name, queue_id, "to", messages, is_last))


def positions(site, name):
    backlog = site.state.find_queue(TENANT, name).backlog
    return [each for span in backlog.held for each in backlog.positions(*span)]


def test_a_repeated_step_moves_only_what_is_left(site):
    site.publish(3)
    site.publish(3)
    before = positions(site, "q")
    assert [step(site, 0, end).count for end in (4, 4, 6)] == [4, 0, 2]
    assert (positions(site, "to"), site.depth("q")) == (before, 0)


def test_a_remote_queue_is_not_taken_for_an_empty_one(site):
    site.put("here", subscriptions=(), home="far")
    assert step(site, 0, 0, "here").problem.code == "unsupported-by-remote-queue"


def test_what_a_consumer_holds_stays_with_it(site):
    site.publish(5)
    site.run(bind(1, credit=2))
    before = positions(site, "q")
    assert step(site, 0, 5) == Moved(3, None)
    assert (positions(site, "q"), positions(site, "to")) == (before[:2], before[2:])


@pytest.mark.parametrize("overflow", ["reject", "drop-oldest"])
@pytest.mark.parametrize("limit", [{"max_messages": 3}, {"max_bytes": 3 * BYTES}])
def test_a_full_target_stops_the_move_and_drops_nothing(site, overflow, limit):
    site.put("to", subscriptions=(), overflow=overflow, **limit)
    site.publish(5)
    before = positions(site, "q")
    moved = step(site, 0, 5)
    assert (moved.count, moved.problem.code) == (3, "queue-full")
    assert positions(site, "to") + positions(site, "q") == before


@pytest.mark.parametrize("limit", [{"max_waiting_messages": 3}, {"max_waiting_bytes": 3 * BYTES}])
def test_a_target_that_would_drop_its_head_stops_the_move_too(site, limit):
    site.put("to", subscriptions=(), waiting_overflow="drop-head", **limit)
    site.publish(5)
    before = positions(site, "q")
    moved = step(site, 0, 5)
    assert (moved.count, moved.problem.code) == (3, "queue-full")
    assert positions(site, "to") + positions(site, "q") == before


def test_no_message_replaces_another_in_a_last_value_target(site):
    site.put("to", subscriptions=(), last_value="per-key")
    site.publish(3)
    moved = step(site, 0, 3, attributes=DeliveryAttributes(keys=[7, 9, 7]))
    assert (moved.count, moved.problem.code, site.depth("q")) == (2, "queue-in-use", 1)


def test_a_full_tenant_can_move_what_it_holds(site):
    site.publish(3)
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=3 * BYTES)))
    assert step(site, 0, 3) == Moved(3, None)


def test_a_step_for_an_earlier_queue_of_the_name_moves_nothing(site):
    stale = site.state.find_queue(TENANT, "q").id
    site.run(commands.DeleteQueue(TENANT, "q"))
    site.put("q")
    site.publish(2)
    moved = site.run(commands.MoveBacklog(TENANT, "q", stale, "to", [(0, 2, NO_ATTRIBUTES)], True))
    assert (moved.problem.code, site.depth("q")) == ("queue-not-found", 2)


def test_an_outbox_keeps_its_numbers_and_moves_only_while_it_is_held(site):
    site.run(far_interest(1, "away"))
    site.publish(4, "away")
    assert step(site, 0, 2, OUTBOX) == Moved(0, HOLD_LAPSED)
    step(site, 0, 0, OUTBOX)
    site.restore()
    assert step(site, 0, 2, OUTBOX) == Moved(2, None)
    site.now_ms += HOLD_MS
    assert step(site, 2, 3, OUTBOX) == Moved(0, HOLD_LAPSED)
    step(site, 0, 0, OUTBOX)
    assert step(site, 2, 3, OUTBOX, is_last=True) == Moved(1, None)
    outbox, tenant = site.state.sites["far"].outboxes[TENANT], site.state.tenants[TENANT]
    assert (outbox.lowest, outbox.withheld, outbox.held_until_ms) == (0, 3, 0)
    assert (tenant.outbox_bytes, tenant.queued_bytes) == (BYTES, 3 * BYTES)
