"""`/metrics` tells the truth, to those who may see it, and has all that the alerts ask of it."""

import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import meshmq
from node.broker.state import State
from node.metrics import of_tenants
from node.metrics.sheet import Sheet
from tests.support import mqtt
from tests.support.admin import call, put_queue, start_site
from tests.support.load import take
from tests.support.meshes import connect
from tests.support.users import basic, guarded, put_user
from tests.support.waiting import eventually

ROOT = Path(__file__).parent.parent
MONITORING = ROOT / "deploy" / "monitoring"
METRIC = re.compile(r"\b(?:meshmq|process)_\w+")
shared = pytest.mark.asyncio(loop_scope="module")


def parse(text):
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


async def scrape(node, headers=None):
    status, text = await node.request("GET", "/metrics", headers=headers)
    assert status == 200, text
    return parse(text)


def value(samples, name, **labels):
    (found,) = (
        each.value
        for each in samples
        if each.name == f"meshmq_{name}" and labels.items() <= each.labels.items()
    )
    return found


def alerts():
    return yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]


@shared
async def test_every_metric_and_label_in_the_alerts_and_the_dashboard_exists(eu, us, name):
    await put_queue(us, name, name)
    async with connect(eu.nodes[0]) as client:
        await client.publish(name, b"")
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    uses = [rule["expr"] + rule["annotations"]["summary"] for rule in alerts()]
    uses += [each["expr"] + each["legendFormat"] for panel in panels for each in panel["targets"]]

    async def all_exist():
        labels = {}
        for node in eu.nodes:
            for sample in await scrape(node):
                labels.setdefault(sample.name, set()).update(sample.labels)
        for use in (each for each in uses if not each.startswith("up{")):
            grouped = ",".join(re.findall(r"(?:by|on) \((.*?)\)", use))
            named = re.findall(r"(?:\$labels\.|\{\{)(\w+)|(\w+)(?:=~?|!=)\"", use)
            wanted = {*re.findall(r"\w+", grouped), *map("".join, named)}
            assert METRIC.search(use), use
            for metric in METRIC.findall(use):
                assert metric in labels
                assert wanted <= labels[metric], use
        return labels

    manual = (ROOT / "docs" / "monitoring.md").read_text()
    for metric in await eventually(all_exist):
        stem = re.sub(r"^meshmq_|_(bucket|count|sum)$", "", metric)
        assert metric.startswith("process_") or f"`{stem}`" in manual
    for rule in alerts():
        assert f"`{rule['alert']}`" in manual


@shared
async def test_the_figures_follow_what_clients_do(eu, name):
    node, queue = await eu.leader(), f'{name} "é" \\'
    await put_queue(node, queue, name, max_messages=3)
    before = await scrape(node)
    async with connect(node) as client, mqtt.connected(node, name) as device:
        await device.subscribe(f"{name}/elsewhere")
        for _ in range(3):
            await client.publish(name, b"")
        with pytest.raises(meshmq.Refused):
            await client.publish(name, b"")
        await client.publish(f"{name}/direct", b"", persistent=False)
        async with client.consume(queue) as consumer:
            (message,) = await take(consumer, 1)
            await message.ack(confirm=True)
        async with client.consume_temporary(name):
            after = await scrape(node)

    def gain(metric, **labels):
        return value(after, metric, **labels) - value(before, metric, **labels)

    assert gain("published_total", mode="persistent") == 3
    assert gain("published_total", mode="direct") == 1
    assert gain("refused_total", reason="queue-full") == 1
    assert gain("commit_seconds_count") >= 4 <= gain("sync_seconds_count")
    assert gain("commit_seconds_sum") > 0 < gain("sync_seconds_sum")
    assert value(after, "queue_depth", queue=queue, site="eu", node=node.name) == 2
    assert value(after, "queue_acknowledged_total", queue=queue) == 1
    assert value(after, "queue_fullness_ratio", queue=queue) == 2 / 3
    assert 0 < value(after, "queue_oldest_age_seconds", queue=queue) < 180
    assert value(after, "connections", protocol="mqtt") == 1
    assert value(after, "site_reachable", to_site="us") == 1
    own = {each.labels["queue"] for each in after if each.labels.get("queue", "").startswith("#")}
    assert own == {"#DEAD_MSG_QUEUE"}


async def test_a_node_without_a_quorum_still_answers(mesh):
    last, *others = (await start_site(mesh)).nodes
    for node in others:
        await node.kill()

    async def says_so():
        samples = await scrape(last)
        wanted = {"ready": 0, "stale": 1, "voters": 3, "voters_reachable": 1}
        assert {metric: value(samples, metric) for metric in wanted} == wanted
        return True

    await eventually(says_so)


async def test_a_viewer_sees_only_its_own_tenant_and_others_nothing(tmp_path):
    async with guarded(tmp_path, eu=1) as mesh:
        (node,) = mesh.nodes
        await call(node, "PUT", "tenants/acme", {})
        viewer = basic(await put_user(node, "acme", "watcher", role="viewer"))
        client = basic(await put_user(node, "acme", "app"))
        assert (await node.request("GET", "/metrics", headers=basic("admin", "no")))[0] == 401
        assert (await node.request("GET", "/metrics", headers=client))[0] == 403
        _, text = await node.request("GET", "/metrics?tenant=default", headers=viewer)
        assert 'tenant="default"' not in str(text)
        seen, whole = await scrape(node, viewer), await scrape(node)
    assert {each.labels.get("tenant") for each in whole} == {None, "default", "acme"}
    assert {each.labels.get("tenant") for each in seen} == {None, "acme"}
    rest = {each.name for each in seen if "tenant" not in each.labels}
    assert rest == {"meshmq_stale", "meshmq_queues_omitted"}


def test_a_scrape_shows_a_bounded_number_of_queues():
    state, sheet = State(), Sheet()
    tenant = state.tenants["default"]
    for number in range(of_tenants.SHOWN_MAX + 9):
        tenant.queues[str(number)] = type(tenant.dead_queue)("default", str(number), number)
    of_tenants.add(sheet, state, [tenant], 0)
    samples = parse(sheet.text().decode())
    assert sum(each.name == "meshmq_queue_depth" for each in samples) == of_tenants.SHOWN_MAX
    assert value(samples, "queues_omitted") == 10
