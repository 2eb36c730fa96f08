"""Conditions on changes, and outages of receivers, while a site has a node of the last release."""

import pytest
from aiohttp import web

import meshmq
from tests.support.admin import call, put_queue
from tests.support.old_site import start_old_site
from tests.support.receivers import put, rule_reaches, serving
from tests.support.releases import Release

pytestmark = pytest.mark.system


async def test_conditions_and_retries_send_the_old_node_nothing_that_it_cannot_read(mesh, tmp_path):
    site = await start_old_site(mesh, release := Release("0.1.0", tmp_path / "release"))
    old, *upgraded = site.nodes
    for node in upgraded:
        await node.stop()
        release.uninstall(node)
        await mesh.start()
    new = upgraded[0]
    assert (await call(new, "GET", "site"))["site_version"] == 1

    async def answer(post):
        return web.Response(status=503 if len(server.asked) < 3 else 200)

    async with serving() as server, meshmq.connect(site.url) as client:
        server.answer = answer
        await put_queue(new, "q", "in")
        await put(new, "receivers", "to", url=server.url, retry_delay_ms=10)
        await old.stop()  # So that a worker of this release is the active one.
        await put(new, "rules", "r", subscriptions=["in"], receiver="to")
        await client.publish("in", b"1")
        await rule_reaches(new, "r", posted=1, failed_requests=2)
    await mesh.start()

    for request in ("POST", "queues/q/move", {"to": "other"}), ("POST", "site/retirement", None):
        _, refusal = await new.request(request[0], f"/api/v1/{request[1]}", json=request[2])
        assert refusal["code"] == "upgrade-unfinished"

    for node in old, new:
        async with meshmq.connect(node.url) as client:
            with pytest.raises(meshmq.Refused) as refused:
                async with client.transaction() as transaction:
                    transaction.publish("in")
            assert refused.value.code == "upgrade-unfinished"
            await client.publish("unmatched")

    purge = "/api/v1/queues/q/messages?discard="
    assert (await new.request("DELETE", f"{purge}0"))[1]["messages"] == 1
    assert (await new.request("DELETE", f"{purge}1"))[1]["deleted_messages"] == 1
    for name, status in ("q", 412), ("another", 200):
        only_new = {"If-None-Match": "*"}
        assert (await new.request("PUT", f"/api/v1/queues/{name}", headers=only_new))[0] == status
    assert (await call(old, "GET", "queues/another"))["depth"] == 0
