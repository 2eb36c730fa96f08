"""Clients over TLS: every protocol, logins by certificate, and what is refused."""

import asyncio
import os
import ssl
import sys
from dataclasses import replace

import aiohttp
import pytest
import pytest_asyncio

import meshmq
from meshmq import tls
from meshmq_node.protocols.amqp import performatives
from meshmq_node.tools.local import LocalMesh
from meshmq_node.transport.tls.authority import Authority
from tests.support import amqp, mqtt_packets
from tests.support.admin import call, put_queue
from tests.support.certificates import context_for, files_for, logs_reason, url_for
from tests.support.command_line import run
from tests.support.load import drain, take
from tests.support.logs import checked_logs
from tests.support.mqtt import Mqtt
from tests.support.raw import dialled

pytestmark = pytest.mark.asyncio(loop_scope="module")

PASSWORD = "the operator's password"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _secure(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("secure") / "a + b & ü") as mesh:
        environment = {"MESHMQ_SECRET": "secret", "MESHMQ_ADMIN_PASSWORD": PASSWORD}
        site = mesh.add_site("eu", nodes=1, tls=True, environment=environment)
        await mesh.start()
        await call(site, "PUT", "tenants/acme", {})
        for tenant in ("default", "acme"):
            await call(site, "PUT", f"users/alice?tenant={tenant}", {"publish": ["open/>"]})
        yield mesh


@pytest.fixture
def node(_secure):
    with checked_logs(_secure):
        yield _secure.nodes[0]


@pytest.fixture
def issue(_secure):
    return lambda user, **options: _secure.authority.issue(user, replace=True, **options)


class WebSocketStream:
    """Acts as both the reader and the writer of a stream."""

    def __init__(self, socket):
        self._socket, self._unsent = socket, []
        self.write = self._unsent.append

    async def read(self, size=0):
        while self._unsent:
            await self._socket.send_bytes(self._unsent.pop(0))
        message = await self._socket.receive()
        return message.data if message.type == aiohttp.WSMsgType.BINARY else b""


async def by_native(node, issued, topic):
    try:
        async with meshmq.connect(url_for(node, issued)) as client:
            await client.publish(topic)
    except meshmq.LoginFailed:
        return "no login"
    except meshmq.Refused:
        return "denied"
    return "accepted"


async def by_rest(node, issued, topic):
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{node.http_url}/TOPIC/{topic}", ssl=context_for(node, issued)) as response,
    ):
        return {200: "accepted", 401: "no login", 403: "denied"}[response.status]


async def speak_mqtt(reader, writer, topic):
    client = Mqtt(reader, writer, 5)
    client.send(mqtt_packets.connect(5, ""))
    if (await client.expect(mqtt_packets.CONNACK)).reason:
        return "no login"
    client.send_publish(topic)
    return {0: "accepted", 0x87: "denied"}[(await client.expect(mqtt_packets.PUBACK)).reason]


async def speak_amqp(reader, writer, topic):
    client = amqp.Client(writer.write, lambda: reader.read(2**20))
    if await client.sasl("EXTERNAL"):
        return "no login"
    await client.open()
    try:
        sender = await client.sender()
    except AssertionError as error:
        assert "login-failed" in str(error)
        return "no login"
    (outcome,) = await client.publish(sender, amqp.message(to=f"topic://{topic}"))
    return "accepted" if outcome == performatives.Accepted() else "denied"


def over_tcp(speak, port):
    async def publish(node, issued, topic):
        address, context = (node.host, getattr(node, port)), context_for(node, issued)
        reader, writer = await asyncio.open_connection(*address, ssl=context)
        try:
            return await speak(reader, writer, topic)
        finally:
            writer.transport.abort()

    return publish


def over_websocket(speak, name):
    async def publish(node, issued, topic):
        url, context = f"{node.http_url}/{name}", context_for(node, issued)
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(url, protocols=[name], ssl=context) as socket,
        ):
            stream = WebSocketStream(socket)
            return await speak(stream, stream, topic)

    return publish


PROTOCOLS = {
    "native": by_native,
    "rest": by_rest,
    "mqtt": over_tcp(speak_mqtt, "mqtt_port"),
    "amqp": over_tcp(speak_amqp, "amqp_port"),
    "mqtt-websocket": over_websocket(speak_mqtt, "mqtt"),
    "amqp-websocket": over_websocket(speak_amqp, "amqp"),
}


@pytest.mark.parametrize("publish", PROTOCOLS.values(), ids=PROTOCOLS)
async def test_a_certificate_logs_in_as_its_user_and_tenant(node, issue, name, publish):
    for tenant in ("default", "acme"):
        await put_queue(node, name, f"*/{name}", tenant=tenant)
    for user in ("alice", "alice@acme"):
        assert await publish(node, issue(user), f"open/{name}") == "accepted"
        assert await publish(node, issue(user), f"closed/{name}") == "denied"
    for issued in (None, issue("nobody"), issue("admin"), issue("alice@elsewhere")):
        assert await publish(node, issued, f"open/{name}") == "no login"
    for tenant in ("default", "acme"):
        url = url_for(node, user="admin", password=PASSWORD, tenant=tenant)
        stored = [(each.topic, each.user) for each in await drain(url, name)]
        assert stored == [(f"open/{name}", "alice")]


async def test_a_certificate_gives_no_way_into_another_tenant(node, issue):
    with pytest.raises(meshmq.LoginFailed):
        await meshmq.connect(url_for(node, issue("alice"), tenant="acme"))


async def test_a_foreign_or_expired_certificate_is_refused_on_every_port(node, issue, tmp_path):
    foreign = Authority.create(tmp_path).issue("alice")
    for issued, logged, told in (
        (foreign, "authority that is not trusted", "does not trust our certificate"),
        (issue("alice", days=-1), "certificate has expired", "our certificate has expired"),
    ):
        with pytest.raises(meshmq.ConnectionFailed, match=told):
            await meshmq.connect(url_for(node, issued))
        await logs_reason(node, "refused a client", logged)
        for port in (node.http_port, node.mqtt_port, node.amqp_port):
            context = context_for(node, issued)
            with pytest.raises(ssl.SSLError, match="ALERT"):
                reader, _ = await asyncio.open_connection(node.host, port, ssl=context)
                await reader.read()


async def test_a_client_refuses_a_node_that_it_does_not_trust(node, tmp_path):
    for files in (tls.Files(), tls.Files(str(Authority.create(tmp_path).path))):
        with pytest.raises(meshmq.ConnectionFailed, match=r"not trusted.*\?ca=FILE"):
            await meshmq.connect(url_for(node, tls_files=files))
    with pytest.raises(meshmq.ConnectionFailed, match="mismatch"):
        await meshmq.connect(node.url.replace(node.host, "localhost"))


async def test_a_client_without_tls_is_told_so(node):
    with pytest.raises(meshmq.Refused, match="takes only TLS"):
        await meshmq.connect(f"meshmq://{node.host}:{node.port}")
    status, answer = await replace(node, certificates=None).request("GET", "/healthz")
    assert (status, answer["code"]) == (400, "tls-required")
    for port, start in ((node.mqtt_port, mqtt_packets.connect(5, "")), (node.amqp_port, b"AMQP")):
        async with dialled(node, port, start) as raw:
            assert await raw.reader.read() == b""
    await logs_reason(node, "refused a client", "takes only TLS")


async def test_large_bodies_cross_whole_in_both_clients(node, name):
    await put_queue(node, name, name)
    bodies = [os.urandom(size) for size in (0, 2**14, 2**14 + 1, 9_000_000)]
    url = url_for(node, user="admin", password=PASSWORD, tls_files=tls.Files())

    def publish():
        with meshmq.sync.connect(url, ssl_context=context_for(node)) as client:
            for body in bodies:
                client.publish(name, body)

    await asyncio.to_thread(publish)
    assert (await node.request("POST", f"/TOPIC/{name}", data=bodies[-1][:900_000]))[0] == 200
    async with meshmq.connect(node.url) as client, client.consume(name) as consumer:
        assert [each.body for each in await take(consumer, 5)] == [*bodies, bodies[-1][:900_000]]


async def test_the_command_line_takes_its_files_from_the_url_or_variables(node, issue, tmp_path):
    await put_queue(node, "typed", "open/typed")
    ca, certificate, key = files_for(node, issue("alice"))
    variables = {"MESHMQ_TLS_CA": ca, "MESHMQ_CLIENT_CERT": certificate, "MESHMQ_CLIENT_KEY": key}
    url = f"meshmqs://{node.host}:{node.port}"
    assert (await run("publish", "open/typed", "x", "--url", url, environment=variables)).text
    (tmp_path / "password").write_text(f"{PASSWORD}\r\n", "utf-8-sig")
    variables = {"MESHMQ_ADMIN_PASSWORD_FILE": str(tmp_path / "password")}
    show = "queue", "show", "typed", "--json", "--url"
    url = f"{node.http_url}?{node.url.partition('?')[2]}"
    assert (await run(*show, url, environment=variables)).document["depth"] == 1
    assert "not trusted" in (await run("status", "--url", node.http_url)).error


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("meshmq://localhost?ca=ca.crt", "scheme is one without TLS"),
        ("meshmqs://localhost?key=a.key", "no certificate"),
        ("meshmqs://localhost?ca=/no/such/file", "cannot be read"),
        (f"meshmqs://localhost?ca={os.devnull}", "no valid certificate"),
    ],
)
async def test_a_url_that_cannot_work_is_refused_before_dialling(url, words):
    with pytest.raises(meshmq.InvalidInput, match=words):
        await meshmq.connect(url)


@pytest.mark.skipif(sys.platform != "linux", reason="Memory is read from /proc.")
async def test_an_idle_connection_is_small(node):
    async def open_more(count):
        for _ in range(count):
            reader, writer = await asyncio.open_connection(node.host, node.http_port, ssl=context)
            writers.append(writer)
            writer.write(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await reader.readuntil(b"alive")
        with open(f"/proc/{node.pid}/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    writers, context = [], context_for(node)
    try:
        before = await open_more(50)
        each = (await open_more(200) - before) / 200
        print(f"{each:,.0f} bytes each")
        assert each < 64 * 2**10  # asyncio's own TLS starts with a buffer of 256 KiB.
    finally:
        for writer in writers:
            writer.transport.abort()
