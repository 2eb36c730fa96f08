"""Finds the nodes of the sites under test, and creates and deletes the drill's queues."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace

from meshmq import wire
from meshmq.addresses import Address, Url, parse_address, parse_url
from meshmq.errors import MeshMQError, NotFound, Problem, invalid
from meshmq_node.tools import target
from meshmq_node.tools.api_client import TRANSIENT_CODES, Api, Document, path_of
from meshmq_node.tools.drill.load import SiteClients

_ANSWER_S_MAX = 5.0
_RETRY_S_MAX = 20.0
_RETRY_S = 0.2
# The fewest publishers, and consumers, at a site. With two, even a site of one node has a standby
# consumer.
_CLIENTS_MIN = 2


@dataclass(frozen=True, slots=True)
class Site:
    name: str
    clients: Url
    api: Api

    async def get(self, path: str) -> Document:
        """Try each node at most once. Raises MeshMQError."""
        return await asyncio.to_thread(self.api.get, path)

    async def request_with_retries(
        self, method: str, path: str, document: Document | None = None
    ) -> Document:
        """Repeat a request that is safe to repeat, for as long as a failover may take."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + _RETRY_S_MAX
        while True:
            try:
                # A read moves on from a frozen node to the next, which a change cannot safely do.
                # So read first.
                await self.get("/healthz")
                return await asyncio.to_thread(self.api.request, method, path, document)
            except MeshMQError as error:
                if error.code not in TRANSIENT_CODES or clock() > deadline:
                    raise
            await asyncio.sleep(_RETRY_S)

    def client_urls(self) -> list[str]:
        """Return a URL for each client. Each lists every node, but starts at a different one."""
        nodes = self.clients.addresses
        turns = (turn % len(nodes) for turn in range(max(len(nodes), _CLIENTS_MIN)))
        return [
            replace(self.clients, addresses=nodes[turn:] + nodes[:turn]).text() for turn in turns
        ]


async def find_site(url: str, http_url: str | None, http_port: int) -> Site:
    """Find a site's client and HTTP addresses from either kind of URL. Raises MeshMQError."""
    if url.strip().lower().startswith(("http://", "https://")):
        _, management = target.http_url(url)
        document = await asyncio.to_thread(Api(url, _ANSWER_S_MAX).get, "/api/v1/site")
        clients = replace(management, addresses=_client_addresses(document))
        hosts = [address.host for address in clients.addresses]
        first = management.addresses[0]
        if first.host in hosts:  # Add the other nodes, since the named one may be killed.
            others = (Address(host, first.port) for host in hosts)
            management = replace(management, addresses=(*management.addresses, *others))
    else:
        clients = parse_url(target.client_url(url))
        addresses = tuple(Address(address.host, http_port) for address in clients.addresses)
        management = replace(clients, addresses=addresses)
    if http_url is not None:
        _, given = target.http_url(http_url)
        files = given.tls_files
        if files is not None and not any(files):
            files = clients.tls_files or files
        management = replace(given if given.user else clients, addresses=given.addresses)
        management = replace(management, tenant=clients.tenant, tls_files=files)
    api = Api(management.text("http"), _ANSWER_S_MAX)
    try:
        return Site((await asyncio.to_thread(api.get, "/api/v1/site"))["name"], clients, api)
    except MeshMQError as error:
        if error.code not in ("connection-failed", "not-a-node"):
            raise
        remedy = "Check that the site is up, and give its HTTP port with --http-port or --http-url."
        raise MeshMQError(Problem(error.code, error.problem.message, remedy)) from None


def _client_addresses(site: Document) -> tuple[Address, ...]:
    listed = [node["clients"] for node in site["nodes"] if node.get("clients")]
    if not listed:
        message = "The site does not say where its nodes take clients."
        raise invalid("url", message, "Pass --url meshmq://HOST,HOST,HOST.")
    return tuple(parse_address(each, wire.PORT) for each in listed)


@contextlib.asynccontextmanager
async def temporary_queues(
    sites: Sequence[Site], note: Callable[[str], None]
) -> AsyncIterator[list[SiteClients]]:
    """Create the drill's queues under a unique name, and delete them afterwards."""
    name = f"drill-{os.urandom(6).hex()}"
    created: list[tuple[Site, str]] = []
    try:
        yield await create_queues(sites, name, created.append, with_refusals=False)
    finally:
        await asyncio.gather(*(_delete(site, queue, note) for site, queue in created))


async def create_queues(
    sites: Sequence[Site],
    name: str,
    creating: Callable[[tuple[Site, str]], None] = lambda queue: None,
    *,
    with_refusals: bool,
) -> list[SiteClients]:
    """Give each site an exclusive queue that takes what is published at any of them."""
    names = {site.name for site in sites}
    if len(names) < len(sites):
        message = "Two of the URLs lead to the same site."
        raise invalid("url", message, "Give one --url for each site, with commas between nodes.")
    clients_by_site = []
    for site in sites:
        queue, topic, urls = f"{name}-{site.name}", f"{name}/{site.name}", site.client_urls()
        # Record the queue first, because a request that fails may still take effect.
        creating((site, queue))
        await _create(site, queue, {"subscriptions": [f"{name}/>"]}, names - {site.name})
        refused_topic = f"{topic}/full" if with_refusals else None
        if refused_topic:
            creating((site, f"{queue}-full"))
            full = {"subscriptions": [refused_topic], "max_bytes": 1}
            await _create(site, f"{queue}-full", full, set())
        clients_by_site.append(SiteClients(site.name, queue, topic, urls, urls, refused_topic))
    return clients_by_site


async def _create(site: Site, queue: str, settings: Document, others: set[str]) -> None:
    """Create a queue, and wait until the other sites have its subscription.

    What they accept before then is not forwarded to the queue, and would be counted as lost.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + _RETRY_S_MAX
    while True:
        mesh = await site.request_with_retries("GET", "/api/v1/mesh")
        answer = await site.request_with_retries("PUT", path_of("queues", queue), settings)
        reached = {each["name"] for each in mesh["sites"] if each["reachable"]}
        if not (unaware := (others - reached) | (others & set(answer["pending_sites"]))):
            return
        if clock() > deadline:
            message = f"Site {site.name} cannot reach {', '.join(sorted(unaware))}."
            remedy = "Check the link with `meshmq status`. Cause faults once the load is running."
            raise MeshMQError(Problem("site-unreachable", message, remedy))
        await asyncio.sleep(_RETRY_S)


async def _delete(site: Site, queue: str, note: Callable[[str], None]) -> None:
    try:
        await site.request_with_retries("DELETE", path_of("queues", queue))
    except NotFound:
        pass
    except MeshMQError as error:
        note(f"{error.problem.message} Delete the drill's queue: meshmq queue delete {queue}")
