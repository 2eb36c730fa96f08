"""MQTT clients that break the protocol, pass a limit, or stop reading."""

import pytest
import pytest_asyncio

from meshmq_node.tools.local import LocalMesh
from tests.support import mqtt_packets as packets
from tests.support.admin import depth, put_queue, start_site
from tests.support.logs import checked_logs, log_of
from tests.support.memory import needs_proc, peak_megabytes
from tests.support.mqtt import NO_LOCAL, connected, dialled
from tests.support.mqtt_packets import CONNACK, DISCONNECT, PUBACK, PUBREC

pytestmark = pytest.mark.asyncio(loop_scope="module")

LOGIN = {"login": ("admin", "sésame")}
SECRETS = {"MESHMQ_ADMIN_PASSWORD": "sésame"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _guarded(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("guarded")) as mesh:
        await start_site(mesh, 1, environment=SECRETS, flags=["--max-body-bytes", "200000"])
        # This comes first, so that its ten seconds pass during the other tests.
        async with dialled(mesh.nodes[0]) as dawdler:
            dawdler.send(packets.connect(5, "dawdler")[:-1])
            yield mesh, dawdler


@pytest.fixture
def node(_guarded):
    with checked_logs(_guarded[0]):
        yield _guarded[0].nodes[0]


@pytest.mark.parametrize(
    ("version", "data", "reason"),
    [
        (5, packets.connect(5, "a"), 0x86),
        (4, packets.connect(4, "a", login=("admin", "wrong")), 4),
        (5, packets.connect(5, "a", login=("admin@nowhere", "sésame")), 0x87),
        (4, packets.connect(4, "a", login=("admin@nowhere", "sésame")), 5),
        (4, packets.packet(0x10, packets.counted("MQIsdp") + b"\4\2\0\0\0\1a"), 1),
        (4, packets.connect(6, "a"), 1),
        (4, packets.connect(0x86, "a"), 1),
        (4, packets.connect(4, "", clean=False, **LOGIN), 2),
        (5, packets.connect(5, "a", authentication_method="SCRAM", **LOGIN), 0x8C),
        (5, packets.connect(5, "a", will=packets.will(5, "a/#", b""), **LOGIN), 0x90),
        (5, packets.connect(5, "a", will=packets.will(5, "a" * 251, b""), **LOGIN), 0x90),
        (5, packets.connect(5, "a", will=(1, b""), **LOGIN), 0x81),
        (4, packets.connect(4, "a", will=(1, b""), **LOGIN), None),
        (4, b"GET / HTTP/1.1\r\n\r\n", None),
        (5, b"\x10" + packets.varying(131_073), None),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
async def test_a_bad_login_is_refused_and_what_follows_it_is_ignored(
    node, name, version, data, reason
):
    await put_queue(node, name)
    async with dialled(node, version) as client:
        client.send(data, packets.publish(version, f"$queue/{name}", b"", 1, 1))
        answers = [(each.kind, each.reason) for each in await client.until_closed()]
    assert answers == ([] if reason is None else [(CONNACK, reason)])
    assert await depth(node, name) == 0 and "sésame" not in log_of(node)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x30\xff\xff\xff\x7f", 0x95),
        (b"\x36\x00", 0x81),
        (packets.connect(5, "again"), 0x82),
        (packets.publish(5, b"\xff", b""), 0x81),
        (packets.publish(5, "a/+", b"", 1, 1), 0x90),
        (packets.publish(5, "a" * 251, b""), 0x90),
        (packets.publish(5, "", b""), 0x82),
        (packets.publish(5, "", b"", alias=1), 0x82),
        (packets.publish(5, "a", b"", alias=129), 0x94),
        (packets.publish(5, "a", b"", will_delay=1), 0x81),
        (packets.publish(5, "a", bytes(200_001)), 0x83),
        (b"".join(packets.publish(5, "a", b"", 2, each) for each in range(1, 1026)), 0x93),
        (packets.subscribe(5, 1, [("$share/g/a", NO_LOCAL)]), 0x82),
        (packets.disconnect(5, session_expiry=1), 0x82),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else hex(value),
)
async def test_a_bad_packet_ends_only_its_connection(node, name, data, reason):
    will = packets.will(5, name, b"will")
    async with connected(node, **LOGIN) as watcher, connected(node, will=will, **LOGIN) as client:
        await watcher.subscribe(name)
        client.send(packets.publish(5, name, b"before"), data)
        last = (await client.until_closed())[-1]
        assert (last.kind, last.reason) == (DISCONNECT, reason) and last.properties["reason_string"]
        assert [(await watcher.receive()).payload for _ in range(2)] == [b"before", b"will"]


REFUSED = [
    ("a" * 251, {}, 0x90, "251 bytes"),
    ("$queue/none", {}, 0x83, "queue-not-found"),
    ("$queue/none", {"retain": True}, 0x90, "cannot be retained"),
    ("a", {"payload": bytes(200_001)}, 0x83, "body-too-large"),
]


@pytest.mark.parametrize("qos", [1, 2])
async def test_a_refused_message_gets_its_reason_in_its_turn(node, name, qos):
    await put_queue(node, name, name)
    refused = [*REFUSED, ("a", {"user": [("meshmq-priority", "10")]}, 0x83, "meshmq-priority")]
    async with connected(node, **LOGIN) as client:
        for topic, options, reason, words in refused:
            ids = [
                client.send_publish(name, qos=qos),
                client.send_publish(topic, qos=qos, **options),
            ]
            ids.append(client.send_publish(name, qos=qos))
            answers = [await client.expect(PUBACK if qos == 1 else PUBREC) for _ in ids]
            assert [(each.id, each.reason) for each in answers] == list(
                zip(ids, (0, reason, 0), strict=True)
            )
            assert words in answers[1].properties["reason_string"]
    assert await depth(node, name) == 2 * len(refused)


@pytest.mark.parametrize(
    ("topic", "options", "words"), [each[:2] + each[3:] for each in REFUSED], ids=range(4)
)
async def test_on_3_1_1_a_refusal_closes_after_the_earlier_answers(
    node, name, topic, options, words
):
    await put_queue(node, name, name)
    async with connected(node, name, 4, **LOGIN) as client:
        ids = [client.send_publish(name) for _ in range(3)]
        client.send_publish(topic, **options)
        client.send_publish(name)
        assert [(each.kind, each.id) for each in await client.until_closed()] == [
            (PUBACK, each) for each in ids
        ]
    assert await depth(node, name) == 3
    assert any(words in line and f'"{name}"' in line for line in log_of(node).splitlines())


@pytest.mark.parametrize(("version", "codes"), [(4, b"\x80\1\x80"), (5, b"\x8f\1\x8f")])
async def test_a_bad_filter_is_refused_by_itself(node, name, version, codes):
    async with connected(node, version=version, **LOGIN) as client:
        assert (await client.subscribe("a/#/b", name, "a" * 251)).codes == codes
        many = await client.subscribe(*(f"{number}" for number in range(10_001)), options=0)
        assert many.codes == b"\0" * 9_999 + (b"\x80" if version == 4 else b"\x97") * 2


@needs_proc
@pytest.mark.parametrize("qos", [0, 1])
async def test_a_client_that_stops_reading_costs_bounded_memory(node, name, qos):
    count, body = 600, bytes(150_000)
    async with connected(node, version=4, **LOGIN) as deaf, connected(node, **LOGIN) as publisher:
        await deaf.subscribe(name, options=qos)
        deaf.writer.transport.pause_reading()
        before = peak_megabytes(node)
        for _ in range(count // 20):
            for _ in range(20):
                publisher.send_publish(name, body, qos)
            await publisher.commit()
        assert peak_megabytes(node) - before < 50
        deaf.writer.transport.resume_reading()
        for _ in range(count if qos else 1):
            assert (await deaf.receive()).payload == body


async def test_a_login_that_is_never_finished_is_ended(_guarded):
    assert await _guarded[1].until_closed() == []
