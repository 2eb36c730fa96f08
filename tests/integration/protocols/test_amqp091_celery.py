"""Celery, unchanged: with its defaults, with quorum queues, with few rights, and in a failover."""

import re
from collections import Counter

import pytest

from tests.support.admin import call, followers, queue_reaches, start_site
from tests.support.celery_application import CeleryApplication
from tests.support.doc_examples import DOCS
from tests.support.users import ADMIN_PASSWORD, SECRET, put_user
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

GUIDE = (DOCS / "moving-from-rabbitmq.md").read_text("utf-8")
SAFE_SETTINGS = re.search(r"```python\n(# celeryconfig.py\n.*?)```", GUIDE, re.DOTALL)[1]
QUORUM_SETTINGS = {
    "task_default_queue_type": "quorum",
    "task_default_exchange_type": "topic",
    "broker_transport_options": {"confirm_publish": True},
}
# Looking for other workers takes a second.
ALONE = "--without-mingle", "--without-gossip"


def url_of(node) -> str:
    return f"amqp://guest:guest@{node.host}:{node.amqp_port}//"


def paid(application) -> set[int]:
    return {int(line.split()[1]) for line in application.journal() if line.startswith("paid")}


async def test_with_its_default_settings(mesh, tmp_path):
    site = await start_site(mesh)
    first, second = await followers(site)
    application = CeleryApplication(tmp_path, broker_url=url_of(first), result_backend="rpc://")
    async with application.worker("--task-events"):
        application.configure(broker_url=url_of(second))
        await application.call(
            *("polling", "results", "retries", "countdown", "late_acknowledgement"),
            *("remote_control", "events", "many_countdowns"),
        )
    # The worker was killed, and had not acknowledged the tasks that it held for later.
    await queue_reaches(site, "celery", depth=20, in_flight=0)


async def test_with_quorum_queues_and_native_delayed_delivery(mesh, tmp_path):
    site = await start_site(mesh, nodes=1)
    application = CeleryApplication(
        tmp_path, broker_url=url_of(site.nodes[0]), result_backend="rpc://", **QUORUM_SETTINGS
    )
    async with application.worker(*ALONE):
        await application.call("results", "retries", "countdown", "far_countdown")
        await queue_reaches(site, "celery_delayed_11", depth=1)
        await queue_reaches(site, "celery", depth=0)


async def test_over_tls_with_least_rights(mesh, tmp_path):
    environment = {"MESHMQ_SECRET": SECRET, "MESHMQ_ADMIN_PASSWORD": ADMIN_PASSWORD}
    site = await start_site(mesh, nodes=1, tls=True, environment=environment)
    await call(site, "PUT", "tenants/shop", {})
    # Every task has a reply_to that names a random queue, even if no result is wanted.
    rights = {"queues": ["*"], "exchanges": ["celery"], "declare": ["celery"]}
    await put_user(site, "shop", "worker", password="word", **rights)
    node = site.nodes[0]
    application = CeleryApplication(
        tmp_path,
        broker_url=f"amqps://worker:word@{node.host}:{node.amqp_port}/shop",
        broker_use_ssl={"ca_certs": node.tls_files.ca, "server_hostname": node.host},
        worker_enable_remote_control=False,
    )
    application.open_gate()
    async with application.worker(*ALONE, "--without-heartbeat"):
        await application.call("payments")
        await eventually(lambda: paid(application) == set(range(100)))


@pytest.mark.parametrize("connected_to", ["leader", "follower"])
async def test_no_task_is_lost_when_the_leader_is_killed(mesh, tmp_path, connected_to):
    """The settings are those of the guide. Tasks are being sent, run and acknowledged meanwhile."""
    site = await start_site(mesh)
    leader, others = await site.leader(), await followers(site)
    nodes = [leader, *others] if connected_to == "leader" else [*others, leader]
    application = CeleryApplication(
        tmp_path, SAFE_SETTINGS, broker_url=[url_of(node) for node in nodes]
    )
    async with application.worker(), application.caller("payments") as caller:
        await eventually(lambda: {"started 50", "paid 80"} <= set(application.journal()))
        await leader.kill()
        if connected_to == "leader":
            # The worker gave the slow task up with its connection, so only the broker has it.
            await eventually(lambda: application.journal().count("started 50") == 2)
        application.open_gate()

        output = (await caller.communicate())[0].decode()
        assert caller.returncode == 0, output
        confirmed = {int(line) for line in output.splitlines() if line.isdigit()}
        await queue_reaches(site, "celery", depth=0)
        assert paid(application) == confirmed

    if connected_to == "follower":
        assert set(Counter(application.journal()).values()) == {1}
