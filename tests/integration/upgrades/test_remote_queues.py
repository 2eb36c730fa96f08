"""Remote queues beside a site that still runs the last release."""

import pytest

from tests.support.admin import call, far_site_reaches, put_queue, queue_reaches
from tests.support.load import publish_all
from tests.support.meshes import connect
from tests.support.releases import Release

pytestmark = pytest.mark.system


async def test_an_old_site_is_refused_as_a_home_and_still_takes_exports(mesh, tmp_path):
    old = mesh.add_site("old", nodes=1)
    new = mesh.add_site("new", nodes=1, link_to=old)
    Release("0.1.0", tmp_path / "release").install(old.nodes[0])
    await mesh.start()
    await far_site_reaches(new, "old", reachable=True)
    await put_queue(old, "orders", "orders")
    status, answer = await new.nodes[0].request(
        "PUT", "/api/v1/queues/orders", json={"home": "old"}
    )
    assert (status, answer["code"]) == (409, "upgrade-unfinished")
    assert "'old'" in answer["message"]
    assert "orders" not in [each["name"] for each in (await call(new, "GET", "queues"))["queues"]]
    async with connect(new) as client:
        await publish_all(client, "orders", 3)
    await queue_reaches(old, "orders", depth=3)
