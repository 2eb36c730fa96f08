"""The state machine's side of direct messages without room, deep replays, and back-off."""

from unittest.mock import Mock

import msgspec
import pytest

from meshmq import envelope
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq.wire import MessageDisposition
from meshmq_mesh.policy import Policy
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.delivery.scanning.replays import ReplayFeeder
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.apply import bulk_dead_letters
from meshmq_node.statemachine.entries import make_entry
from meshmq_node.statemachine.mqtt import commands as mqtt
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.settings import ReplayLogSettings, TenantSettings
from tests.support.state_machine import BYTES, TENANT, Site, bind, connect, envelopes, far_interest


class RestoredSite(Site):
    """A site at version 2 that keeps its entries, and is restored from a snapshot before each."""

    def __init__(self):
        super().__init__()
        self.entries = {}
        self.run(commands.RaiseVersion(2))

    @property
    def tenant(self):
        return self.state.tenants[TENANT]

    def apply(self, batch):
        held = self.tenant.queued_bytes
        self.restore()
        assert self.tenant.queued_bytes == held
        super().apply(batch)
        self.entries[self.index] = make_entry(self.now_ms, msgspec.msgpack.encode(batch))

    def lead(self):
        """Do what a leader would, until there is no more. Returns how many entries that took."""
        first = self.index
        while True:
            batcher = Mock()
            ReplayFeeder(batcher, MessageReader(self.entries.get, lambda _: "life")).step(
                self.state
            )
            if batcher.submit_as_leader.called:
                self.run(batcher.submit_as_leader.call_args.args[0])
            elif self.state.next_timer_ms <= self.now_ms:
                self.run(commands.Barrier())
            else:
                return self.index - first

    def nack(self, consumer, sequence):
        epoch = self.state.boots["node"].consumers[consumer].epoch
        self.run(
            commands.Settle(consumer, epoch, MessageDisposition.NACK, [(sequence, sequence + 1)])
        )

    def crash(self, consumer):
        epoch = self.state.boots["node"].consumers[consumer].epoch
        self.run(commands.Unbind(consumer, epoch, [(0, 100)]))

    def wait(self):
        """Pass the time until the next timer, and return how long that was."""
        pause_ms = self.state.next_timer_ms - self.now_ms
        self.now_ms += pause_ms
        self.run(commands.Barrier())
        return pause_ms


@pytest.fixture
def site():
    return RestoredSite()


def test_a_full_outbox_misses_direct_messages_alone(site):
    site.put("q")
    site.run(far_interest(1, "t"))
    site.run(commands.PutPolicy(Policy(outbox_max_messages=3)))
    site.publish(10, is_direct=True)
    site.put("q", publishing_paused=True)
    site.run(commands.PutPolicy(Policy()))
    site.publish(2, is_direct=True)
    assert (site.depth("q"), site.state.sites["far"].outboxes[TENANT].backlog.count) == (10, 5)
    assert (site.tenant.outboxes_missed, site.tenant.missed) == ({"far": 7}, 9)


def test_a_full_tenant_still_retains_and_logs_direct_messages(site):
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=3 * BYTES)))
    site.run(commands.PutReplayLog(TENANT, ReplayLogSettings()))
    site.put("q")
    site.publish(5, is_direct=True, sender=mqtt.Sender(retain=True))
    assert (site.depth("q"), site.tenant.queues["q"].counters.missed) == (3, 2)
    assert (site.tenant.replay_log.backlog.count, site.tenant.mqtt.retained.count) == (5, 1)


def test_a_direct_message_that_cannot_be_retained_is_still_queued(site):
    site.run(commands.PutTenant(TENANT, TenantSettings(retained_max_messages=1)))
    site.put("q", subscriptions=(">",))
    for topic in "ab":
        site.publish(1, topic, is_direct=True, sender=mqtt.Sender(retain=True))
    assert (site.depth("q"), site.tenant.mqtt.counters.retained_refused) == (2, 1)


def test_a_small_direct_message_fits_behind_one_that_did_not(site):
    site.put("q", max_bytes=3 * BYTES)
    (small,) = envelopes(1)
    sent = [small, small + bytes(100), small, small + bytes(100), small, small]
    site.run(commands.Publish(TENANT, "", "", sent, is_direct=True))
    assert (site.depth("q"), site.tenant.queues["q"].counters.missed) == (3, 3)


@pytest.mark.parametrize(("version", "depth"), [(1, 0), (2, 1)])
def test_a_will_reaches_the_queues_that_have_room(version, depth):
    site = Site()
    site.run(commands.RaiseVersion(version))
    site.put("paused", publishing_paused=True)
    site.put("q")
    will = mqtt.Will(envelopes(1)[0], 0, False)
    site.run(mqtt.Open(1, TENANT, "", "client", site.now_ms, 0, False, 0, will))
    site.run(mqtt.Close(1))
    site.publish(sender=mqtt.Sender(will=1))
    assert site.depth("q") == depth


def test_a_deep_queue_is_replayed_and_dead_lettered_in_steps(site):
    site.run(commands.PutReplayLog(TENANT, ReplayLogSettings(subscriptions=("t",))))
    site.put("q", subscriptions=("t", "u"))
    for _ in range(10):
        site.run(commands.Publish(TENANT, "", "", (envelopes(600) + envelopes(400, "u")) * 2))
    for _ in range(2):  # The second takes over what the first had not dealt with.
        site.run(commands.StartReplay(TENANT, "q", ReplayPlan()))
    assert site.lead() > 3
    assert (site.depth("q"), site.depth(DEAD_MESSAGE_QUEUE)) == (12_000, 8000)
    site.run(commands.StartReplay(TENANT, "q", ReplayPlan()))
    site.run(commands.DeleteQueue(TENANT, "q"))
    assert 8000 < site.depth(DEAD_MESSAGE_QUEUE) < 20_000
    site.lead()
    assert (site.depth(DEAD_MESSAGE_QUEUE), site.tenant.queued_bytes) == (20_000, 20_000 * BYTES)
    outcomes = [each.outcome for each in site.state.audit.entries()]
    assert outcomes == ["dead-lettered 8000 messages", "dead-lettered 12000 messages"]


def test_a_replay_goes_on_in_a_tenant_that_its_queue_had_filled(site):
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=20 * BYTES)))
    site.run(commands.PutReplayLog(TENANT, ReplayLogSettings()))
    site.put("q")
    site.publish(20)
    site.run(commands.StartReplay(TENANT, "q", ReplayPlan()))
    site.run(bind(1, credit=100))
    while site.tenant.queued_bytes:
        assert site.lead()
        site.run(
            commands.Settle(1, site.tenant.queues["q"].epoch, MessageDisposition.ACK, [(0, 10_000)])
        )
    assert site.tenant.queues["q"].counters.acknowledged == 20


def test_a_cancellation_outlasts_a_snapshot_and_ends_with_the_logged_message(site):
    site.run(commands.PutReplayLog(TENANT, ReplayLogSettings()))
    site.put("q")
    later = envelope.pack(b"t", envelope.encode_header(envelope.Header(delay_ms=9000)), b"")
    site.run(commands.Publish(TENANT, "", "", [later] * 3))
    site.run(commands.Remove(TENANT, "q", site.tenant.queues["q"].id, 1))
    site.run(commands.StartReplay(TENANT, "q", ReplayPlan()))
    site.lead()
    assert (site.depth("q"), site.depth(DEAD_MESSAGE_QUEUE)) == (2, 0)
    site.run(commands.TrimReplayLog(TENANT, None))
    assert site.tenant.replay_log.cancellations == {}


def overfill(site, *clients, count):
    for client in clients:
        connect(site, client, "t")
        site.run(mqtt.Close(client))
    site.publish(count)
    site.lead()


def test_deep_sessions_are_dead_lettered_in_steps_and_outside_the_tenants_limit(site):
    site.run(commands.PutTenant(TENANT, TenantSettings(mqtt_session_max_bytes=BYTES)))
    overfill(site, 1, 2, 3, count=20_000)
    assert (site.depth(DEAD_MESSAGE_QUEUE), site.tenant.queued_bytes) == (20_000, 0)
    site.run(bind(1, DEAD_MESSAGE_QUEUE))
    site.run(commands.Settle(1, 1, MessageDisposition.ACK, [(0, 4)]))
    site.run(commands.Settle(1, 1, MessageDisposition.REJECT, [(4, 8)]))
    assert (site.tenant.dead_queue.exempt_bytes, site.tenant.queued_bytes) == (19_996 * BYTES, 0)
    site.run(commands.Purge(TENANT, DEAD_MESSAGE_QUEUE))
    assert (site.tenant.dead_queue.exempt_bytes, site.tenant.queued_bytes) == (0, 0)


def test_moving_the_dead_letters_of_sessions_cannot_overdraw_the_tenant(site):
    site.run(commands.PutTenant(TENANT, TenantSettings(10 * BYTES, mqtt_session_max_bytes=BYTES)))
    for client in range(1, 5):
        overfill(site, client, count=4)
    site.put("q")
    moved = site.run(
        commands.Move(TENANT, DEAD_MESSAGE_QUEUE, 0, "q", False, [(0, 16, NO_ATTRIBUTES)])
    )
    assert (moved.count, moved.problem.code) == (10, "tenant-full")


@pytest.mark.pure
def test_the_dead_letters_of_sessions_and_the_record_of_them_are_bounded(site, monkeypatch):
    monkeypatch.setattr(bulk_dead_letters, "_EXEMPT_BYTES_MIN", 0)
    monkeypatch.setattr(bulk_dead_letters, "_PRUNE_BITS", 3)
    site.run(commands.PutTenant(TENANT, TenantSettings(40 * BYTES, mqtt_session_max_bytes=BYTES)))
    for client in range(1, 7):
        overfill(site, client, count=10)
    counters = site.tenant.mqtt.counters
    assert (counters.dead_lettered_messages, counters.discarded_messages) == (40, 20)
    assert site.tenant.mqtt.dead_positions.count == 10


def test_a_back_off_doubles_keeps_strict_order_and_ends_for_a_standby(site):
    site.put("q")
    site.publish(2)
    site.run(bind(1, credit=1))
    site.run(bind(2, credit=1))
    pauses = []
    for _ in range(14):
        site.nack(1, 0)
        pauses.append(0 if site.handed() else site.wait())
        assert site.handed() == [(1, 0, True)]
    assert pauses == [0, 0, *(100 << each for each in range(10)), 64_000, 64_000]
    site.nack(1, 0)
    site.crash(1)
    assert site.handed() == [(2, 0, True)]


@pytest.mark.parametrize("has_gone_past", [False, True])
def test_new_messages_pass_a_back_off_only_if_the_consumer_has(site, has_gone_past):
    site.put("q")
    site.publish(1 + has_gone_past)
    site.run(bind(1, credit=10))
    site.run(commands.Settle(1, site.tenant.queues["q"].epoch, MessageDisposition.ACK, [(1, 2)]))
    for _ in range(3):
        site.nack(1, 0)
    site.publish()
    assert site.handed() == [(1, 2, False)] * has_gone_past


def test_consumers_take_over_at_once_until_a_message_has_crashed_six(site):
    site.put("q")
    site.publish(3)
    site.run(bind(0, credit=2))
    pauses = []
    for number in range(1, 9):
        site.run(bind(number, credit=2 if number < 8 else 10))
        site.crash(number - 1)
        pauses.append(0 if site.handed() else site.wait())
        assert [each[:2] for each in site.handed()][:2] == [(number, 0), (number, 1)]
    assert pauses == [0] * 5 + [100, 200, 400]
    assert site.tenant.queues["q"].failing.count == 2


def test_a_lost_node_interrupts_a_delivery_and_fails_no_message(site):
    site.put("q", max_redeliveries=0)
    site.publish()
    for number in (1, 2):
        site.run(bind(number))
        site.run(commands.NodeLost("node", 1))
    site.run(bind(3))
    assert site.made(effects.CheckedOut)[0].history == effects.DeliveryHistory(True, 0, None, 2)
