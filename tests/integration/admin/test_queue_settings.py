"""A queue setting is declared once, and everything that shows or takes it follows from that."""

import json
import re
from functools import partial

import aiohttp
import pytest
import pytest_asyncio

from meshmq_node.statemachine.settings import QUEUE_SETTINGS
from meshmq_node.tools.local import LocalMesh
from tests.support import patched_node
from tests.support.admin import call
from tests.support.browser import Tab, chromium, expect
from tests.support.command_line import run
from tests.support.paths import ROOT

pytestmark = [pytest.mark.pure, pytest.mark.asyncio(loop_scope="module")]

PROGRAM = patched_node.command(patched_node.with_one_more_queue_setting)


async def start_node(mesh, program):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    node.command = program
    await mesh.start()
    return node


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def node(tmp_path_factory):
    """A node whose source declares one more setting, `max_weight`."""
    async with LocalMesh(tmp_path_factory.mktemp("patched")) as mesh:
        yield await start_node(mesh, PROGRAM)


@pytest.fixture
def manage(node):
    return partial(run, program=PROGRAM, environment={"MESHMQ_URL": node.http_url})


async def test_the_api_takes_checks_and_stores_a_new_setting(node):
    assert (await call(node, "PUT", "queues/api", {}))["max_weight"] == 7
    assert (await call(node, "PATCH", "queues/api", {"max_weight": 0}))["max_weight"] == 0
    status, problem = await node.request("PATCH", "/api/v1/queues/api", json={"max_weight": 10})
    assert (status, problem["code"]) == (400, "invalid-setting")
    assert problem["remedy"] == "It must be a whole number from 0 to 9, or null."
    assert await node.stop() == 0
    await node.start()
    assert (await call(node, "GET", "queues/api"))["max_weight"] == 0


async def test_openapi_gives_its_help_default_and_limits(node):
    schemas = (await call(node, "GET", "openapi.json"))["components"]["schemas"]
    answers, requests = ("Queue", "TopicEndpoint"), ("QueueChanges", "EndpointChanges")
    found = {name: schemas[name]["properties"]["max_weight"] for name in answers + requests}
    for each in found.values():
        assert each["description"] == "Lower each weight to this. A new queue has 7."
    assert [found[name]["default"] for name in answers] == [7, 7]
    for name in requests:
        assert {"type": "integer", "minimum": 0, "maximum": 9} in found[name]["anyOf"]
        assert "default" not in found[name]  # A generated client would send it with each PATCH.


@pytest.mark.parametrize("group", ["queue", "endpoint"])
async def test_the_command_line_sets_shows_and_clears_it(manage, group):
    described = " ".join((await manage(group, "create", "--help")).text.split())
    assert "--max-weight N Lower each weight to this. 'none' clears it. [new queue: 7]" in (
        described
    )
    await manage(group, "create", "typed", "--subscribe=a", "--max-weight=0")
    assert re.search(r"^max weight +0$", (await manage(group, "show", "typed")).text, re.M)
    cleared = await manage(group, "update", "typed", "--max-weight=none", "--json")
    assert cleared.document["max_weight"] is None


async def test_a_new_setting_is_exported_and_applied(node, manage, tmp_path):
    await call(node, "PUT", "queues/defined", {"max_weight": 3})
    await manage("export", file := tmp_path / "site.yaml")
    assert "max_weight: 3" in file.read_text()
    await call(node, "PUT", "queues/defined", {})
    assert "max_weight: 7 -> 3" in (await manage("apply", file)).text
    assert (await call(node, "GET", "queues/defined"))["max_weight"] == 3


async def test_the_console_is_served_a_field_for_every_setting(node):
    address = f"{node.http_url}/console/generated/settings.js"
    async with aiohttp.ClientSession() as session, session.get(address) as answer:
        script = await answer.text()
    listed = re.search(r"QUEUE_FIELDS = (.*?^\]);", script, re.S | re.M)[1]
    fields = {each["key"]: each for each in json.loads(listed)}
    assert set(fields) == {"max_weight", *(each.name for each in QUEUE_SETTINGS)}
    wanted = {"label": "Highest weight", "kind": "number", "group": "Limits", "initial": 7}
    assert wanted.items() <= fields["max_weight"].items()


@pytest.mark.system
async def test_the_form_of_the_console_sets_it(node):
    async with chromium() as browser:
        tab = Tab(await browser.new_page(), node.http_url)
        await tab.page.goto(f"{node.http_url}/#/queues")
        await tab.press("New queue")
        await tab.dialog.unfold("Limits")
        await expect(tab.field("Highest weight")).to_have_value("7")
        await tab.submit("Create", {"Name": "form", "Highest weight": "2"})
        await tab.shows("Highest weight")
        assert tab.faults == []
    assert (await call(node, "GET", "queues/form"))["max_weight"] == 2


async def test_definitions_that_leave_it_out_apply_before_the_site_can_store_it(tmp_path):
    patch = patched_node.with_a_queue_setting_that_the_site_cannot_store_yet
    async with LocalMesh(tmp_path) as mesh:
        node = await start_node(mesh, patched_node.command(patch))
        await call(node, "POST", "definitions", {"queues": {"q": {"max_messages": 5}}})
        assert (await call(node, "GET", "queues/q"))["max_messages"] == 5
        newer = {"queues": {"q": {"max_weight": 1}}}
        for query in ("dry_run=true", ""):
            _, problem = await node.request("POST", f"/api/v1/definitions?{query}", json=newer)
            assert problem["code"] == "upgrade-unfinished"


async def test_the_manual_has_a_row_for_every_setting():
    section = (ROOT / "docs/queues.md").read_text().partition("## Settings")[2].split("\n## ")[0]
    rows = set(re.findall(r"^\| `(\w+)` \|", section, re.M))
    assert rows == {each.name for each in QUEUE_SETTINGS}
