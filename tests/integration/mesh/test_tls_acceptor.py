"""The bounds on TLS handshakes, and the stream that follows one."""

import asyncio
import contextlib
import os
import ssl
import threading

import pytest
from structlog.testing import capture_logs

from meshmq import tls
from meshmq_mesh import tls_acceptor
from meshmq_mesh.tls_acceptor import TlsAcceptor
from meshmq_mesh.tls_state import TlsState
from meshmq_node.base.settings import Settings
from meshmq_node.transport.tls import contexts
from meshmq_node.transport.tls.authority import Authority
from tests.support.waiting import DEADLINE_S, eventually


class Echo(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(data)

    def pause_writing(self):
        self.transport.pause_reading()

    def resume_writing(self):
        self.transport.resume_reading()


class Port:
    def __init__(self, acceptor, address, context):
        self.acceptor, self.address, self.context, self.writers = acceptor, address, context, []

    async def dial(self, source="127.0.0.1", **options):
        streams = await asyncio.open_connection(*self.address, local_addr=(source, 0), **options)
        self.writers.append(streams[1])
        return streams

    async def echoes(self, data=b"hello", source="127.0.0.1"):
        reader, writer = await self.dial(source, ssl=self.context)
        writer.write(data)
        return await reader.readexactly(len(data)) == data


@pytest.fixture
async def port(tmp_path):
    authority, acceptor = Authority.create(tmp_path), TlsAcceptor("client")
    certificate, key, _ = authority.issue("node", ["127.0.0.1"])
    acceptor.context = contexts.load(Settings(tls_cert=certificate, tls_key=key)).clients
    loop = asyncio.get_running_loop()
    server = await loop.create_server(acceptor.guard(Echo, None), "127.0.0.1", 0)
    context = tls.client_context(tls.Files(str(authority.path)))
    port = Port(acceptor, server.sockets[0].getsockname(), context)
    yield port
    for writer in port.writers:
        writer.transport.abort()
    server.close()
    acceptor.close()


async def is_hung_up(reader) -> bool:
    with contextlib.suppress(ConnectionError):
        await reader.read()
    return True


async def test_much_passes_whole_under_flow_control(port):
    assert await port.echoes(os.urandom(20_000_000))


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_records_may_come_in_any_pieces_and_a_changed_one_ends_it(port, version):
    port.context.maximum_version = version
    (reader, writer), cipher = await port.dial(), TlsState(port.context, "127.0.0.1")

    async def exchange():
        data = cipher.outgoing.read()
        for start in range(0, len(data), 7):
            writer.write(data[start : start + 7])
            await asyncio.sleep(0)
        cipher.incoming.write(await reader.read(2**16))

    while cipher.advance_handshake() is not True:
        await exchange()
    cipher.tls.write(b"with the end of the handshake")
    await exchange()
    assert cipher.tls.read() == b"with the end of the handshake"
    cipher.tls.write(b"changed")
    record = cipher.outgoing.read()
    writer.write(record[:-1] + bytes([record[-1] ^ 1]))
    assert await reader.read() == b""


async def test_a_slow_handshake_holds_up_no_open_connection(port):
    reader, writer = await port.dial(ssl=port.context)
    entered, may_go_on = threading.Event(), threading.Event()

    def stall(*_):
        entered.set()
        may_go_on.wait(DEADLINE_S)
        entered.clear()

    port.acceptor.context.sni_callback = stall
    stalled = asyncio.create_task(port.echoes())
    await eventually(entered.is_set)
    writer.write(b"alive")
    assert await reader.readexactly(5) == b"alive" and entered.is_set()
    may_go_on.set()
    assert await stalled


@pytest.mark.parametrize("start", [b"", b"\x16\x03\x01"])
async def test_an_unfinished_handshake_is_ended(port, monkeypatch, start):
    monkeypatch.setattr(tls_acceptor, "HANDSHAKE_S_MAX", 0.05)
    with capture_logs() as logged:
        reader, writer = await port.dial()
        writer.write(start)
        await is_hung_up(reader)
    assert "in time" in logged[0]["reason"]
    assert not port.acceptor._pending


async def test_a_huge_handshake_is_ended(port):
    hello = b"\x01" + (120_000).to_bytes(3) + bytes(100_000)
    pieces = (hello[start : start + 10_000] for start in range(0, len(hello), 10_000))
    with capture_logs() as logged:
        reader, writer = await port.dial()
        writer.write(b"".join(b"\x16\x03\x01" + len(each).to_bytes(2) + each for each in pieces))
        await is_hung_up(reader)
    assert "over 64 KiB" in logged[0]["reason"]


async def test_one_address_cannot_take_every_place(port, monkeypatch):
    monkeypatch.setattr(tls_acceptor, "HANDSHAKES_MAX", 8)
    monkeypatch.setattr(tls_acceptor, "HANDSHAKE_S_MAX", 600)
    with capture_logs() as logged:
        crowd = [(await port.dial("127.0.0.2"))[0] for _ in range(20)]
        await eventually(lambda: sum(reader.at_eof() for reader in crowd) == 12)
        assert not any(reader.at_eof() for reader in crowd[:8])
        assert await port.echoes()
        await eventually(crowd[0].at_eof)
    assert [each["address"] for each in logged] == ["127.0.0.2"]
