"""Reading real sockets through a throttle, with this system's poller and with the portable one."""

import asyncio
import random
import select
import socket
import struct

import pytest

from meshmq_node.transport.poller import DefaultPoller, PortablePoller
from meshmq_node.transport.scheduler import LOOP_BUDGET_S
from meshmq_node.transport.throttle import throttle_of
from meshmq_node.transport.throttles import Throttles
from tests.support.memory_node import MemoryNode
from tests.support.waiting import DEADLINE_S, eventually


class Recorder(asyncio.Protocol):
    def __init__(self):
        self.reads, self.ends, self.losses = [], 0, []

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if data == b"bug":
            raise RuntimeError
        self.reads.append(data)

    def eof_received(self):
        self.ends += 1

    def connection_lost(self, exc):
        self.losses.append(exc)


class Port:
    """Its clock stands still, so a turn's time is spent only when a test says so."""

    def __init__(self, listener, poller):
        self.throttles = Throttles(MemoryNode().gateway, timer=lambda: 0.0)
        self.throttles.poller = poller
        self.clients, self._listener = [], listener

    async def connect(self):
        self.clients.append(client := socket.create_connection(self._listener.getsockname()))
        recorder = Recorder()
        accept = self.throttles.acceptor(lambda: recorder)
        await asyncio.get_running_loop().connect_accepted_socket(accept, self._listener.accept()[0])
        return client, recorder

    async def poll(self):
        """Return once all the input that was sent before has been reported."""
        self.throttles.reads.serve()
        client, recorder = await self.connect()
        client.send(b".")
        await eventually(lambda: recorder.reads)


@pytest.fixture(params=[DefaultPoller, PortablePoller])
async def port(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield (port := Port(listener, request.param()))
    for client in port.clients:
        client.close()
    await eventually(lambda: port.throttles.serve() or not port.throttles.all)
    assert not port.throttles.paused


def reset(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


async def test_more_than_a_slice_is_read_whole_without_further_input(port):
    client, recorder = await port.connect()
    client.sendall(data := random.Random(1).randbytes(40_000))
    await eventually(lambda: b"".join(recorder.reads) == data)
    assert len(recorder.reads) > 1


async def test_an_end_that_arrives_with_the_last_data_is_noticed(port):
    client, recorder = await port.connect()
    client.send(b"last")
    client.shutdown(socket.SHUT_WR)
    await eventually(lambda: recorder.losses)
    assert (recorder.reads, recorder.ends, recorder.losses) == ([b"last"], 1, [None])


async def test_urgent_data_does_not_strand_what_follows_it(port):
    client, recorder = await port.connect()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.send(b"before!", socket.MSG_OOB)
    client.send(b"after")
    await eventually(lambda: b"".join(recorder.reads) == b"beforeafter")


async def test_a_paused_socket_is_read_only_once_it_is_resumed(port):
    client, recorder = await port.connect()
    recorder.transport.pause_reading()
    client.send(b"waits")
    await port.poll()
    assert not recorder.reads and port.throttles.paused == 1
    recorder.transport.resume_reading()
    await eventually(lambda: recorder.reads == [b"waits"])


@pytest.mark.parametrize("is_paused_meanwhile", [False, True])
async def test_input_stays_with_the_kernel_until_its_turn(port, is_paused_meanwhile):
    client, recorder = await port.connect()
    port.throttles.reads.charge(LOOP_BUDGET_S)
    client.send(b"waits")
    await eventually(lambda: recorder.transport.is_slowed)
    assert not recorder.transport.read_bytes
    if is_paused_meanwhile:
        recorder.transport.pause_reading()
        await port.poll()
        assert not recorder.reads
        recorder.transport.resume_reading()
    port.throttles.serve()
    await eventually(lambda: recorder.reads == [b"waits"])
    client.send(b"next")
    await eventually(lambda: recorder.reads == [b"waits", b"next"])


async def test_a_goodbye_that_waits_for_its_turn_outlives_a_failed_write(port):
    client, recorder = await port.connect()
    port.throttles.reads.charge(LOOP_BUDGET_S)
    client.send(b"goodbye")
    await eventually(lambda: recorder.transport.is_slowed)
    reset(client)
    await eventually(lambda: recorder.transport.write(b"late") or not port.throttles.all)
    port.throttles.serve()
    assert recorder.reads == [b"goodbye"] and len(recorder.losses) == 1


async def test_a_reset_is_passed_on_as_the_reason_for_the_loss(port):
    client, recorder = await port.connect()
    reset(client)
    [error] = await eventually(lambda: recorder.losses)
    assert isinstance(error, ConnectionResetError)


async def test_a_bug_in_one_protocol_drops_only_its_own_connection(port):
    (first, broken), (second, sound) = await port.connect(), await port.connect()
    first.send(b"bug")
    second.send(b"fine")
    await eventually(lambda: broken.losses and sound.reads)
    assert select.select([first], [], [], DEADLINE_S)[0] and not first.recv(1)
    assert sound.reads == [b"fine"] and not sound.losses


async def test_another_tenant_s_read_does_not_wait_for_many_departures(port):
    leaving = [await port.connect() for _ in range(20)]
    client, reader = await port.connect()
    throttle_of(reader.transport).set_tenant("other")
    await port.poll()
    reads, lost_before = port.throttles.reads, []
    reader.data_received = lambda _: lost_before.append(
        sum(len(each.losses) for _, each in leaving)
    )
    reads.charge(LOOP_BUDGET_S)
    for _, recorder in leaving:
        throttle_of(recorder.transport).cost_s = 1e-6  # As after the read of its end.
        recorder.transport.abort()
    client.send(b"order")
    await eventually(lambda: len(reads.queue) == 21)
    reads.serve()
    assert lost_before == [0]
