"""One site whose three nodes are 80 ms apart."""

import asyncio

import meshmq
from benchmarks import site, traffic
from benchmarks.regions import stretched_site
from meshmq_node.tools.local.process import url_of


async def test_a_stretched_site_serves_on_and_loses_nothing_when_the_leaders_region_is_lost(mesh):
    async with stretched_site(mesh) as nodes:
        leader, *others = await site.leader_first(nodes)
        async with meshmq.connect(url_of([leader, *others])) as client:

            def publish(numbers):
                return [client.publish_nowait(site.TOPIC, traffic.body(each)) for each in numbers]

            await asyncio.gather(*publish(range(100)))
            between_regions = publish(range(100, 200))
            await leader.kill()
            await asyncio.gather(*between_regions, *publish(range(200, 300)))

            async with client.consume(site.QUEUE) as consumer:
                for number in range(300):
                    await (await traffic.expect_next(consumer, number)).ack()
        assert await nodes.leader() in others
        assert (await site.ask(others[0], "GET", f"queues/{site.QUEUE}"))["depth"] == 0
