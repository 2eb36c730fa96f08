"""Measures what every load is judged by: a bystander's waits, elections, and memory."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from yarl import URL

from benchmarks import site
from benchmarks.overload import bystander
from benchmarks.results import BenchmarkFailed, Figure
from benchmarks.subprocesses import Running
from meshmq_node.tools.local import LocalMesh, LocalNode, LocalSite


@dataclass(slots=True)
class LoadRun:
    """One run of one load at one size, with its measurements."""

    mesh: LocalMesh
    site: LocalSite
    nodes: list[LocalNode]  # The leader is first.
    scale: float
    seconds: int  # How long a flood lasts.
    figures: list[Figure] = field(default_factory=list)
    worst_wait_s: float = 0.0
    elections: int = 0
    peak_mb: float = 0.0

    def sized(self, count: int) -> int:
        return max(round(count * self.scale), 1)

    def node_for(self, number: int) -> LocalNode:
        return self.nodes[number % len(self.nodes)]

    @contextlib.asynccontextmanager
    async def measuring(self) -> AsyncIterator[None]:
        """Measure during the block. Create queues and sessions inside it, as that is load too."""
        first = self.nodes[0]
        await site.ask(first, "PUT", f"tenants/{bystander.TENANT}", {})
        settings = {"subscriptions": [bystander.TOPIC]}
        await site.ask(first, "PUT", f"queues/orders?tenant={bystander.TENANT}", settings)
        term = await site.highest_term(self.site)
        urls = [
            str(URL(node.url).with_path(bystander.TENANT, keep_query=True)) for node in self.nodes
        ]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", bystander.__name__, *urls, stdin=pipe, stdout=pipe, stderr=pipe
        )
        try:
            if not (process.stdin and process.stdout and await process.stdout.readline()):
                await Running("the bystander", process).output()
                raise BenchmarkFailed("The bystander did not connect.")
            yield
            process.stdin.close()
            worst_s = float(await Running("the bystander", process).output(timeout=300))
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        self.worst_wait_s = max(self.worst_wait_s, worst_s)
        self.elections += await site.highest_term(self.site) - term
        self.peak_mb = max(self.peak_mb, *site.memory_mb(self.site, peak=True))
