"""Very many, very large or very deep things must not stall, bloat or stop a node."""

from array import array
from itertools import pairwise
from types import SimpleNamespace

import msgspec
import pytest

import meshmq
from meshmq import envelope
from meshmq_node.base.context import Clock
from meshmq_node.base.memory import Pool
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.log_view import LogView
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.effects import CheckedOut, DeliveryHistory
from meshmq_node.statemachine.entries import make_entry
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.state import State
from tests.support.admin import call, far_site_reaches, start_site
from tests.support.memory import needs_proc, peak_megabytes
from tests.support.memory_node import MemoryNode


def test_a_step_reads_a_bounded_amount_however_many_consumers_pick_from_large_entries():
    queues, reads, delivered = 100, [], []
    publish = commands.Publish("default", "", "", [envelope.pack(b"t", b"", bytes(2000))] * queues)
    entry = make_entry(1, msgspec.msgpack.encode(commands.Batch("n", 1, 0, [publish])))
    bodies = MessageReader(lambda index: reads.append(index) or entry, lambda index: "incarnation")
    batcher = Batcher("n", 1, LogView(Clock(), State, int), Pool(2**30))
    consumers = Consumers(batcher, bodies, None, None)
    sink = SimpleNamespace(
        has_room=True,
        deliver=lambda runs, *_: delivered.extend(each for _, run in runs for each in run),
    )
    for ordinal in range(queues):
        binding = Binding("default", f"q{ordinal}", 1000, "", sink, is_started=True)
        consumers.bind(binding)
        positions = array("Q", (index << ORDINAL_BITS | ordinal for index in range(1, 101)))
        consumers.perform(CheckedOut(binding.number, 0, DeliveryHistory(), positions, {}))
    has_more = True
    while has_more:
        before = len(reads)
        has_more = consumers.pump()
        assert (len(reads) - before - 1) * len(entry) < WORK_PER_STEP
    assert len(delivered) == 100 * queues
    assert len(reads) == 100  # The queues are served alternately, and share each read.


def selective_node(selectors):
    node = MemoryNode()
    for number, selector in enumerate(selectors):
        changes = QueueChanges(subscriptions=("t",), selector=selector)
        node.core.batcher.submit(commands.PutQueue("default", f"q{number}", changes, True))
    node.settle()
    return node, Login("default", "", "", is_operator=True)


def with_property(value):
    return envelope.pack(b"t", envelope.encode_header(envelope.Header((("a", value),))), b"")


@pytest.mark.parametrize("way", ["together", "singly", "direct"])
def test_a_step_tries_a_bounded_number_of_selectors(way):
    node, login = selective_node(f"a = {number}" for number in range(200))
    sent = [with_property(number) for number in range(200)]
    if way == "direct":
        node.gateway.publishers.publish_direct(login, sent)
    for run in {"together": [sent], "singly": [[each] for each in sent]}.get(way, ()):
        node.gateway.publishers.publish(login, run, lambda outcomes: None)
    queues, stored = node.core.state.queues(), [0]
    while not node.core.batcher.is_idle:
        node.step()
        stored.append(sum(queue.backlog.count for queue in queues))
    assert stored[-1] == 200
    assert max(after - before for before, after in pairwise(stored)) <= 30


def test_a_message_that_patterns_would_search_for_too_long_is_refused():
    node, login = selective_node([f"a LIKE '%{'a_' * 900}b%'"] * 10)
    sent, outcomes = [with_property("a" * 65_000), with_property("aa" * 900 + "b")], []
    node.gateway.publishers.publish(login, sent, outcomes.extend)
    node.settle()
    found = [(each.problem and each.problem.code, each.queues) for each in outcomes]
    assert found == [("limit-reached", 0), (None, 10)]


@needs_proc
async def test_resends_to_a_node_with_no_quorum_do_not_pile_up(mesh):
    site = await start_site(mesh)
    survivor, *others = site.nodes
    for node in others:
        await node.kill()
    before = peak_megabytes(survivor)
    for _ in range(30):
        async with meshmq.connect(survivor.url, timeout=0.1) as client:
            with pytest.raises(meshmq.MeshMQError):
                await client.publish("orders/new", bytes(9_000_000))
    assert peak_megabytes(survivor) - before < 200  # Holding all the messages would take 540 MB.


async def test_more_subscriptions_than_a_link_will_buffer_still_reach_a_new_site(mesh):
    us = mesh.add_site("us", nodes=1)
    await mesh.start()
    for queue in range(10):
        subscriptions = [f"{queue}-{number}".ljust(240, "x") for number in range(15_000)]
        await call(us, "PUT", f"queues/q{queue}", {"subscriptions": subscriptions})
    eu = mesh.add_site("eu", nodes=1, link_to=us)
    await mesh.start()
    await far_site_reaches(eu, "us", subscriptions=150_000)


async def test_subscriptions_are_limited_by_their_levels_too(mesh):
    (node,) = (await start_site(mesh, 1)).nodes
    deep = [f"{number}{'/' * 127}" for number in range(12_000)]
    status, answer = await node.request("PUT", "/api/v1/queues/deep", json={"subscriptions": deep})
    assert (status, answer["code"]) == (409, "limit-reached") and "levels" in answer["message"]
    assert (await node.request("GET", "/api/v1/queues/deep"))[0] == 404
