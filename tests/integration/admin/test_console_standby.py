"""The Mesh page shows the standby, in a real browser."""

import re

import pytest

from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call
from tests.support.browser import Tab, expect
from tests.support.waiting import eventually

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]


async def test_the_map_follows_the_mode_the_lag_and_a_forced_promotion(browser, tmp_path):
    async with LocalMesh(tmp_path) as mesh, await browser.new_context() as profile:
        eu = mesh.add_site("eu", 1)
        (primary,), (standby,) = eu.nodes[:], eu.add_standby()
        await mesh.start()
        tab = Tab(await profile.new_page(), primary.http_url)
        await tab.page.goto(primary.http_url)
        drawn, card = tab.role("group", "Map of the mesh"), tab.role("region", "Standby")
        await expect(tab.role("img", "eu-s1: standby")).to_be_visible()
        await expect(drawn).to_contain_text("Standby: sync, following")
        await expect(drawn).to_contain_text("Lag: 0 entries, 0 ms")
        await expect(tab.within("table", "Nodes").row("eu-s1").root).to_contain_text("Standby")

        await standby.kill()
        await expect(tab.role("img", "eu-s1: standby, down")).to_be_visible()
        await expect(card).to_contain_text("Publishers are refused")
        await call(primary, "POST", "standby/mode", {"mode": "async"})
        await expect(drawn).to_contain_text("Standby: async, out of reach")
        await expect(drawn).to_contain_text(re.compile(r"Lag: [1-9]\d* entr\w+, [\d.]+ s"))
        assert tab.faults == []

        await primary.kill()
        await standby.start(wait=False)
        await eventually(lambda: standby.probe("/healthz"))
        await tab.page.goto(standby.http_url)
        await expect(drawn).to_contain_text("Lag: not known")
        await call(standby, "POST", "standby/promote", {"force": True})
        await expect(tab.page.get_by_text("generation 2")).to_be_visible()
        await expect(tab.role("img", "eu-s1: leader")).to_be_visible()
        await expect(card).to_have_count(0)
