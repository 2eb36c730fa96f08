"""Starts a benchmark's nodes, and reads their memory, CPU and disk use."""

import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from benchmarks.results import BenchmarkFailed
from benchmarks.subprocesses import output_of
from meshmq_node.tools.local import LocalMesh, LocalNode, LocalSite

QUEUE = "bench"
TOPIC = "bench/data"
OWN_PROGRAM = sys.executable, "-P", "-m", "meshmq_node.cli"
# The command that runs the program under test.
PROGRAM: ContextVar[Sequence[str]] = ContextVar("program", default=OWN_PROGRAM)


class _Mesh(LocalMesh):
    def add_site(self, *arguments: Any, **options: Any) -> LocalSite:
        site = super().add_site(*arguments, **options)
        for node in site.nodes:
            node.command = list(PROGRAM.get())
        return site


async def version() -> str:
    """Return the version of the program under test, which says whether it is compiled or pure."""
    return (await output_of(*PROGRAM.get(), "--version")).strip()


@contextlib.asynccontextmanager
async def empty_mesh() -> AsyncIterator[LocalMesh]:
    with tempfile.TemporaryDirectory(prefix="meshmq-benchmark-") as folder:
        async with _Mesh(folder) as mesh:
            yield mesh


@contextlib.asynccontextmanager
async def running(nodes: int) -> AsyncIterator[LocalSite]:
    async with empty_mesh() as mesh:
        site = mesh.add_site("bench", nodes)
        await mesh.start()
        yield site


@contextlib.asynccontextmanager
async def three_nodes() -> AsyncIterator[LocalSite]:
    """Run a site of three nodes that has one exclusive queue, with no limits."""
    async with running(3) as site:
        await put_queue(site)
        yield site


async def put_queue(
    site: LocalSite, name: str = QUEUE, subscriptions: Sequence[str] = (TOPIC,)
) -> list[str]:
    """Make an exclusive queue with no limits. Returns the sites that do not yet route to it."""
    settings = {"subscriptions": list(subscriptions), "max_bytes": None}
    return list((await ask(site.nodes[0], "PUT", f"queues/{name}", settings))["pending_sites"])


async def ask(node: LocalNode, method: str, path: str, body: object = None) -> Any:
    status, answer = await node.request(method, f"/api/v1/{path}", json=body)
    if status != 200:
        raise BenchmarkFailed(f"{node.name} answered {method} {path} with {status}: {answer}")
    return answer


async def expect_depth(site: LocalSite, depth: int) -> None:
    for node in site.nodes:
        if (found := (await ask(node, "GET", f"queues/{QUEUE}"))["depth"]) != depth:
            raise BenchmarkFailed(f"{node.name} has {found:,} messages queued, not {depth:,}.")


async def leader_first(site: LocalSite) -> list[LocalNode]:
    leader = await site.leader()
    return sorted(site.nodes, key=lambda node: node is not leader)


async def highest_term(site: LocalSite) -> int:
    """The term rises with every election, and with every planned handover too."""
    return max([int((await ask(node, "GET", "site"))["term"]) for node in site.nodes])


async def crash(site: LocalSite) -> None:
    for node in site.nodes:
        await node.kill()


async def restart(site: LocalSite) -> None:
    for node in site.nodes:
        await node.start(wait=False)
    for node in site.nodes:
        await node.ready()


def memory_mb(site: LocalSite, *, peak: bool = False) -> tuple[float, ...]:
    """Each node's resident memory, or the most that it has had since it started."""
    key = "VmHWM:" if peak else "VmRSS:"
    try:
        reports = [Path(f"/proc/{node.pid}/status").read_text().split() for node in site.nodes]
    except FileNotFoundError:
        raise BenchmarkFailed("Memory is read from Linux's /proc, which has no entry.") from None
    return tuple(int(words[words.index(key) + 1]) * 1024 / 1e6 for words in reports)


def cpu_seconds(node: LocalNode) -> float:
    """Return the CPU time of all the node's threads, in user space and in the kernel."""
    return process_cpu_seconds(node.pid)


def process_cpu_seconds(pid: int | str | None) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def disk_mb(node: LocalNode) -> float:
    total = 0
    for path in node.data.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # The node is compacting meanwhile.
            total += path.stat().st_blocks * 512
    return total / 1e6
