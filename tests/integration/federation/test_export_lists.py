"""An export list holds on every path and for every message, and widens only by consent."""

import pty

import pytest
import pytest_asyncio

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, far_site, far_site_reaches, put_queue, queue_reaches
from tests.support.command_line import ended, run, started
from tests.support.load import drain, publish_all
from tests.support.logs import checked_logs
from tests.support.meshes import connect, heal_mesh, link_total, put_policy, start_mesh
from tests.support.receivers import messages_in

in_module_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _triangle(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("triangle")) as mesh:
        await start_mesh(mesh, "eu-paris eu-us us-paris")
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def triangle(_triangle):
    with checked_logs(_triangle):
        yield _triangle.sites
        await heal_mesh(_triangle)


@in_module_loop
async def test_a_message_waits_rather_than_pass_through_a_site_that_it_may_not_enter(
    triangle, name
):
    eu, paris, us = triangle
    await put_queue(paris, name, f"{name}/>")
    await put_policy(eu, export=[f"!{name}/private"], export_to={"paris": None})
    eu.cut_link(paris)
    await far_site_reaches(eu, "paris", path=["us", "paris"])
    received = await link_total(us, "bytes_received")
    async with connect(eu) as client:
        ids = await publish_all(client, f"{name}/public", 2)
        ids += await publish_all(client, f"{name}/private", 1, size=2_000_000)
        ids += await publish_all(client, f"{name}/public", 1)
    await far_site_reaches(eu, "paris", outbox_depth=2)
    assert "out of site 'us'" in (await far_site(eu, "paris"))["problem"]
    for site in eu, us:
        assert (
            "out of site 'us'" in (await run("trace", ids[2], "--url", site.nodes[0].http_url)).text
        )
    forecast = await run("trace", "--topic", f"{name}/private", "--url", eu.nodes[0].http_url)
    assert "may not be exported to" in forecast.text
    await queue_reaches(paris, name, depth=2)
    assert await link_total(us, "bytes_received") < received + 1_000_000

    eu.heal_link(paris)
    await far_site_reaches(eu, "paris", outbox_depth=0, problem=None)
    assert [each.id for each in await drain(paris.url, name)] == ids


@in_module_loop
async def test_what_waits_in_an_outbox_is_dead_lettered_when_the_list_narrows(triangle, name):
    eu, paris, _ = triangle
    await put_queue(paris, name, f"{name}/>")
    eu.cut_link()
    kept, free = [], []
    async with connect(eu) as client:
        for count in (1, 600, 2):
            kept += await publish_all(client, f"{name}/private", count)
            free += await publish_all(client, f"{name}/public", 2)
        kept += await publish_all(client, f"{name}/private", 1, size=600_000)
    await call(eu, "PUT", "mesh/policy", {"export": [f"!{name}/private"]})
    await far_site_reaches(eu, "paris", outbox_depth=len(free))
    dead = await messages_in(eu, DEAD_MESSAGE_QUEUE)
    assert [each["id"] for each in dead] == kept
    assert {each["dead_letter"]["reason"] for each in dead} == {"not-exported"}
    places = (await call(eu, "GET", f"messages/{kept[0]}"))["places"]
    assert ("#OUTBOX/paris", "dead-lettered") in [(each["queue"], each["state"]) for each in places]

    forwarded = (await far_site(eu, "paris"))["forwarded"]
    eu.heal_link()
    async with connect(eu) as client:
        free += await publish_all(client, f"{name}/public", 1)
    await far_site_reaches(eu, "paris", outbox_depth=0, forwarded=forwarded + len(free))
    assert [each.id for each in await drain(paris.url, name)] == free
    await far_site_reaches(paris, "eu", missed=0, unselected=0)
    await queue_reaches(paris, DEAD_MESSAGE_QUEUE, depth=0)

    async def send_back():
        sent = await run("queue", "send-back", "--json", "--url", eu.nodes[0].http_url)
        assert sent.document["sent_back"] == len(kept)
        await far_site_reaches(eu, "paris", outbox_depth=0)

    await send_back()
    await queue_reaches(eu, DEAD_MESSAGE_QUEUE, depth=len(kept))
    await put_policy(eu)
    await send_back()
    assert [each.id for each in await drain(paris.url, name)] == kept


@in_module_loop
async def test_only_consent_widens_an_export_list(triangle, tmp_path):
    (node,) = triangle[0].nodes

    def meshmq(*words):
        return run(*words, "--url", node.http_url)

    async def lists():
        policy = await call(node, "GET", "mesh/policy")
        return policy["export"], policy["export_to"]

    await call(node, "PUT", "mesh/policy", {"export": ["!a/>"]})
    status, error = await node.request("PUT", "/api/v1/mesh/policy", json={"compress": True})
    assert (status, error["code"]) == (409, "consent-needed")
    assert "More of 'a/>' could then be exported to any site" in error["message"]

    assert (await meshmq("mesh", "policy", "--export=!b/>", "--export-to=us=!c")).status == 0
    narrow = ["!a/>", "!b/>"], {"us": ["!a/>", "!b/>", "!c"]}
    assert await lists() == narrow
    assert "named 'pariss'" in (await meshmq("mesh", "policy", "--export-to=pariss=nothing")).error
    assert "site 'paris'" in (await meshmq("mesh", "policy", "--export-to=paris=everything")).error
    (file := tmp_path / "site.yaml").write_text("policy: {compress: true}")
    assert "More of 'a/>', 'b/>'" in (await meshmq("apply", file)).error
    assert await lists() == narrow

    agreed = await meshmq("apply", file, "--yes")
    assert agreed.status == 0 and "More of 'a/>', 'b/>'" in agreed.stderr
    assert await lists() == (None, {})


@in_module_loop
async def test_apply_asks_again_if_the_list_has_changed_since_it_asked(triangle, tmp_path):
    (node,) = triangle[0].nodes
    await call(node, "PUT", "mesh/policy", {"export": ["!a/>"]})
    (file := tmp_path / "site.yaml").write_text("policy: {compress: true}")
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        async with started("apply", file, "--url", node.http_url, stdin=stdin) as process:
            await process.stderr.readuntil(b"[y/N]")
            await call(node, "PUT", "mesh/policy", {"export": ["!a/>", "!b/>"]})
            keys.write(b"y\nn\n")
            assert "More of 'a/>', 'b/>'" in (await ended(process)).stderr
    assert (await call(node, "GET", "mesh/policy"))["export"] == ["!a/>", "!b/>"]


@in_module_loop
async def test_an_exception_does_not_open_a_list_that_allows_nothing(triangle):
    (node,) = triangle[0].nodes
    await call(node, "PUT", "mesh/policy", {"export": []})
    words = "mesh", "policy", "--export=!a", "--json", "--url", node.http_url
    assert (await run(*words)).document["export"] == []
