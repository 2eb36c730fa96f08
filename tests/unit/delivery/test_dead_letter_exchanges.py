"""Dead letters on their way to exchanges, in a whole node."""

from unittest.mock import Mock

import pytest

from meshmq import envelope
from meshmq.envelope import TIME_MS_MAX, Death, Header, body_start
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq.wire import DeadLetter
from meshmq_node.base.exchange_topics import topic_for
from meshmq_node.delivery.dead_letters import DeadLetterPublisher
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import promotion
from meshmq_node.statemachine.exchanges import checks
from meshmq_node.statemachine.exchanges.commands import AddBinding, PutExchange
from meshmq_node.statemachine.exchanges.dead_letters import PENDING_QUEUE
from meshmq_node.statemachine.exchanges.settings import ExchangeSettings
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.settings import ReplayLogSettings, TenantSettings
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.support.memory_node import MemoryNode
from tests.support.state_machine import TENANT, imported, put, snapshot_of


class Node(MemoryNode):
    @property
    def tenant(self):
        return self.core.status.state.tenants[TENANT]

    def run(self, *given):
        for command in given:
            self.core.batcher.submit(command)
        self.settle()

    def queue(self, name, *sources, **settings):
        bindings = [AddBinding(TENANT, checks.binding(each, name)) for each in sources]
        self.run(put(name, (), **settings), *bindings)

    def send(self, *bodies, exchange="", key="q", ordering_key=None, **header):
        encoded = envelope.encode_header(Header(key=ordering_key, **header))
        head = topic_for(exchange, key).encode(), encoded
        self.run(commands.Publish(TENANT, "shop", "c", [envelope.pack(*head, x) for x in bodies]))

    def wait(self, ms):
        self.clock.wall_ms += ms
        self.step(ms / 1000)
        self.settle()

    def messages(self, name):
        backlog, found = self.tenant.queues[name].backlog, []
        for sequence in (each for span in backlog.held for each in range(*span)):
            position, parts = backlog.position(sequence), backlog.parts.get(sequence)
            stamp, (packed,) = self.core.reader.run_at([position], 0, parts)
            found.append((stamp, packed))
        return found

    def bodies(self, name):
        return [packed[body_start(packed) :] for _, packed in self.messages(name)]


@pytest.fixture
def node():
    return Node()


def test_an_expired_message_is_published_with_its_death_and_without_its_ttl(node):
    node.run(PutExchange(TENANT, "dlx", ExchangeSettings("fanout", internal=True)))
    node.queue("one", "dlx")
    node.queue("two", "dlx")
    node.queue("q", dead_letter_exchange="dlx")
    node.send(b"x", ttl_ms=50, correlation_id="c7")
    node.wait(100)
    node.wait(100)
    ((stamp, packed),) = node.messages("one")
    header = envelope.header_of(packed)
    assert (envelope.topic_of(packed), stamp.user) == (b"#P2P/EXC/dlx/q", "shop")
    assert (header.ttl_ms, header.correlation_id) == (None, "c7")
    assert [(x.queue, x.reason, x.count, x.topic, x.ttl_ms) for x in header.deaths] == [
        ("q", "expired", 1, "#P2P/QUE/q", 50)
    ]
    assert node.bodies("two") == [b"x"]
    assert node.bodies("q") == node.bodies(PENDING_QUEUE) == node.bodies(DEAD_MESSAGE_QUEUE) == []


def test_many_and_large_dead_letters_arrive_whole_and_in_order(node):
    node.queue("out")
    node.queue("q", ttl_ms=50, dead_letter_exchange="", dead_letter_routing_key="out")
    small, large = [b"%d" % n for n in range(2500)], bytes(range(256)) * 3000
    node.send(*small)
    node.send(large)
    node.send(b"last")
    node.wait(100)
    assert node.bodies("out") == [*small, large, b"last"]


@pytest.mark.parametrize(
    "address",
    [("missing", None), ("amq.direct", "k"), ("", "missing"), ("", "q"), ("x" * 190, "k" * 99)],
    ids=["no exchange", "no binding", "no queue", "a cycle", "too long"],
)
def test_a_dead_letter_that_no_queue_takes_is_kept(node, address):
    node.queue("q", ttl_ms=50, dead_letter_exchange=address[0], dead_letter_routing_key=address[1])
    node.send(b"x")
    node.wait(100)
    assert (node.bodies("q"), node.bodies(DEAD_MESSAGE_QUEUE)) == ([], [b"x"])
    assert node.tenant.dead_queue.backlog.dead_letter(0) == DeadLetter("expired", "q")


def test_a_dead_letter_that_is_kept_is_still_ordered_by_its_key(node):
    node.queue("kept", order_by_key=True)
    node.queue(
        "q", order_by_key=True, ttl_ms=50, dead_letter_exchange="missing", dead_letter_queue="kept"
    )
    node.send(b"1", b"2", b"3", ordering_key="ann")
    node.send(b"4", ordering_key="bob")
    node.wait(100)
    kept = node.tenant.queues["kept"]
    assert (kept.backlog.count, kept.ready.count) == (4, 2)


def test_a_cycle_leaves_out_only_the_queue_that_the_message_died_in(node):
    node.queue("other", "amq.fanout")
    node.queue("q", "amq.fanout", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(b"x")
    node.wait(100)
    assert [node.bodies(each) for each in ("q", "other", DEAD_MESSAGE_QUEUE)] == [[], [b"x"], []]


def test_a_dead_letter_that_is_moved_back_goes_to_the_exchange_again(node):
    node.queue("parked", "amq.fanout")
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(b"x")
    node.wait(100)
    parked = node.tenant.queues["parked"]
    node.run(commands.Move(TENANT, "parked", parked.id, "q", False, [(0, 1, NO_ATTRIBUTES)]))
    node.wait(100)
    ((_, packed),) = node.messages("parked")
    assert [each.count for each in envelope.header_of(packed).deaths] == [2]


def test_a_dead_letter_that_another_site_sends_back_does_not_go_round_again(node):
    node.queue("out", "amq.fanout")
    node.queue("q", "amq.direct", ttl_ms=50, dead_letter_exchange="amq.fanout")
    header = envelope.encode_header(Header(deaths=(Death("q", "expired", 1, 1, "t"),)))
    returned = imported(0, 1)
    returned.envelopes = [envelope.pack(b"#P2P/EXC/amq.direct", header, b"x")]
    node.run(returned)
    node.wait(100)
    assert (node.bodies("out"), node.bodies(DEAD_MESSAGE_QUEUE)) == ([], [b"x"])
    assert node.tenant.dead_queue.backlog.dead_letter(0) == DeadLetter("expired", "q")


@pytest.mark.parametrize(
    "header",
    [
        b"\x82\xa1c\xa2c7\xa2\xff\xfe\x01",
        envelope.encode_header(
            Header(correlation_id="c7", deaths=(Death("a", "rejected", 1, TIME_MS_MAX, "t"),))
        ),
        envelope.encode_header(
            Header(
                correlation_id="c7",
                deaths=(
                    Death("a", "rejected", 1, 1, "t"),
                    Death("q", "expired", TIME_MS_MAX, 1, "t"),
                ),
            )
        ),
    ],
    ids=["a key that is not UTF-8", "the last time", "the highest count"],
)
def test_any_header_that_a_node_accepts_makes_one_that_other_sites_accept(node, header):
    node.queue("out", "amq.fanout")
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    sent = [envelope.pack(b"#P2P/QUE/q", header, b"x")]
    assert not envelope.faults(sent, 1)
    node.run(commands.Publish(TENANT, "shop", "c", sent))
    node.wait(100)
    ((_, packed),) = node.messages("out")
    assert not envelope.faults([packed], 1)
    assert envelope.header_of(packed).correlation_id == "c7"


def test_a_full_queue_does_not_make_each_dead_letter_a_run_for_the_others(node, monkeypatch):
    node.queue("roomy", "amq.fanout")
    node.queue("small", "amq.fanout", max_messages=1)
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(*[b"x"] * 256)
    monkeypatch.setattr(promotion, "put_where_room", spy := Mock(wraps=promotion.put_where_room))
    node.wait(100)
    depths = [len(node.bodies(each)) for each in ("roomy", "small", DEAD_MESSAGE_QUEUE)]
    assert depths == [256, 1, 255]
    assert spy.call_count <= 8


def test_a_small_dead_letter_fits_behind_one_that_is_too_large(node):
    node.queue("small", "amq.fanout", max_waiting_bytes=2)
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(b"large", b"1", b"large", b"2")
    node.wait(100)
    assert (node.bodies("small"), node.bodies(DEAD_MESSAGE_QUEUE)) == ([b"1", b"2"], [b"large"] * 2)


def test_a_full_queue_costs_the_others_nothing_and_loses_nothing(node):
    node.queue("roomy", "amq.fanout")
    node.queue("small", "amq.fanout", max_messages=1)
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(b"1", b"2", b"3")
    node.wait(100)
    assert node.bodies("roomy") == [b"1", b"2", b"3"]
    assert (node.bodies("small"), node.bodies(DEAD_MESSAGE_QUEUE)) == ([b"1"], [b"2", b"3"])


def test_a_full_tenant_still_passes_its_dead_letters_on(node):
    node.queue("out", "amq.fanout")
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(b"x" * 1000)
    node.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=1200)))
    node.wait(100)
    assert len(node.bodies("out")) == 1


def test_pending_dead_letters_keep_their_address_when_their_queue_is_replaced(node, monkeypatch):
    node.queue("old", "amq.fanout")
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(b"x")
    monkeypatch.setattr(DeadLetterPublisher, "step", lambda self, state: False)
    node.wait(100)
    node.run(commands.DeleteQueue(TENANT, "q"))
    node.queue("q", dead_letter_exchange="amq.direct")
    restored = state_snapshot.restore(snapshot_of(node.core.status.state)).tenants[TENANT]
    former = restored.exchanges.former_addresses
    assert former.find(restored.queues, restored.queues[PENDING_QUEUE], 0).exchange == "amq.fanout"
    monkeypatch.undo()
    node.settle()
    assert node.bodies("old") == [b"x"]
    assert node.tenant.exchanges.former_addresses.capture() == []


def test_an_operator_can_move_dead_letters_that_the_leader_cannot_publish(node, monkeypatch):
    node.queue("out", "amq.fanout")
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(b"1", b"2")
    monkeypatch.setattr(DeadLetterPublisher, "step", lambda self, state: False)
    node.wait(100)
    pending, first = node.tenant.queues[PENDING_QUEUE], [(0, 1, NO_ATTRIBUTES)]
    node.run(commands.MoveBacklog(TENANT, pending.name, pending.id, "a", first, True))
    monkeypatch.undo()
    node.settle()
    assert (node.bodies("a"), node.bodies("out")) == ([b"1"], [b"2"])


def test_a_repeated_command_publishes_nothing(node):
    node.queue("out", "amq.fanout")
    node.queue("q", ttl_ms=50, dead_letter_exchange="amq.fanout")
    node.send(b"x")
    node.wait(100)
    ((_, packed),) = node.messages("out")
    node.run(commands.Publish(TENANT, "shop", "c", [packed], dead_letters=0))
    assert node.bodies("out") == [b"x"]


def test_a_replay_brings_what_the_queues_bindings_take(node):
    node.run(commands.PutReplayLog(TENANT, ReplayLogSettings()))
    node.send(b"red", exchange="amq.headers", properties=(("colour", "red"),))
    node.send(b"blue", exchange="amq.headers", properties=(("colour", "blue"),))
    node.send(b"direct", exchange="amq.direct", key="")
    node.send(b"other", exchange="amq.direct", key="other")
    node.queue("q", "amq.direct")
    node.run(AddBinding(TENANT, checks.binding("amq.headers", "q", "", {"colour": "red"})))
    node.run(commands.StartReplay(TENANT, "q", ReplayPlan()))
    assert node.bodies("q") == [b"red", b"direct"]
