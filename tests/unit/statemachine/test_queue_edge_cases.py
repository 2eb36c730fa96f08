"""Rare combinations of a queue's features, in the state machine."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq import envelope, msgpack_depth
from meshmq.envelope import HEADER_LEVELS_MAX, Header
from meshmq.topics import DEAD_MESSAGE_QUEUE, TEMPORARY_PREFIX
from meshmq.wire import MessageDisposition, QueueDeclaration
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.apply import dispatch, replay_commands
from meshmq_node.statemachine.commands import Barrier, Settle
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.settings import ReplayLogSettings, TenantSettings
from tests.support.state_machine import BYTES, TENANT, Site, bind


@pytest.fixture
def site():
    return Site()


def send(site, *headers):
    packed = [envelope.pack(b"t", envelope.encode_header(each), b"") for each in headers]
    site.run(commands.Publish(TENANT, "", "", packed))


def wait(site, milliseconds):
    site.now_ms += milliseconds
    site.run(Barrier())


def queue(site, name="q"):
    return site.state.find_queue(TENANT, name)


def test_no_header_that_a_node_takes_is_too_deep_to_open():
    for depth in range(2000):
        packed = envelope.pack(b"t", b"\x81\xa2zz" + b"\x91" * depth + b"\0", b"")
        assert bool(envelope.faults([packed], 100)) == (depth + 1 > HEADER_LEVELS_MAX)


def depth_of(value):
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth_of, items), default=0) if isinstance(items, list) else 0


leaves = (
    st.none() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.binary(max_size=300)
)
values = st.recursive(
    leaves | st.just([0] * 20) | st.just(dict.fromkeys(range(20))),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(values)
def test_nesting_is_measured_exactly(value):
    packed, depth = msgspec.msgpack.encode(value), depth_of(value)
    assert not msgpack_depth.exceeds(packed, depth)
    assert depth == 0 or msgpack_depth.exceeds(packed, depth - 1)


def test_the_time_out_blames_the_message_that_was_delivered_first(site):
    site.put("q", ack_timeout_ms=1000, max_redeliveries=0)
    send(site, Header(priority=0), Header(priority=9))
    site.run(bind(1))
    wait(site, 1000)
    assert list(queue(site).backlog.held) == [(0, 1)]


def test_dropping_a_message_in_back_off_releases_the_rest(site):
    site.put("q", overflow="drop-oldest", max_messages=2, redelivery_delay_ms=60_000)
    site.run(bind(1))
    site.publish()
    site.run(Settle(1, 1, MessageDisposition.NACK, [(0, 1)]))
    site.publish(2)
    assert site.handed() == [(1, 1, False), (1, 2, False)]


def test_long_work_is_spread_over_ticks_even_across_a_snapshot(site, monkeypatch):
    monkeypatch.setattr(dispatch, "_RUNS_MAX", 2)
    monkeypatch.setattr(dispatch, "_EFFORT_MAX", 2)
    site.put("q")
    site.put("lossy", overflow="drop-oldest", max_messages=1)
    send(site, *[Header(priority=0), Header(priority=9)] * 4)
    assert site.depth("lossy") == 6
    site.run(bind(1))
    assert len(site.handed()) == 2
    for _ in range(4):
        site.restore()
        assert site.state.timers.next_ms <= site.now_ms
        wait(site, 0)
    assert (queue(site).in_flight.count, site.depth("lossy")) == (8, 1)
    assert site.state.timers.next_ms > site.now_ms


@pytest.mark.parametrize("offset_ms", [-60_000, 60_000])
def test_a_replay_from_a_time_that_the_log_cannot_cover_deletes_nothing(site, offset_ms):
    site.put("q")
    site.publish(3)
    wait(site, 10)
    site.run(commands.PutReplayLog(TENANT, ReplayLogSettings()))
    refusal = site.run(commands.StartReplay(TENANT, "q", ReplayPlan(site.now_ms + offset_ms)))
    assert (refusal.code, site.depth("q")) == ("replay-unavailable", 3)


def test_a_consumer_that_asked_for_a_replay_is_told_that_it_was_overtaken(site):
    site.put("q")
    site.run(commands.PutReplayLog(TENANT, ReplayLogSettings()))
    site.publish(3)
    site.run(commands.Bind(1, TENANT, "q", 10, "", replay=ReplayPlan()))
    site.publish()
    site.run(commands.TrimReplayLog(TENANT, None))
    assert [each.problem.code for each in site.made(effects.Evicted)] == ["replay-failed"]
    assert site.handed() == []
    site.run(bind(2))
    assert len(site.handed()) == 1


def test_replays_leave_half_of_a_tenant_to_publishers(site):
    site.put("q")
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=10 * BYTES)))
    site.run(commands.PutReplayLog(TENANT, ReplayLogSettings()))
    site.publish(4)
    site.run(commands.StartReplay(TENANT, "q", ReplayPlan(keep_existing=True)))
    assert (
        replay_commands.room(site.state.tenants[TENANT], queue(site), queue(site).replay)[1]
        == BYTES
    )


def test_an_old_value_that_is_sent_back_does_not_replace_a_newer_one(site):
    site.put("q", last_value="one")
    site.publish()
    site.run(bind(1))
    site.run(Settle(1, 1, MessageDisposition.REJECT, [(0, 1)]))
    site.publish()
    moved = site.run(
        commands.Move(TENANT, DEAD_MESSAGE_QUEUE, 0, "q", False, [(0, 1, NO_ATTRIBUTES)])
    )
    assert (moved.count, list(queue(site).backlog.held)) == (0, [(1, 2)])


def test_a_temporary_queue_takes_no_dead_letters_and_is_not_replaced(site):
    name = TEMPORARY_PREFIX + "mine"
    site.run(commands.Bind(1, TENANT, name, 1, "", create=QueueDeclaration(("t",))))
    assert site.put("q", dead_letter_queue=name).code == "invalid-setting"
    assert site.put(name, subscriptions=()).code == "queue-protected"


def test_dead_letters_keep_their_order_by_key(site):
    site.put("dead", subscriptions=(), order_by_key=True)
    site.put("q", order_by_key=True, ttl_ms=5, dead_letter_queue="dead")
    send(site, Header(key="a"), Header(key="a"), Header(key="b"))
    wait(site, 5)
    site.run(bind(1, "dead"))
    assert [sequence for _, sequence, _ in site.handed()] == [0, 2]
