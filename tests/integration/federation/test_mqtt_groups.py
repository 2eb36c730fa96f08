"""An MQTT group with members at three sites, as they leave and as a site goes down."""

from tests.support.meshes import forecast_reaches, kill, start_mesh
from tests.support.mqtt import LASTING, connected, payloads

SHARE = "$share/g/jobs/#"
JOBS = [(f"jobs/{number}", b"%d" % number) for number in range(8)]


async def test_a_group_gets_its_messages_where_a_member_is_connected_and_in_reach(mesh):
    a, b, c = await start_mesh(mesh, "a-b a-c")

    async def goes_to(chosen):
        rows = [(each.name, None if each is chosen else "other-member") for each in (a, b, c)]
        await forecast_reaches(a, "jobs/1", *rows, kind="queues")

    for site in a, c, b:
        async with connected(site.nodes[0], "member", **LASTING) as member:
            await member.subscribe(SHARE)
    async with connected(a.nodes[0]) as publisher:
        async with connected(b.nodes[0], "member", **LASTING) as member:
            await goes_to(b)
            await publisher.publish_all(JOBS)
            assert payloads([await member.receive() for _ in JOBS]) == [each for _, each in JOBS]
            await kill(b)  # The last that the others heard of it is that it has a member.
        await goes_to(a)
        await publisher.publish("jobs/1", b"waits")
        async with connected(c.nodes[0], "member", **LASTING) as member:
            await goes_to(c)
            await publisher.publish_all(JOBS)
            await publisher.publish("jobs/1", b"end", qos=0)
            assert payloads(await member.receive_until()) == [each for _, each in JOBS]
        async with connected(a.nodes[0], "member", **LASTING) as member:
            await publisher.publish("jobs/1", b"end")
            assert payloads(await member.receive_until()) == [b"waits"]
