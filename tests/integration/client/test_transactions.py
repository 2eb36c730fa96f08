"""Transactions through both Python clients, on a healthy mesh."""

import asyncio
import contextlib
import random

import pytest
import pytest_asyncio

import meshmq
from meshmq import transaction_limits
from meshmq.topics import DEAD_MESSAGE_QUEUE
from tests.support.admin import call, depth, put_queue, queue_reaches
from tests.support.load import publish_all, take
from tests.support.logs import checked_logs
from tests.support.users import put_user, url_for
from tests.support.waiting import DEADLINE_S, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(loop_scope="module")
async def client(eu, name):
    """In a tenant of its own, which has the queues `orders` and `invoices`."""
    await call(eu, "PUT", f"tenants/{name}", {})
    async with meshmq.connect(f"{eu.nodes[1].url}/{name}") as client:
        for queue in "orders", "invoices":
            await client.queue(queue).create(subscriptions=[f"{queue}/>"])
        yield client


async def stored(handle):
    return [message async for message in handle.browse()]


async def depths(client):
    return [(await client.queue(name).describe())["depth"] for name in ("orders", "invoices")]


async def test_nobody_sees_a_transaction_until_it_commits_and_then_everybody_does(client, us, name):
    await call(us, "PUT", f"tenants/{name}", {})
    await put_queue(us, "far", "invoices/>", tenant=name)
    await client.replay_log().create()
    await client.queue("large").create(subscriptions=["invoices/>"], selector="total > 10")
    await client.publish("orders/1", "order")
    async with client.consume("orders") as orders, client.subscribe("invoices/>", "mark") as direct:
        async with client.transaction() as transaction:
            transaction.ack(await orders.receive(DEADLINE_S))
            transaction.publish("invoices/1", "small", properties={"total": 5})
            transaction.publish("invoices/2", {"a": 1}, properties={"total": 50}, mandatory=True)
            transaction.publish("nowhere")
            await client.publish("mark")
            assert (await direct.receive(DEADLINE_S)).topic == "mark"
            assert await depths(client) == [1, 0]
            assert len(await stored(client.replay_log())) == 2
        ids = [each.id for each in transaction.receipts]
        assert [each[1:] for each in transaction.receipts] == [(1, 1), (2, 1), (0, 0)]
        assert [each.id for each in await take(direct, 2)] == ids[:2]
    assert await depths(client) == [0, 2]
    assert [each.json() for each in await stored(client.queue("large"))] == [{"a": 1}]
    assert [each.id for each in await stored(client.replay_log())][2:] == ids
    await queue_reaches(us, "far", name, depth=2)


async def test_a_rollback_fails_its_messages_which_come_again_before_those_fetched_ahead(client):
    await client.queue("orders").update(max_redeliveries=1)
    ids = await publish_all(client, "orders/1", 500)
    async with client.consume("orders") as orders:
        held = await orders.receive(DEADLINE_S)
        for failures in 0, 1:
            with pytest.raises(ZeroDivisionError):
                async with client.transaction() as transaction:
                    taken = await take(orders, 3)
                    assert [(m.id, m.failures) for m in taken] == [(i, failures) for i in ids[1:4]]
                    for each in taken:
                        transaction.ack(each)
                    transaction.publish("invoices/1")
                    raise ZeroDivisionError
        rest = await take(orders, 496)
        assert [(each.id, each.failures) for each in rest] == [(each, 0) for each in ids[4:]]
        async with client.transaction() as transaction:
            for each in held, *rest, held:
                transaction.ack(each)
        assert transaction.receipts == []
    assert await depths(client) == [0, 0]
    assert [each.id for each in await stored(client.queue(DEAD_MESSAGE_QUEUE))] == ids[1:4]


async def test_nothing_passes_a_rolled_back_message_that_backs_off(client):
    ids = await publish_all(client, "orders/1", 3)
    await client.publish("orders/urgent", priority=9)
    async with client.consume("orders") as orders:
        await (await orders.receive(DEADLINE_S)).ack()
        for _ in range(4):
            transaction = client.transaction()
            transaction.ack(message := await orders.receive(DEADLINE_S))
            await transaction.rollback()
            assert message.id == ids[0]


async def test_a_commit_that_is_cancelled_before_it_is_sent_gives_its_messages_back(
    client, eu, name
):
    first, _ = await publish_all(client, "orders/1", 2)
    url = f"{eu.url}/{name}"
    async with meshmq.connect(url, window=1) as worker, worker.consume("orders") as orders:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit, worker.transaction() as transaction:
                transaction.ack(await orders.receive(DEADLINE_S))
                filling = worker.publish_nowait("unmatched")
                limit.reschedule(0)
        await filling
        assert (await orders.receive(DEADLINE_S)).id == first


async def test_one_acknowledgement_too_many_gives_back_that_message_too(client, monkeypatch):
    monkeypatch.setattr(transaction_limits, "OPERATIONS_MAX", 1)
    ids = await publish_all(client, "orders/1", 3)
    async with client.consume("orders") as orders:
        with pytest.raises(meshmq.InvalidInput, match="at most 1 operations"):
            async with client.transaction() as transaction:
                async for message in orders:
                    transaction.ack(message)
        assert [each.id for each in await take(orders, 3)] == ids


async def test_a_long_transaction_reaches_another_site_s_subscriber_and_queue(client, eu, us, name):
    await call(us, "PUT", f"tenants/{name}", {})
    await put_queue(us, "far", "invoices/>", tenant=name)
    async with meshmq.connect(f"{us.url}/{name}") as far, far.subscribe("invoices/>") as direct:

        async def is_known():
            await client.publish("invoices/0", persistent=False)
            with contextlib.suppress(TimeoutError):
                return await direct.receive(0.05)

        await eventually(is_known)
        async with client.transaction() as transaction:
            for _ in range(2500):
                transaction.publish("invoices/1")
        ids = [each.id for each in transaction.receipts]
        while (first := await direct.receive(DEADLINE_S)).id is None:
            pass
        assert [each.id for each in (first, *await take(direct, 2499))] == ids
        async with far.consume("far", selector="@topic = 'invoices/1'", credit=2500) as consumer:
            assert [each.id for each in await take(consumer, 2500)] == ids


async def test_a_shared_queue_takes_back_only_what_was_rolled_back(client):
    await client.queue("orders").update(access="non-exclusive")
    ids = await publish_all(client, "orders/1", 3)
    async with client.consume("orders") as orders:
        transaction = client.transaction()
        transaction.ack(await orders.receive(DEADLINE_S))
        await transaction.rollback()
        again = {each.id: each.redelivered for each in await take(orders, 3)}
    assert again == {ids[0]: True, ids[1]: False, ids[2]: False}


async def fill(client, transaction, orders):
    await client.queue("invoices").update(max_messages=1)
    transaction.publish("invoices/2")


async def settle_first(client, transaction, orders):
    transaction.ack(other := await orders.receive(DEADLINE_S))
    await other.ack()


async def remove_first(client, transaction, orders):
    transaction.ack(other := await orders.receive(DEADLINE_S))
    await client.queue("orders").delete_message(other.id)


async def lose_epoch(client, transaction, orders):
    await client.publish("other")
    async with client.consume_temporary("other") as other:
        await client.publish("other")
        transaction.ack(await other.receive(DEADLINE_S))


async def miss_queue(client, transaction, orders):
    transaction.publish(meshmq.queue_topic("absent"))


async def match_nothing(client, transaction, orders):
    transaction.publish("unmatched", mandatory=True)


@pytest.mark.parametrize(
    ("spoil", "code", "named", "failures"),
    [
        (fill, "queue-full", "invoices", 0),
        (settle_first, "already-settled", "orders", 0),
        (remove_first, "already-settled", "orders", 0),
        (lose_epoch, "stale-consumer-epoch", "QTMP", 0),
        (miss_queue, "queue-not-found", "absent", 1),
        (match_nothing, "no-match", "unmatched", 1),
    ],
)
async def test_a_refusal_names_its_cause_does_nothing_and_is_a_failure_only_if_it_would_recur(
    client, spoil, code, named, failures
):
    first, _ = await publish_all(client, "orders/1", 2)
    async with client.consume("orders") as orders:
        with pytest.raises(meshmq.Refused, match=f"Nothing of the transaction.*{named}") as refusal:
            async with client.transaction() as transaction:
                transaction.ack(await orders.receive(DEADLINE_S))
                transaction.publish("invoices/1")
                await spoil(client, transaction, orders)
        again = await orders.receive(DEADLINE_S)
    assert refusal.value.code == code
    assert (again.id, again.redelivered, again.failures) == (first, True, failures)
    assert (await depths(client))[1] == 0


async def test_a_remote_queue_can_be_published_to_but_its_messages_refuse(client, eu, us, name):
    await call(us, "PUT", f"tenants/{name}", {})
    await put_queue(us, "far", tenant=name, remote_sites=["eu"])
    await put_queue(eu, "far", tenant=name, home="us")
    async with client.transaction() as transaction:
        transaction.publish(meshmq.queue_topic("far"), "there")
    async with client.consume("far") as far:
        with pytest.raises(meshmq.Refused, match="'far' is remote"):
            async with client.transaction() as transaction:
                transaction.publish("invoices/1")
                transaction.ack(await far.receive(DEADLINE_S))
        assert (await far.receive(DEADLINE_S)).text == "there"
    assert await depths(client) == [0, 0]


async def test_a_missing_right_refuses_all_and_names_the_topic(secured_mesh):
    (node,) = secured_mesh.nodes
    await put_queue(node, "invoices", "invoices/>")
    login = await put_user(node, "default", "ann", publish=["invoices/>"])
    with checked_logs(secured_mesh):
        async with meshmq.connect(url_for(node, login)) as client:
            with pytest.raises(meshmq.Refused, match="payments/1") as refusal:
                async with client.transaction() as transaction:
                    transaction.publish("invoices/1")
                    transaction.publish("payments/1")
            await client.publish("invoices/2")
    assert refusal.value.code == "not-authorized"
    assert await depth(node, "invoices") == 1


async def test_the_largest_transaction_arrives_whole_by_every_road(client, us, name):
    await call(us, "PUT", f"tenants/{name}", {})
    await put_queue(us, "far", "invoices/>", tenant=name)
    random_bytes = random.Random(0).randbytes
    sizes = [0, 100, 300, 3000, 5000] * 1999 + [9_000_000, 300_000, 262_144, 1, 1_200_000]
    bodies = list(map(random_bytes, sizes))
    async with client.transaction() as transaction:
        for body in bodies:
            transaction.publish("invoices/1", body, properties={"size": len(body)})
        with pytest.raises(meshmq.InvalidInput, match="10,000 operations"):
            transaction.publish("invoices/1")
    ids = [each.id for each in transaction.receipts]
    browsed = client.queue("invoices").browse(selector="size = 300000")
    assert [each.body async for each in browsed] == [bodies[-4]]
    async with meshmq.connect(f"{us.url}/{name}") as far:
        for each, queue in (client, "invoices"), (far, "far"):
            async with each.consume(queue, credit=10_000) as consumer:
                taken = await take(consumer, len(bodies))
                assert [message.id for message in taken] == ids
                assert [at for at, body in enumerate(bodies) if taken[at].body != body] == []
                async with each.transaction() as transaction:
                    for message in taken:
                        transaction.ack(message)
    assert await depths(client) == [0, 0]


async def test_misuse_is_named_and_leaves_the_transaction_as_it_was(client, eu, name):
    async with (
        meshmq.connect(f"{eu.url}/{name}") as other,
        other.consume("orders") as others,
        client.subscribe("orders/>") as direct,
        client.transaction() as transaction,
    ):
        await client.publish("orders/1")
        for wrong in await others.receive(DEADLINE_S), await direct.receive(DEADLINE_S), "id":
            with pytest.raises(meshmq.InvalidInput, match="its own client received from a queue"):
                transaction.ack(wrong)
        for topic, body in ("", b""), ("invoices/1", bytes(10_000_001)):
            with pytest.raises(meshmq.InvalidInput):
                transaction.publish(topic, body)
        transaction.publish("invoices/1")
        assert len(await transaction.commit()) == 1
        with pytest.raises(meshmq.InvalidInput, match="committed or rolled back already"):
            transaction.publish("invoices/1")
    assert await depths(client) == [1, 1]
    with pytest.raises(meshmq.InvalidInput, match="30,000,000 bytes"):
        async with client.transaction() as transaction:
            for _ in range(3):
                transaction.publish("invoices/1", bytes(10_000_000))


async def test_a_transaction_that_stays_open_is_rolled_back(client, monkeypatch):
    monkeypatch.setattr(transaction_limits, "OPEN_S_MAX", 0)
    await client.publish("orders/1")
    async with client.consume("orders") as orders:
        message = await orders.receive(DEADLINE_S)
        with pytest.raises(meshmq.Refused, match="open for 5 minutes"):
            async with client.transaction() as transaction:
                transaction.ack(message)
                transaction.publish("invoices/1")
                assert (await orders.receive(DEADLINE_S)).id == message.id
    assert await depths(client) == [1, 0]


async def test_commits_and_publishes_keep_the_order_of_their_calls(client):
    answers = []
    for number in range(0, 60, 3):
        answers.append(client.publish_nowait("invoices/1", str(number)))
        transaction = client.transaction()
        transaction.publish("invoices/1", str(number + 1))
        transaction.publish("invoices/1", str(number + 2), mandatory=True)
        answers.append(asyncio.ensure_future(transaction.commit()))
        await asyncio.sleep(0)
    await asyncio.gather(*answers)
    assert [int(each.text) for each in await stored(client.queue("invoices"))] == list(range(60))


async def test_the_blocking_client_commits_and_rolls_back(client, eu, name):
    def work():
        with meshmq.sync.connect(f"{eu.url}/{name}") as client, client.consume("orders") as orders:
            with pytest.raises(KeyError), client.transaction() as transaction:
                transaction.ack(orders.receive(DEADLINE_S))
                transaction.publish("invoices/1", "lost")
                raise KeyError
            with client.transaction() as transaction:
                transaction.ack(message := orders.receive(DEADLINE_S))
                transaction.publish("invoices/1", message.text, key="k")
            return transaction.receipts

    await client.publish("orders/1", "kept")
    (receipt,) = await asyncio.to_thread(work)
    (invoice,) = await stored(client.queue("invoices"))
    assert (invoice.id, invoice.text, invoice.key) == (receipt.id, "kept", "k")
    assert await depths(client) == [0, 1]
