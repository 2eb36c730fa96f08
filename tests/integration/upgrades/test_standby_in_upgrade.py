"""A standby that is started before its site's upgrade has finished."""

import pytest

from meshmq import __version__
from tests.support.admin import call
from tests.support.logs import log_of
from tests.support.old_site import start_old_site
from tests.support.regions import standby_is
from tests.support.releases import Release
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

REASON = (
    "The site is at version 1, which has no standby. "
    f"Finish its upgrade: start all of its nodes on release {__version__}."
)


async def test_a_standby_says_why_it_is_refused_and_joins_after_the_upgrade(mesh, tmp_path):
    site = await start_old_site(mesh, release := Release("0.1.0", tmp_path / "release"))
    primary, (standby,) = site.nodes[:], site.add_standby()

    async def upgrade(node):
        await node.stop()
        release.uninstall(node)
        await node.start()

    async def is_told_why():
        assert await standby.probe("/healthz")
        status, answer = await standby.request("GET", "/readyz")
        assert status == 503 and REASON in str(answer), answer
        return True

    async def check_is_refused():
        await standby.start(wait=False)
        await eventually(is_told_why)
        listed = (await call(primary[0], "GET", "site"))["nodes"]
        assert [each["name"] for each in listed] == [node.name for node in primary]

    await check_is_refused()

    await standby.stop()
    for node in primary[:-1]:
        await upgrade(node)
    await check_is_refused()
    assert log_of(standby).count(REASON) == 2  # Once for each start, whichever nodes answer.

    await upgrade(primary[-1])
    view = await standby_is(primary[0], "following")
    assert [each["name"] for each in view["nodes"]] == [standby.name]
