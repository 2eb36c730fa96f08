"""No entry, step or turn does unbounded work. Work is counted here, and never timed."""

from collections import Counter
from functools import partial
from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq_node.cluster import costs
from meshmq_node.cluster.admission import HEAVY_NS, Admission, Waiting
from meshmq_node.delivery import fan_out
from meshmq_node.delivery.subscribers import Subscriber
from meshmq_node.gateway.security.login import Login
from meshmq_node.protocols.mqtt.delivery_options import FilterTable
from meshmq_node.statemachine import work
from meshmq_node.statemachine.commands import PutQueue
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.mqtt import filters
from meshmq_node.statemachine.mqtt.commands import Sender, Subscription
from meshmq_node.statemachine.mqtt.retained import RetainedMessages
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.transport.scheduler import LOOP_BUDGET_S, FairScheduler
from tests.support import mqtt_packets as packets
from tests.support.in_memory_routers import RouterNetwork
from tests.support.memory_node import STAMP, MemoryNode
from tests.support.mqtt_fuzzing import Peer

LOGIN = Login("default", "", "", is_operator=True)


def message(topic, body=b""):
    return envelope.pack(topic.encode(), b"", body)


def node_with_queues(count, **settings):
    node = MemoryNode()
    for number in range(count):
        changes = QueueChanges(subscriptions=("a/>",), **settings)
        node.core.batcher.submit(PutQueue("default", f"q{number}", changes, True))
    node.core.batcher.submit(PutQueue("default", "one", QueueChanges(subscriptions=("a/1",)), True))
    node.settle()
    return node


def work_of_each_step(node):
    done = [node.core.work.done_ns]
    while not node.core.batcher.is_idle:
        node.step()
        done.append(node.core.work.done_ns)
    return [after - before for before, after in pairwise(done)]


def depth(node, name):
    return node.core.state.tenants["default"].queues[name].backlog.count


@pytest.mark.parametrize("way", ["together", "singly", "direct"])
def test_a_burst_that_alternates_between_routes_is_applied_in_slices(way):
    node, sent = node_with_queues(200), [message(f"a/{1 + at % 2}") for at in range(200)]
    if way == "direct":
        node.gateway.publishers.publish_direct(LOGIN, sent)
    for run in {"together": [sent], "singly": [[each] for each in sent]}.get(way, ()):
        node.gateway.publishers.publish(LOGIN, run, lambda outcomes: None)
    steps = work_of_each_step(node)
    assert (depth(node, "q0"), depth(node, "one")) == (200, 100)
    assert max(steps) < 2 * costs.ENTRY_COST_NS < sum(steps) / 4


def test_a_run_that_meets_a_limit_is_not_broken_into_single_messages():
    node, outcomes = node_with_queues(50, max_messages=300), []
    node.gateway.publishers.publish(LOGIN, [message("a/2")] * 400, outcomes.extend)
    assert sum(work_of_each_step(node)) < 50 * 300 * work.RUN_NS / 4
    assert depth(node, "q0") == 300


def test_a_message_for_too_many_queues_is_refused_by_name_and_stored_nowhere(monkeypatch):
    monkeypatch.setattr(costs, "QUEUES_REACHED_MAX", 3)
    node, outcomes = node_with_queues(3), []
    node.gateway.publishers.publish(LOGIN, [message("a/1"), message("a/2")], outcomes.extend)
    node.settle()
    assert [each.problem for each in outcomes] == [costs.TOO_WIDE, None]
    assert (depth(node, "q0"), depth(node, "one")) == (1, 0)


@pytest.mark.parametrize("messages", [30, 300])
def test_what_a_restart_must_apply_again_does_not_grow_with_the_traffic(monkeypatch, messages):
    monkeypatch.setattr("meshmq_node.core.snapshots._REAPPLY_NS_MAX", limit_ns := 20_000_000)
    node = node_with_queues(100, overflow="drop-oldest", max_messages=3)
    work_at, store = {}, node.core.replica.store
    node.core.on_applied = lambda index, entry: work_at.update({index: node.core.work.done_ns})
    for _ in range(messages):
        node.gateway.publishers.publish(LOGIN, [message("a/2")], lambda outcomes: None)
        node.settle()
    assert node.core.work.done_ns - work_at[store.header.index] < 2 * limit_ns


def waiting(serials, tenant, cost_ns):
    return Waiting(next(serials), tenant, b"", cost_ns, cost_ns)


def flooded(clients, cost_ns=1_000_000):
    admission, serials = Admission(), iter(range(10**6))
    for _ in range(2000 // clients):
        for client in range(clients):
            admission.add(("busy", str(client)), waiting(serials, "busy", cost_ns))
    return admission, serials


@pytest.mark.parametrize("clients", [1, 200])
@pytest.mark.parametrize("tenant", ["busy", "other"])
def test_a_newcomer_waits_for_little_of_a_flood(clients, tenant):
    admission, serials = flooded(clients, 1_000_000)
    in_flight = admission.take()
    assert len(in_flight) == 50
    admission.add((tenant, "newcomer"), newcomer := waiting(serials, tenant, 10_000))
    admission.finished(in_flight[0])
    assert newcomer in admission.take()


def test_tenants_share_the_log_by_work_however_many_clients_they_have():
    (admission, serials), spent = flooded(200), Counter()
    for _ in range(100):
        admission.add(("other", "only"), waiting(serials, "other", 5_000_000))
    for _ in range(10):
        for command in admission.take():
            spent[command.tenant] += command.cost_ns
            admission.finished(command)
    assert spent["busy"] == spent["other"] > 0


def test_only_the_client_with_a_backlog_is_slowed_and_each_keeps_its_order():
    admission, _ = flooded(1)
    assert not admission.has_room(("busy", "0"))
    assert admission.has_room(("busy", "1")) and admission.has_room(("other", "0"))
    sent = []
    while admission.count:
        for command in admission.take():
            sent.append(command.serial)
            admission.finished(command)
    assert sent == list(range(2000)) and admission.has_room(("busy", "0"))


def test_a_heavy_command_waits_for_a_turn_and_holds_up_only_its_own_client():
    admission, serials = Admission(), iter(range(9))
    for client, cost_ns in (("a", HEAVY_NS + 1), ("a", 1), ("b", HEAVY_NS + 1), ("c", 1)):
        admission.add(("t", client), waiting(serials, "t", cost_ns))
    taken = []
    for has_turn in (False, True, False, True):
        admission.has_turn = has_turn
        taken.append([each.serial for each in admission.take()])
    assert taken == [[3], [0, 1], [], [2]]


@pytest.mark.parametrize("is_retained", [True, False])
def test_a_value_never_overtakes_one_that_waits_behind_another_clients_burst(is_retained):
    node, answered = node_with_queues(100), []
    changes = QueueChanges(subscriptions=("state",), last_value="none" if is_retained else "one")
    node.core.batcher.submit(PutQueue("default", "state", changes, True))
    node.settle()

    def publish(client, topics):
        login, sent = Login("default", "", client, is_operator=True), list(map(message, topics))
        sender = Sender(retain=is_retained and topics == ["state"])
        note = partial(answered.append, (client, topics[0]))
        node.gateway.publishers.publish(login, sent, lambda _: note(), sender=sender)

    publish("first", ["a/1", "a/2"] * 100)
    publish("first", ["state"])
    publish("second", ["state"])
    publish("third", ["plain"])
    node.settle()
    assert answered[-2:] == [("first", "state"), ("second", "state")]
    assert answered.index(("third", "plain")) < len(answered) / 2


def test_a_pause_of_the_log_lets_no_more_of_a_flood_in():
    batcher = (node := node_with_queues(100)).core.batcher
    node.gateway.publishers.publish(LOGIN, [message("a/1"), message("a/2")] * 500, lambda _: None)
    sent = {each.number for now in range(9) for each in batcher.take_proposals("n", 1, 9.0 * now)}
    assert len(sent) <= 5 and batcher.is_full(LOGIN.client)


def test_sessions_that_return_together_take_up_their_filters_over_many_steps():
    node, wanted = MemoryNode(), [(f"plant/{number}/#", 0) for number in range(300)]
    for again in (False, True):
        peers = [Peer(node, 5) for _ in range(10)]
        for number, peer in enumerate(peers):
            peer.send(packets.connect(5, f"device{number}", clean=False, session_expiry=60))
            peer.send(b"" if again else packets.subscribe(5, 1, wanted))
        counts = [node.core.subscribers.count]
        while not node.core.batcher.is_idle:
            node.step()
            counts.append(node.core.subscribers.count)
    assert max(after - before for before, after in pairwise(counts)) <= counts[-1] / 2


def test_sessions_that_end_together_enter_the_log_a_few_at_a_time():
    node, wanted = MemoryNode(), [(f"plant/{number}/#", 0) for number in range(1000)]
    peers = [Peer(node, 5) for _ in range(12)]
    for number, peer in enumerate(peers):
        peer.send(packets.connect(5, f"device{number}") + packets.subscribe(5, 1, wanted))
    node.settle()
    closes = []
    node.core.on_applied = lambda index, entry: closes.append(len(open_entry(entry)[1].commands))
    for peer in peers:
        peer.handler.disconnected()
    node.settle()
    assert max(closes) <= 2


@pytest.mark.parametrize("cause", ["turn", "log"])
def test_what_waits_when_a_client_hangs_up_still_counts(cause):
    peer = Peer(node := node_with_queues(1), 5)
    peer.defer = lambda: None
    will = packets.will(5, "a/1", b"gone")
    peer.send(packets.connect(5, "device", will=will))
    if cause == "log":
        node.settle()
        node.core.memory.log.add("default", 2**40)
    peer.send(packets.publish(5, "a/2", bytes(1000), 1, 1) + packets.disconnect(5))
    node.settle()
    assert depth(node, "q0") == 0
    peer.handler.disconnected()
    node.core.memory.log.add("default", -(2**40) * (cause == "log"))
    node.settle()
    assert (depth(node, "q0"), depth(node, "one")) == (1, 0)


def test_a_turn_ends_in_time_and_another_tenant_is_served_in_the_next():
    clock, done = SimpleNamespace(now=0.0), []
    turns = FairScheduler(lambda: None, lambda: clock.now)

    def job(tenant):
        clock.now += LOOP_BUDGET_S / 4
        done.append(tenant)

    for tenant in (*["busy"] * 1000, "other"):
        turns.run(tenant, lambda tenant=tenant: job(tenant), LOOP_BUDGET_S / 4)
    counts = [len(done)]
    while len(turns.queue):
        turns.serve()
        counts.append(len(done))
    assert len(done) == 1001 and done.index("other") < counts[1]
    assert max(after - before for before, after in pairwise([0, *counts])) <= 5


class Listener:
    def __init__(self, node, tenant, offers):
        self.heard, self._offers = [], offers
        self.subscriber = Subscriber(tenant, ("t/>",), self)
        node.core.subscribers.add(self.subscriber)

    def offer(self, stamp, envelopes):
        self._offers.append(self)
        self.heard += envelopes
        return True


def test_a_wide_direct_message_goes_out_in_slices_and_in_order():
    node, offers = MemoryNode(), []
    fan, sent = node.core.fan_out, [message(f"t/{number}") for number in range(3)]
    crowd = [Listener(node, "busy", offers) for _ in range(5000)]
    other = Listener(node, "other", offers)
    for each, client_id in zip(sent, (STAMP.client_id, "second", STAMP.client_id), strict=True):
        fan.deliver("busy", Stamp("site", 1, 0, 0, "", client_id), [each])
    assert fan.is_behind(("busy", STAMP.client_id))
    node.core.subscribers.remove((gone := crowd.pop()).subscriber)
    fan.deliver("other", STAMP, sent)
    counts = [0, len(offers)]
    while fan.is_behind(("busy", STAMP.client_id)):
        fan.step()
        counts.append(len(offers))
    slice_offers = fan_out.SLICE_NS // fan_out.OFFER_NS
    assert max(after - before for before, after in pairwise(counts)) < 1.5 * slice_offers
    assert offers.index(other) < counts[2]
    assert all(each.heard == sent for each in (*crowd, other)) and not gone.heard
    assert not node.core.memory.direct.used


@pytest.mark.parametrize("topic", ["wanted", "local"])
def test_only_those_who_add_to_a_peers_backlog_wait_for_it(topic):
    node, is_backed_up = MemoryNode(), [True]
    node.core.is_site_backed_up = lambda: is_backed_up[0]
    routers = RouterNetwork("a1-a2")
    routers.set_interest("a2", "wanted")
    routers.settle()
    node.gateway.publishers._router = routers["a1"].router
    node.gateway.publishers.publish_direct(LOGIN, [message(topic)])
    node.step()
    assert node.gateway.is_behind(LOGIN.client) is (topic == "wanted")
    is_backed_up[0] = False
    node.step()
    assert not node.gateway.is_behind(LOGIN.client)


@pytest.mark.parametrize("pattern", ["devices/*/alarm", "*/last/>", "*/*/*/*", "other/>"])
def test_a_search_of_retained_messages_looks_at_little_but_its_matches(pattern):
    store, record = RetainedMessages(), SimpleNamespace(is_cleared=False, size=1)
    wanted = ["devices/last/alarm", "other/a/b/c"]
    for topic in (*(f"devices/{number}/state" for number in range(2000)), *wanted):
        store.put(topic, record)
    found, after, looked = store.scan([pattern], "", 10**6)
    assert (len(found), after, looked) == (1, None, 1) and found[0] in wanted


def random_filter(random):
    levels = random.choices(["a", "b", "", "+", "+", "$s", "*", "a>"], k=random.randint(1, 10))
    return "/".join([*levels, *["#"] * random.randint(0, 1)]) or "#"


def random_topic(random, near):
    levels = [each if each not in "+#" else random.choice("ab") for each in near.split("/")]
    levels = levels[: len(levels) - random.randint(0, 1)] + ["b"] * random.randint(0, 1)
    return "/".join(levels) or "$s"


@pytest.mark.parametrize("seed", range(3))
def test_the_indexes_of_filters_and_of_retained_topics_miss_nothing(seed):
    random, table, store = Random(seed), FilterTable(), RetainedMessages()
    parsed = [filters.parse(each) for each in sorted({random_filter(random) for _ in range(150)})]
    topics = sorted({random_topic(random, each.text) for each in parsed})
    for each in parsed:
        table.add(Subscription(each.text, 0), each)
    for topic in topics:
        store.put(topic, SimpleNamespace(is_cleared=False, size=1))
    for _ in range(30):
        table.remove(parsed.pop(random.randrange(len(parsed))))
        store.remove(topics.pop(random.randrange(len(topics))))
    matches = {(each.text, topic) for each in parsed for topic in topics if each.matches(topic)}
    assert len(matches) > 50
    assert {(each.filter, topic) for topic in topics for each in table.matching(topic)} == matches
    for each in parsed:
        plain = store.scan(each.patterns, "", 10**6, is_indexed=False)[0]
        assert store.scan(each.patterns, "", 10**6)[0] == plain
