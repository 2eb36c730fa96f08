"""WebSocket framing, and the handshake, with a handler that echoes."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from meshmq_node.cluster.admission import SITE
from meshmq_node.transport import websocket_frames as frames
from meshmq_node.transport.sockets import Sockets
from meshmq_node.transport.throttles import Throttles
from meshmq_node.transport.websockets import WebSocketRoute, upgrades
from tests.support.amqp_fuzzing import MemoryNode


def frame(opcode, payload, mask=b"\x01\x02\x03\x04", final=True):
    head = bytearray(frames.header(opcode, len(payload)))
    head[0] &= 0xFF if final else 0x7F
    head[1] |= 0x80
    return bytes(head) + mask + bytes(each ^ mask[at % 4] for at, each in enumerate(payload))


def test_the_masked_ping_of_the_specification_is_read():
    ping = bytes.fromhex("898537fa213d7f9f4d5158")
    assert list(frames.Reader().read(ping)) == [(frames.PING, b"Hello")]


@given(
    st.lists(st.binary(max_size=200), min_size=1, max_size=5),
    st.binary(min_size=4, max_size=4),
    st.integers(1, 300),
)
def test_fragments_with_pings_between_arrive_however_they_are_cut(fragments, mask, step):
    stream = b"".join(
        frame(0 if at else frames.BINARY, each, mask, final=at == len(fragments) - 1)
        + frame(frames.PING, each[:125], mask)
        for at, each in enumerate(fragments)
    )
    reader = frames.Reader()
    got = [each for at in range(0, len(stream), step) for each in reader.read(stream[at:][:step])]
    assert b"".join(data for code, data in got if code == frames.BINARY) == b"".join(fragments)
    assert [data for code, data in got if code == frames.PING] == [each[:125] for each in fragments]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (frame(frames.TEXT, b"a"), 1003),
        (frames.header(frames.BINARY, 1) + b"a", 1002),
        (frame(frames.CONTINUATION, b"a"), 1002),
        (frame(frames.BINARY, b"a", final=False) + frame(frames.BINARY, b"a"), 1002),
        (frame(frames.PING, bytes(126)), 1002),
        (frame(frames.PING, b"", final=False), 1002),
        (frame(0x42, b"a"), 1002),
        (b"\x82\xff" + b"\xff" * 12, 1002),
    ],
)
def test_a_malformed_frame_has_its_status(data, status):
    with pytest.raises(frames.Malformed) as caught:
        list(frames.Reader().read(data))
    assert caught.value.status == status


class Echo:
    client, input_bytes = SITE, (0, 0)

    def __init__(self, socket):
        self.socket, self.is_over = socket, False

    def receive(self, data):
        self.socket.write(data)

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
