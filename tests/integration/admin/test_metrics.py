"""`/metrics` tells the truth, to those who may see it, and has all that the alerts ask of it."""

import json
import re
from collections import Counter

import pytest
import pytest_asyncio
import yaml

import meshmq
from meshmq_node.admin.metrics import tenant_metrics
from meshmq_node.admin.metrics.collector import MetricsCollector
from meshmq_node.statemachine.state import State
from meshmq_node.tools.local import LocalMesh
from tests.support import mqtt
from tests.support.admin import call, put_queue
from tests.support.load import take
from tests.support.meshes import connect
from tests.support.metrics import parse, scrape, value
from tests.support.paths import ROOT
from tests.support.rest import post
from tests.support.users import ADMIN_PASSWORD, NodeRefused, basic, put_user, try_login, visit
from tests.support.waiting import eventually

MONITORING = ROOT / "deploy" / "monitoring"
METRIC = re.compile(r"\b(?:meshmq|process)_\w+")
shared = pytest.mark.asyncio(loop_scope="module")


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def alerts():
    return yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]


@pytest_asyncio.fixture(loop_scope="module")
async def regions(tmp_path):
    """A site's only voter, and its standby."""
    async with LocalMesh(tmp_path) as mesh:
        site = mesh.add_site("ap", 1)
        site.add_standby()
        await mesh.start()
        yield site.nodes


@shared
async def test_every_metric_and_label_in_the_alerts_and_the_dashboard_exists(eu, us, regions, name):
    await put_queue(us, name, name)
    async with connect(eu.nodes[0]) as client:
        await client.publish(name, b"")
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    uses = [rule["expr"] + rule["annotations"]["summary"] for rule in alerts()]
    uses += [each["expr"] + each["legendFormat"] for panel in panels for each in panel["targets"]]

    async def all_exist():
        labels = {}
        for node in (*eu.nodes, *regions):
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
async def test_the_figures_follow_a_standby_which_is_not_counted_as_a_voter(regions):
    primary, standby = regions

    async def shows(node, mode, state, **wanted):
        async def matching():
            samples = await scrape(node)
            assert value(samples, "standby_state", mode=mode, state=state) == 1
            assert {metric: value(samples, metric) for metric in wanted} == wanted
            return samples

        return await eventually(matching)

    counts = {"voters": 1, "voters_reachable": 1, "standby_nodes": 1, "standby_nodes_reachable": 1}
    await shows(primary, "sync", "following", standby=0, standby_lag_entries=0, **counts)
    await shows(standby, "sync", "following", standby=1, site_generation=1, **counts)
    await standby.kill()
    counts["standby_nodes_reachable"] = 0
    await shows(primary, "sync", "out-of-reach", standby_blocking=1, ready=0, **counts)
    await call(primary, "POST", "standby/mode", {"mode": "async"})

    async def lags():
        samples = await shows(primary, "async", "out-of-reach", standby_blocking=0, ready=1)
        return min(value(samples, f"standby_lag_{unit}") for unit in ("entries", "seconds")) > 0

    await eventually(lags)
    await primary.kill()
    await standby.start(wait=False)
    await eventually(lambda: standby.probe("/healthz"))
    samples = await shows(standby, "sync", "no-leader", voters_reachable=0, standby_blocking=0)
    assert not any("standby_lag" in each.name for each in samples)
    await call(standby, "POST", "standby/promote", {"force": True})
    await shows(standby, "sync", "none", site_generation=2, standby=0, standby_nodes=0, voters=1)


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
        await client.publish(f"{name}/nowhere", b"")
        await client.publish(f"{name}/direct", b"", persistent=False)
        async with client.consume(queue) as consumer:
            (message,) = await take(consumer, 1)
            await message.ack(confirm=True)
        async with client.consume_temporary(name):
            after = await scrape(node)

    def gain(metric, **labels):
        return value(after, metric, **labels) - value(before, metric, **labels)

    assert gain("published_total", mode="persistent") == 4
    assert gain("unroutable_total") == 1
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


@shared
@pytest.mark.parametrize("protocol", ["rest", "mqtt", "amqp"])
async def test_what_a_protocol_itself_refuses_is_counted_once(eu, protocol):
    node = eu.nodes[0]

    async def refused():
        samples = (each for each in await scrape(node) if each.name == "meshmq_refused_total")
        return Counter({each.labels["reason"]: each.value for each in samples})

    before = await refused()
    async with visit(protocol, node, "admin") as visitor:
        with pytest.raises(NodeRefused):
            await visitor.publish("a/" * 200, b"")
    assert await refused() - before == {"invalid-topic": 1}


async def test_a_node_that_starts_without_a_quorum_still_answers(mesh):
    environment = {"MESHMQ_ADMIN_PASSWORD": ADMIN_PASSWORD, "MESHMQ_METRICS_TOKEN": "scrape"}
    last, *others = mesh.add_site("eu", 3, environment=environment).nodes
    await mesh.start()
    for node in (*others, last):
        await node.kill()
    await last.start(wait=False)
    await eventually(lambda: last.probe("/healthz"))
    assert (await post(last, "/TOPIC/a", b"", basic("admin", ADMIN_PASSWORD))).status == 503

    async def says_so():
        samples = await scrape(last, bearer("scrape"))
        assert value(samples, "refused_total", reason="no-quorum") == 1
        wanted = {"ready": 0, "stale": 1, "voters": 3, "voters_reachable": 1}
        assert {metric: value(samples, metric) for metric in wanted} == wanted
        return True

    await eventually(says_so)


async def test_a_viewer_sees_its_tenant_and_the_token_all_metrics_but_nothing_else(mesh, tmp_path):
    (file := tmp_path / "token").write_text("first\n")
    environment = {"MESHMQ_ADMIN_PASSWORD": ADMIN_PASSWORD, "MESHMQ_METRICS_TOKEN_FILE": str(file)}
    (node,) = mesh.add_site("eu", 1, environment=environment).nodes
    await mesh.start()

    async def status(headers, path="/metrics", method="GET"):
        return (await node.request(method, path, headers=headers))[0]

    await call(node, "PUT", "tenants/acme", {})
    viewer = basic(await put_user(node, "acme", "watcher", role="viewer"))
    assert await status(basic(await put_user(node, "acme", "app"))) == 403
    assert await status(basic("admin", "first")) == await status(bearer("wrong")) == 401
    assert await status(bearer("first"), "/api/v1/site") == 401
    assert await status(bearer("first"), "/TOPIC/a", "POST") == 401
    assert await try_login("native", node, "", "first") == "login-failed"
    _, text = await node.request("GET", "/metrics?tenant=default", headers=viewer)
    assert 'tenant="default"' not in str(text)
    seen, whole = await scrape(node, viewer), await scrape(node, bearer("first"))
    assert {each.name for each in whole} == {each.name for each in await scrape(node)}
    file.write_text("second")
    await eventually(lambda: scrape(node, bearer("second")))
    assert await status(bearer("first")) == 401
    assert {each.labels.get("tenant") for each in whole} == {None, "default", "acme"}
    assert {each.labels.get("tenant") for each in seen} == {None, "acme"}
    rest = {each.name for each in seen if "tenant" not in each.labels}
    assert rest == {"meshmq_stale", "meshmq_queues_omitted"}


def test_a_scrape_shows_a_bounded_number_of_queues():
    state, collector = State(), MetricsCollector()
    tenant = state.tenants["default"]
    for number in range(tenant_metrics.SHOWN_MAX + 9):
        tenant.queues[str(number)] = type(tenant.dead_queue)("default", str(number), number)
    tenant_metrics.add(collector, state, [tenant], 0)
    samples = parse(collector.text().decode())
    assert sum(each.name == "meshmq_queue_depth" for each in samples) == tenant_metrics.SHOWN_MAX
    assert value(samples, "queues_omitted") == 10
