"""Builds and runs `delayline.c`, which delays the traffic between nodes on different hosts."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks import subprocesses
from benchmarks.results import BenchmarkFailed
from meshmq_node.tools.local import LocalMesh


@contextlib.asynccontextmanager
async def between_hosts(mesh: LocalMesh, round_trip_s: float) -> AsyncIterator[None]:
    """Put a relay in front of every node's peer port. Enter this before the nodes start."""
    if shutil.which("cc") is None:
        raise BenchmarkFailed("The delaying relay needs a C compiler, `cc`. Install gcc.")
    program, source = str(mesh.folder / "delayline"), str(Path(__file__).with_suffix(".c"))
    await subprocesses.output_of("cc", "-O2", "-pthread", "-o", program, source)
    fronts = {
        str(each.peer_address): f"{each.host}:{mesh.ports.claim(each.host)}" for each in mesh.nodes
    }
    relays = []
    for node in mesh.nodes:
        front = fronts[str(node.peer_address)]
        node.peers = [fronts[peer] for peer in node.peers]
        node.flags += "--advertise", front
        relays.append(f"{front}:{node.peer_port}")
    async with subprocesses.started(program, f"{round_trip_s * 1000 / 2:g}", *relays) as running:
        stdout = running.process.stdout
        if stdout and not await asyncio.wait_for(stdout.readline(), subprocesses.WAIT_S_MAX):
            await running.output()  # It has failed, and this says why.
        yield
