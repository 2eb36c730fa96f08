"""What may leave a site, over two hops: lists, relays, quotas and shared subscriptions."""

import json

import pytest

import meshmq
from tests.support.admin import call, far_site, far_site_reaches, put_queue, queue_reaches
from tests.support.load import drain, publish_all, take
from tests.support.meshes import (
    connect,
    forecast_reaches,
    link_total,
    put_policy,
    subscribed,
    topics_before,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("rule", ["export", "export_to", "imports", "noexport"])
async def test_a_rule_keeps_every_kind_of_message_from_crossing(chain, name, rule):
    a, b, c = chain
    kept, free, end = (f"{name}/{level}" for level in ("kept", "free", "end"))
    wanted, barrier, listed = [kept, free], "export-list", [f"!{kept}"]
    if rule == "noexport":
        wanted, barrier = [f"#noexport/{kept}", free], "noexport"
    elif rule == "imports":
        barrier = "import-list"
        await put_policy(c, imports=listed)
    else:
        await put_policy(a, **{rule: listed if rule == "export" else {"c": listed}})
    shares = [each.replace(name, f"#share/g/{name}") for each in wanted]
    await put_queue(c, name, *wanted)
    await put_queue(a, name, kept)
    async with (
        subscribed(c.nodes[1], *wanted, end) as plain,
        subscribed(c.nodes[2], *shares, end) as shared,
        connect(a) as client,
    ):
        await forecast_reaches(a, kept, *[("c", barrier)] * 2)
        for topic in free, end:
            await forecast_reaches(a, topic, *[("c", None)] * 2)
        before = await link_total(a, "direct_sent")
        for topic in kept, free:
            await client.publish(topic, persistent=False)
            assert (await client.publish(topic)).sites == (topic == free)
        await client.publish(end)
        for stream in plain, shared:
            assert await topics_before(stream, end) == [free, free]
        assert await link_total(a, "direct_sent") == before + 3
    await far_site_reaches(a, "c", outbox_depth=0)
    assert [each.topic for each in await drain(c.url, name)] == [free, free]
    await queue_reaches(a, name, depth=2)
    await queue_reaches(c, "#DEAD_MSG_QUEUE", depth=0)
    await put_queue(b, name, kept)
    async with connect(a) as client:
        assert (await client.publish(kept)).sites == (rule != "export")


@pytest.mark.parametrize("end", [0, 2], ids=["origin", "destination"])
async def test_messages_wait_while_the_only_path_is_through_a_site_that_may_not_relay(
    chain, name, end
):
    a, _, c = chain
    await put_queue(c, name, name)
    await call(chain[end], "PUT", "mesh/policy", {"relays": ["elsewhere"]})
    await far_site_reaches(a, "c", reachable=False, hops=None, next_hop=None)
    await far_site_reaches(a, "b", reachable=True)
    async with connect(a) as client:
        ids = await publish_all(client, name, 3)
    waiting = await far_site(a, "c")
    assert (waiting["outbox_depth"], waiting["oldest_waiting"]["id"]) == (3, ids[0])
    assert "not allowed to relay" in waiting["problem"]
    await call(chain[end], "PUT", "mesh/policy", {"relays": ["b"]})
    await far_site_reaches(a, "c", outbox_depth=0, oldest_waiting=None, path=["b", "c"])
    assert [each.id for each in await drain(c.url, name)] == ids


@pytest.mark.parametrize("quota", [{"outbox_max_messages": 2}, {"outbox_max_bytes": 2500}])
async def test_a_full_outbox_refuses_by_name_only_the_publishers_that_need_it(chain, name, quota):
    a, b, c = chain
    await put_queue(c, name, name)
    await put_queue(b, name, f"{name}/near")
    await put_policy(a, **quota)
    c.cut_link()
    async with connect(a) as client:
        ids = await publish_all(client, name, 2, size=1000)
        with pytest.raises(meshmq.Refused, match=f"'c'.*{min(quota)}"):
            await client.publish(name, bytes(1000))
        await client.publish(f"{name}/near")
        await queue_reaches(b, name, depth=1)
        c.heal_link()
        await far_site_reaches(a, "c", outbox_depth=0)
        ids += await publish_all(client, name, 1, size=1000)
    await far_site_reaches(a, "c", outbox_depth=0)
    assert [each.id for each in await drain(c.url, name)] == ids


async def test_a_site_that_lacks_the_import_list_stays_pending_when_asked_again(chain):
    a, _, _ = chain
    a.cut_link()
    for _ in range(2):
        answer = await call(a, "PUT", "mesh/policy", {"import": ["t"]})
        assert answer["pending_sites"] == ["b", "c"]


async def test_one_member_gets_each_shared_message_and_the_nearest_comes_first(chain, name):
    a, b, c = chain
    share, end = f"#share/g/{name}", f"{name}/end"

    async def shares_out(*streams) -> list[int]:
        for number in range(6):
            await client.publish(name, persistent=number % 2 == 0)
        await client.publish(end)
        return [len(await topics_before(stream, end)) for stream in streams]

    async with (
        connect(a) as client,
        subscribed(c.nodes[0], end, share) as far,
        subscribed(c.nodes[1], end, share) as also_far,
    ):
        await forecast_reaches(a, name, ("c", None), ("c", None))
        beaten = [("c", "nearer-member")] * 2
        async with subscribed(b, end, share) as near:
            await forecast_reaches(a, name, ("b", None), *beaten)
            async with subscribed(a, end, share) as one, subscribed(a, end, share) as other:
                assert await shares_out(one, other, near, far, also_far) == [3, 3, 0, 0, 0]
            await forecast_reaches(a, name, ("b", None), *beaten)
            assert await shares_out(near, far, also_far) == [6, 0, 0]
        await forecast_reaches(a, name, ("c", None), ("c", None))
        assert await shares_out(far, also_far) == [3, 3]


async def test_compression_shrinks_what_crosses_and_changes_no_message(chain, name):
    a, _, c = chain
    await put_queue(c, name, name)
    body = b"compressible " * 10_000

    async def cost() -> float:
        before = await link_total(a, "bytes_sent")
        await client.publish(name, body)
        (message,) = await take(consumer, 1)
        assert message.body == body
        await message.ack()
        return (await link_total(a, "bytes_sent") - before) / len(body)

    async def has_shrunk() -> bool:
        return await cost() < 0.2

    async with connect(a) as client, connect(c) as far, far.consume(name) as consumer:
        assert await cost() > 1
        await put_policy(a, compress=True)
        await eventually(has_shrunk)  # Links take up the setting a moment after it is answered.


async def test_no_bad_rule_or_link_is_taken(chain):
    (node,) = chain[0].nodes
    rules = [
        {"export": ">"},
        {"export": [""]},
        {"export": ["\ud800"]},
        {"export": ["#noexport/a"]},
        {"export": ["a"] * 1001},
        {"import": ["#share/g/a"]},
        {"imports": []},
        {"export_to": {"\ud800": []}},
        {"export_to": {"b": [1]}},
        {"export_to": {"b": ["!"]}},
        {"relays": ["\ud800"]},
        {"compress": 1},
        {"outbox_max_bytes": 2**64},
        {"outbox_max_messages": 0},
    ]
    addresses = [[], [""], [1], "a", ["\ud800"], ["a:0"], ["[..]"], [":..:"], ["a." * 200 + "a"]]
    links = [{"addresses": each} for each in addresses]
    before = await call(node, "GET", "mesh/policy")
    for path, bodies in ("mesh/policy", rules), ("links/x", links):
        for body in bodies:
            status, error = await node.request("PUT", f"/api/v1/{path}", data=json.dumps(body))
            assert status == 400 and error["code"], body
    assert await call(node, "GET", "mesh/policy") == before
    assert await call(node, "GET", "links") == {"links": []}
