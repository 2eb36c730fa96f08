"""A site with a standby, as real processes."""

from tests.support.admin import call
from tests.support.waiting import eventually


def add_standby(site, count=1):
    """Return standby nodes, not yet started."""
    peers = [str(node.peer_address) for node in site.nodes]
    nodes = [site.add_node(f"{site.name}-s{number + 1}") for number in range(count)]
    for node in nodes:
        node.peers, node.flags = peers, [*node.flags, "--standby"]
    return nodes


async def standby_is(node, state):
    async def view():
        found = await call(node, "GET", "standby")
        return found if found["state"] == state else None

    return await eventually(view)
