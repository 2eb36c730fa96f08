"""A site whose nodes can run different versions. test_upgrade.py has the real earlier release."""

import pytest

from meshmq.version import __version__
from tests.support import patched_node
from tests.support.admin import call, start_site
from tests.support.command_line import run
from tests.support.logs import log_of
from tests.support.metrics import scrape, value
from tests.support.waiting import eventually

pytestmark = pytest.mark.pure


async def restart_as(node, patch, *, wait=True):
    assert await node.stop() == 0
    node.command = patched_node.command(patch)
    await node.start(wait)


async def refusal(node, *request, **document):
    async def answer():
        status, problem = await node.request(*request, json=document)
        return status == 409 and problem

    return await eventually(answer)


async def test_a_setting_of_a_later_release_waits_until_every_node_knows_it(mesh):
    first, *others = (site := await start_site(mesh)).nodes
    await restart_as(first, patched_node.with_version_3)
    assert (await call(first, "PUT", "tenants/t", {}))["colour"] == "red"
    await call(first, "PATCH", "tenants/t", {"colour": "red", "max_bytes": 5})
    for node in others:
        assert (await call(node, "GET", "tenants/t"))["max_bytes"] == 5

    problem = await refusal(first, "PUT", "/api/v1/tenants/t", colour="blue")
    assert problem["code"] == "upgrade-unfinished"
    assert "no colour. It is waiting for eu2, eu3." in problem["message"]
    shown = (await run("status", "--url", first.http_url)).text
    assert "The site is at version 2. Its upgrade waits for eu2, eu3." in shown
    assert "of its 512 MB budget." in shown
    assert shown.count(__version__) == 4
    samples = await scrape(first)
    assert (value(samples, "site_version"), value(samples, "upgrade_waiting_nodes")) == (2, 2)

    for node in others:
        await restart_as(node, patched_node.with_version_3)

    async def has_risen():
        return (await call(first, "GET", "site"))["site_version"] == 3

    await eventually(has_risen)
    await call(first, "PUT", "tenants/t", {"colour": "blue"})
    for node in site.nodes:
        assert (await call(node, "GET", "tenants/t"))["colour"] == "blue"


async def test_a_node_that_cannot_follow_the_site_is_refused_with_the_reason(mesh):
    site = await start_site(mesh)
    assert (await call(site, "GET", "site"))["site_version"] == 2
    old = site.nodes[2]
    await old.kill()
    old.wipe()
    old.command = patched_node.command(patched_node.only_version_1)
    await old.start(wait=False)
    await eventually(lambda: old.probe("/healthz"))

    async def says_why():
        status, problem = await old.request("GET", "/readyz")
        assert status == 503
        return "cannot follow a site at version 2" in problem["message"]

    await eventually(says_why)
    await eventually(lambda: "refused a peer" in log_of(site.nodes[0]))
    nodes = (await call(site.nodes[0], "GET", "site"))["nodes"]
    assert [each["voter"] for each in nodes] == [True] * 3
