"""`meshmq bench`. No figure is judged."""

import signal

import pytest

import meshmq
from meshmq.topics import matches
from meshmq_node.tools.bench.latencies import Latencies
from meshmq_node.tools.bench.shapes import FixedTopics, Orders, filler
from meshmq_node.tools.bench.workload import Load
from tests.support.admin import call
from tests.support.command_line import ended, line_with, run, started
from tests.support.users import put_user, url_for
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def temporary_queues(client):
    return [each["name"] for each in await client.queues() if each["name"].startswith("#P2P/")]


@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        ("", (100, 10, 200, 1200)),
        ("--one-topic --publishers=3 --size=2KB", (3, 3, 2000, 2000)),
        ("--direct --latency --subscribers=2 --size=8-1KB", (1, 2, 8, 1000)),
    ],
)
async def test_bench_measures_between_sites_and_leaves_no_trace(eu, us, name, mode, shape):
    async with meshmq.connect(us.url) as client:
        everything, log = client.queue(name), client.replay_log()
        await everything.create(subscriptions=[">", "*/>"])
        await log.create(subscriptions=["!#P2P/BENCH/>"])
        urls = f"--url={eu.url}", f"--consume-url={us.url}"
        report = (await run("bench", *urls, "--seconds=0.2", "--json", *mode.split())).document
        assert report["messages"] >= report["window"] == (1 if report["latency"] else 1000)
        keys = "publishers", "subscribers", "body_bytes_min", "body_bytes_max"
        assert tuple(map(report.get, keys)) == shape
        assert ("p99_ms" in report) == ("--latency" in mode)
        assert await everything.delete() == 0
        assert [each async for each in log.browse()] == []
        await wait_for_no_queue(client)


async def test_bench_will_not_push_history_out_of_a_replay_log(eu, us):
    async with meshmq.connect(us.url) as client:
        await client.replay_log().create()
        result = await run("bench", f"--url={eu.url}", f"--consume-url={us.url}")
        await client.replay_log().delete()
    assert "--fill-replay-log" in result.error


async def test_rights_and_limits_are_explained_and_a_run_within_them_works(us, name):
    await call(us, "PUT", f"tenants/{name}", {"max_connections": 5})
    rights = {"publish": ["#P2P/BENCH/>"], "subscribe": ["#P2P/BENCH/>"]}
    ann, bob = [
        (f"--url={url_for(us.nodes[0], login)}", "--fill-replay-log", "--seconds=0.1")
        for login in (await put_user(us, name, "ann", **rights), await put_user(us, name, "bob"))
    ]
    small = "--publishers=1", "--subscribers=1"
    assert (await run("bench", *ann, *small, "--json")).document["messages"] >= 1000
    assert "subscribe to #P2P/BENCH/>" in (await run("bench", *bob, *small)).error
    assert "takes 110 connections" in (await run("bench", *ann)).error


async def test_ctrl_c_removes_its_queues(us):
    async with (
        meshmq.connect(us.url) as client,
        started("bench", f"--url={us.url}", "--seconds=600", "--window=1") as process,
    ):
        await line_with(process.stderr, "messages a second")
        assert len(await temporary_queues(client)) == 10
        process.send_signal(signal.SIGINT)
        assert (await ended(process)).status == 128 + signal.SIGINT
        await wait_for_no_queue(client)


async def wait_for_no_queue(client):
    async def has_none():
        return not await temporary_queues(client)

    await eventually(has_none)


@pytest.mark.parametrize(
    ("stray", "fault"),
    [((7).to_bytes(8) + filler(100), "message 7 came"), (bytes(100), "another body")],
    ids=["out of order", "changed"],
)
async def test_a_wrong_delivery_fails_it(us, name, stray, fault):
    async with meshmq.connect(us.url) as client, client.consume_temporary(name) as consumer:
        await client.publish(name, stray)
        with pytest.raises(meshmq.MeshMQError, match=fault):
            await Load([client], [consumer], FixedTopics([name], 1, 100, 100), 10, None).run(
                count=3
            )


async def test_orders_vary_and_each_matches_only_its_own_subscriber():
    shape, numbers = Orders("run/", 4, 200, 1200), range(0, 40_000, 100)  # Those of one publisher.
    takers = [shape.subscriber(number) for number in numbers]
    topics = list(map(shape.topic, numbers, takers))
    assert len(set(topics)) == len(numbers)
    assert min(map(takers.count, range(4))) > 70
    for topic, taker in zip(topics, takers, strict=True):
        assert [each for each in range(4) if matches(shape.subscription(each), topic)] == [taker]
    sizes = sorted(len(shape.body(number)) for number in numbers)
    assert 200 <= sizes[0] < 250 and 650 < sizes[200] < 750 and 1150 < sizes[-1] <= 1200


async def test_a_percentile_is_one_of_the_samples():
    latencies = Latencies()
    for milliseconds in range(200, 0, -1):
        latencies.add(milliseconds / 1000)
    assert list(map(latencies.percentile_ms, (50, 99, 100))) == [100, 198, 200]
