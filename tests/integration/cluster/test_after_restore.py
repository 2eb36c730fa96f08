"""A restored site must not reuse epochs, and must report what it lost."""

from prometheus_client.parser import text_string_to_metric_families

import meshmq
from meshmq_node.statemachine.apply import import_commands
from meshmq_node.statemachine.commands import Import
from meshmq_node.statemachine.sites.forwarding_flags import Routing
from meshmq_node.statemachine.state import State
from tests.support.admin import call, far_site_reaches, put_queue, start_site
from tests.support.command_line import run
from tests.support.in_memory_routers import STAMP
from tests.support.load import drain, publish_all
from tests.support.meshes import connect, start_mesh
from tests.support.waiting import DEADLINE_S

EXACT_IN_JSON = 2**53  # Many readers of JSON hold every number as a double.


async def back_up(node, file):
    assert (await run("backup", file, "--url", node.http_url)).status == 0


async def restore(node, file):
    await node.kill()
    node.wipe()
    assert (await run("restore", file, "--data", node.data)).status == 0
    await node.start()
    await call(node, "POST", "site/resume")


async def next_epoch(node, queue, tenant="default"):
    """Make the queue if it is not there, and bind to it."""
    await put_queue(node, queue, tenant=tenant)
    async with meshmq.connect(f"{node.url}/{tenant}") as client, client.consume(queue) as consumer:
        return await consumer.wait_active(DEADLINE_S)


def assert_rising(epochs):
    assert epochs == sorted(set(epochs)) and epochs[-1] < EXACT_IN_JSON


async def test_epochs_rise_when_one_backup_is_restored_twice(mesh, tmp_path):
    (node,) = (await start_site(mesh, 1)).nodes
    saved = [await next_epoch(node, "saved")]
    await back_up(node, tmp_path / "backup")
    unsaved = [await next_epoch(node, "unsaved")]
    for _ in range(2):
        await restore(node, tmp_path / "backup")
        for _ in range(2):
            saved.append(await next_epoch(node, "saved"))
            unsaved.append(await next_epoch(node, "unsaved"))
    assert_rising(saved)
    assert_rising(unsaved)


async def test_epochs_rise_in_a_tenant_that_is_made_after_a_restore(mesh, tmp_path):
    (node,) = (await start_site(mesh, 1)).nodes
    await back_up(node, tmp_path / "backup")
    await call(node, "PUT", "tenants/acme", {})
    epochs = [await next_epoch(node, "orders", "acme") for _ in range(2)]
    await restore(node, tmp_path / "backup")
    await call(node, "PUT", "tenants/acme", {})
    assert_rising([*epochs, await next_epoch(node, "orders", "acme")])


async def missed_in_metrics(node):
    status, text = await node.request("GET", "/metrics")
    assert status == 200, text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return [each.value for each in samples if each.name == "meshmq_site_missed_messages_total"]


async def test_what_a_restore_lost_is_counted_as_missed_with_no_further_message(mesh, tmp_path):
    eu, us = await start_mesh(mesh, "us-eu")
    (node,) = us.nodes
    await put_queue(us, "orders", "orders/>")

    async def forward(count):
        async with connect(eu) as client:
            ids = await publish_all(client, "orders/new", count)
        await far_site_reaches(eu, "us", outbox_depth=0)
        return ids

    ids = await forward(1)
    await back_up(node, tmp_path / "backup")
    await forward(3)
    await restore(node, tmp_path / "backup")
    await far_site_reaches(us, "eu", missed=3)
    assert await missed_in_metrics(node) == [3]

    ids += await forward(1)  # The next message does not count them again.
    await far_site_reaches(us, "eu", missed=3)
    assert [message.id for message in await drain(us.url, "orders")] == ids


def test_a_lost_incarnations_subscriptions_never_feed_a_tenant_that_was_made_again():
    state = State()
    for index, life in enumerate(["first", "deleting", "present"]):
        state.begin(life, index)
    state.deleted_tenants["acme"] = Routing("deleting", 5)

    def is_refused(life):
        command = Import("acme", "us", "stream", 0, (0, 0), STAMP, [], routing=Routing(life, 9))
        return import_commands.is_for_deleted_tenant(state, command)

    assert [*map(is_refused, ["first", "lost", "deleting", "present"])] == [
        True,
        True,
        False,
        False,
    ]
