"""A direct frame costs a full step only if some of its deliveries had to wait."""

import pytest

from meshmq_mesh import codec
from meshmq_mesh.frames import Digest, Direct
from meshmq_mesh.network import Plane
from meshmq_node.delivery import fan_out
from tests.support.memory_node import STAMP, MemoryNode
from tests.unit.core.test_work_bounds import Listener, message


def node_with_a_neighbour():
    node, full_steps = MemoryNode(), []
    network = node.core._network
    network.send, network.is_congested = lambda *_, **__: None, lambda peer: False
    node.core.link_state.neighbour_up("peer")
    node.settle()
    node.core.step_hooks.append(lambda: full_steps.append(None))
    return node, full_steps


def receive(node, frame):
    node.core.peer_frames.receive("peer", Plane.MESH, codec.encode(frame))
    node.core.step(has_client_input=False)


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_direct_frame_takes_a_full_step_only_if_it_is_wide(is_wide):
    node, full_steps = node_with_a_neighbour()
    count = 3 * fan_out.SLICE_NS // fan_out.OFFER_NS if is_wide else 1
    crowd, sent = [Listener(node, "default", []) for _ in range(count)], [message("t/1")]
    origin = node.core.link_state.routes.origin
    receive(node, Direct(origin, "default", STAMP, sent, nodes=(node.core.me.id,)))
    assert len(full_steps) == is_wide
    while node.core.due_at <= node.clock.now:
        node.core.step(has_client_input=False)
    assert all(each.heard == sent for each in crowd)


def test_any_other_frame_of_the_mesh_takes_a_full_step():
    node, full_steps = node_with_a_neighbour()
    receive(node, Digest({}, {}))
    assert len(full_steps) == 1
