"""What an AMQP client gets for bad input, for silence, and for what is not supported."""

import asyncio

import pytest
import pytest_asyncio

from meshmq_node.protocols.amqp import frames, sections, values
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.protocols.amqp.value_types import Described, Map, Symbol, ULong
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, depth, put_queue, queue_reaches, start_site
from tests.support.amqp import (
    begin,
    bodies,
    cause,
    dialled,
    dialled_over_websocket,
    message,
    opened,
    selector,
)
from tests.support.load import publish_all
from tests.support.logs import checked_logs, log_of
from tests.support.memory import needs_proc, peak_megabytes
from tests.support.meshes import connect
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

BODY_BYTES_MAX = 100_000
PASSWORD = "pä:ss@/word-of-admin"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def nodes(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("amqp")) as mesh:
        mesh.add_site("locked", 1, environment={"MESHMQ_ADMIN_PASSWORD": PASSWORD})
        await put_queue(
            await start_site(mesh, 1, flags=[f"--max-body-bytes={BODY_BYTES_MAX}"]), "q"
        )
        yield mesh


@pytest.fixture
def node(nodes):
    with checked_logs(nodes):
        yield nodes.nodes[1]


@pytest.fixture
def locked(nodes, node):
    return nodes.nodes[0]


def framed(content):
    return (8 + len(content)).to_bytes(4) + b"\x02\0\0\0" + content


def nested(depth):
    return [nested(depth - 1)] if depth else None


SENDING = frames.encode(amqp.Attach("a", 0, amqp.SENDER, target=amqp.Target("q")))
VIOLATIONS = {
    "huge frame": (b"\xff\xff\xff\xff", "connection:framing-error"),
    "tiny frame": (b"\0\0\0\x07", "connection:framing-error"),
    "data offset": (b"\0\0\0\x08\x09\0\0\0", "connection:framing-error"),
    "late sasl": (frames.encode(amqp.SaslInit("PLAIN"), type=1), "connection:framing-error"),
    "channel": (frames.encode(begin(), 1024), "connection:framing-error"),
    "no performative": (framed(b"\xa1\x01a"), "decode-error"),
    "huge string": (framed(b"\0\x53\x12\xc0\x06\x01\xb1\xff\xff\xff\xff"), "decode-error"),
    "nesting": (framed(values.encode(Described(ULong(0x17), nested(33)))), "decode-error"),
    "missing field": (framed(b"\0\x53\x12\x45"), "invalid-field"),
    "wrong type": (framed(values.encode(Described(ULong(0x16), ["0"]))), "invalid-field"),
    "no delivery id": (SENDING + frames.encode(amqp.Transfer(0)), "invalid-field"),
    "second open": (frames.encode(amqp.Open("a")), "illegal-state"),
    "second begin": (frames.encode(begin()), "illegal-state"),
    "no session": (frames.encode(amqp.End(), 5), "illegal-state"),
    "no link": (frames.encode(amqp.Transfer(7, 0)), "session:unattached-handle"),
    "handle twice": (SENDING * 2, "session:handle-in-use"),
}


@pytest.mark.parametrize(("data", "condition"), VIOLATIONS.values(), ids=VIOLATIONS)
async def test_a_violation_closes_the_connection_with_its_condition(node, data, condition):
    async with opened(node) as client:
        client.write(data)
        assert cause(await client.expect(amqp.Close))[0] == condition
        assert await client.read() == b""


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (b"AMQP\1\1\0\x0a", "speaks AMQP 0-10"),
        (b"\x16\x03\x01", "asks for TLS"),
        (b"GET ", "did not start with the header"),
    ],
)
async def test_another_protocol_gets_our_header_and_the_log_says_why(node, header, words):
    async with dialled(node) as client:
        client.write(header)
        assert (await client.header(), await client.read()) == (frames.AMQP_HEADER, b"")
    await eventually(lambda: words in log_of(node))


@pytest.mark.parametrize(
    ("fields", "condition"),
    [
        ({"max_frame_size": 511}, "invalid-field"),
        ({"idle_time_out": 10}, "not-implemented"),
        ({"hostname": "vhost:missing"}, "not-found"),
    ],
)
async def test_an_open_that_cannot_be_honoured_is_refused(node, fields, condition):
    async with dialled(node) as client:
        await client.open(**fields)
        assert cause(await client.expect(amqp.Close))[0] == condition


def filtered(descriptor):
    return Map([(Symbol("no-local"), Described(descriptor, []))])


LASTING = Map([(Symbol("lifetime-policy"), Described(ULong(0x2D), []))])
REFUSALS = [
    (amqp.Coordinator(("amqp:distributed-transactions",)), "not-implemented", "Distributed"),
    (amqp.Target("missing"), "not-found", "'missing'"),
    (amqp.Target("topic://"), "invalid-field", "is empty"),
    (amqp.Target(dynamic=True, dynamic_node_properties=LASTING), "not-implemented", "lifetime"),
    (amqp.Source("missing"), "not-found", "'missing'"),
    (amqp.Source("missing", distribution_mode="copy"), "not-found", "'missing'"),
    (amqp.Source("a*"), "invalid-field", "'a*'"),
    (amqp.Source(), "invalid-field", "no address"),
    (amqp.Source("q", filter=selector("a =")), "invalid-field", "selector"),
    (amqp.Source("q", filter=filtered(ULong(0x468C00000003))), "not-implemented", "'no-local'"),
    (amqp.Source("q", distribution_mode="split"), "not-implemented", "'split'"),
    (amqp.Source("topic:t", capabilities=("shared",)), "not-implemented", "'shared'"),
    (amqp.Source("topic:t", timeout=60), "not-implemented", "timeout"),
]


async def test_a_link_that_cannot_be_honoured_is_refused_by_name(node):
    async with opened(node) as client:
        for terminus, condition, words in REFUSALS:
            if isinstance(terminus, amqp.Source):
                refusal = await client.refusal(amqp.RECEIVER, source=terminus)
            else:
                refusal = await client.refusal(amqp.SENDER, target=terminus)
            assert cause(refusal)[0] == condition and words in refusal.error.description, refusal


async def test_a_bad_message_is_rejected_and_its_neighbours_are_stored(node, name):
    await put_queue(node, name)
    data = sections.encode(sections.DATA, b"")
    bad = [
        (message(), "invalid-field"),
        (message(to="missing"), "not-found"),
        (message(bytes(BODY_BYTES_MAX + 1), to=name), "link:message-size-exceeded"),
        (message(to=name, properties={"a": bytes(40_000)}), "invalid-field"),
        (message(to=name)[:-1], "decode-error"),
        (data + message(to=name), "decode-error"),
        (message(to=name) + sections.encode(sections.VALUE, 1), "decode-error"),
        (message(to=name) + data * 1000, "invalid-field"),
        (sections.encode(sections.VALUE, nested(33)), "decode-error"),
    ]
    good = message(bytes(BODY_BYTES_MAX), to=name)
    async with opened(node) as client:
        payloads = good, *(payload for payload, _ in bad), good
        first, *refused, last = await client.publish(await client.sender(), *payloads)
    assert [cause(each)[0] for each in refused] == [condition for _, condition in bad]
    assert (first, last, await depth(node, name)) == (amqp.Accepted(), amqp.Accepted(), 2)


async def test_a_message_that_never_ends_costs_only_its_link(node, name):
    await put_queue(node, name)
    async with opened(node) as client:
        sender = await client.sender(name)
        for _ in range(10):
            client.send(amqp.Transfer(sender, 0, b"", more=True), bytes(60_000))
        assert cause(await client.expect(amqp.Detach))[0] == "link:message-size-exceeded"
        await client.store(name, b"next")
        assert bodies(await client.drain(await client.receiver(name))) == [b"next"]


async def test_a_message_too_large_for_its_consumer_ends_the_link_and_stays(node, name):
    await put_queue(node, name)
    async with opened(node) as client:
        await client.store(name, bytes(1000))
        small = await client.attach(amqp.RECEIVER, source=amqp.Source(name), max_message_size=1000)
        client.credit(small.handle, 1)
        assert cause(await client.expect(amqp.Detach))[0] == "link:message-size-exceeded"
        (kept,) = await client.drain(await client.receiver(name))
    assert (client.transfers, kept.sections.header.delivery_count) == (1, 0)


@needs_proc
@pytest.mark.parametrize("window", [3, 2**31 - 1])
async def test_a_consumer_that_stops_reading_costs_bounded_memory(node, name, window):
    await put_queue(node, name, name)
    async with connect(node) as native:
        for _ in range(6):
            await publish_all(native, name, 100, size=BODY_BYTES_MAX)
    before = peak_megabytes(node)
    async with opened(node, window=window) as client:
        for mode in (None, "copy", "copy", "copy"):
            await client.receiver(name, distribution_mode=mode)
        for handle in range(4):
            client.credit(handle, 2**32 - 1)
        await queue_reaches(node, name, in_flight=600)
        for _ in range(20):  # Each is a step of the node, in which it would send if it could.
            await depth(node, name)
        assert peak_megabytes(node) - before < 30
    await call(node, "DELETE", f"queues/{name}")


async def test_with_a_password_only_the_admin_gets_in_and_no_log_shows_it(locked):
    await call(locked, "PUT", "tenants/acme", {})
    await put_queue(locked, "q", tenant="acme")
    wrong = "\0admin\0wrong", f"\0root\0{PASSWORD}", f"root\0admin\0{PASSWORD}", PASSWORD
    for attempt in [("ANONYMOUS", b""), *(("PLAIN", each.encode()) for each in wrong)]:
        async with dialled(locked) as client:
            assert (await client.sasl(*attempt), await client.read()) == (1, b"")
            assert client.inbox == [amqp.SaslMechanisms(("PLAIN",))]
    for dial in (dialled(locked), dialled_over_websocket(locked, "/amqp")):
        async with dial as client:
            client.write(frames.AMQP_HEADER + frames.encode(amqp.Open("a")))
            assert await client.header() == frames.SASL_HEADER
    for dial, user, host in (
        (dialled(locked), "admin@acme", "localhost"),
        (dialled_over_websocket(locked, "/"), "admin", "vhost:acme"),
    ):
        async with dial as client:
            assert await client.sasl("PLAIN", f"\0{user}\0{PASSWORD}".encode()) == 0
            await client.open(hostname=host)
            await client.store("q", b"in")
    assert await depth(locked, "q", "acme") == 2
    assert "login-failed" in log_of(locked) and "word-of-admin" not in log_of(locked)


async def test_a_login_has_64_kibibytes(node):
    async with dialled(node) as client:
        client.write(frames.AMQP_HEADER + frames.HEARTBEAT * 8200)
        await client.header()
        assert cause(await client.expect(amqp.Close)) == (
            "resource-limit-exceeded",
            "limit-reached",
        )


async def test_heartbeats_come_when_they_are_asked_for(node):
    async with opened(node, idle_time_out=500) as client, asyncio.timeout(60):
        while client.heartbeats < 2:
            await client.read_frame()
