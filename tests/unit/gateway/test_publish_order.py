"""A publisher's messages and its will keep their order, on a node that runs in memory."""

import pytest

from meshmq.envelope import Stamp
from meshmq_node.base.memory import Pool
from meshmq_node.cluster.site_frames import CatchUp, CaughtUp
from meshmq_node.gateway.publish_order import PublishOrder
from tests.support import mqtt_packets as packets
from tests.support.memory_node import MemoryNode
from tests.support.mqtt import payloads
from tests.support.mqtt_in_memory import MemoryClient
from tests.support.mqtt_packets import PUBLISH, PUBREC, PUBREL


def test_a_direct_message_waits_only_for_its_own_publisher():
    node = MemoryNode()
    watcher, lamp, other = (MemoryClient(node, each) for each in "abc")
    watcher.subscribe("t", qos=0)
    lamp.handler.receive(packets.publish(5, "t", b"on", 1, 1) + packets.publish(5, "t", b"off"))
    other.handler.receive(packets.publish(5, "t", b"other"))
    assert payloads(watcher.take()) == [b"other"]
    node.settle()
    lamp.handler.receive(packets.publish(5, "t", b"at once"))
    assert payloads(watcher.take()) == [b"on", b"off", b"at once"]
    assert node.core.memory.log.used == 0


@pytest.mark.pure
def test_a_will_leaves_from_its_client_s_node_without_the_leader_s_help(monkeypatch):
    node = MemoryNode()
    monkeypatch.setattr("meshmq_node.core.leader_tasks.LeaderTasks.step", lambda _: False)
    watcher = MemoryClient(node, "watcher")
    watcher.subscribe("t", qos=0)
    lamp = MemoryClient(node, "lamp", will=packets.will(5, "t", b"gone"))
    lamp.handler.receive(packets.publish(5, "t", b"on", 1, 1))
    lamp.handler.disconnected()
    node.settle()
    assert payloads(watcher.take()) == [b"on", b"gone"]


@pytest.mark.pure
@pytest.mark.parametrize("peer_then", ["catches up", "goes down", "stays silent"])
def test_the_leader_publishes_a_will_once_the_other_nodes_have_had_their_time(
    monkeypatch, peer_then
):
    node, sent = MemoryNode(), []
    watcher = MemoryClient(node, "watcher")
    watcher.subscribe("t", qos=0)
    will = packets.will(5, "t", b"gone", will_delay=1)
    MemoryClient(node, "lamp", will=will, session_expiry=60).handler.disconnected()
    node.settle()
    monkeypatch.setattr(
        "meshmq_node.cluster.site_frames.send", lambda _network, _peer, frame: sent.append(frame)
    )
    monkeypatch.setattr("meshmq_node.cluster.membership.MembershipManager.step", lambda _: None)
    monkeypatch.setattr("meshmq_node.cluster.membership.MembershipManager.full_disk", None)
    node.core.membership_manager.admitted["peer"] = None
    node.clock.wall_ms += 1000
    node.step(1.0)
    node.settle()
    (question,) = [each for each in sent if isinstance(each, CatchUp)]
    assert (question.index, watcher.take()) == (node.core.replica.applied_index, [])
    if peer_then == "catches up":
        node.core.propagation.receive("peer", CaughtUp(question.token))
    elif peer_then == "goes down":
        node.core.propagation.peer_down("peer")
    else:
        node.step(3.0)
    node.settle()
    assert payloads(watcher.take()) == [b"gone"]


def test_held_messages_are_bounded_and_go_on_without_a_quorum():
    pool, sent, source = Pool(5000), [], ("default", "c")
    order = PublishOrder(pool, lambda _source, _stamp, envelopes: sent.extend(envelopes))
    order.submitted(source)
    stamp = Stamp("", 0, 0, 0, "", "c")
    assert [order.hold(source, stamp, [bytes(5000)]) for _ in range(3)] == [True, True, False]
    order.release_all()
    order.answered(source)
    assert (len(sent), pool.used, order.must_wait(source)) == (2, 0, False)


@pytest.mark.parametrize("is_answering", [True, False])
@pytest.mark.parametrize("clean", [True, False])
def test_a_lower_qos_waits_for_the_release_of_an_earlier_qos_2(is_answering, clean):
    node = MemoryNode()
    panel, lamp = MemoryClient(node, "panel", 4, clean=clean), MemoryClient(node, "lamp")
    panel.subscribe("t", qos=2)
    lamp.send(packets.publish(5, "t", b"on", 2, 1), packets.publish(5, "t", b"off"))
    (first,) = panel.take()
    if is_answering:
        panel.send(packets.ack(PUBREC, first.id))
    else:
        panel.stay_silent(1.5)
    expected = [(PUBREL, b"")] * is_answering + [(PUBLISH, b"off")]
    assert [(each.kind, each.payload) for each in panel.received] == expected
