"""Short forms of the HTTP API. Each asserts that it succeeded."""

from typing import Any
from urllib.parse import quote

from meshmq_node.tools.local import LocalMesh, LocalNode, LocalSite
from tests.support.waiting import eventually


async def start_site(mesh: LocalMesh, nodes: int = 3, **options: Any) -> LocalSite:
    site = mesh.add_site("eu", nodes=nodes, **options)
    await mesh.start()
    return site


async def call(where: LocalSite | LocalNode, method: str, path: str, json: object = None) -> Any:
    """Ask a node, or a site's first running one. An election on a busy machine is waited out."""

    async def attempt() -> tuple[int, Any]:
        node = where.answering[0] if isinstance(where, LocalSite) else where
        status, answer = await node.request(method, f"/api/v1/{path}", json=json)
        assert status not in (503, 504), answer
        return status, answer

    status, answer = await eventually(attempt)
    assert status == 200, answer
    return answer


def queue_path(name: str, tenant: str = "") -> str:
    return f"queues/{quote(name, safe='')}?tenant={tenant}"


async def put_queue(where, name: str, *subscriptions: str, tenant: str = "", **settings) -> Any:
    """Return once the queue's subscriptions are in effect at every known site."""

    async def attempt() -> Any:
        document = {"subscriptions": subscriptions, **settings}
        answer = await call(where, "PUT", queue_path(name, tenant), document)
        assert answer["pending_sites"] == []
        return answer

    return await eventually(attempt)


async def get_queue(where, name: str, tenant: str = "") -> Any:
    return await call(where, "GET", queue_path(name, tenant))


async def depth(where, name: str, tenant: str = "") -> int:
    return (await get_queue(where, name, tenant))["depth"]


async def queue_reaches(where, name: str, tenant: str = "", **facts: object) -> None:
    async def has_reached() -> bool:
        queue = await get_queue(where, name, tenant)
        assert {key: queue[key] for key in facts} == facts
        return True

    await eventually(has_reached)


async def far_site(where, name: str) -> Any:
    """Return what a site knows of another site."""
    sites = {site["name"]: site for site in (await call(where, "GET", "mesh"))["sites"]}
    assert name in sites
    return sites[name]


async def far_site_reaches(where, name: str, **facts: object) -> None:
    async def has_reached() -> bool:
        site = await far_site(where, name)
        assert {key: site[key] for key in facts} == facts
        return True

    await eventually(has_reached)


async def followers(site: LocalSite) -> list[LocalNode]:
    leader = await site.leader()
    return [node for node in site.answering if node is not leader]
