"""Connections between nodes, over real sockets in one process."""

import asyncio
import contextlib

import pytest

from meshmq.addresses import Address
from meshmq_mesh.network import Plane
from tests.support.link_ends import LinkEnd
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def joined(*sites: str):
    ends = [LinkEnd(f"node{number}", site) for number, site in enumerate(sites)]
    loop = asyncio.get_running_loop()
    servers = [await loop.create_server(end.accept, "127.0.0.1", 0) for end in ends]
    for end, server in zip(ends, reversed(servers), strict=True):
        end.manager.dial({Address(*server.sockets[0].getsockname())}, is_link=len(set(sites)) > 1)
    try:
        yield ends
    finally:
        for each in (*servers, *(end.manager for end in ends)):
            each.close()


@pytest.mark.parametrize("closer", [0, 1])
async def test_both_ends_start_afresh_when_one_notices_a_broken_connection_first(closer):
    async with joined("eu", "eu") as ends:
        await eventually(
            lambda: all(dial.is_up for end in ends for dial in end.manager.dials.values())
        )
        await eventually(lambda: all(end.heard for end in ends))
        first, second = ends[closer], ends[1 - closer]
        (channel,) = (each for each in first.accepted if not each.handshake.own.urgent)
        late = next(
            each
            for each in second.manager._channels
            if each.handshake.is_dialler and not each.handshake.own.urgent
        )
        late._transport.pause_reading()
        heard_before = len(second.heard)
        channel._transport.abort()
        await eventually(lambda: second.downs or len(second.heard) > heard_before)
        if late._transport is not None:
            late._transport.resume_reading()
        await eventually(lambda: all(end.downs and end.heard for end in ends))


async def test_a_link_cannot_carry_a_sites_own_frames():
    async with joined("eu", "us") as (_one, other):
        other.plane = Plane.MESH
        await eventually(
            lambda: any(
                "may not carry" in str(each.problem)
                for each in (*other.accepted, *other.manager.dials.values())
            )
        )
        assert other.heard == []
