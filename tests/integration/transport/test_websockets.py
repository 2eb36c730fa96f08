"""WebSocket connections and their handshake, with a handler that echoes."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from meshmq_node.cluster.admission import SITE
from meshmq_node.transport.sockets import Sockets
from meshmq_node.transport.throttles import Throttles
from meshmq_node.transport.websockets import WebSocketRoute, upgrades
from tests.support.memory_node import MemoryNode


class Echo:
    client, input_bytes = SITE, (0, 0)

    def __init__(self, socket):
        self.socket, self.is_over = socket, False

    def receive(self, data):
        self.socket.write(data)
        if data == b"bye":
            self.disconnected()
            self.socket.close()

    def tick(self, *, is_reading):
        pass

    def end(self, problem, *, retry):
        self.socket.write(problem.code.encode())
        self.disconnected()
        self.socket.close()

    def disconnected(self):
        self.is_over = True


@pytest.fixture
async def echo():
    loop = asyncio.get_running_loop()
    gateway = MemoryNode().gateway
    gateway.wake = lambda: loop.call_soon(lambda: (sockets.flush(), throttles.serve()))
    sockets = Sockets(gateway, throttles := Throttles(gateway))
    offers = [WebSocketRoute("/echo", ("echo",), Echo)]
    runner = web.AppRunner(web.Application(middlewares=[upgrades(sockets, offers)]))
    await runner.setup()
    server = await loop.create_server(throttles.acceptor(runner.server), "127.0.0.1", 0)
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    ) as session:
        yield session, sockets, runner
    server.close()
    sockets.close()
    await runner.cleanup()


@pytest.mark.parametrize(
    ("path", "asked"), [("/", ["x", "echo"]), ("/echo", []), ("/ws/", ["echo"])]
)
async def test_a_client_exchanges_data_and_is_told_why_it_is_closed(echo, path, asked, caplog):
    session, sockets, runner = echo
    async with session.ws_connect(
        path, protocols=asked, autoping=False, max_msg_size=2**16
    ) as client:
        assert client.protocol == ("echo" if asked else None)
        await client.ping(b"there?")
        assert (await client.receive())[:2] == (aiohttp.WSMsgType.PONG, b"there?")
        sent, received = bytes(range(256)) * 4000, b""
        await client.send_bytes(sent)
        while len(received) < len(sent):
            received += await client.receive_bytes()
        assert received == sent
        assert runner.server.connections == []
        sockets.close()
        assert await client.receive_bytes() == b"node-stopping"
        assert (await client.receive())[:2] == (aiohttp.WSMsgType.CLOSE, 1000)
    assert not [each for each in caplog.records if each.levelname == "ERROR"]


async def test_a_last_packet_and_the_close_frame_may_come_in_one_read(echo):
    session, sockets, _ = echo
    async with session.ws_connect("/echo") as client:
        (connection,) = sockets.connections
        # A client must mask its frames, and a mask of zeros changes nothing.
        connection.data_received(b"\x82\x83\0\0\0\0bye" + b"\x88\x80\0\0\0\0")
        assert await client.receive_bytes() == b"bye"
        assert (await client.receive())[:2] == (aiohttp.WSMsgType.CLOSE, 1000)


async def test_text_ends_the_connection(echo):
    session, sockets, _ = echo
    async with session.ws_connect("/echo") as client:
        (connection,) = sockets.connections
        await client.send_str("text")
        assert (await client.receive())[:2] == (aiohttp.WSMsgType.CLOSE, 1003)
        assert connection.handler.is_over


async def test_other_requests_are_refused_or_passed_on(echo):
    session, _, _ = echo
    for path, asked in (("/", []), ("/ws", []), ("/", ["x"]), ("/echo", ["x"])):
        with pytest.raises(aiohttp.WSServerHandshakeError, match="400"):
            await session.ws_connect(path, protocols=asked)
    assert [(await session.get(path)).status for path in ("/echo", "/")] == [426, 404]
