"""A site's rules, on a node that comes back without its peers."""

from tests.support.admin import call
from tests.support.meshes import forecast_reaches, kill, links_of, start_mesh, subscribed
from tests.support.waiting import eventually


async def test_a_node_that_was_away_when_a_rule_was_made_lets_nothing_out_by_its_old_ones(mesh):
    a, b = await start_mesh(mesh, "b-a", a=3)
    away = a.nodes[2]
    await away.kill()
    await call(a, "PUT", "mesh/policy", {"export": ["!kept"]})
    await kill(a)
    await away.start(wait=False)

    async def is_turned_away():
        return any("catch up" in (each["problem"] or "") for each in await links_of(b))

    await eventually(is_turned_away)
    async with subscribed(b, "kept"):
        assert (await eventually(lambda: away.probe("/api/v1/routes/kept")))["subscribers"] == []
        await a.nodes[0].start()
        await forecast_reaches(away, "kept", ("b", "export-list"))
