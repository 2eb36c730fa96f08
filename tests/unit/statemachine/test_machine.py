"""The replicated state machine, fed with commands directly."""

from itertools import product

import msgspec
import pytest

from meshmq import envelope
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq.wire import MessageDisposition
from meshmq_consensus.records import NewerFormat
from meshmq_mesh.versions import NEWEST
from meshmq_node.statemachine import commands, effects, producers
from meshmq_node.statemachine.commands import Batch, Settle, Unbind
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.queues import queue
from meshmq_node.statemachine.settings import TenantSettings
from meshmq_node.statemachine.snapshot import state_snapshot
from meshmq_node.statemachine.state import State
from tests.support.state_machine import (
    BYTES,
    TENANT,
    Site,
    bind,
    far_interest,
    imported,
    numbered,
    publish,
    put,
    snapshot_of,
)


@pytest.fixture
def site():
    site = Site()
    site.put("q")
    return site


@pytest.mark.parametrize("limit", [{"max_messages": 2}, {"max_bytes": 3 * BYTES - 1}])
def test_a_message_that_one_queue_has_no_room_for_goes_nowhere(site, limit):
    site.put("small", **limit)
    site.run(far_interest(1, "t"))
    assert site.publish(4) == ["4-0", "4-1", "queue-full", "queue-full"]
    outbox = site.state.sites["far"].outboxes[TENANT]
    assert (site.depth("q"), site.depth("small"), outbox.backlog.count) == (2, 2, 2)


def test_a_tenant_pays_for_each_copy_and_gets_its_room_back(site):
    site.put("second")
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=3 * BYTES)))
    assert site.publish(2) == ["4-0", "tenant-full"]
    assert site.publish(topic="unwanted") == ["5-0"]
    site.run(commands.DeleteQueue(TENANT, "second"))
    assert site.publish(3) == ["7-0", "7-1", "tenant-full"]


def test_a_mandatory_message_needs_a_queue(site):
    assert site.publish(topic="other", mandatory=True) == ["no-match"]
    assert site.publish(topic="#P2P/QUE/absent") == ["queue-not-found"]


def test_a_batch_is_applied_once_and_only_in_its_turn(site):
    for number, depth in [(2, 0), (1, 1), (1, 1), (0, 1), (2, 2)]:
        site.apply(Batch("node", 1, number, [publish(1)]))
        assert site.depth("q") == depth


def test_reading_an_earlier_boot_again_has_no_effects():
    machine = Machine(State(), "node", 2)
    machine.state.begin("life", 1)
    direct = publish(1, "#P2P/QUE/q")
    assert machine.apply(1, 0, Batch("node", 1, 0, [put("q", ()), bind(1), direct])) == []
    machine.apply(2, 0, Batch("node", 2, 0, []))
    returned = machine.state.tenants[TENANT].queues["q"]
    assert (returned.consumers, returned.stage_of(0)) == ([], "ready")


def test_the_next_in_line_takes_over_in_a_new_epoch_and_the_old_one_is_refused(site):
    site.publish(3)
    site.run(bind(1, credit=2))
    assert site.handed() == [(1, 0, False), (1, 1, False)]
    site.run(bind(2))
    site.run(bind(3))
    assert site.run(Settle(2, 0, MessageDisposition.ACK, [(0, 3)])).code == "stale-consumer-epoch"
    site.run(Unbind(1))
    assert site.made(effects.Activated) == [effects.Activated(2, 2)]
    assert site.handed() == [(2, 0, True), (2, 1, True), (2, 2, False)]
    for consumer in (1, 2):
        assert (
            site.run(Settle(consumer, 1, MessageDisposition.ACK, [(0, 3)])).code
            == "stale-consumer-epoch"
        )
    assert site.depth("q") == 3


def test_a_queue_that_is_made_again_repeats_no_epoch(site):
    site.run(bind(1))
    site.run(commands.DeleteQueue(TENANT, "q"))
    site.put("q")
    site.run(bind(2))
    assert site.made(effects.Activated) == [effects.Activated(2, 2)]


def test_a_consumer_cannot_settle_what_another_holds(site):
    site.put("q", access="non-exclusive")
    site.run(bind(1))
    site.run(bind(2))
    site.publish(4)
    assert [consumer for consumer, _, _ in site.handed()] == [1, 1, 2, 2]
    site.run(Settle(1, 1, MessageDisposition.ACK, [(0, 2**62)]))
    assert site.depth("q") == 2


def test_a_resend_gets_the_original_ids_and_stores_only_what_is_new(site):
    assert site.publish(2, numbering=numbered(0)) == ["2-0", "2-1"]
    site.restore()
    assert site.publish(3, numbering=numbered(1)) == ["2-1", "3-1", "3-2"]
    assert site.depth("q") == 4


def test_a_refusal_is_remembered_although_there_is_room_by_then(site):
    site.put("q", max_messages=1)
    first = site.publish(2, numbering=numbered(0))
    site.put("q")
    assert site.publish(2, numbering=numbered(0)) == first == ["3-0", "queue-full"]
    assert site.depth("q") == 1


def test_a_skipped_number_is_refused_unless_the_floor_passed_it(site):
    site.publish(numbering=numbered(0))
    assert site.run(publish(1, numbering=numbered(2))).code == "out-of-sequence"
    assert site.publish(numbering=numbered(2, floor=2)) == ["4-0"]
    assert site.publish(numbering=numbered(1)) == ["outcome-unknown"]
    assert site.depth("q") == 2


def test_an_expired_producer_is_told_unknown_and_can_go_on(site):
    site.publish(numbering=numbered(0))
    for _ in range(producers.IDLE_MS_MAX // 1000):
        site.now_ms += 1000
        site.run(commands.Barrier())
    assert site.publish(numbering=numbered(0)) == ["outcome-unknown"]
    assert site.publish(numbering=numbered(1, 1, site.now_ms)) == [f"{site.index}-0"]
    assert site.depth("q") == 2


def test_a_large_message_is_unseen_until_its_last_entry_and_keeps_all_its_entries(site):
    site.run(bind(1))
    site.run(commands.Part(bytes(100)))
    site.run(commands.Part(bytes(50)))
    assert (site.depth("q"), list(state_snapshot.capture(site.state)()[0])) == (0, [3, 4])
    site.restore()
    site.publish(large=True)
    assert site.made(effects.CheckedOut)[0].parts == {0: (3, 4)}
    site.run(Settle(1, 1, MessageDisposition.REJECT, [(0, 1)]))
    assert site.state.tenants[TENANT].dead_queue.backlog.bytes == 150 + BYTES
    assert list(state_snapshot.capture(site.state)()[0]) == [3, 4, 5]


def test_a_consumer_holds_bounded_bytes_whatever_its_credit(site, monkeypatch):
    monkeypatch.setattr(queue, "IN_FLIGHT_BYTES_MAX", 2 * BYTES)
    site.publish(5)
    site.run(bind(1))
    assert len(site.handed()) == 2


def test_imports_come_once_and_in_order_and_are_not_exported_again(site):
    site.run(far_interest(1, "t"))
    for number, count, depth in [(0, 2, 2), (0, 2, 2), (3, 1, 2), (1, 3, 4)]:
        site.run(imported(number, count))
        assert site.depth("q") == depth
    assert site.state.sites["far"].outboxes == {}


def test_imports_overdraw_a_queue_but_not_the_tenant_and_unwanted_ones_are_kept(site):
    site.put("q", max_messages=1)
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=4 * BYTES)))
    site.run(imported(0, 1, "other"))
    site.run(imported(1, 9))
    assert (site.depth(DEAD_MESSAGE_QUEUE), site.depth("q")) == (1, 3)
    assert site.state.sites["far"].imported == {(TENANT, "far-life"): 4}


def test_a_change_of_interest_with_a_gap_before_it_is_ignored(site):
    site.run(far_interest(1, "a"))
    site.run(far_interest(3, "b", base=2))
    assert list(site.state.sites["far"].interest) == [(TENANT, "far-queue", "a")]
    site.run(far_interest(3, "b"))
    assert list(site.state.sites["far"].interest) == [(TENANT, "far-queue", "b")]


def test_a_snapshot_is_not_changed_by_what_is_applied_while_it_is_written(site):
    site.publish(3, numbering=numbered(0))
    site.run(bind(1))
    before, finish = snapshot_of(site.state), state_snapshot.capture(site.state)
    site.publish(3, numbering=numbered(3))
    site.run(Settle(1, 1, MessageDisposition.ACK, [(0, 2)]))
    assert [bytes(part) for part in finish()[1]] == before


def test_a_snapshot_of_a_newer_version_is_refused():
    with pytest.raises(NewerFormat):
        state_snapshot.restore([msgspec.msgpack.encode([NEWEST + 1, "another layout"])])


def test_runs_do_not_depend_on_how_the_tree_of_subscriptions_grew():
    grown, restored = Site(), Site()
    shapes = ["/".join(["a", *levels]) for levels in product("x*", repeat=5)]
    for site in grown, restored:
        site.put("q", subscriptions=("a/>",))
        site.put("w", subscriptions=tuple(f"{each}/z{at}" for each in shapes for at in range(5)))
        site.put("w", subscriptions=tuple(f"{each}/z0" for each in shapes[::4]))
    restored.restore()
    sent = [envelope.pack(topic, b"", b"") for topic in (b"a/x/x/x/x/x/k", b"a/y") * 10]
    for site in grown, restored:
        site.run(commands.Publish(TENANT, "", "", sent))
    assert snapshot_of(grown.state) == snapshot_of(restored.state)
