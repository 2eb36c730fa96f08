"""What a drill needs of the nodes that it runs itself: their addresses, health and commands."""

import asyncio
import json
import os
import subprocess
from collections.abc import Iterable, Sequence

from meshmq_node.tools.api_client import Document
from meshmq_node.tools.drill.runner import failure
from meshmq_node.tools.drill.sites import Site, find_site
from meshmq_node.tools.local import LocalNode
from meshmq_node.tools.local.polling import WAIT_S_MAX
from meshmq_node.tools.local.process import own_environment, url_of


async def site_of(nodes: Sequence[LocalNode]) -> Site:
    addresses = ",".join(node.http_url.removeprefix("http://") for node in nodes)
    return await find_site(url_of(nodes), f"http://{addresses}", nodes[0].http_port)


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
