"""AMQP 0-9-1's overloads still run, and the load generator notices what a broker gets wrong."""

import asyncio
import contextlib
import sys
from collections.abc import Callable

import pytest
from pamqp import frame
from pamqp.commands import Basic

from benchmarks import eventload, site
from benchmarks.eventload import LoadSpec
from benchmarks.overload import AMQP_091_LOADS
from benchmarks.overload.measurement import LoadRun
from benchmarks.results import BenchmarkFailed

pytestmark = [
    pytest.mark.pure,
    pytest.mark.slow,
    pytest.mark.system,
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc and epoll."),
]

Fault = Callable[[bytes], bytes]  # It is given the frames of one delivery.


@pytest.mark.parametrize("load", AMQP_091_LOADS)
async def test_an_overload_runs(shared_mesh, eu, load: str) -> None:
    run = LoadRun(shared_mesh, eu, await site.leader_first(eu), scale=0.01, seconds=1)
    try:
        await AMQP_091_LOADS[load].apply_load(run)
    finally:
        for path in f"queues/{site.QUEUE}", "exchanges/events":
            await eu.nodes[0].request("DELETE", f"/api/v1/{path}")
    assert run.worst_wait_s > 0


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readexactly(7)
    return head + await reader.readexactly(int.from_bytes(head[3:]) + 1)


async def faulty_relay(port: int, fault: Fault) -> asyncio.Server:
    """Pass connections on to a node, and spoil the third delivery of each."""

    async def requests(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(2**16):
            writer.write(data)

    async def replies(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        deliveries = 0
        while True:
            data = await read_frame(reader)
            if isinstance(frame.unmarshal(data)[2], Basic.Deliver):
                data += await read_frame(reader) + await read_frame(reader)
                deliveries += 1
                data = fault(data) if deliveries == 3 else data
            writer.write(data)

    async def serve(client_in: asyncio.StreamReader, client_out: asyncio.StreamWriter) -> None:
        node_in, node_out = await asyncio.open_connection("127.0.0.1", port)
        replying = asyncio.create_task(replies(node_in, client_out))
        with contextlib.suppress(ConnectionError):
            await requests(client_in, node_out)
        replying.cancel()
        await asyncio.gather(replying, return_exceptions=True)
        node_out.close()
        client_out.close()

    return await asyncio.start_server(serve, "127.0.0.1", 0)


FAULTS: dict[str, Fault] = {
    "a lost or reordered message": lambda data: b"",
    "a repeated message": lambda data: data * 2,
    "a changed body": lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:],
    "a wrong topic": lambda data: data.replace(b"SalesOrder", b"SalesOffer"),
    "changed properties": lambda data: data.replace(b"traceparent", b"traceparenT"),
}


@pytest.mark.parametrize("complaint", FAULTS)
async def test_the_generator_fails_a_broker_that_spoils_one_delivery(us, complaint: str) -> None:
    port = us.nodes[0].amqp_port
    spec = LoadSpec(True, publishers=1, subscribers=1, window=10, is_amqp091=True)
    async with await faulty_relay(port, FAULTS[complaint]) as relay:
        with pytest.raises(BenchmarkFailed, match=complaint):
            await eventload.run(spec, port, relay.sockets[0].getsockname()[1], seconds=5)
