"""Other people's AMQP 0-9-1 clients. Each runs its own script, from tests/clients/amqp091."""

import sys
from urllib.parse import urlencode

import pytest

from tests.support.admin import call, depth, followers, start_site
from tests.support.paths import ROOT
from tests.support.third_party_clients import run, running
from tests.support.users import ADMIN_PASSWORD, SECRET, audit, put_user

pytestmark = pytest.mark.system

TOURS = ROOT / "tests" / "clients" / "amqp091"
# pika 1.5 warns of BlockingConnection, which is what applications use.
PYTHON = sys.executable, "-W", "ignore::DeprecationWarning"


def url_of(node) -> str:
    return f"amqp://guest:guest@{node.host}:{node.amqp_port}/%2F"


@pytest.mark.xdist_group("amqp091-clients")
@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize(
    "command",
    [
        pytest.param((*PYTHON, TOURS / "with_pika.py"), id="pika"),
        pytest.param((*PYTHON, TOURS / "with_aio_pika.py", "messages"), id="aio-pika-messages"),
        pytest.param((*PYTHON, TOURS / "with_aio_pika.py", "calls"), id="aio-pika-calls"),
        pytest.param((*PYTHON, TOURS / "with_faststream.py"), id="faststream"),
        pytest.param(("node", TOURS / "with_amqplib.js"), id="amqplib"),
    ],
)
async def test_a_tour(eu, name, command):
    node = (await followers(eu))[0]
    assert await run(*command, url_of(node), name) == b"done\n"


async def test_aio_pika_restores_its_queues_and_consumers_when_its_node_returns(mesh):
    site = await start_site(mesh)
    node = await site.leader()
    command = *PYTHON, TOURS / "with_aio_pika.py", "reconnection", url_of(node), "robust"
    async with running(*command) as program:
        assert await program.stdout.readline() == b"holding\n"
        await node.kill()
        await node.start()
        assert (await program.communicate())[0] == b"done\n"
    assert await depth(site, "robust") == 0


async def test_over_tls_with_rights_to_only_its_own_names(mesh):
    environment = {"MESHMQ_SECRET": SECRET, "MESHMQ_ADMIN_PASSWORD": ADMIN_PASSWORD}
    site = await start_site(mesh, nodes=1, tls=True, environment=environment)
    await call(site, "PUT", "tenants/shop", {})
    names = ["till*", "amq.gen-*"]
    await put_user(
        site, "shop", "till", password="word", queues=names, exchanges=names, declare=names
    )
    node, ca = site.nodes[0], site.nodes[0].tls_files.ca
    url = f"amqps://till:word@{node.host}:{node.amqp_port}/shop"
    for_pika = f"{url}?{urlencode({'ssl_options': {'ca_certs': ca}})}"
    for_faststream = f"{url}?{urlencode({'cafile': ca})}"
    node_js = "env", f"NODE_EXTRA_CA_CERTS={ca}", "node"

    assert await run(*PYTHON, TOURS / "with_pika.py", for_pika, "till1") == b"done\n"
    assert await run(*PYTHON, TOURS / "with_faststream.py", for_faststream, "till2") == b"done\n"
    assert await run(*node_js, TOURS / "with_amqplib.js", url, "till3") == b"done\n"
    assert await audit(site, "shop", "denial") == []

    async with running(*PYTHON, TOURS / "with_pika.py", for_pika, "safe") as program:
        assert await program.wait() == 1
    assert "safe.properties" in (await audit(site, "shop", "denial"))[0]["action"]
