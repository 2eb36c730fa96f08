"""Changing a password with no outage, in a real browser."""

import pytest

from tests.support.browser import Tab, chromium, expect
from tests.support.users import LOGIN_FAILED, PASSWORD, guarded, put_user, try_login

pytestmark = pytest.mark.system

TILL = "system:serviceaccount:shop/till"


async def test_a_user_with_colons_in_its_name_overlaps_and_retires_its_password(tmp_path):
    async with guarded(tmp_path, eu=1) as mesh, chromium() as browser:
        (node,) = mesh.nodes
        await put_user(node, "default", "system")
        login = await put_user(node, "default", TILL, role="admin")
        tab = Tab(await browser.new_page(reduced_motion="reduce"), node.http_url)
        tab.expected_failures = {401}
        await tab.page.goto(tab.address)
        await tab.press("Log in", {"User name": TILL, "Password": PASSWORD})
        await tab.follow("Users")
        await tab.row(TILL).press("Edit")
        await tab.dialog.fill({"Password": "new"})
        await tab.dialog.field("Keep the old one working").check()
        await tab.submit("Save")
        await tab.row(TILL).shows("Has an old password")
        assert await try_login("mqtt", node, login, "new") == "ok"
        await tab.row(TILL).press("Retire it")
        await tab.dialog.press("Retire password")
        await expect(tab.role("heading", "Log in")).to_be_visible()
        assert await try_login("mqtt", node, login) == LOGIN_FAILED
        assert tab.faults == []
