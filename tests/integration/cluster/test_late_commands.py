"""A node that was cut off commits its old commands when it returns, and they must do no harm."""

import asyncio
import contextlib
import re
import time
from datetime import datetime

import pytest
import pytest_asyncio

import meshmq
from meshmq_node.tools.local import LocalMesh
from meshmq_node.tools.local.process import url_of
from tests.support import mqtt
from tests.support import mqtt_packets as packets
from tests.support.admin import call, depth, far_site_reaches, followers, put_queue
from tests.support.disks import contents
from tests.support.load import PATIENT_S, drain, publish_all, take
from tests.support.logs import checked_logs
from tests.support.meshes import connect
from tests.support.partition import partitionable
from tests.support.raw import dialled
from tests.support.waiting import eventually

shared = pytest.mark.asyncio(loop_scope="module")

TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z")
# The ways to destroy a queue's messages. SEMP reads the queue before it deletes it.
DESTROYING = {
    "delete": "DELETE /api/v1/queues/{}",
    "purge": "DELETE /api/v1/queues/{}/messages",
    "semp": "DELETE /SEMP/v2/config/msgVpns/default/queues/{}",
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _divisible(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("late")) as mesh:
        site = mesh.add_site("eu")
        async with partitionable(mesh, site) as partition:
            yield mesh, site, partition


@pytest_asyncio.fixture(loop_scope="module")
async def site(_divisible):
    """Three nodes that the tests share. Their faults are healed before each test."""
    mesh, site, partition = _divisible
    with checked_logs(mesh):
        partition.heal()
        await mesh.start()
        for node in site.nodes:
            await caught_up(node)
        yield site


@pytest.fixture
def partition(_divisible):
    return _divisible[2]


async def caught_up(node):
    """A read passes through the log behind every command that its node was holding."""
    await call(node, "GET", "tenants")


async def has_no_leader(node):
    return (await call(node, "GET", "site"))["leader"] is None


@contextlib.asynccontextmanager
async def asked(node, fault, *requests):
    """Yield the connections of HTTP requests that reach a node before it notices the fault."""
    async with contextlib.AsyncExitStack() as stack:
        *callers, last = [
            await stack.enter_async_context(dialled(node, node.http_port))
            for _ in range(len(requests) + 1)
        ]
        fault(node)
        for caller, request in zip([*callers, last], [*requests, "GET /healthz"], strict=True):
            head = f"{request} HTTP/1.1\r\nHost: {node.host}\r\nContent-Length: 0\r\n\r\n"
            caller.writer.write(head.encode())
        await last.response()  # Once this is answered, the node has read the other requests.
        yield callers


async def audited(where, request, by):
    """Return the outcomes that the audit log has for a request to one node."""
    entries = (await call(where, "GET", "audit?limit=1000"))["audit"]
    return [each["outcome"] for each in entries if (each["action"], each["node"]) == (request, by)]


async def queue_names(where):
    return [each["name"] for each in (await call(where, "GET", "queues?limit=1000"))["queues"]]


async def remake_with_100(node, topic, queues):
    async def remake(queue):
        await call(node, "DELETE", f"queues/{queue}")
        await put_queue(node, queue, topic)

    await asyncio.gather(*map(remake, queues))
    async with connect(node) as client:
        await publish_all(client, topic, 100)


async def depths(where, queues):
    """A queue that has been deleted has no depth."""
    names = await queue_names(where)
    return {queue: await depth(where, queue) if queue in names else None for queue in queues}


@shared
async def test_a_change_that_timed_out_is_void_after_the_deadline_that_it_named(
    site, partition, name
):
    cut_off, healthy = await followers(site)
    requests = {f"{name}-{way}": text.format(f"{name}-{way}") for way, text in DESTROYING.items()}
    remade, kept = list(requests), f"{name}-kept"
    requests[kept] = DESTROYING["purge"].format(kept)  # Only the deadline protects this one.
    for queue in requests:
        await put_queue(healthy, queue, name)
    sent_at = time.time()
    async with asked(cut_off, partition.silence, *requests.values()) as callers:
        answers = [await caller.response() for caller in callers]
    status, unknown = answers[0]
    assert (status, unknown["code"]) == (504, "outcome-unknown")
    answered_at = time.time()
    await remake_with_100(healthy, name, remade)
    partition.heal()
    await caught_up(cut_off)

    assert await depths(healthy, requests) == dict.fromkeys(requests, 100)
    (deadline,) = TIME.findall(unknown["message"])
    assert sent_at < datetime.fromisoformat(deadline).timestamp() < answered_at + 1
    for request in requests.values():
        outcomes = await audited(cut_off, request, cut_off.name)
        assert outcomes and "done" not in outcomes, request
    assert await audited(cut_off, requests[remade[0]], healthy.name) == ["done"]


@shared
@pytest.mark.parametrize("caller", ["waits", "hangs up"])
async def test_a_change_that_returns_in_time_spares_a_queue_that_was_made_again(
    site, partition, name, caller
):
    cut_off, healthy = await followers(site)
    requests = {f"{name}-{way}": text.format(f"{name}-{way}") for way, text in DESTROYING.items()}
    for queue in requests:
        await put_queue(healthy, queue, name)
    async with asked(cut_off, partition.silence, *requests.values()) as callers:
        for each in callers if caller == "hangs up" else ():
            each.writer.transport.abort()
        partition.isolate(cut_off)  # The others then need not wait for it.
        await remake_with_100(healthy, name, requests)
        partition.heal()
        answers = [await each.response() for each in callers if caller == "waits"]
    await caught_up(cut_off)

    async def outcomes():
        found = [await audited(cut_off, each, cut_off.name) for each in requests.values()]
        return all(found) and found

    ended = await eventually(outcomes)  # Only then has SEMP made its second step.
    assert await depths(healthy, requests) == dict.fromkeys(requests, 100)
    assert not any("done" in each for each in ended)
    assert all(status >= 400 for status, _ in answers)
    for _, answer in answers[:2]:
        # On a busy machine, the node may return too late after all.
        assert answer["code"] in ("object-replaced", "deadline-passed", "outcome-unknown")


@shared
@pytest.mark.parametrize("mishap", ["its caller hangs up", "its node is killed"])
async def test_a_change_that_is_applied_and_never_answered_is_audited_once(
    site, partition, name, mishap
):
    deaf, healthy = await followers(site)
    await put_queue(healthy, name)
    await caught_up(deaf)  # A node may delete only a queue that it has seen.
    request = DESTROYING["delete"].format(name)

    async def is_deleted():
        return name not in await queue_names(healthy)

    async with asked(deaf, partition.deafen, request):
        await eventually(is_deleted)
        if mishap == "its node is killed":
            await deaf.kill()
    assert await audited(healthy, request, deaf.name) == ["done"]
    partition.heal()
    if not deaf.is_running:
        await deaf.start()
    await caught_up(deaf)
    assert (await audited(deaf, request, deaf.name)).count("done") == 1


@shared
async def test_an_old_bind_does_not_take_a_temporary_queue_from_its_consumer(site, partition, name):
    nodes = await followers(site)
    async with (
        meshmq.connect(url_of(nodes), timeout=PATIENT_S) as client,
        client.consume_temporary(name) as consumer,
    ):
        first_epoch = await consumer.wait_active()
        (cut_off,) = (node for node in nodes if node.name == client.node)
        partition.isolate(cut_off)
        await eventually(lambda: client.node != cut_off.name and consumer.epoch > first_epoch)
        epoch = consumer.epoch
        partition.heal()
        await caught_up(cut_off)

        receipt = await client.publish(name, b"after")
        (message,) = await take(consumer, 1)
        assert (message.id, message.epoch) == (receipt.id, epoch)


@shared
async def test_a_leader_that_returns_as_a_follower_disturbs_no_client(site, partition, name):
    leader, (healthy, other) = await site.leader(), await followers(site)
    await put_queue(site, name, name)
    await put_queue(site, f"{name}-wills", f"{name}/will")
    async with connect(healthy) as client, client.consume(name) as consumer:
        await consumer.wait_active()
        # The isolated leader declares the other nodes lost, and then steps down.
        partition.isolate(leader)
        await eventually(lambda: has_no_leader(leader))
        await caught_up(healthy)
        will = packets.will(5, f"{name}/will", b"offline")
        async with mqtt.connected(healthy, name, will=will, **mqtt.LASTING) as device:
            epoch = await consumer.wait_active()
            partition.heal()
            await caught_up(leader)

            await client.publish(name, b"after")
            assert (await take(consumer, 1))[0].epoch == epoch
            await device.commit()
            assert not device.unread
            assert await depth(other, f"{name}-wills") == 0


@shared
async def test_a_late_message_at_qos_0_replaces_no_newer_value(site, partition, name):
    cut_off, healthy = await followers(site)
    await put_queue(site, name, f"{name}/price", last_value="one")
    async with mqtt.connected(cut_off) as early:
        await early.subscribe(f"{name}/only", options=0)
        partition.isolate(cut_off)
        await early.publish(f"{name}/price", b"old", 0, retain=True)
        await early.publish(f"{name}/only", b"old", 0, retain=True)
        await early.receive()  # The node has now accepted both messages.
    sent_at = time.monotonic()
    # A command counts as late only after 3 s.
    await eventually(lambda: time.monotonic() - sent_at > 4)
    async with mqtt.connected(healthy) as later:
        await later.publish(f"{name}/price", b"new", retain=True)
    partition.heal()
    await caught_up(cut_off)

    retained = await mqtt.retained_at(healthy, f"{name}/#")
    assert retained == {f"{name}/price": b"new", f"{name}/only": b"old"}
    async with connect(healthy) as client, client.consume(name) as consumer:
        assert (await take(consumer, 1))[0].body == b"new"


@shared
async def test_a_late_message_does_not_reach_a_tenant_that_was_made_again(site, partition, name):
    cut_off, healthy = await followers(site)
    await call(healthy, "PUT", f"tenants/{name}", {})
    await put_queue(healthy, "orders", "orders/>", tenant=name)
    request = f"POST /TOPIC/orders/rest?tenant={name}"
    async with mqtt.connected(cut_off, tenant=name) as device, contextlib.AsyncExitStack() as stack:
        await device.subscribe("orders/mqtt", options=0)
        (caller,) = await stack.enter_async_context(asked(cut_off, partition.silence, request))
        await device.publish("orders/mqtt", b"the last customer's", 0, retain=True)
        await device.receive()  # The node has now accepted the message.
        partition.isolate(cut_off)
        await call(healthy, "DELETE", f"tenants/{name}")
        await call(healthy, "PUT", f"tenants/{name}", {})
        await put_queue(healthy, "orders", "orders/>", tenant=name)
        partition.heal()
        status, _ = await caller.response()
    await caught_up(cut_off)

    assert [each.topic for each in await drain(f"{healthy.url}/{name}", "orders")] == []
    assert await mqtt.retained_at(healthy, "orders/#", tenant=name) == {}
    assert status != 200


async def test_late_interest_of_a_sites_earlier_incarnation_is_ignored(mesh):
    eu = mesh.add_site("eu")
    async with partitionable(mesh, eu) as partition:
        await mesh.start()
        us = mesh.add_site("us", nodes=1, link_to=eu)
        relays, (far,) = dict(zip(eu.nodes, us.relays[eu], strict=True)), us.nodes
        us.cut_link()
        await far.start()
        await put_queue(us, "earlier", "earlier/>")

        async def leader_that_alone_has_heard():
            """An isolated leader goes on leading for a moment, and logs the far site's interest."""
            partition.heal()
            leader = await eu.leader()
            partition.isolate(leader)
            relays[leader].heal()

            def has_heard():
                return any(b"earlier/>" in each for each in contents(leader))

            await eventually(lambda: has_heard() or has_no_leader(leader))
            us.cut_link()
            return has_heard() and leader

        cut_off = await eventually(leader_that_alone_has_heard)
        healthy = [node for node in eu.nodes if node is not cut_off]
        await far.kill()
        far.wipe()
        for node in healthy:
            relays[node].heal()
        await far.start()
        await put_queue(us, "present", "present/>")
        await far_site_reaches(healthy[0], "us", reachable=True, subscriptions=1)
        us.cut_link()  # Otherwise us would soon send its interest again, which would hide the harm.
        partition.heal()
        await caught_up(cut_off)

        async with connect(cut_off) as client:
            receipts = [await client.publish(f"{each}/1") for each in ("earlier", "present")]
        assert [receipt.sites for receipt in receipts] == [0, 1]
        us.heal_link()
        await far_site_reaches(cut_off, "us", outbox_depth=0)
        assert [each.id for each in await drain(us.url, "present")] == [receipts[1].id]
