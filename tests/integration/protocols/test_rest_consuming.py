"""Consuming over HTTP: pulls, receipts and server-sent events."""

import asyncio
import base64

import pytest

from tests.support.admin import call, depth, get_queue, put_queue, queue_reaches
from tests.support.load import publish_all, take
from tests.support.meshes import connect, forecast_reaches
from tests.support.raw import dialled
from tests.support.rest import events, post, publish, pull, settle
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

STALE = 409, "stale-receipt"


async def fill(node, name, count, size=0, **settings) -> list[str]:
    await put_queue(node, name, name, **settings)
    async with connect(node) as client:
        return await publish_all(client, name, count, size=size)


async def consumers_reach(node, name, count):
    async def has_reached():
        return len((await get_queue(node, name))["consumers"]) == count

    await eventually(has_reached)


def past(answer) -> tuple[bytes, str, str]:
    return answer.body, answer.headers["MeshMQ-Redelivered"], answer.headers["MeshMQ-Failures"]


async def test_any_node_takes_the_acknowledgement_and_nothing_is_fetched_ahead(eu, us, name):
    await fill(eu.nodes[0], name, 3)
    for number, acknowledger in enumerate(eu.nodes):
        answer = await pull(eu.nodes[0], name)
        assert past(answer) == (b"%d" % number, "false", "0")
        assert (await post(us.nodes[0], f"/ACK/{answer.receipt}")).error == STALE
        assert await settle(acknowledger, answer.receipt) == 1
        assert (await post(acknowledger, f"/ACK/{answer.receipt}")).error == STALE
        queue = await get_queue(eu, name)
        assert (queue["depth"], queue["in_flight"], queue["consumers"]) == (2 - number, 0, [])


async def test_a_pull_waits_for_a_message_or_answers_204(node, name):
    await put_queue(node, name)
    for wait in ("0", "20ms"):
        answer = await post(node, f"/pull/{name}?wait={wait}")
        assert (answer.status, answer.body) == (204, b"")
    await consumers_reach(node, name, 0)
    pulling = asyncio.create_task(pull(node, name))
    await consumers_reach(node, name, 1)
    await publish(node, f"/QUEUE/{name}", b"late")
    assert past(await pulling) == (b"late", "false", "0")


async def test_nack_release_and_reject(eu, node, name):
    await put_queue(node, f"{name}-dead")
    await fill(node, name, 1, dead_letter_queue=f"{name}-dead")
    seen = []
    for verb in ("RELEASE", "NACK", "REJECT"):
        answer = await post(node, f"/PULL/{name}?wait=0")
        seen.append(past(answer))
        await settle(eu.nodes[2], answer.receipt, verb)
    assert seen == [(b"0", "false", "0"), (b"0", "true", "0"), (b"0", "true", "1")]
    assert (await depth(node, name), await depth(node, f"{name}-dead")) == (0, 1)


async def test_a_message_held_too_long_comes_again_and_the_old_receipt_is_void(node, name):
    await fill(node, name, 2)
    first = await pull(node, name, "hold=20ms")
    second = await pull(node, name)
    assert past(second) == (b"0", "true", "1")
    assert int(second.headers["MeshMQ-Epoch"]) > int(first.headers["MeshMQ-Epoch"])
    assert (await post(node, f"/ACK/{first.receipt}")).error == STALE
    assert await depth(node, name) == 2


async def test_a_purge_or_the_queues_own_time_out_ends_a_pull(node, name):
    await fill(node, name, 1, ack_timeout_ms=1000)
    first = await pull(node, name, "hold=1h")
    await consumers_reach(node, name, 0)
    assert (await post(node, f"/ACK/{first.receipt}")).error == STALE
    await put_queue(node, name)
    assert past(await pull(node, name, "hold=1h")) == (b"0", "true", "1")
    pulling = asyncio.create_task(pull(node, name))
    await call(node, "DELETE", f"queues/{name}/messages")
    await publish(node, f"/QUEUE/{name}", b"new")
    assert (await pulling).body == b"new"


async def test_deleting_a_pulled_message_frees_the_queue(node, name):
    first, _ = await fill(node, name, 2)
    await pull(node, name, "hold=1h")
    await call(node, "DELETE", f"queues/{name}/messages/{first}")
    assert (await pull(node, name)).body == b"1"


async def test_an_exclusive_queue_has_one_holder_whatever_the_protocol(eu, node, name):
    await fill(node, name, 3)
    held = await pull(node, name, "hold=1h")
    assert (await post(eu.nodes[0], f"/PULL/{name}?wait=20ms")).status == 204
    async with connect(node) as client, client.consume(name, credit=1) as consumer:
        await settle(node, held.receipt)
        assert [message.body for message in await take(consumer, 1)] == [b"1"]
        assert (await post(node, f"/PULL/{name}?wait=20ms")).status == 204


async def test_pulls_share_a_non_exclusive_queue(eu, name):
    ids = await fill(eu.nodes[0], name, 9, access="non-exclusive")
    answers = await asyncio.gather(*(pull(node, name) for node in eu.nodes * 3))
    assert sorted(answer.headers["MeshMQ-ID"] for answer in answers) == sorted(ids)


async def test_a_batch_is_json_and_is_settled_singly_or_whole(eu, node, name):
    ids = await fill(node, name, 3)
    await publish(node, f"/TOPIC/{name}", b"\xff", {"Solace-User-Property-a": "AA==; type=bytes"})
    batch = (await pull(node, name, "max=10")).json
    *numbered, binary = batch["messages"]
    assert [(each["id"], each["body"]) for each in numbered] == list(zip(ids, "012", strict=True))
    assert (binary["body"], binary["body_encoding"]) == ("/w==", "base64")
    assert binary["properties"] == {"a": {"base64": "AA=="}}
    await publish(node, f"/TOPIC/{name}", b"after")
    assert await settle(eu.nodes[0], numbered[1]["receipt"], "NACK") == 1
    assert await settle(eu.nodes[2], batch["receipt"]) == 3
    rest = (await pull(node, name, "max=10")).json["messages"]
    assert [(each["body"], each["redelivered"]) for each in rest] == [("1", True), ("after", False)]


async def test_a_batch_holds_about_a_megabyte(node, name):
    await fill(node, name, 5, size=400_000, access="non-exclusive")
    assert len((await pull(node, name, "max=1000")).json["messages"]) in (2, 3)


async def test_a_selector_picks_what_is_pulled(node, name):
    await fill(node, name, 3, access="non-exclusive")
    await publish(node, f"/QUEUE/{name}", b"wanted", {"ce-type": "order"})
    answer = await post(node, f"/PULL/{name}?wait=0&selector=ce_type='order'")
    assert (answer.body, answer.headers["ce-type"]) == (b"wanted", "order")
    assert (await post(node, f"/PULL/{name}?wait=0&selector=ce_type='other'")).status == 204


async def test_a_client_that_gives_up_its_pull_leaves_no_consumer(node, name):
    await put_queue(node, name)
    request = f"POST /PULL/{name}?wait=1h HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    async with dialled(node, node.http_port, request):
        await consumers_reach(node, name, 1)
    await consumers_reach(node, name, 0)


async def test_a_receipt_works_only_whole_and_in_its_own_tenant(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    await fill(node, name, 2)
    receipt = (await pull(node, name)).receipt
    holder, number, ticket, sequence = receipt.split("-")
    for wrong in (
        f"{receipt}?tenant={name}",
        f"{holder}-{number}-{'0' * len(ticket)}-{sequence}",
        f"{holder}-{number}-{ticket}-{int(sequence) + 1}",
    ):
        assert (await post(node, f"/ACK/{wrong}")).error == STALE
    assert await settle(node, receipt) == 1


@pytest.mark.parametrize(
    ("request_line", "status", "code"),
    [
        ("POST /PULL/absent", 404, "queue-not-found"),
        ("POST /PULL/a*", 400, "invalid-queue-name"),
        ("POST /PULL/q?wait=5", 400, "invalid-setting"),
        ("POST /PULL/q?wait=2h", 400, "invalid-setting"),
        ("POST /PULL/q?hold=0", 400, "invalid-setting"),
        ("POST /PULL/q?max=0", 400, "invalid-setting"),
        ("POST /PULL/q?max=1001", 400, "invalid-setting"),
        ("POST /PULL/q?wiat=1s", 400, "invalid-setting"),
        ("POST /PULL/q?selector=a=", 400, "invalid-selector"),
        ("POST /TOPIC/a?wait=1s", 400, "invalid-setting"),
        ("GET /PULL/q", 405, "method-not-allowed"),
        ("POST /ACK/nonsense", 400, "invalid-receipt"),
        ("POST /ACK/" + "a" * 16 + "-" + "9" * 30 + "-" + "a" * 24, 400, "invalid-receipt"),
        ("GET /EVENTS/TOPIC/", 400, "invalid-subscription"),
        ("GET /EVENTS/TOPIC/a?tennant=b", 400, "invalid-setting"),
        ("GET /EVENTS/TOPIC/a?tenant=absent", 404, "tenant-not-found"),
        ("GET /EVENTS/QUEUE/absent", 404, "queue-not-found"),
        ("HEAD /EVENTS/QUEUE/q", 405, None),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_errors_have_a_status_and_a_code(node, request_line, status, code):
    found, answer = await node.request(*request_line.split())
    assert (found, answer["code"] if answer else None) == (status, code)


async def test_events_bring_a_subscriptions_messages_from_any_site(node, us, name):
    async with events(node, f"TOPIC/{name}/%3E?subscription={name}-too") as stream:
        await forecast_reaches(us, f"{name}-too", ("eu", None))
        hostile = b"a\r\n\r\nevent: error\ndata: 1\n\n"
        message_id = await publish(us.nodes[0], f"/TOPIC/{name}/a%0Ab", hostile)
        kind, message = await stream.next()
        assert (kind, message["id"], message["topic"]) == ("message", message_id, f"{name}/a\nb")
        assert message["body"] == hostile.decode()
        headers = {"Solace-Delivery-Mode": "direct", "Solace-User-Property-%C3%A9": "1; type=bool"}
        await publish(us.nodes[0], f"/TOPIC/{name}-too", bytes(range(256)), headers)
        _, message = await stream.next()
        assert (message["id"], message["properties"]) == (None, {"é": True})
        assert base64.b64decode(message["body"]) == bytes(range(256))
    await forecast_reaches(node, f"{name}-too")


async def test_events_bring_a_queues_messages_as_they_are_settled(eu, node, name):
    await fill(node, name, 3)
    async with events(node, f"QUEUE/{name}?max=2") as stream:
        for number in range(3):
            _, message = await stream.next()
            assert (message["body"], message["redelivered"]) == (str(number), False)
            if number < 2:
                await settle(eu.nodes[0], message["receipt"])
    assert past(await pull(node, name)) == (b"2", "true", "1")
    async with events(node, f"QUEUE/{name}") as stream:
        await call(node, "DELETE", f"queues/{name}")
        kind, error = await stream.next()
        assert (kind, error["code"]) == ("ended", "queue-not-found")


async def test_a_pulled_message_of_the_largest_size_is_whole(node, name):
    body = bytes(range(250)) * 40_000
    await put_queue(node, name)
    await publish(node, f"/QUEUE/{name}", body)
    answer = await pull(node, name)
    assert answer.body == body
    await settle(node, answer.receipt)
    await queue_reaches(node, name, depth=0)
