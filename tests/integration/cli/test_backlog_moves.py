"""`meshmq queue move --all`, and the same through the client and the API."""

import asyncio

import pytest

import meshmq
from tests.support.admin import call, depth, far_site_reaches, put_queue, queue_reaches, start_site
from tests.support.command_line import run
from tests.support.load import drain, publish_all
from tests.support.meshes import connect
from tests.support.users import basic, guarded, put_user, url_for
from tests.support.waiting import eventually

in_module_loop = pytest.mark.asyncio(loop_scope="module")


def move_all(site, name, to, *words):
    url = ",".join(each.http_url.removeprefix("http://") for each in site.nodes)
    return run("queue", "move", name, "--all", "--to", to, f"--url=http://{url}", *words)


async def ids_in(site, name):
    return [each.id for each in await drain(site.url, name)]


@in_module_loop
async def test_a_move_that_fills_its_target_says_so_and_can_be_finished(chain, name):
    a, to = chain[0], f"{name}-to"
    await put_queue(a, name, name)
    await put_queue(a, to, max_messages=4500)
    async with connect(a) as client:
        ids = await publish_all(client, name, 5000)
        stopped = await move_all(a, name, to)
        assert stopped.stdout.startswith(b"Moved 4,500 messages")
        assert "500 messages did not move" in stopped.error
        assert "max_messages" in stopped.error
        with pytest.raises(meshmq.Refused, match="max_messages"):
            await client.queue(name).move_all(to)
        await client.queue(to).update(max_messages=None)
        progress = []
        moved = await client.queue(name).move_all(to, on_progress=lambda *n: progress.append(n))
    assert (moved, progress[-1]) == (500, (500, 0))
    assert await ids_in(a, to) == ids


@in_module_loop
async def test_what_arrives_later_stays_and_bad_requests_change_nothing(chain, name):
    a, to, path = chain[0], f"{name}-to", f"queues/{name}/move"
    await put_queue(a, name, name)
    await put_queue(a, to)
    async with connect(a) as client:
        await publish_all(client, name, 3)
        cursor = (await call(a, "POST", path, {"to": to, "dry_run": True}))["cursor"]
        await publish_all(client, name, 2)
    for body, status, text in [
        ({}, 400, "where to"),
        ({"to": name}, 400, "its own queue"),
        ({"to": "absent"}, 404, "absent"),
        ({"to": "#OUTBOX/b"}, 403, "#OUTBOX/b"),
        ({"to": to, "cursor": "1-2"}, 400, "cursor"),
        ({"to": to, "cursor": "99999-0-3"}, 404, "deleted"),
    ]:
        got, answer = await a.nodes[0].request("POST", f"/api/v1/{path}", json=body)
        assert (got, text in answer["message"]) == (status, True), answer
    assert "either" in (await move_all(a, name, to, "an-id")).error
    assert (await move_all(a, name, to, "--dry-run")).text.startswith("Would move 5 messages")
    answer = await call(a, "POST", path, {"to": to, "cursor": cursor})
    assert [answer[key] for key in ("moved", "left", "arrived", "more")] == [3, 0, 2, False]


@in_module_loop
async def test_a_site_that_returns_misses_nothing_but_what_was_moved(chain, name):
    a, b, _ = chain
    await put_queue(b, name, name)
    await put_queue(a, f"{name}-to")
    a.cut_link()
    await far_site_reaches(a, "b", reachable=False)
    async with connect(a) as client:
        moved = await publish_all(client, name, 3000)
        result = await move_all(a, "#OUTBOX/b", f"{name}-to", "--json")
        later = await publish_all(client, name, 2)
    assert result.document["moved"] == 3000
    a.heal_link()
    await queue_reaches(b, name, depth=2)
    await far_site_reaches(b, "a", missed=0)
    await far_site_reaches(a, "b", outbox_depth=0, forwarded=2)
    assert (await ids_in(a, f"{name}-to"), await ids_in(b, name)) == (moved, later)
    assert await depth(b, "#DEAD_MSG_QUEUE") == 0


async def test_a_move_goes_on_when_the_leader_dies(mesh):
    eu = await start_site(mesh)
    await put_queue(eu, "orders", "orders")
    await put_queue(eu, "parked")
    async with connect(eu) as client:
        ids = await publish_all(client, "orders", 30_000)
    leader = await eu.leader()
    moving = asyncio.create_task(move_all(eu, "orders", "parked"))
    await eventually(lambda: depth(leader, "parked"))
    await leader.kill()
    assert (await moving).text.startswith("Moved 30,000 messages")
    assert await ids_in(eu, "parked") == ids


async def test_only_an_administrator_moves_a_backlog_and_only_the_operator_retires(tmp_path):
    async with guarded(tmp_path, eu=1) as mesh:
        (node,) = mesh.nodes
        await put_queue(node, "orders")
        await put_queue(node, "parked")
        await put_user(node, "default", "vera", role="viewer")
        await put_user(node, "default", "adam", role="admin")
        async with meshmq.connect(url_for(node, "vera")) as client:
            with pytest.raises(meshmq.Refused, match="may not change"):
                await client.queue("orders").move_all("parked")
        async with meshmq.connect(url_for(node, "adam")) as client:
            assert await client.queue("orders").move_all("parked") == 0
        for method in "GET", "POST", "DELETE":
            status, _ = await node.request(method, "/api/v1/site/retirement", headers=basic("adam"))
            assert status == 403
