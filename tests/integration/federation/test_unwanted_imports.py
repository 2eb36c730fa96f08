"""Messages that cross to a site which no longer wants them are accounted for, and stay private."""

import pytest

import meshmq
from meshmq.topics import DEAD_MESSAGE_QUEUE
from tests.support.admin import call, depth, far_site, far_site_reaches, put_queue, queue_reaches
from tests.support.load import PATIENT_S, drain, take

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture
def origin(chain):
    return chain[0]


@pytest.fixture
def destination(chain):
    return chain[1]


async def publish(site, tenant, *keys):
    async with meshmq.connect(f"{site.url}/{tenant}", timeout=PATIENT_S) as client:
        receipts = [await client.publish("orders/new", key=key) for key in keys]
    assert all(receipt.sites == 1 for receipt in receipts)
    return [receipt.id for receipt in receipts]


async def held(site, tenant, queue):
    return [message.id for message in await drain(f"{site.url}/{tenant}", queue)]


async def dead_letters(site, tenant):
    count = await depth(site, DEAD_MESSAGE_QUEUE, tenant)
    async with (
        meshmq.connect(f"{site.url}/{tenant}") as client,
        client.consume(DEAD_MESSAGE_QUEUE) as consumer,
    ):
        return [(each.id, each.dead_letter.reason) for each in await take(consumer, count)]


async def make_tenant(name, *sites):
    for site in sites:
        await call(site, "PUT", f"tenants/{name}", {})


async def test_an_import_that_only_selectors_turn_down_is_counted(origin, destination, name):
    await make_tenant(name, origin, destination)
    await put_queue(destination, "picky", "orders/>", tenant=name, selector="@key = 'yes'")
    before = await far_site(destination, origin.name)
    ids = await publish(origin, name, "no", "yes", "no")
    await far_site_reaches(origin, destination.name, outbox_depth=0)

    assert await held(destination, name, "picky") == [ids[1]]
    assert await dead_letters(destination, name) == []
    after = await far_site(destination, origin.name)
    assert after != before, "two messages were dropped, and no figure shows it"
    assert after["unselected"] - before["unselected"] == 2


async def test_an_import_whose_queue_has_gone_is_a_dead_letter_though_a_selector_saw_it(
    origin, destination, name
):
    await make_tenant(name, origin, destination)
    await put_queue(destination, "picky", "orders/>", tenant=name, selector="@key = 'yes'")
    await put_queue(destination, "all", "orders/>", tenant=name)
    before = await far_site(destination, origin.name)
    origin.cut_link(destination)
    orphan, taken = await publish(origin, name, "no", "yes")
    await call(destination, "DELETE", f"queues/all?tenant={name}")
    origin.heal_link(destination)
    await far_site_reaches(origin, destination.name, outbox_depth=0)

    assert await held(destination, name, "picky") == [taken]
    assert await dead_letters(destination, name) == [(orphan, "unwanted")]

    # What is published once the origin knows that the queue has gone was never meant for it.
    await put_queue(destination, "picky", "orders/>", tenant=name, selector="@key = 'yes'")
    await publish(origin, name, "no")
    await far_site_reaches(origin, destination.name, outbox_depth=0)
    assert await depth(destination, DEAD_MESSAGE_QUEUE, name) == 1
    assert (await far_site(destination, origin.name))["unselected"] - before["unselected"] == 1


@pytest.mark.parametrize("link_heals", ["before it is made again", "afterwards"])
async def test_a_tenant_that_is_made_again_gets_none_of_the_old_ones_backlog(
    origin, destination, name, link_heals
):
    await make_tenant(name, origin, destination)
    await put_queue(destination, "orders", "orders/>", tenant=name)
    await publish(origin, name, "delivered")
    await queue_reaches(destination, "orders", name, depth=1)
    await far_site_reaches(origin, destination.name, outbox_depth=0)
    origin.cut_link(destination)
    backlog = await publish(origin, name, "a", "b", "c")
    await call(destination, "DELETE", f"tenants/{name}?discard=1")
    if link_heals == "before it is made again":
        origin.heal_link(destination)
        await origin.linked()
    await make_tenant(name, destination)
    queue = {"subscriptions": ["orders/>"]}
    await call(destination, "PUT", f"queues/orders?tenant={name}", queue)
    origin.heal_link(destination)
    await destination.linked()
    await put_queue(destination, "orders", "orders/>", tenant=name)  # Now the origin knows of it.
    own = await publish(origin, name, "d", "e")
    await far_site_reaches(origin, destination.name, outbox_depth=0)

    assert await held(destination, name, "orders") == own
    assert await dead_letters(destination, name) == []
    assert (await far_site(destination, origin.name))["missed"] == 0
    assert await dead_letters(origin, name) == [(each, "unwanted") for each in backlog]
