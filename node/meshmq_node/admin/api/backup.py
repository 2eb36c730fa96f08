"""Streams a consistent copy of the site, as of one log index, while the site carries on."""

import asyncio
from collections.abc import Callable, Iterable, Iterator

from aiohttp import web

from meshmq.errors import MeshMQError, Problem
from meshmq_consensus.disk import Bytes
from meshmq_consensus.records import Damaged
from meshmq_consensus.replica import Replica
from meshmq_consensus.segment import Entry
from meshmq_node.admin.services.management import Management
from meshmq_node.cluster.recovery import backup_file
from meshmq_node.statemachine.snapshot import state_snapshot

_WRITE_BYTES = 2**19
_WRITE_S_MAX = 30.0  # The log is not compacted meanwhile, so a reader may not stall for long.
_BACKUPS_MAX = 2

_BUSY = Problem("overloaded", "This node is sending two backups already.", "Try again later.")


async def send(
    management: Management,
    replica: Replica,
    report_damage: Callable[[Damaged], None],
    request: web.Request,
) -> web.StreamResponse:
    await management.catch_up()
    status = management.status
    if replica.readers >= _BACKUPS_MAX:
        raise MeshMQError(_BUSY)
    replica.readers += 1
    try:
        index, finish = replica.applied_index, state_snapshot.capture(status.state)
        term, queues = replica.log.term_at(index) or 0, status.state.queues()
        facts = status.clock.wall_ms, len(queues), sum(queue.backlog.count for queue in queues)
        needs, state = await asyncio.to_thread(finish)
        me = status.me
        header = backup_file.Header(
            me.site, me.incarnation, index, term, *facts, len(state), len(needs)
        )
        response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
        await response.prepare(request)
        if request.method != "HEAD":
            entries = _entries(replica, needs, report_damage)
            await _write(request, response, backup_file.encode(header, state, entries))
        return response
    finally:
        replica.readers -= 1


def _entries(
    replica: Replica, needs: Iterable[int], report_damage: Callable[[Damaged], None]
) -> Iterator[Entry]:
    """Yield the log entries.

    If one is missing, the header's counts mark the backup as incomplete.
    """
    try:
        for index in needs:
            if (entry := replica.store.read(index)) is None:
                return  # The leader's snapshot has replaced this node's log.
            yield entry
    except Damaged as damage:
        report_damage(damage)


async def _write(
    request: web.Request, response: web.StreamResponse, pieces: Iterator[Bytes]
) -> None:
    buffer = bytearray()
    try:
        for piece in pieces:
            buffer += piece
            if len(buffer) >= _WRITE_BYTES:
                async with asyncio.timeout(_WRITE_S_MAX):
                    await response.write(buffer)
                await asyncio.sleep(0)  # A fast reader would otherwise keep the loop to itself.
                buffer = bytearray()
        async with asyncio.timeout(_WRITE_S_MAX):
            await response.write(buffer)
    except (TimeoutError, ConnectionError):
        if request.transport is not None:
            request.transport.abort()
