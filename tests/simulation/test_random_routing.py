"""Subscriptions reach every router after random link cuts and subscription changes."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.in_memory_routers import RouterNetwork


@given(st.randoms(use_true_random=True))
def test_after_cuts_and_changes_every_node_knows_every_subscription(random):
    pairs = "a1-b1 b1-c1 c1-d1 d1-b1 d1-e1"
    net, down = RouterNetwork(pairs), []
    wanted = {name: set() for name in net}
    for _ in range(30):
        pair, node = random.choice(pairs.split()).split("-"), random.choice(list(net))
        (net.join if pair in down else net.cut)(*pair)
        (down.remove if pair in down else down.append)(pair)
        topic = random.choice("tuv")
        wanted[node] ^= {topic}
        net.set_interest(node, topic, topic in wanted[node])
        net.settle(steps=random.randrange(20))
    for pair in down:
        net.join(*pair)
    net.settle()
    for router in net.values():
        assert len(router.link_state.routes.sites) == len(net) - 1
        for topic in "tuv":
            found = {node for node, _ in router.link_state.interest.match("default", topic)}
            assert found == {node for node in net if topic in wanted[node]}
