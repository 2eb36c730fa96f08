"""Buffers keep to the node's budget, by a count of bytes, and those who wait are served in turn."""

import asyncio
import contextlib
import gc
import socket
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import aiohttp
import pytest

import meshmq
from meshmq_node.base.memory import SMALL_BYTES
from meshmq_node.protocols.mqtt.handler import MqttHandler
from meshmq_node.server import garbage_collection
from meshmq_node.transport import throttles
from meshmq_node.transport.sockets import Sockets
from meshmq_node.transport.throttles import Throttles
from tests.support import mqtt
from tests.support import mqtt_packets as packets
from tests.support.admin import call, depth, put_queue, start_site
from tests.support.load import PATIENT_S, publish_all
from tests.support.logs import log_of
from tests.support.memory_node import MemoryNode
from tests.support.metrics import scrape, value
from tests.support.rest import publish
from tests.support.waiting import eventually

MB = 10**6


class SmallNode(MemoryNode):
    """A node with real MQTT sockets and tiny pools, which steps and sweeps only when told to."""

    async def __aenter__(self):
        self.memory = self.core.memory
        for pool, limit in ((self.memory.input, 300_000), (self.memory.output, 3 * MB)):
            pool.limit, pool.reserve = limit, limit // 8
        self.throttles = Throttles(self.gateway)
        self._sockets = Sockets(self.gateway, self.throttles)
        accept = self._sockets.acceptor(lambda wire: MqttHandler(self.gateway, wire))
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SMALL_BYTES)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.host, self.mqtt_port = listener.getsockname()
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self.throttles.acceptor(accept), sock=listener)
        self._stepping = asyncio.create_task(self._step_for_ever())
        return self

    async def __aexit__(self, *_):
        await eventually(self._is_empty)
        self._stepping.cancel()
        self._sockets.close()
        self._server.close()

    async def _is_empty(self):
        return not self.throttles.all and not any(pool.used for pool in self.memory.pools.values())

    async def _step_for_ever(self):
        while True:
            self.step()
            self._sockets.flush()
            self._sockets.resume()
            self.throttles.serve()
            await asyncio.sleep(0.001)

    def pass_ten_seconds(self):
        for _ in range(throttles._STUCK_SWEEPS + 1):
            self.throttles.sweep()


@pytest.mark.parametrize("is_shared", [True, False])
async def test_subscribers_that_stop_reading_share_bytes_and_give_way_only_in_need(is_shared):
    async with SmallNode() as node, contextlib.AsyncExitStack() as stack:
        healthy, *deaf = [await stack.enter_async_context(mqtt.connected(node)) for _ in range(21)]
        await healthy.subscribe("news/#", options=0)
        for number, client in enumerate(deaf):
            await client.subscribe("news/0" if is_shared else f"news/{number}", options=0)
            client.writer.transport.pause_reading()
            client.writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16
            )
        for number in range(80 if is_shared else 800):
            healthy.send_publish(f"news/{0 if is_shared else number % 20}", bytes(10_000), qos=0)
            assert len((await healthy.receive()).payload) == 10_000
            assert node.memory.output.used < node.memory.output.limit
        assert bool(node.core.fan_out.dropped) is not is_shared
        node.pass_ten_seconds()
        assert not node.gateway.shed
        node.memory.output.add("default", needed := node.memory.output.room("default"))
        node.pass_ten_seconds()
        node.memory.output.add("default", -needed)
        assert 0 < node.gateway.shed["not-reading"] <= (20 if is_shared else 2)
        await healthy.commit()


async def test_a_sender_that_stalls_in_mid_message_gives_way_to_those_that_wait():
    async with SmallNode() as node, contextlib.AsyncExitStack() as stack:
        *stalled, last = [await stack.enter_async_context(mqtt.connected(node)) for _ in range(4)]
        whole = packets.publish(5, "t", bytes(90_000), 1, 1)
        for client in stalled:
            client.send(whole[:10_000])

        async def are_holding():
            return node.memory.input.used > 3 * 90_000

        async def is_waiting():
            return node.memory.input.waiting

        await eventually(are_holding)
        node.pass_ten_seconds()
        assert not node.gateway.shed
        last.send(whole)
        await eventually(is_waiting)
        node.pass_ten_seconds()
        assert node.gateway.shed == {"not-sending": 3}
        assert (await last.expect(packets.PUBACK)).id == 1


async def test_more_large_messages_than_fit_are_all_stored_and_their_memory_returns(mesh):
    (node,) = (await start_site(mesh, 1, flags=["--memory-budget", "128MB"])).nodes
    await put_queue(node, "large", "large")
    body = bytes(4 * MB)

    async def over_mqtt():
        async with mqtt.connected(node) as client:
            await client.publish("large", body)

    async def natively():
        async with meshmq.connect(node.url, timeout=PATIENT_S) as client:
            await client.publish("large", body)

    ways = over_mqtt, natively, partial(publish, node, "/TOPIC/large", body)
    await asyncio.gather(*(way() for way in ways * 5))
    assert await depth(node, "large") == 15
    samples = await scrape(node)
    assert value(samples, "memory_budget_bytes") == 128 * MB
    assert (await call(node, "GET", "site"))["memory_budget_bytes"] == 128 * MB
    assert value(samples, "clients_slowed_total", reason="memory") > 0

    async def is_returned():
        return not any(s.value for s in await scrape(node) if s.name == "meshmq_buffer_bytes")

    await eventually(is_returned)


async def test_clients_cannot_take_the_descriptors_of_the_log_or_of_health_checks(mesh):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    limited = "import resource as r, meshmq_node.cli as c; "
    limited += "r.setrlimit(r.RLIMIT_NOFILE, (400, 400)); c.main()"
    node.command = [sys.executable, "-P", "-c", limited]
    await mesh.start()
    assert '"max_clients": 64' in log_of(node)
    await put_queue(node, "orders", "orders/>")
    async with meshmq.connect(node.url, timeout=PATIENT_S) as client:
        with contextlib.ExitStack() as idle:
            for _ in range(450):
                last = idle.enter_context(socket.create_connection((node.host, node.http_port), 60))
            assert await asyncio.to_thread(last.recv, 1) == b""
            assert await get_afresh(node, "/healthz") == 200
            assert await get_afresh(node, "/api/v1/queues") == 503
            async with mqtt.dialled(node) as late:
                late.send(packets.connect(5, "late"))
                assert "open files" in str(await late.until_closed())
            assert len(await publish_all(client, "orders/new", 40, size=1_000_000)) == 40
    await eventually(lambda: node.probe("/readyz"))


async def get_afresh(node, path):
    url = f"http://{node.host}:{node.http_port}{path}"
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return response.status


def test_cycles_that_were_left_out_of_walks_are_collected_once_memory_has_grown(monkeypatch):
    monkeypatch.setattr(garbage_collection, "_LONG_WALK_S", -1)
    blocks, node = SimpleNamespace(count=1000), type("Cycle", (), {})()
    monkeypatch.setattr(
        garbage_collection, "sys", SimpleNamespace(getallocatedblocks=lambda: blocks.count)
    )
    node.itself, alive, collector = node, weakref.ref(node), garbage_collection.Collector(lambda: 0)
    try:
        gc.collect()
        del node
        collector.review()
        gc.collect()
        collector.review()
        assert alive() is not None
        blocks.count *= 2
        collector.review()
        assert alive() is None
    finally:
        collector.close()
        gc.unfreeze()
