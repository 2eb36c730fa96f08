"""The native protocol's guards, and the client, on a healthy mesh."""

import array
import asyncio
import os
import time

import msgspec
import pytest

import meshmq
from meshmq import envelope, wire
from meshmq.framing import LENGTH, frame
from tests.support.admin import depth, get_queue, put_queue, queue_reaches
from tests.support.load import drain, numbered, publish_all, take
from tests.support.raw import PREAMBLE, dialled, logged_in

pytestmark = pytest.mark.asyncio(loop_scope="module")

LIMIT = 10_000_000
HELLO = wire.encode(wire.Hello("raw", bytes(16)))
GOOD = envelope.pack(b"guarded", b"", b"")


def packed(*fields) -> bytes:
    return frame(msgspec.msgpack.encode(fields))


@pytest.mark.parametrize(
    ("is_logged_in", "data", "code"),
    [
        (False, b"\x16\x03\x01\x02\x00", "invalid-protocol"),
        (False, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "invalid-protocol"),
        (False, b"MESHMQ\x00\x02" + HELLO, "unsupported-version"),
        (False, PREAMBLE + LENGTH.pack(wire.LOGIN_FRAME_BYTES_MAX + 1), "invalid-frame"),
        (False, PREAMBLE + wire.encode(wire.PublishDirect([GOOD])), "invalid-frame"),
        (False, PREAMBLE + packed(1, "raw", b"short"), "invalid-frame"),
        (True, HELLO, "invalid-frame"),
        (True, frame(b""), "invalid-frame"),
        (True, frame(b"\xc1\xc1"), "invalid-frame"),
        (True, frame(b"\x93\x00\xc3" + b"\x91" * 100_000), "invalid-frame"),
        (True, packed(99), "invalid-frame"),
        (True, packed(2, -1, 0, 0, False, [GOOD]), "invalid-frame"),
        (True, packed(2, 0, 0, 0, False, []), "invalid-frame"),
        (True, packed(2, 0, 1, 0, False, [GOOD]), "invalid-frame"),
        (True, packed(2, wire.UNANSWERED_MAX, 0, 0, False, [GOOD]), "invalid-frame"),
        (True, packed(3, [GOOD, b"\x09"]), "invalid-envelope"),
        (True, packed(5, 1, "q", 0), "invalid-frame"),
        (True, packed(4, 1, ["a"]) * 2, "invalid-frame"),
        (True, packed(7, 0, 1, 1, 9, []), "invalid-frame"),
        (True, LENGTH.pack(LIMIT + wire.FRAME_OVERHEAD_BYTES + 1), "body-too-large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_frame_ends_only_its_own_connection(node, is_logged_in, data, code):
    await put_queue(node, "guarded", "guarded")
    async with meshmq.connect(node.url) as client, client.subscribe("guarded") as stream:
        async with logged_in(node) if is_logged_in else dialled(node, node.port) as raw:
            raw.writer.write(data)
            goodbye = await raw.expect(wire.Goodbye)
            assert (goodbye.problem.code, goodbye.retry) == (code, False)
            assert await raw.reader.read() == b""
        receipt = await client.publish("guarded")
        assert (await take(stream, 1))[0].id == receipt.id
    assert [message.id for message in await drain(node.url, "guarded")] == [receipt.id]


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", b"MMQ-PEER\x00\x02" + frame(b"\xc1")])
async def test_garbage_on_the_peer_port_is_hung_up_on(node, data):
    async with dialled(node, node.peer_port, data) as raw:
        assert b"invalid-" in await raw.reader.read()
    await node.ready()


async def test_a_bad_message_is_refused_alone_and_a_resend_gets_the_same_answers(eu, name):
    await put_queue(eu, name, name)
    good, too_large = (envelope.pack(name.encode(), b"", bytes(size)) for size in (1, LIMIT + 1))
    producer, answers = os.urandom(16), []
    for node in eu.nodes[:2]:
        async with logged_in(node, producer) as raw:
            raw.send(wire.Publish(0, 0, 0, False, [good, b"\x00\x00\x00", too_large, good]))
            answers.append([(await raw.expect(wire.Receipts)).outcomes[0] for _ in range(4)])
    codes = [outcome.problem and outcome.problem.code for outcome in answers[0]]
    assert codes == [None, "invalid-topic", "body-too-large", None]
    assert answers[0] == answers[1]
    assert await depth(eu, name) == 2


async def test_a_bad_subscription_or_queue_name_fails_only_its_request(node):
    async with logged_in(node) as raw:
        raw.send(wire.Subscribe(1, ["a", ""]), wire.Consume(2, "a*", 1), wire.Subscribe(3, ["a"]))
        answers = [(await raw.expect(wire.Done)).problem for _ in range(3)]
    codes = [problem and problem.code for problem in answers]
    assert codes == ["invalid-subscription", "invalid-queue-name", None]


async def test_a_body_at_the_limit_crosses_the_link_and_one_byte_more_is_refused(eu, us, name):
    await put_queue(us, name, name)
    body = os.urandom(LIMIT)
    async with meshmq.connect(eu.url) as client:
        with pytest.raises(meshmq.InvalidInput, match="10,000,001 bytes is over the limit"):
            await client.publish(name, body + b"x")
        futures = [client.publish_nowait(name, each) for each in (b"before", body, b"after")]
        await asyncio.gather(*futures)
    await queue_reaches(us, name, depth=3)
    bodies = [message.body for message in await drain(us.url, name)]
    assert (bodies[0], bodies[1] == body, bodies[2]) == (b"before", True, b"after")


async def test_publish_nowait_keeps_the_order_of_the_calls(eu, name):
    await put_queue(eu, name, name)
    async with meshmq.connect(eu.url) as client:
        ids = await publish_all(client, name, wire.UNANSWERED_MAX + 5000)
    messages = await drain(eu.url, name)
    assert [message.id for message in messages] == ids
    assert [int(message.body) for message in messages] == list(range(len(ids)))


async def test_a_full_window_refuses_publish_nowait_and_makes_publish_wait(eu, name):
    await put_queue(eu, name, name)
    async with meshmq.connect(eu.url, window=2.0) as client:
        for number in range(2):
            client.publish_nowait(name, numbered(number))
        with pytest.raises(meshmq.WindowFull):
            client.publish_nowait(name, b"refused")
        await client.publish(name, numbered(2))
    assert [message.body for message in await drain(eu.url, name)] == [b"0", b"1", b"2"]


@pytest.mark.parametrize("ending", ["consumer", "client", "exception"])
async def test_leaving_the_block_commits_the_acknowledgements(eu, name, ending):
    await put_queue(eu, name, name)
    client = await meshmq.connect(eu.nodes[0].url)
    await publish_all(client, name, 100)
    consumer = await client.consume(name).__aenter__()
    for message in await take(consumer, 99):
        await message.ack()
    exception = (KeyError, KeyError(), None) if ending == "exception" else (None, None, None)
    await (consumer if ending == "consumer" else client).__aexit__(*exception)
    queue = await get_queue(eu.nodes[2], name)
    assert (queue["depth"], queue["consumers"]) == (1, [])
    await client.close()


async def test_closing_waits_for_receipts_and_ends_streams(eu, name):
    await put_queue(eu, name, name)
    async with meshmq.connect(eu.url) as client:
        stream = await client.subscribe(f"{name}/quiet").__aenter__()
        reading = asyncio.ensure_future(anext(stream, "ended"))
        futures = [client.publish_nowait(name, persistent=each) for each in (True, False)]
    assert all(future.result() for future in futures)
    assert (await reading, await depth(eu, name)) == ("ended", 2)
    with pytest.raises(meshmq.ClientClosed):
        await client.publish(name)


async def test_work_that_blocks_briefly_does_not_starve_heartbeats_and_acknowledgements(node, name):
    await put_queue(node, name, name)
    async with meshmq.connect(node.url) as client:
        await publish_all(client, name, 20)
        async with client.consume(name) as consumer:
            turns = []
            async for message in consumer:
                asyncio.get_running_loop().call_soon(turns.append, message)
                # The sleep stands for slow work, and is not a wait for a condition.
                time.sleep(0.02)
                await message.ack()
                if message.body == b"19":
                    break
            assert len(turns) == 19


async def test_a_mistake_in_one_call_leaves_the_client_usable(node, name):
    await put_queue(node, name, name)
    async with meshmq.connect(node.url) as client:
        for mistake in [
            lambda: client.publish_nowait("", b""),
            lambda: client.publish_nowait(name, object()),
            lambda: client.publish_nowait(name, key=1),
            lambda: client.publish_nowait(name, properties={"a": {}}),
            lambda: client.publish_nowait(name, persistent=False, mandatory=True),
            lambda: client.publish_nowait(name, memoryview(array.array("Q", bytes(2 * LIMIT)))),
            lambda: client.subscribe(name, "#share/*/a"),
            lambda: client.consume("a>"),
            lambda: client.consume(name, credit=0),
            lambda: client.consume(name, credit=2.5),
        ]:
            with pytest.raises(meshmq.InvalidInput):
                mistake()
        await client.publish(name, memoryview(b"a-b-")[::2], persistent=1, mandatory=1)
    assert [message.body for message in await drain(node.url, name)] == [b"ab"]


@pytest.mark.parametrize(
    "options",
    [{"client_id": "c" * 257}, {"client_id": "\udc80"}, {"window": 0}, {"heartbeat_timeout": 0.1}],
)
async def test_bad_options_are_refused_before_connecting(options):
    with pytest.raises(meshmq.InvalidInput, match=min(options)):
        meshmq.connect("meshmq://127.0.0.1", **options)


async def test_an_address_that_does_not_answer_is_named_or_passed_over(shared_mesh, node):
    silent = f"127.0.0.1:{shared_mesh.ports.claim()}"
    with pytest.raises(meshmq.ConnectionFailed, match=silent):
        await meshmq.connect(silent)
    async with meshmq.connect(f"{silent},{node.host}:{node.port}") as client:
        assert client.node == node.name


@pytest.mark.parametrize("port", ["http_port", "peer_port"])
async def test_a_client_on_the_wrong_port_is_told_so(node, port):
    with pytest.raises(meshmq.InvalidInput, match="Check the port"):
        await meshmq.connect(f"{node.host}:{getattr(node, port)}")
