"""`meshmq site retire` takes a site out of the mesh, and no accepted message is lost."""

import pytest
import pytest_asyncio

import meshmq
from tests.support import amqp, mqtt, rest
from tests.support.admin import call, far_site_reaches, put_queue, queue_reaches
from tests.support.command_line import run
from tests.support.load import drain, publish_all, take
from tests.support.meshes import connect
from tests.support.metrics import scrape, value
from tests.support.mqtt_packets import PUBACK

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(loop_scope="module")
async def sites(chain):
    yield chain
    for site in chain:
        await call(site, "DELETE", "site/retirement")


def retire(site, *words):
    return run("site", "retire", f"--url={site.answering[0].http_url}", *words)


async def known_to(site):
    return [each["name"] for each in (await call(site, "GET", "mesh"))["sites"]]


async def test_both_directions_drain_before_the_others_forget_it_and_it_can_return(sites, name):
    a, b, c = sites
    await put_queue(a, name, f"{name}/a")
    await put_queue(c, name, f"{name}/c")
    c.cut_link()
    async with connect(a) as at_a, connect(c) as at_c:
        for_c = await publish_all(at_a, f"{name}/c", 300)
        for_a = await publish_all(at_c, f"{name}/a", 200)
        assert "--yes" in (await retire(c)).error
        assert (await call(c, "GET", "site"))["stage"] == "active"
        await far_site_reaches(c, "a", reachable=False)
        waiting = await retire(c, "--yes", "--timeout=0.3")
        assert "Site 'a' is out of reach" in waiting.error
        assert "meshmq mesh forget a" in waiting.error

        await (await c.leader()).kill()
        c.heal_link()
        await c.leader()
        report = (await retire(c, "--timeout=60")).text
        assert "Site c is retired" in report
        assert ["default", name, "300", "0"] in [line.split() for line in report.splitlines()]
        assert "Remove the links" not in report  # Its backlog may still need them.
        assert (await known_to(a), await known_to(b)) == (["b"], ["a"])
        assert (await at_a.publish(f"{name}/c", b"")).sites == 0
        assert [each.id for each in await drain(a.url, name)] == for_a
        async with at_c.consume(name) as consumer:
            for message, expected in zip(await take(consumer, 300), for_c, strict=True):
                assert message.id == expected
                await message.ack()

        assert "takes messages again" in (await retire(c, "--cancel")).text
        await far_site_reaches(a, "c", reachable=True, retiring=False)
        await at_a.publish(f"{name}/c", b"")
        await at_c.publish(f"{name}/a", b"")
    for site in a, c:
        await queue_reaches(site, name, depth=1)
    await far_site_reaches(c, "a", missed=0)


async def test_a_relay_is_warned_of_and_every_protocol_is_refused_by_name(sites, name):
    a, b, c = sites
    (node,) = b.nodes
    await put_queue(c, name, name)
    status, answer = await node.request("POST", "/api/v1/site/retirement")
    assert (status, answer["code"]) == (409, "consent-needed")
    result = await retire(b, "--yes", "--json", "--timeout=60")
    assert result.document["finished"]
    assert "as a relay: a and c" in result.stderr
    assert value(await scrape(node), "site_retiring") == 1

    async with connect(b) as client:
        with pytest.raises(meshmq.Refused) as refused:
            await client.publish(name, b"")
        assert refused.value.code == "site-retiring"
    for mode in "persistent", "direct":
        answer = await rest.post(node, f"/TOPIC/{name}", b"", {"Solace-Delivery-Mode": mode})
        assert answer.error == (503, "site-retiring")
    async with mqtt.connected(node) as client:
        client.send_publish(name)
        assert "site-retiring" in str(await client.expect(PUBACK))
    async with amqp.opened(node) as client:
        handle = await client.sender(f"topic://{name}")
        assert "site-retiring" in str(await client.publish(handle, amqp.message(durable=True)))

    async with connect(a) as client:
        await client.publish(name, b"")
    await queue_reaches(c, name, depth=1)
    assert (await call(b, "DELETE", "site/retirement"))["was_retiring"]
    assert not (await call(b, "DELETE", "site/retirement"))["was_retiring"]
    assert "POST /api/v1/site/retirement" in str(await call(b, "GET", "audit"))


async def test_a_retired_sites_backlog_moves_to_another_site_through_a_remote_queue(sites, name):
    a, b, _ = sites
    await put_queue(a, name, name)
    await put_queue(b, f"{name}-new", remote_sites=["a"])
    async with connect(a) as client:
        ids = await publish_all(client, name, 500)
        report = (await retire(a, "--yes", "--timeout=60")).text
        assert "queue move" in report and "run this command again" in report
        await client.queue(f"{name}-new").create(home="b")
        assert await client.queue(name).move_all(f"{name}-new") == 500
        assert (await retire(a, "--json", "--timeout=60")).document["finished"]
        async with client.consume(f"{name}-new") as consumer:
            assert [each.id for each in await take(consumer, 500)] == ids
