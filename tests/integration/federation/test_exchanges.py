"""Which of the messages that pika publishes to an exchange cross a link between two sites."""

import asyncio
import contextlib

import pika
import pytest
import pytest_asyncio

import meshmq
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, far_site_reaches, put_queue, queue_reaches
from tests.support.load import PATIENT_S, drain, take
from tests.support.meshes import converged, forecast_reaches, start_mesh

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("exchanges")) as mesh:
        await start_mesh(mesh, "eu-us")
        yield mesh


class Application:
    """pika blocks, so its calls run on a thread while the loop relays the link."""

    def __init__(self, site):
        self.site = site
        self.connection = pika.BlockingConnection(
            pika.ConnectionParameters("127.0.0.1", site.nodes[0].amqp_port)
        )
        self.channel = self.connection.channel()
        self.channel.confirm_delivery()

    async def bind(self, queue, exchange, key="", arguments=None, **queue_arguments):
        """Return once the other site knows of the binding."""
        declare = self.channel.queue_declare
        await asyncio.to_thread(declare, queue, durable=True, arguments=queue_arguments)
        await asyncio.to_thread(self.channel.queue_bind, queue, exchange, key, arguments)

    async def declare(self, exchange, kind, *, mesh):
        await asyncio.to_thread(self.channel.exchange_declare, exchange, kind)
        await call(self.site, "PATCH", f"exchanges/{exchange}", {"mesh": mesh})

    async def publish(self, exchange, *keys, headers=None):
        for key in keys:
            properties = pika.BasicProperties(headers=headers)
            await asyncio.to_thread(self.channel.basic_publish, exchange, key, b"", properties)

    async def take_all(self, queue):
        """Return each message's exchange, key and headers."""
        found = []
        while (got := await asyncio.to_thread(self.channel.basic_get, queue, True))[0]:
            found.append((got[0].exchange, got[0].routing_key, got[1].headers))
        return found

    async def keys_in(self, queue):
        return [key for _, key, _ in await self.take_all(queue)]


@pytest.fixture
def here(eu):
    with contextlib.closing((application := Application(eu)).connection):
        yield application


@pytest.fixture
def there(us):
    with contextlib.closing((application := Application(us)).connection):
        yield application


async def all_crossed(eu, us):
    await far_site_reaches(eu, us.name, outbox_depth=0)
    await far_site_reaches(us, eu.name, outbox_depth=0)


async def test_a_mesh_exchange_serves_both_sites_bindings_once(eu, us, here, there, name):
    for application in (here, there):
        await application.declare(name, "topic", mesh=True)
    await here.bind(name, name, "card.*")
    await there.bind(name, name, "#.refund")
    await here.publish(name, "card.sale", "card.refund", "cash.uk.refund", "cash.sale")
    await all_crossed(eu, us)
    await there.publish(name, "card.void")
    await all_crossed(eu, us)

    assert await here.keys_in(name) == ["card.sale", "card.refund", "card.void"]
    assert await there.take_all(name) == [
        (name, "card.refund", None),
        (name, "cash.uk.refund", None),
    ]
    await queue_reaches(us, DEAD_MESSAGE_QUEUE, depth=0)  # What its binding turned down is dropped.


async def test_headers_are_matched_at_the_other_site(eu, us, here, there, name):
    for application in (here, there):
        await application.declare(name, "headers", mesh=True)
    await there.bind(name, name, arguments={"size": 2})
    await here.publish(name, "small", headers={"size": 1})
    await here.publish(name, "large", headers={"size": 2})
    await all_crossed(eu, us)
    assert await there.take_all(name) == [(name, "large", {"size": 2})]


@pytest.mark.parametrize(
    ("mesh_here", "mesh_there"), [(False, False), (False, True), (True, False)]
)
async def test_an_exchange_is_local_unless_both_sites_share_it(
    eu, us, here, there, name, mesh_here, mesh_there
):
    for application, mesh in ((here, mesh_here), (there, mesh_there)):
        await application.declare(name, "fanout", mesh=mesh)
        await application.bind(name, name)
    await here.publish(name, "task")
    await all_crossed(eu, us)
    assert (await here.keys_in(name), await there.keys_in(name)) == (["task"], [])


async def test_amq_topic_reaches_native_subscriptions_at_another_site(eu, us, here, name):
    await put_queue(us, name, f"{name}/>")
    async with (
        meshmq.connect(us.url, timeout=PATIENT_S) as client,
        client.subscribe(f"{name}/*/new") as stream,
    ):
        await forecast_reaches(eu, f"{name}/uk/new", (us.name, None))
        await here.publish("amq.topic", f"{name}.uk.old", f"{name}.uk.new")
        assert (await take(stream, 1))[0].topic == f"{name}/uk/new"
    await all_crossed(eu, us)
    assert [each.topic for each in await drain(us.url, name)] == [
        f"{name}/uk/old",
        f"{name}/uk/new",
    ]


async def test_a_native_publisher_reaches_amq_topic_at_another_site(eu, us, there, name):
    await there.bind(name, "amq.topic", f"{name}.#.new")
    async with meshmq.connect(eu.url, timeout=PATIENT_S) as client:
        for topic in ("new", "uk/old", "uk/1/new"):
            await client.publish(f"{name}/{topic}")
    await all_crossed(eu, us)
    assert await there.keys_in(name) == [f"{name}.new", f"{name}.uk.1.new"]


async def test_a_dead_letter_waits_out_a_cut_link_and_arrives_once(
    shared_mesh, eu, us, here, there, name
):
    for application in (here, there):
        await application.declare(name, "direct", mesh=True)
    await there.bind(name, name, "late")
    arguments = {"x-message-ttl": 1, "x-dead-letter-exchange": name}
    await here.bind(name, "amq.direct", "late", **arguments)
    eu.cut_link(us)
    try:
        await here.publish("amq.direct", "late")
        await far_site_reaches(eu, us.name, outbox_depth=1)
    finally:
        eu.heal_link()
    await converged(shared_mesh)
    await all_crossed(eu, us)

    ((exchange, key, headers),) = await there.take_all(name)
    (death,) = headers["x-death"]
    assert (exchange, key) == (name, "late")
    assert (death["queue"], death["reason"], death["count"]) == (name, "expired", 1)
