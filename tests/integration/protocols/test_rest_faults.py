"""REST across failures and restarts, and with readers that stop."""

import asyncio
import contextlib
import itertools

import aiohttp
import pytest
from aiohttp import web

from meshmq.errors import MeshMQError
from meshmq_node.protocols.rest import waits
from meshmq_node.transport.http import limits
from meshmq_node.transport.throttles import Throttles
from tests.support.admin import followers, put_queue, queue_reaches, start_site
from tests.support.load import drain, publish_all
from tests.support.memory import needs_proc, peak_megabytes
from tests.support.memory_node import MemoryNode
from tests.support.meshes import connect
from tests.support.raw import dialled
from tests.support.rest import events, post, publish, pull, settle
from tests.support.waiting import DEADLINE_S, eventually


async def test_retries_store_each_message_once_across_failover_and_restart(mesh):
    site = await start_site(mesh)
    await put_queue(site, "q")
    ids, numbers, turns = {}, itertools.count(), itertools.cycle(site.nodes)

    async def send(number: int) -> str:
        async def attempt():
            with contextlib.suppress(aiohttp.ClientError):
                key = {"Idempotency-Key": str(number)}
                answer = await post(next(turns), "/QUEUE/q", b"%d" % number, key)
                assert answer.status == 200, answer
                return answer.json["id"]

        return await eventually(attempt)

    async def keep_sending():
        while (number := next(numbers)) < 150:
            ids[number] = await send(number)

    leader = await site.leader()
    sending = asyncio.gather(*(keep_sending() for _ in range(12)))
    await eventually(lambda: len(ids) >= 30)
    leader.freeze()  # The outcome of every request in progress is then unknown.
    await leader.kill()
    await sending
    for node in site.answering:
        await node.kill()
    await mesh.start()
    assert {number: await send(number) for number in ids} == ids
    stored = [(int(message.body), message.id) for message in await drain(site.url, "q")]
    assert sorted(stored) == sorted(ids.items())


async def test_a_receipt_outlives_the_leader_but_not_the_node_that_gave_it(mesh):
    site = await start_site(mesh)
    await put_queue(site, "q")
    for body in (b"first", b"second"):
        await publish(site.nodes[0], "/QUEUE/q", body)
    leader, (holder, other) = await site.leader(), await followers(site)
    held = await pull(holder, "q", "hold=1h")
    await leader.stop()
    assert await settle(other, held.receipt) == 1
    await leader.start()
    held = await pull(holder, "q", "hold=1h")
    await holder.kill()
    again = await eventually(lambda: pull(other, "q"))
    assert (again.body, again.headers["MeshMQ-Redelivered"]) == (b"second", "true")
    assert again.headers["MeshMQ-Failures"] == "0"
    assert (await post(other, f"/ACK/{held.receipt}")).error == (409, "stale-receipt")
    await settle(leader, again.receipt)
    await queue_reaches(other, "q", depth=0)


async def test_a_node_that_stops_answers_those_who_wait_and_blames_no_message(mesh):
    (node,) = (await start_site(mesh, 1)).nodes
    await put_queue(node, "q", max_redeliveries=0)
    await put_queue(node, "requests")
    await publish(node, "/QUEUE/q", b"kept")
    async with events(node, "QUEUE/q") as queued, events(node, "TOPIC/t") as direct:
        await queued.next()
        wait = {"Solace-Reply-Wait-Time-In-ms": "FOREVER"}
        asking = asyncio.create_task(post(node, "/QUEUE/requests", b"", wait))
        await queue_reaches(node, "requests", depth=1)
        assert await node.stop() == 0
        assert (await asking).error == (504, "no-reply")
        for stream in (queued, direct):
            kind, problem = await stream.next()
            assert (kind, problem["code"]) == ("ended", "node-stopping")
    await node.start()
    assert (await pull(node, "q")).body == b"kept"


@needs_proc
async def test_readers_that_stop_cost_little_and_are_told_what_they_missed(mesh):
    (node,) = (await start_site(mesh, 1)).nodes
    await put_queue(node, "q", access="non-exclusive")
    direct, count, size = "t", 400, 500_000
    request = b"GET /EVENTS/QUEUE/q?max=1000 HTTP/1.1\r\nHost: localhost\r\n\r\n"
    async with (
        connect(node) as client,
        dialled(node, node.http_port, request),
        events(node, f"TOPIC/{direct}") as stream,
    ):
        await publish_all(client, "#P2P/QUE/q", 20, size=size)
        await queue_reaches(node, "q", depth=20)
        before = peak_megabytes(node)
        for _ in range(count):
            await client.publish(direct, b"x" * size, persistent=False)
            await client.flush()
        assert peak_megabytes(node) - before < 40  # Holding all the messages would take 200 MB.
        assert 1 <= (await node.request("GET", "/api/v1/queues/q"))[1]["in_flight"] <= 3
        got = missed = 0
        while got + missed < count:
            kind, data = await stream.next()
            got, missed = (
                (got + 1, missed) if kind == "message" else (got, missed + data["messages"])
            )
        assert got + missed == count and missed > got > 0


async def test_a_reader_that_takes_nothing_is_hung_up_on_and_waits_are_counted(monkeypatch):
    monkeypatch.setattr(waits, "_STALL_S_MAX", 0.1)
    monkeypatch.setattr(waits, "WAITS_MAX", 1)
    held, outcome = waits.Waits(), asyncio.get_running_loop().create_future()

    async def handler(request):
        response = web.StreamResponse()
        with held.open(request) as wait:
            with pytest.raises(MeshMQError, match="requests open"), held.open(request):
                pass
            with pytest.raises(ConnectionError):
                await wait.send(response, bytes(100_000_000))
        with held.open(request):
            outcome.set_result(request.transport is None or request.transport.is_closing())
        return response

    app = web.Application(middlewares=[limits.limits])
    app.router.add_get("/", handler)
    await (runner := web.AppRunner(app)).setup()
    accept = Throttles(MemoryNode().gateway).acceptor(runner.server)
    async with await asyncio.get_running_loop().create_server(accept, "127.0.0.1") as server:
        _, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert await asyncio.wait_for(outcome, DEADLINE_S)
        writer.transport.abort()
    await runner.cleanup()
