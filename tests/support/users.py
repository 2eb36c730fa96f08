"""Sites that need a login, and one client interface for every protocol."""

import asyncio
import base64
import contextlib
from urllib.parse import quote

import aiohttp
from yarl import URL

import meshmq
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.tools.local import LocalMesh
from tests.support import amqp as amqp_client
from tests.support import mqtt, mqtt_packets
from tests.support.admin import call
from tests.support.load import take
from tests.support.rest import EventStream, post
from tests.support.waiting import DEADLINE_S, eventually

SECRET, ADMIN_PASSWORD, PASSWORD = "secret-of-the-site", "word-of-the-admin", "wörd:of@a/user"
DENIED, LOGIN_FAILED = "not-authorized", "login-failed"


@contextlib.asynccontextmanager
async def guarded(folder, **sizes):
    """Linked sites, each with as many nodes as its keyword says."""
    environment = {"MESHMQ_SECRET": SECRET, "MESHMQ_ADMIN_PASSWORD": ADMIN_PASSWORD}
    async with LocalMesh(folder) as mesh:
        for name, size in sizes.items():
            mesh.add_site(name, size, link_to=mesh.sites[:1], environment=environment)
        await mesh.start()
        yield mesh


def basic(login, password=PASSWORD):
    return {"Authorization": f"Basic {base64.b64encode(f'{login}:{password}'.encode()).decode()}"}


def url_for(node, login, password=PASSWORD):
    return f"meshmq://{quote(login, safe='')}:{quote(password, safe='')}@{node.host}:{node.port}"


async def put_user(where, tenant, user, method="PUT", **rights):
    """Create or change a user, and return its login."""
    given = {"password": PASSWORD} if method == "PUT" and user != "anonymous" else {}
    await call(where, method, f"users/{quote(user, safe='')}?tenant={tenant}", given | rights)
    return f"{user}@{tenant}"


async def audit(where, tenant, kind):
    """Return the tenant's audit entries of one kind, oldest first."""
    entries = (await call(where, "GET", f"audit?tenant={tenant}"))["audit"]
    return [each for each in reversed(entries) if (each["tenant"], each["kind"]) == (tenant, kind)]


class NodeRefused(Exception):
    pass


async def outcome(action):
    """The code with which the node refuses, or "ok"."""
    try:
        await action
    except NodeRefused as refusal:
        return refusal.args[0]
    except meshmq.MeshMQError as error:
        return error.code
    return "ok"


class ProtocolClient:
    """Topics are native ones. `listen` and `consume` return a function that gets the next body."""

    def __init__(self, node, login, password, stack):
        self.node, self.login, self.password, self.stack = node, login, password, stack

    async def send_to(self, queue, body=b""):
        await self.publish(meshmq.queue_topic(queue), body)


class Native(ProtocolClient):
    async def open(self):
        url = url_for(self.node, self.login, self.password)
        client = meshmq.connect(url, retry_refused=False)  # So that a test sees why it was ended.
        self.client = await self.stack.enter_async_context(client)

    async def publish(self, topic, body=b"", *, persistent=True, reply_to=None):
        await self.client.publish(topic, body, persistent=persistent, reply_to=reply_to)
        await self.client.flush()

    async def listen(self, subscription, *, persistent=False):
        kind = self.client.consume_temporary if persistent else self.client.subscribe
        return await self._reader(kind(subscription))

    async def consume(self, queue):
        return await self._reader(self.client.consume(queue))

    async def _reader(self, stream):
        await self.stack.enter_async_context(stream)

        async def read():
            (message,) = await take(stream, 1)
            if message.epoch:
                await message.ack(confirm=True)
            return message.body

        return read


class Rest(ProtocolClient):
    async def open(self):
        is_token = self.password.startswith("eyJ")
        bearer = {"Authorization": f"Bearer {self.password}"}
        self._headers = bearer if is_token else basic(self.login, self.password)
        self._query = f"?tenant={self.login.partition('@')[2]}" if is_token else ""
        path = f"/api/v1/whoami{self._query}"
        self._check(*await self.node.request("GET", path, headers=self._headers))

    def _check(self, status, answer):
        if status != 200:
            assert status == {DENIED: 403, LOGIN_FAILED: 401}.get(answer["code"], status)
            raise NodeRefused(answer["code"])

    async def publish(self, topic, body=b"", *, persistent=True, reply_to=None):
        headers = self._headers | {"Solace-Delivery-Mode": "persistent" if persistent else "direct"}
        headers |= {"Solace-Reply-To-Destination": f"/TOPIC/{reply_to}"} if reply_to else {}
        await self._post(f"/TOPIC/{quote(topic)}", body, headers)

    async def send_to(self, queue, body=b""):
        await self._post(f"/QUEUE/{queue}", body, self._headers)

    async def _post(self, path, body, headers):
        answer = await post(self.node, path + self._query, body, headers)
        self._check(answer.status, answer.json)

    async def listen(self, subscription, *, persistent=False):
        return await self._reader(f"TOPIC/{quote(subscription)}")

    async def consume(self, queue):
        return await self._reader(f"QUEUE/{queue}")

    async def _reader(self, path):
        session = await self.stack.enter_async_context(aiohttp.ClientSession())
        url = URL(f"{self.node.http_url}/EVENTS/{path}{self._query}", encoded=True)
        response = await self.stack.enter_async_context(session.get(url, headers=self._headers))
        if response.status != 200:
            self._check(response.status, await response.json())

        async def read():
            try:
                kind, document = await EventStream(response).next()
            except aiohttp.ClientError:
                raise NodeRefused("hung up") from None
            if kind == "ended":
                raise NodeRefused(document["code"])
            if "receipt" in document:
                await self._post(f"/ACK/{document['receipt']}", b"", self._headers)
            return document["body"].encode()

        return read


class Mqtt(ProtocolClient):
    async def open(self, client_id="", **options):
        self.client = await self.stack.enter_async_context(mqtt.dialled(self.node))
        login = [self.login, self.password]
        self.client.send(mqtt_packets.connect(5, client_id, login=login, **options))
        self.connack = await self.client.expect(mqtt_packets.CONNACK)
        self._check(self.connack.reason)

    def _check(self, reason):
        if reason >= 0x80:
            codes = {0x80: DENIED, 0x86: LOGIN_FAILED, 0x87: DENIED, 0x97: "quota"}
            raise NodeRefused(codes.get(reason, hex(reason)))

    async def publish(self, topic, body=b"", *, persistent=True, reply_to=None, **options):
        options |= {"response_topic": reply_to} if reply_to else {}
        self.client.send_publish(topic, body, int(persistent), **options)
        if persistent:
            self._check((await self.client.expect(mqtt_packets.PUBACK)).reason)
        else:
            await self.client.commit()

    async def send_to(self, queue, body=b""):
        await self.publish(f"$queue/{queue}", body)

    async def listen(self, subscription, *, persistent=False):
        text = subscription.replace("#share", "$share").replace("*", "+").replace(">", "#")
        self._check((await self.client.subscribe(text, options=int(persistent))).codes[0])
        return self.read

    async def consume(self, queue):
        return await self.listen(f"$queue/{queue}", persistent=True)

    async def read(self):
        packet = await self.client.expect(mqtt_packets.PUBLISH, mqtt_packets.DISCONNECT)
        self._check(packet.reason)
        if packet.qos:
            self.client.send(mqtt_packets.ack(mqtt_packets.PUBACK, packet.id))
            await self.client.commit()
        return packet.payload


class Amqp(ProtocolClient):
    async def open(self, container="raw"):
        self.client = await self.stack.enter_async_context(amqp_client.dialled(self.node))
        if await self.client.sasl(response=f"\0{self.login}\0{self.password}".encode()):
            raise NodeRefused(LOGIN_FAILED)
        await self.client.open(container)
        self._check(await self._next(amqp.Begin))
        self.stack.callback(asyncio.create_task(self._beat()).cancel)

    async def _beat(self):
        while True:
            await asyncio.sleep(1)
            self.client.write(amqp_client.frames.HEARTBEAT)

    async def _next(self, kind):
        return await self.client.expect(kind | amqp.Close)

    def _check(self, carrier):
        if getattr(carrier, "error", None) is not None:
            condition, code = amqp_client.cause(carrier)
            assert code not in (DENIED, LOGIN_FAILED) or condition == "unauthorized-access"
            raise NodeRefused(code)

    async def attach(self, role, name=None, **fields):
        answer = await self.client.attach(role, name, **fields)
        if answer.source is answer.target is None:
            self._check(await self.client.expect(amqp.Detach, handle=answer.handle))
        return answer

    async def publish(self, topic, body=b"", *, persistent=True, reply_to=None):
        """Publish over a link with no address, so that each message's rights are checked."""
        addresses = {"to": f"topic://{topic}", "reply_to": reply_to and f"topic://{reply_to}"}
        await self._transfer(None, amqp_client.message(body, **addresses), persistent)

    async def send_to(self, queue, body=b""):
        await self._transfer(f"queue://{queue}", amqp_client.message(body), True)

    async def _transfer(self, address, payload, persistent):
        target = amqp.Target(address)
        handle = (await self.attach(amqp.SENDER, target=target, initial_delivery_count=0)).handle
        await self.client.expect(amqp.Flow, handle=handle)
        if persistent:
            self._check(*await self.client.publish(handle, payload))
        else:
            self.client.transfer(handle, payload, settled=True)
            await self.client.detach(handle)

    async def listen(self, subscription, *, persistent=False):
        mode = amqp.UNSETTLED if persistent else amqp.SETTLED
        return await self.reader(amqp.Source(f"topic://{subscription}"), snd_settle_mode=mode)

    async def consume(self, queue):
        return await self.reader(amqp.Source(f"queue://{queue}"))

    async def reader(self, source, name=None, **fields):
        self.link = await self.attach(amqp.RECEIVER, name, source=source, **fields)
        self.client.credit(self.link.handle, 100, echo=True)
        await self.client.expect(amqp.Flow, handle=self.link.handle)

        async def read():
            delivery = await self._next(amqp_client.Delivery | amqp.Detach)
            self._check(delivery)
            if not delivery.is_settled:
                self.client.settle([delivery], amqp.Accepted(), settled=False)
                await self.client.expect(amqp.Disposition, role=amqp.SENDER)
            return delivery.body

        return read


PROTOCOLS = {"native": Native, "rest": Rest, "mqtt": Mqtt, "amqp": Amqp}


@contextlib.asynccontextmanager
async def visit(protocol, node, login, password=PASSWORD, **options):
    async with contextlib.AsyncExitStack() as stack:
        client = PROTOCOLS[protocol](node, login, password, stack)
        await client.open(**options)
        yield client


async def try_login(protocol, node, login, password=PASSWORD, **options):
    async def enter():
        async with visit(protocol, node, login, password, **options):
            pass

    return await outcome(enter())


async def try_each_protocol(node, login, password=PASSWORD):
    """The set of outcomes. The logins run together, since each refusal takes a while."""
    logins = (try_login(each, node, login, password) for each in PROTOCOLS)
    return set(await asyncio.gather(*logins))


async def bodies_before_marker(read, marker=b"end"):
    """The bodies that come before a marker, which shows that there are no more."""
    bodies = []
    async with asyncio.timeout(DEADLINE_S):
        while (body := await read()) != marker:
            bodies.append(body)
    return bodies


async def publish_as_admin(node, tenant, *topics, **options):
    """The operator publishes on each topic, with its last level as the body."""
    async with meshmq.connect(f"{node.url}/{tenant}") as client:
        for topic in topics:
            await client.publish(topic, topic.rpartition("/")[2], **options)


async def until_routed(node, tenant, topic, site, is_wanted=True):
    """Wait until a node knows whether a site has a direct subscriber to a topic."""

    async def knows():
        forecast = await call(node, "GET", f"routes/{topic}?tenant={tenant}")
        return any(each["site"] == site for each in forecast["subscribers"]) == is_wanted

    await eventually(knows)
