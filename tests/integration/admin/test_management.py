"""Paging, the site's clients, deleting a tenant, and changing many definitions in one step."""

import asyncio

import pytest
from msgspec import msgpack

import meshmq
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.commands import Apply, Batch, PutQueue, PutTenant
from meshmq_node.statemachine.effects import Answered, RefusedChange
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.settings import QueueChanges, TenantSettings
from meshmq_node.statemachine.snapshot import state_snapshot
from meshmq_node.statemachine.state import State
from tests.support import amqp, mqtt, rest
from tests.support.admin import call, depth, far_site_reaches, get_queue, put_queue, queue_reaches
from tests.support.load import PATIENT_S, publish_all, take
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


def connect(node, tenant, **options):
    return meshmq.connect(f"{node.url}/{tenant}", timeout=PATIENT_S, **options)


async def pages(where, path, key):
    found, cursor = [], ""
    while cursor is not None:
        page = await call(where, "GET", f"{path}&limit=2&cursor={cursor}")
        found.append(page[key])
        cursor = page["next_cursor"]
    return found


async def test_pages_add_up_to_the_whole_list_even_as_it_changes(eu, name):
    names = {each: {} for each in ("a", "b c", "d=e", "f", "é")}
    endpoints = {each: {"subscription": "a"} for each in names}
    tenant = {"queues": names, "topic_endpoints": endpoints, "profiles": names}
    await call(eu, "POST", "definitions", {"tenants": {name: tenant}})
    for key in ("queues", "topic_endpoints", "profiles", "tenants", "links"):
        path = f"{key.replace('_', '-')}?tenant={name}"
        whole, parts = await call(eu, "GET", path), await pages(eu, path, key)
        assert list(whole) == [key]
        assert [each for page in parts for each in page] == whole[key]
        assert len(parts) == max((len(whole[key]) + 1) // 2, 1)
    first = await call(eu, "GET", f"queues?tenant={name}&limit=2")
    await call(eu, "DELETE", f"queues/a?tenant={name}")
    second = await call(eu, "GET", f"queues?tenant={name}&cursor={first['next_cursor']}")
    assert [each["name"] for each in second["queues"]] == ["b c", "d=e", "f", "é"]
    for query in ("limit=0", "limit=1001", "cursor=abcd", "cursor=é"):
        assert (await eu.nodes[0].request("GET", f"/api/v1/queues?{query}"))[0] == 400


async def test_any_node_lists_and_disconnects_the_clients_of_any_other(eu, name):
    one, two, three = eu.nodes
    await call(eu, "PUT", f"tenants/{name}", {})
    path = f"clients?tenant={name}"
    async with (
        connect(one, name, client_id="first") as native,
        mqtt.connected(two, "second", tenant=name) as device,
        rest.events(three, f"TOPIC/a?tenant={name}"),
        amqp.opened(two, "elsewhere"),
    ):
        listed = await call(one, "GET", path)
        assert listed["unanswered_nodes"] == []
        assert [(each["node"], each["protocol"]) for each in listed["clients"]] == [
            ("eu1", "native"),
            ("eu2", "mqtt"),
            ("eu3", "rest"),
        ]
        first, second, third = listed["clients"]
        assert (first["client_id"], second["client_id"]) == ("first", "second")
        assert await pages(three, path, "clients") == [[first, second], [third]]
        (other,) = (await call(one, "GET", "clients"))["clients"]
        assert (other["client_id"], other["protocol"]) == ("elsewhere", "amqp")
        status, error = await one.request("DELETE", f"/api/v1/clients/{other['id']}?tenant={name}")
        assert (status, error["code"]) == (404, "client-not-found")
        assert await call(three, "GET", f"clients/{other['id']}") == other

        assert await call(three, "DELETE", f"clients/{second['id']}?tenant={name}") == second
        assert await device.farewell() >= 0x80
        await call(two, "DELETE", f"clients/{first['id']}?tenant={name}")
        with pytest.raises(meshmq.MeshMQError, match="administrator"):
            await native.publish("a", b"")
        assert (await call(two, "GET", path))["clients"] == [third]


async def test_a_node_that_does_not_answer_is_named(eu):
    leader = await eu.leader()
    silent = next(node for node in eu.nodes if node is not leader)
    silent.freeze()
    try:
        assert (await call(leader, "GET", "clients"))["unanswered_nodes"] == [silent.name]
    finally:
        silent.thaw()
        await silent.ready()


async def test_a_tenant_goes_only_with_consent_and_can_be_made_again(eu, us, name):
    path, node = f"tenants/{name}", eu.nodes[0]
    for site in (eu, us):
        await call(site, "PUT", path, {})
    await put_queue(us, "far", "a/>", tenant=name)
    await put_queue(eu, "near", "a/>", tenant=name, ttl_ms="1h")
    await call(eu, "PUT", f"replay-log?tenant={name}", {"subscriptions": ["a/>"]})
    async with (
        connect(eu.nodes[1], name) as client,
        client.consume("near") as consumer,
        mqtt.connected(eu.nodes[2], "device", tenant=name, session_expiry=600) as device,
    ):
        await publish_all(client, "a/1", 2)
        await queue_reaches(us, "far", name, depth=2)
        await far_site_reaches(eu, "us", outbox_depth=0)
        epoch = (await take(consumer, 1))[0].epoch
        await device.subscribe("b/#")
        await device.publish("kept", b"1", retain=True)
        us.cut_link()
        await client.publish("a/lost", b"")
        held = await call(eu, "DELETE", f"{path}?dry_run=true")
        assert held["messages"] == {"queues": 3, "outboxes": 1, "replay_log": 3, "retained": 1}
        for query in ("", "?discard=7"):
            status, error = await node.request("DELETE", f"/api/v1/{path}{query}")
            assert (status, error["code"]) == (409, "messages-would-be-lost")
        assert await depth(eu, "near", name) == 3
        assert (await call(eu, "DELETE", f"{path}?discard=8"))["deleted_messages"] == 8
        await device.until_closed()
        with pytest.raises(meshmq.MeshMQError):
            await client.publish("a/2", b"")
    us.heal_link()
    assert (await node.request("GET", f"/api/v1/{path}"))[0] == 404
    assert (await node.request("DELETE", "/api/v1/tenants/default"))[0] == 403

    await call(eu, "PUT", path, {})
    assert (await put_queue(eu, "near", tenant=name))["epoch"] >= epoch
    await rest.publish(node, f"/TOPIC/a/3?tenant={name}")
    await queue_reaches(us, "far", name, depth=3)


async def test_a_file_takes_effect_on_every_node_and_at_other_sites(eu, us, name):
    queues = {f"{name}-{number}": {"subscriptions": [f"{name}/>"]} for number in range(3)}
    answers = await asyncio.gather(
        *(call(node, "POST", "definitions", {"queues": queues}) for node in eu.nodes)
    )
    assert any(len(answer["changes"]) == 3 for answer in answers)

    async def has_spread():
        return len((await call(us, "GET", f"routes/{name}/1"))["queues"]) == 3

    await eventually(has_spread)
    await rest.publish(us.nodes[0], f"/TOPIC/{name}/1")
    for node, queue in zip(eu.nodes, queues, strict=True):
        await queue_reaches(node, queue, depth=1)
        assert (await get_queue(node, queue))["subscriptions"] == [f"{name}/>"]


async def test_the_state_machine_itself_makes_all_of_the_changes_or_none():
    """Another change may get in between a node's own check and its command."""
    machine, numbers = Machine(State(), "node", 1), iter(range(100))
    machine.state.begin("life", 1)

    def run(command):
        number = next(numbers)
        batch = msgpack.decode(msgpack.encode(Batch("node", 1, number, [command])), type=Batch)
        effects = machine.apply(number + 1, 1000, batch)
        return next(each.results[0] for each in effects if isinstance(each, Answered))

    def snapshot():
        state = state_snapshot.restore(state_snapshot.capture(machine.state)()[1])
        state.boots.clear()
        return bytes(state_snapshot.capture(state)()[1][0])

    def put(name, **settings):
        return PutQueue("default", name, QueueChanges(**settings), True)

    run(put("old", subscriptions=("a/>",)))
    run(commands.Bind(1, "default", "old", 1, "client"))
    before = snapshot()
    sound = [PutTenant("acme", TenantSettings()), put("new"), put("old", subscriptions=("b",))]
    for last in (put("q", dead_letter_queue="none"), put("old", access="non-exclusive")):
        result = run(Apply([*sound, last], 0))
        assert isinstance(result, RefusedChange) and result.at == 3
        assert snapshot() == before
        assert machine.state.tenants["default"].route("a/1").queues
    assert run(Apply(sound, 0)) == 0
    assert list(machine.state.tenants) == ["default", "acme"]
    assert not machine.state.tenants["default"].route("a/1").queues
