"""AMQP's links against real nodes: addresses, credit, outcomes, and what JMS clients ask for."""

import asyncio

import pytest
import pytest_asyncio

import meshmq
from meshmq_node.protocols.amqp import frames
from meshmq_node.protocols.amqp import performatives as amqp
from tests.support.admin import call, depth, get_queue, put_queue, queue_reaches
from tests.support.amqp import (
    Delivery,
    bodies,
    cause,
    dialled_over_websocket,
    flow,
    message,
    opened,
    selector,
)
from tests.support.load import take
from tests.support.meshes import connect, subscribed

pytestmark = pytest.mark.asyncio(loop_scope="module")

ACCEPTED = amqp.Accepted()
NUMBERS = [b"%d" % each for each in range(10)]


@pytest_asyncio.fixture(loop_scope="module")
async def queue(eu, name):
    await put_queue(eu, name, access="non-exclusive")
    return name


async def test_every_form_of_an_address_arrives(eu, name):
    await put_queue(eu, name, f"{name}/>")
    spellings = [f"{each}{name}" for each in ("", "queue://", "queue:", "QUEUE://")]
    spellings += f"topic://{name}/a", f"topic:{name}/a"
    async with opened(eu.nodes[0]) as client, opened(eu.nodes[1]) as other:
        anonymous = await client.sender()
        for address in spellings:
            await client.store(address, b"link")
            assert await client.publish(anonymous, message(b"to", to=address)) == [ACCEPTED]
        hinted = await client.sender(f"{name}/a", capabilities=("topic",))
        assert await client.publish(hinted, message(b"hint")) == [ACCEPTED]
        received = await other.drain(await other.receiver(f"queue:{name}"))
    assert bodies(received) == [b"link", b"to"] * 6 + [b"hint"]
    assert received[-1].sections.annotations.get("x-opt-meshmq-topic") == f"{name}/a"


async def test_a_link_without_credit_holds_nothing_back(eu, queue):
    async with opened(eu.nodes[0]) as one, opened(eu.nodes[1]) as two:
        idle, spent = await one.receiver(queue), await one.receiver(queue, credit=2)
        await one.store(queue, *NUMBERS)
        one.settle(await one.take(2, handle=spent), ACCEPTED)  # Settling earns no new credit.
        await queue_reaches(eu, queue, depth=8, in_flight=0)
        assert bodies(await one.drain(idle, 3)) == NUMBERS[2:5]
        assert bodies(await two.drain(await two.receiver(queue))) == NUMBERS[5:]
        assert await one.drain(idle) == []
        await two.store(queue, b"after the drain")
        await queue_reaches(eu, queue, depth=9, in_flight=8)


async def test_a_drain_on_any_node_finds_what_was_just_accepted(eu, queue):
    async with (
        opened(eu.nodes[0]) as client,
        opened(eu.nodes[1]) as one,
        opened(eu.nodes[2]) as two,
    ):
        sender = await client.sender(queue)
        plain = await one.receiver(queue)
        choosy = await two.receiver(queue, filter=selector("n >= 0"))
        await client.publish(sender, *[message(properties={"n": -1})] * 3000)
        for number in range(10):
            await client.publish(sender, message(b"%d" % number, properties={"n": number}))
            assert bodies(await two.drain(choosy)) == [b"%d" % number]
        assert len(await one.drain(plain, 5000)) == 3000
        for body in NUMBERS:
            await client.publish(sender, message(body))
            assert bodies(await one.drain(plain)) == [body]


async def test_credit_that_is_taken_back_returns_messages_in_order(eu, queue):
    async with opened(eu.nodes[0], window=1) as client:
        await client.store(queue, b"0")
        receiver = await client.receiver(queue, credit=10)
        await client.take(1)
        await client.store(queue, *NUMBERS[1:])  # The window is shut, so they wait unsent.
        await queue_reaches(eu, queue, in_flight=10)
        client.window = 0
        client.credit(receiver, 2)
        await queue_reaches(eu, queue, in_flight=3)
        client.window = 100
        rest = await client.drain(receiver)
    assert bodies(rest) == NUMBERS[1:]
    assert {each.sections.header.delivery_count for each in rest} == {0}


async def test_credit_outlasts_a_purge(eu, queue):
    async with opened(eu.nodes[0]) as client:
        await client.store(queue, b"old")
        await client.receiver(queue, credit=3)
        old = await client.take(1)
        await call(eu, "DELETE", f"queues/{queue}/messages")
        await client.store(queue, *NUMBERS)
        assert bodies(await client.take(2)) == NUMBERS[:2]
        client.settle(old, ACCEPTED, settled=False)
        assert (await client.expect(amqp.Disposition)).state == amqp.Released()
        await queue_reaches(eu, queue, depth=10, in_flight=2)


async def test_a_large_message_goes_in_frames_that_fit_and_wait_for_the_window(eu, queue):
    body = bytes(range(256)) * 2400
    async with (
        opened(eu.nodes[0]) as sender,
        opened(eu.nodes[1], window=5, max_frame_size=512) as c,
    ):
        handle = await sender.sender(queue)
        sender.send(amqp.Transfer(handle, 2**32 - 1, b"", more=True), b"never finished")
        sender.send(amqp.Transfer(handle, aborted=True))
        await sender.publish(handle, message(body), message(b"small"), piece_bytes=1000)
        c.credit(receiver := await c.receiver(queue), 5, drain=True)
        while c.transfers < 5:
            await c.read_frame()
        c.send(flow(5, 0, echo=True))
        assert (await c.expect(amqp.Flow)).next_outgoing_id == c.transfers == 5
        c.send(flow(5, 10_000))
        await c.expect(amqp.Flow, handle=receiver, delivery_count=5, link_credit=0)
        assert bodies([each for each in c.inbox if isinstance(each, Delivery)]) == [body, b"small"]
        assert c.transfers > len(body) / 512


async def test_each_outcome_has_its_effect(eu, name):
    await put_queue(eu, dead := f"{name}-dead")
    await put_queue(eu, name, dead_letter_queue=dead)
    states = {
        b"accepted": ACCEPTED,
        b"released": amqp.Released(),
        b"modified": amqp.Modified(),
        b"failed": amqp.Modified(delivery_failed=True),
        b"no outcome": None,
        b"rejected": amqp.Rejected(),
        b"undeliverable": amqp.Modified(undeliverable_here=True),
    }
    async with opened(eu.nodes[0]) as client:
        await client.store(name, *states)
        for each in await client.drain(receiver := await client.receiver(name)):
            assert each.sections.header.first_acquirer and not each.is_settled
            client.settle([each], states[each.body])
        again = {each.body: each.sections.header for each in await client.drain(receiver)}
        letters = await client.drain(await client.receiver(dead))
    counts = {body: header.delivery_count for body, header in again.items()}
    assert counts == {b"released": 0, b"modified": 0, b"failed": 1, b"no outcome": 1}
    assert not any(header.first_acquirer for header in again.values())
    assert bodies(letters) == [b"rejected", b"undeliverable"]
    assert letters[0].sections.annotations.get("x-opt-meshmq-dead-queue") == name


@pytest.mark.parametrize(("default", "count"), [(None, 1), (amqp.Released(), 0)])
async def test_what_a_link_leaves_unsettled_comes_back(eu, queue, default, count):
    async with opened(eu.nodes[0]) as client:
        await client.store(queue, *NUMBERS)
        held = await client.drain(receiver := await client.receiver(queue, default_outcome=default))
        client.send(amqp.Disposition(amqp.RECEIVER, held[1].id, held[8].id, False, ACCEPTED))
        confirmed = await client.expect(amqp.Disposition, settled=True, state=ACCEPTED)
        assert (confirmed.first, confirmed.last, await depth(eu.nodes[2], queue)) == (1, 8, 2)
        assert (await client.detach(receiver)).error is None
        again = await client.drain(await client.receiver(queue, mode=amqp.SETTLED))
        assert await client.close() == amqp.Close()
    assert bodies(again) == [b"0", b"9"] and all(each.is_settled for each in again)
    assert again[0].sections.header.delivery_count == count
    assert await depth(eu.nodes[1], queue) == 0


async def test_a_publisher_is_given_more_credit_as_it_goes(eu, queue):
    async with opened(eu.nodes[1]) as client:
        sender = await client.sender(queue)
        for _ in range(3):
            assert await client.publish(sender, *[message()] * 2048) == [ACCEPTED] * 2048
            await client.expect(amqp.Flow, handle=sender, link_credit=4096)


async def test_only_a_settled_message_that_is_not_durable_is_direct(eu, name):
    async with subscribed(eu, name) as stream, opened(eu.nodes[0]) as client:
        sender = await client.sender(f"topic://{name}")
        for body, settled, durable in (
            (b"a", True, False),
            (b"b", True, True),
            (b"c", False, False),
        ):
            client.transfer(sender, message(body, durable=durable), settled=settled)
        got = [(each.body, each.id is not None) for each in await take(stream, 3)]
    assert got == [(b"a", False), (b"b", True), (b"c", True)]


async def test_subscriptions_reach_across_sites_and_end_with_their_links(eu, us, name):
    async with opened(us.nodes[0]) as client, connect(eu) as native:
        kept = await client.receiver(f"topic://{name}/>", filter=selector("n = 1"))
        direct = await client.receiver(f"topic://{name}/*", mode=amqp.SETTLED)
        queues = (await call(us, "GET", "queues"))["queues"]
        (temporary,) = [each for each in queues if each["subscriptions"] == [f"{name}/>"]]
        for number in range(3):
            await native.publish(f"{name}/a", NUMBERS[number], properties={"n": number})
        client.credit(kept, 5)
        client.credit(direct, 2)
        assert bodies(await client.take(1, handle=kept)) == [b"1"]
        assert bodies(await client.take(2, handle=direct)) == [b"0", b"1"]
        await client.detach(kept, closed=False)
        names = [each["name"] for each in (await call(us, "GET", "queues"))["queues"]]
        assert temporary["name"] not in names


async def test_a_durable_subscription_is_a_topic_endpoint(eu, name):
    durable = {
        "name": "my/sub",
        "durable": 2,
        "expiry_policy": "never",
        "filter": selector("n = 1"),
    }
    path = f"topic-endpoints/{name}%2Fmy%252Fsub"
    async with opened(eu.nodes[0], name) as client:
        await client.detach(await client.receiver(f"topic://{name}", **durable), closed=False)
        payloads = (message(NUMBERS[each], properties={"n": each}) for each in range(3))
        await client.publish(await client.sender(f"topic://{name}"), *payloads)
    assert (await call(eu, "GET", path))["depth"] == 1
    async with opened(eu.nodes[1], name) as client, opened(eu.nodes[2], name) as rival:
        receiver = await client.receiver(f"topic://{name}", **durable)
        assert bodies(await client.drain(receiver)) == [b"1"]
        await rival.detach(await rival.receiver(f"#ENDPOINT/{name}/my%2Fsub"))
        found = await rival.attach(amqp.RECEIVER, "my/sub")
        assert found.source.address == f"topic://{name}"
        assert cause(await rival.detach(found.handle)) == ("resource-locked", "queue-in-use")
        assert (await client.detach(receiver)).error is None
        assert cause(await rival.refusal(amqp.RECEIVER, name="my/sub"))[0] == "not-found"


async def test_a_browser_takes_nothing_and_sees_what_comes_later(eu, queue):
    async with opened(eu.nodes[0]) as client, connect(eu) as native:
        await native.publish(meshmq.queue_topic(queue), b"not yet", delay_ms=3_600_000)
        sender = await client.sender(queue)
        await client.publish(sender, *(message(NUMBERS[n], properties={"n": n}) for n in range(9)))
        browser = await client.receiver(queue, distribution_mode="copy")
        assert bodies(await client.drain(browser, 4)) == NUMBERS[:4]
        assert bodies(await client.drain(browser)) == NUMBERS[4:9]
        client.credit(browser, 5)
        await client.publish(sender, message(b"9"))
        assert bodies(await client.take(1)) == [b"9"]
        choosy = await client.receiver(queue, distribution_mode="copy", filter=selector("n > 6"))
        assert bodies(await client.drain(choosy)) == [b"7", b"8"]
        await queue_reaches(eu, queue, depth=11, in_flight=0, consumers=[])


async def test_a_dynamic_queue_gets_a_reply_from_another_site(eu, us, name, monkeypatch):
    for relay in eu.relays[us]:
        monkeypatch.setattr(relay, "delay_s", 0.1)
    async with opened(eu.nodes[0]) as client, subscribed(us, name) as requests, connect(us) as far:
        answer = await client.attach(amqp.RECEIVER, source=amqp.Source(dynamic=True))
        request = message(b"?", reply_to=answer.source.address, correlation_id=b"\0\1")
        receipt = await far.publish(answer.source.address.removeprefix("topic://"), b"early")
        assert receipt.sites == 1  # The attach has waited for that site.
        await client.publish(await client.sender(f"topic://{name}"), request)
        (asked,) = await take(requests, 1)
        await far.publish(asked.reply_to, b"!", correlation_id=asked.correlation_id)
        client.credit(answer.handle, 2)
        _, reply = await client.take(2)
    assert (reply.body, reply.sections.properties.correlation_id) == (b"!", b"\0\1")


async def test_a_temporary_queue_outlasts_its_consumers_but_not_its_maker(eu):
    async with opened(eu.nodes[0]) as client, opened(eu.nodes[1]) as other:
        target = amqp.Target(dynamic=True, capabilities=("temporary-queue",))
        maker = await client.attach(amqp.SENDER, target=target)
        source = amqp.Source(address := maker.target.address)
        for body in NUMBERS[:2]:
            await other.store(address, body)
            received = await client.drain(receiver := await client.receiver(address))
            client.settle(received, ACCEPTED)
            assert bodies(received) == [body]
            for each in (client, other):
                assert (
                    cause(await each.refusal(amqp.RECEIVER, source=source))[0] == "resource-locked"
                )
            await client.detach(receiver)
        receiver = await client.receiver(address)
        await client.detach(maker.handle)
        assert cause(await client.expect(amqp.Detach, handle=receiver))[0] == "not-found"
        queues = (await call(eu.nodes[2], "GET", "queues"))["queues"]
        assert address.removeprefix("topic://") not in [each["name"] for each in queues]


async def test_a_client_that_does_not_wait_for_its_detach_or_end_is_answered_in_order(eu, queue):
    async with opened(eu.nodes[0]) as client:
        await client.receiver(queue, name="same")
        again = amqp.Attach("same", 0, amqp.RECEIVER, source=amqp.Source(queue))
        begin = amqp.Begin(next_outgoing_id=0, incoming_window=9, outgoing_window=9)
        sent = amqp.Detach(0, True), again, amqp.Detach(0, True), amqp.End(), begin, amqp.Close()
        client.inbox.clear()
        client.write(b"".join(map(frames.encode, sent)))
        while len(client.inbox) < 4:
            await client.read_frame()
        kinds = [amqp.Detach, amqp.End, amqp.Begin, amqp.Close]
        assert [type(each) for each in client.inbox] == kinds
    await queue_reaches(eu, queue, consumers=[])


@pytest.mark.parametrize("path", ["/amqp", "/"])
async def test_a_client_sends_and_receives_over_websocket(eu, queue, path):
    async with dialled_over_websocket(eu.nodes[0], path) as client:
        assert await client.sasl("ANONYMOUS") == 0
        await client.open()
        await client.store(queue, body := bytes(range(256)) * 1000)
        assert bodies(await client.drain(await client.receiver(queue))) == [body]
        assert await client.close() == amqp.Close()


async def test_of_three_consumers_that_bind_at_once_one_receives(eu, name):
    await put_queue(eu, name)
    async with (
        opened(eu.nodes[0], "a") as a,
        opened(eu.nodes[1], "b") as b,
        meshmq.connect(eu.nodes[2].url, client_id="native") as native,
    ):
        stream = native.consume(name)
        *links, _ = await asyncio.gather(a.receiver(name), b.receiver(name), stream.__aenter__())
        await a.store(name, *NUMBERS)
        clients = {"a": (a, links[0]), "b": (b, links[1])}
        consumers = (await get_queue(eu, name))["consumers"]
        assert [each["active"] for each in consumers] == [True, False, False]
        for each in consumers:
            active = each["client_id"]
            for client, link in (pair for key, pair in clients.items() if key != active):
                assert await client.drain(link) == []
            if active == "native":
                assert [each.body for each in await take(stream, 10)] == NUMBERS
                await stream.__aexit__(None, None, None)
            else:
                client, link = clients.pop(active)
                assert bodies(await client.drain(link)) == NUMBERS
                await client.detach(link)


async def test_a_full_queue_rejects_for_all_and_a_retry_adds_no_second_copy(eu, name):
    queues = [f"{name}-{each}" for each in "abc"]
    for each, limit in zip(queues, (None, 1, None), strict=True):
        await put_queue(eu, each, name, max_messages=limit)
    async with opened(eu.nodes[0]) as client:
        sender = await client.sender(f"topic://{name}")
        first, *refused = await client.publish(sender, *map(message, NUMBERS[:3]))
        assert first == ACCEPTED
        assert [cause(each) for each in refused] == [("resource-limit-exceeded", "queue-full")] * 2
        assert queues[1] in refused[0].error.description
        assert [await depth(eu, each) for each in queues] == [1, 1, 1]
        silent = await client.sender(f"topic://{name}")
        client.transfer(silent, message(durable=True), settled=True)
        assert cause(await client.expect(amqp.Detach, handle=silent))[1] == "queue-full"
        client.settle(await client.drain(await client.receiver(queues[1])), ACCEPTED)
        assert await client.publish(sender, message(b"1")) == [ACCEPTED]
        assert bodies(await client.drain(await client.receiver(queues[0]))) == NUMBERS[:2]


async def test_a_deleted_queue_ends_its_link(eu, queue):
    async with opened(eu.nodes[0]) as client:
        consumer = await client.receiver(queue, credit=1)
        browser = await client.receiver(queue, credit=1, distribution_mode="copy")
        await call(eu, "DELETE", f"queues/{queue}")
        for handle in (consumer, browser):
            assert cause(await client.expect(amqp.Detach, handle=handle))[0] == "not-found"
