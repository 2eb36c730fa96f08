"""What a drill needs of the nodes that it runs: addresses, roles, health and commands."""

import asyncio
import json
import os
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Sequence

from meshmq_node.tools.api_client import Document, path_of
from meshmq_node.tools.drill.runner import failure
from meshmq_node.tools.drill.schedule import Target
from meshmq_node.tools.drill.sites import Site, find_site
from meshmq_node.tools.local import LocalNode, LocalSite, wait_for
from meshmq_node.tools.local.polling import WAIT_S_MAX
from meshmq_node.tools.local.process import own_environment, url_of


async def site_of(nodes: Sequence[LocalNode]) -> Site:
    addresses = ",".join(node.http_url.removeprefix("http://") for node in nodes)
    return await find_site(url_of(nodes), f"http://{addresses}", nodes[0].http_port)


async def active_node(site: Site, queue: str) -> str | None:
    """Return the name of the node that has the queue's active consumer."""
    consumers = (await site.request_with_retries("GET", path_of("queues", queue)))["consumers"]
    return next((consumer["node"] for consumer in consumers if consumer["active"]), None)


async def nodes_with_role(
    site: LocalSite,
    voters: list[LocalNode],
    role: Target,
    choice: int,
    consumer_node: Callable[[], Awaitable[str | None]],
) -> list[LocalNode]:
    """Return those of a site's three voters that have the role. `choice` picks the follower."""
    leader = await site.leader()
    follower = [node for node in voters if node is not leader][choice]
    if role is Target.CONSUMER:
        name = await wait_for(consumer_node, "an active consumer")
        return [node for node in voters if node.name == name]
    return {
        Target.LEADER: [leader],
        Target.FOLLOWER: [follower],
        Target.MAJORITY: [leader, follower],
        Target.SITE: voters,
        Target.LINK: [],
    }[role]


def expect_running(nodes: Iterable[LocalNode]) -> None:
    for node in nodes:
        if not node.is_running:
            raise failure(f"Node {node.name} ended by itself. See {node.log_path}.")


async def run_command(node: LocalNode, *words: str) -> Document:
    """Run `meshmq` against a node, as an operator would, and return its JSON."""
    name = f"`meshmq {' '.join(words)}`"
    process = await asyncio.create_subprocess_exec(
        *(*node.command, *words, "--url", node.http_url, "--json"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=own_environment() | node.environment,
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), WAIT_S_MAX)
    except TimeoutError:
        raise failure(f"{name} did not end within {WAIT_S_MAX:g} s.") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition(os.linesep)[2]
        raise failure(f"{name} ended with status {process.returncode}: {last_line}")
    document: Document = json.loads(output)
    return document
