"""The drill's loss of a region can fail. The drill's and the demo's own tests see it pass."""

from meshmq_node.tools.drill import region_loss


async def test_what_salvage_leaves_out_is_lost_at_both_sites(mesh, monkeypatch):
    run_command = region_loss.run_command

    async def salvage_nothing(node, *words):
        return {"salvaged": 0} if "salvage" in words else await run_command(node, *words)

    monkeypatch.setattr(region_loss, "run_command", salvage_nothing)
    eu = mesh.add_site("eu", nodes=1)
    standby = eu.add_standby()
    us = mesh.add_site("us", nodes=1, link_to=eu)
    await mesh.start(without=standby)
    report = await region_loss.run(eu, standby[0], us, print)
    in_sync, in_async = report.regions
    assert (report.passed, in_sync.counts.violations) == (False, 0)
    assert report.counts.lost == in_async.missing > 0
    losers = {problem.partition(" never delivered")[0] for problem in report.problems}
    assert losers == {"region-async-eu", "region-async-us"}
