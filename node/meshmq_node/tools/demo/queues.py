"""Makes the demo's queues."""

from meshmq_node.tools.local import LocalSite, wait_for


async def create(site: LocalSite, name: str, *subscriptions: str) -> None:
    """Create a queue, and wait until every site routes messages to it."""

    async def is_in_effect() -> bool:
        settings = {"subscriptions": subscriptions}
        status, queue = await site.nodes[0].request("PUT", f"/api/v1/queues/{name}", json=settings)
        return status == 200 and not queue["pending_sites"]

    await wait_for(is_in_effect, f"queue {name} at site {site.name}")
