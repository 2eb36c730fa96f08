"""Full queues, replays, absent sessions and poison messages lose nothing that could be kept."""

import asyncio
import time

import pytest
import pytest_asyncio

import meshmq
from meshmq.topics import DEAD_MESSAGE_QUEUE
from tests.support import mqtt
from tests.support.admin import call, get_queue, put_queue, queue_reaches
from tests.support.command_line import run
from tests.support.load import publish_all, take
from tests.support.logs import checked_logs
from tests.support.metrics import scrape, value
from tests.support.users import ADMIN_PASSWORD, audit, guarded, put_user, url_for
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _lone(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("lone"), eu=1) as mesh:
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def node(_lone, name):
    """A node with a new tenant `name`, in which anyone may do anything."""
    (node,) = _lone.sites[0].nodes
    await call(node, "PUT", f"tenants/{name}", {})
    await put_user(node, name, "anonymous", publish=[">"], subscribe=[">"])
    with checked_logs(_lone):
        yield node


@pytest_asyncio.fixture(loop_scope="module")
async def client(node, name):
    async with meshmq.connect(url_for(node, f"admin@{name}", ADMIN_PASSWORD)) as client:
        yield client


async def held(client, queue):
    return [each async for each in client.queue(queue).browse()]


async def dead_letters(client):
    return [
        (each.id, each.dead_letter.reason, each.dead_letter.queue)
        for each in await held(client, DEAD_MESSAGE_QUEUE)
    ]


def unreplayed(ids):
    return [(each, "not-replayed", "q") for each in ids]


async def counts_audited(node, tenant):
    entries = await audit(node, tenant, "change")
    entries += await audit(node, "", "change")
    return [(each["user"], each["outcome"]) for each in entries if "dead-" in each["outcome"]]


async def command(node, tenant, *words):
    login = f"admin%40{tenant}:{ADMIN_PASSWORD}@"
    return await run(*words, "--url", node.http_url.replace("//", f"//{login}"))


async def test_a_full_or_paused_queue_keeps_a_direct_message_from_no_other(node, client, name):
    await client.replay_log().create()
    await client.queue("full").create(subscriptions=["t"], max_messages=2)
    await client.queue("paused").create(subscriptions=["t"], publishing_paused=True)
    await client.queue("well").create(subscriptions=["t"])
    await asyncio.gather(*(client.publish("t", persistent=False) for _ in range(5)))
    async with mqtt.connected(node, tenant=name) as device:
        await device.publish("t", b"state", qos=0, retain=True)
        await device.commit()
    await client.flush()
    queues = [await get_queue(node, each, name) for each in ("full", "paused", "well")]
    assert [each["depth"] for each in queues] == [2, 0, 6]
    assert [each["counters"]["missed"] for each in queues] == [4, 6, 0]
    assert (await mqtt.mqtt_facts(node, name))["retained_messages"] == 1
    assert (await client.replay_log().describe())["depth"] == 6
    samples = await scrape(node)
    assert value(samples, "queue_missed_total", tenant=name, queue="full") == 4
    assert value(samples, "tenant_missed_total", tenant=name) == 10
    assert "4 missed" in (await command(node, name, "queue", "list")).text
    with pytest.raises(meshmq.Refused, match="stored nowhere"):
        await client.publish("t")


async def test_a_replay_dead_letters_what_it_will_not_bring_back(node, client, name):
    queue = client.queue("q")
    await queue.create(subscriptions=["t/>", "old"])
    never_logged = await publish_all(client, "t/1", 2)
    await client.replay_log().create(subscriptions=["!t/unlogged"])
    topics = "t/1", "t/unlogged", "old", "t/2"
    first, unlogged, unwanted, last = [(await client.publish(each)).id for each in topics]
    await queue.update(subscriptions=["t/>"])
    forecast = await queue.replay(dry_run=True)
    answer = await queue.replay()
    assert await dead_letters(client) == unreplayed([*never_logged, unlogged, unwanted])
    for counts in (forecast, answer):
        assert (counts["deleted_messages"], counts["dead_lettered_messages"]) == (6, 4)
    await queue_reaches(node, "q", name, replay_state="pending")
    assert [each.id for each in await held(client, "q")] == [first, last]
    assert await counts_audited(node, name) == [("admin", "dead-lettered 4 messages")]

    await client.publish("t/unlogged")
    said = (await command(node, name, "replay", "start", "q", "--yes")).text
    assert "The dead-letter queue gets 1 message." in said


@pytest.mark.parametrize("road", ["bind", "semp"])
async def test_so_does_a_replay_that_a_consumer_or_semp_starts(node, client, name, road):
    await put_queue(node, "q", "t", tenant=name)
    lost = await publish_all(client, "t", 3)
    await client.replay_log().create()
    (kept,) = await publish_all(client, "t", 1)
    before = await counts_audited(node, name)
    if road == "semp":
        path = f"/SEMP/v2/action/msgVpns/{name}/queues/q/startReplay"
        assert (await node.request("PUT", path, json={}))[0] == 200
    async with client.consume("q", replay=road == "bind") as consumer:
        assert (await take(consumer, 1))[0].id == kept
    assert await dead_letters(client) == unreplayed(lost)
    assert await counts_audited(node, name) == [*before, ("admin", "dead-lettered 3 messages")]


@pytest.mark.parametrize("end", ["cancel", "trim", "delete"])
async def test_a_replay_that_is_cut_short_loses_nothing(node, client, name, end):
    queue, log = client.queue("q"), client.replay_log()
    await log.create()
    consumed = await publish_all(client, "t", 2)
    await queue.create(subscriptions=["t"], max_messages=10)
    ids = await publish_all(client, "t", 10)
    await queue.replay()
    await queue_reaches(node, "q", name, replay_state="active", depth=5)
    await {"cancel": queue.cancel_replay, "trim": lambda: log.trim(None), "delete": log.delete}[
        end
    ]()
    left, dead = ([], ids) if end == "cancel" else (consumed + ids[:3], ids[3:])
    assert sorted(await dead_letters(client)) == sorted(unreplayed(dead))
    assert [each.id for each in await held(client, "q")] == left
    assert ("admin", f"dead-lettered {len(dead)} messages") in await counts_audited(node, name)
    assert (await queue.describe())["replay"]["dead_lettered"] == len(dead)


async def test_a_cancelled_message_stays_cancelled(node, client, name):
    await client.replay_log().create()
    for each in ("q", "other"):
        await put_queue(node, each, "t", tenant=name)
    cancelled, kept = [(await client.publish("t", delay_ms=3_600_000)).id for _ in range(2)]
    await client.queue("q").delete_message(cancelled)
    await put_queue(node, "later", "t", tenant=name)
    for each, ids in {"q": [kept], "later": [kept], "other": [cancelled, kept]}.items():
        assert (await client.queue(each).replay(dry_run=True))["messages"] == len(ids)
        await client.queue(each).replay()
        await queue_reaches(node, each, name, replay_state="pending")
        assert [message.id for message in await held(client, each)] == ids
    assert await dead_letters(client) == []


async def test_absent_sessions_leave_one_dead_letter_of_each_message(node, client, name):
    limits = {"mqtt_session_max_bytes": 4500, "max_bytes": 40_000}
    await call(node, "PATCH", f"tenants/{name}", limits)

    async def leave_session(client_id, text):
        async with mqtt.connected(node, client_id, 4, name, clean=False) as device:
            await device.subscribe(text)
            await device.disconnect()

        async def has_left():
            return not (await mqtt.mqtt_facts(node, name))["connected"]

        await eventually(has_left)

    async def publish(count):
        return [(await client.publish("t", bytes(1000))).id for _ in range(count)]

    ids = []
    for turn in range(7):  # In all, they leave more than the tenant may hold.
        await leave_session(f"early{turn}", "t")
        ids += await publish(2)
        await leave_session(f"late{turn}", "t")
        await leave_session(f"member{turn}", "$share/g/t")
        ids += await publish(5)
    letters = await dead_letters(client)
    assert [each[:2] for each in letters] == [(each, "session-over-quota") for each in ids]
    facts = await mqtt.mqtt_facts(node, name)
    assert (facts["over_quota"], facts["dead_lettered_messages"]) == (21, 49)
    assert facts["discarded_messages"] == 0
    await put_queue(node, "q", "t", tenant=name)
    assert len(await publish(30)) == 30


async def test_each_dead_letter_of_one_message_can_be_addressed_alone(node, client, name):
    for each in "abcd":
        await client.queue(each).create(subscriptions=["t"], max_redeliveries=0)
    message_id = (await client.publish("t")).id
    for each in "abcd":
        async with client.consume(each) as consumer:
            await (await take(consumer, 1))[0].reject(confirm=True)
    dead = client.queue(DEAD_MESSAGE_QUEUE)
    with pytest.raises(meshmq.Refused, match="several dead letters") as refusal:
        await dead.delete_message(message_id)
    _, second, third, fourth = letters = await held(client, DEAD_MESSAGE_QUEUE)
    assert all(each.ref in str(refusal.value) and each.id == message_id for each in letters)
    assert (await dead.get_message(third.ref)).dead_letter.queue == "c"
    assert await dead.send_back(second.ref) == "b"
    await dead.delete_message(third.ref)
    with pytest.raises(meshmq.NotFound):
        await dead.delete_message(third.ref)
    assert fourth.ref in (await command(node, name, "queue", "browse", DEAD_MESSAGE_QUEUE)).text
    said = await command(node, name, "queue", "send-back", DEAD_MESSAGE_QUEUE, fourth.ref)
    assert "queue 'd'" in said.text
    assert await dead.send_back(message_id) == "a"


async def test_a_poison_message_backs_off_and_is_counted(node, client, name):
    await put_queue(node, "q", "t", tenant=name)
    poison = (await client.publish("t")).id
    async with client.consume("q") as consumer:
        started = time.monotonic()
        for _ in range(5):
            await (await take(consumer, 1))[0].nack(confirm=True)
        assert time.monotonic() - started > 0.25
        healthy = (await client.publish("t")).id
        both = await take(consumer, 2)
        assert [each.id for each in both] == [poison, healthy]
        assert {each.id: each.failures for each in both} == {poison: 5, healthy: 0}
        assert value(await scrape(node), "queue_failing", tenant=name, queue="q") == 1
        assert (await get_queue(node, "q", name))["failing"] == 1
        for each in both:
            await each.ack(confirm=True)
    await queue_reaches(node, "q", name, depth=0, failing=0)


async def test_a_full_tenant_names_the_largest_queues_that_the_user_may_see(node, client, name):
    await call(node, "PATCH", f"tenants/{name}", {"max_bytes": 10_000})
    for queue, size in {"secret": 5000, "mine": 3000, "small": 1000, "tiny": 10}.items():
        await put_queue(node, queue, queue, tenant=name)
        await client.publish(queue, bytes(size))
    with pytest.raises(meshmq.Refused, match=r"'secret' \(5,0\d\d bytes\), 'mine' .*'small'"):
        await client.publish("tiny", bytes(2000))
    login = await put_user(node, name, "ann", publish=["tiny"], queues=["mine"])
    async with meshmq.connect(url_for(node, login)) as ann:
        with pytest.raises(meshmq.Refused, match=r"'mine' .* may not see") as refusal:
            await ann.publish("tiny", bytes(2000))
    assert refusal.value.code == "tenant-full"
    assert "secret" not in str(refusal.value) and "small" not in str(refusal.value)
