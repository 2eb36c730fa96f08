"""Uses every feature of a site twice: before its snapshot, and after.

Nothing that is left waiting falls due for decades. The only address that the site goes on dialling
is that of its far site, on a loopback address and a port that no test uses.
"""

import asyncio
import contextlib
from typing import Any

import meshmq
from meshmq_node.tools.local import LocalMesh, LocalNode
from tests.support import amqp, mqtt, mqtt_packets, rest
from tests.support.admin import call, far_site_reaches, put_queue, queue_reaches
from tests.support.load import take
from tests.support.semp import ON, Semp, basic
from tests.support.waiting import eventually

BEFORE, AFTER = ROUNDS = "before", "after"  # Each has a tenant of that name.
PASSWORD = "ann's own"
_RETAINED = {"state/door": b"open", "state/lamp": b"on"}

_FAR_HOST, _FAR_PORT = "127.0.14.2", 9551
_UNUSED_URL = f"http://{_FAR_HOST}:{_FAR_PORT}"  # No rule that is enabled posts to it.
_LONG_S = 100 * 365 * 86_400
_LONG_MS = _LONG_S * 1000
_LASTING = {"clean": False, "session_expiry": _LONG_S}
_LARGE = b"A message that takes several entries. " * 16_000


class Scenario:
    def __init__(self, mesh: LocalMesh, environment: dict[str, str]) -> None:
        self._mesh = mesh
        self._site = mesh.add_site("eu", 1, environment=environment)
        (self.node,) = self._site.nodes
        (self._far,) = mesh.add_site("us", 1, environment=environment, host=_FAR_HOST).nodes
        (self._lab,) = mesh.add_site("lab", 1, environment=environment).nodes
        self._far.peer_port = mesh.ports.claim(_FAR_HOST, _FAR_PORT)
        assert self._far.peer_port == _FAR_PORT
        self._far.peers = [str(self._far.peer_address)]
        self._clients: list[meshmq.Client] = []
        self._connections = contextlib.AsyncExitStack()
        self._tenant = ""

    async def play(self) -> None:
        """Use every feature. The clients stay connected until `close`, with messages in flight."""
        await self._mesh.start()
        await put_queue(self.node, "plain", "plain/>")
        await rest.publish(self.node, "/TOPIC/plain/1", b"in the default tenant")
        await self._link(self._far)
        await self._round(BEFORE)
        await self._meet_lab()
        await self._cause_snapshot()
        await call(self.node, "DELETE", "mesh/sites/lab")
        await self._far.start()
        await self._round(AFTER)
        await self._use_what_the_snapshot_holds()
        await self._lose_a_node()

    async def close(self) -> None:
        closings = [asyncio.wait_for(client.close(), 1) for client in self._clients]
        await asyncio.gather(*closings, return_exceptions=True)
        await self._connections.aclose()

    async def _round(self, tenant: str) -> None:
        self._tenant = tenant
        await self._define_tenant()
        client = await self._connect(self.node)
        await self._fill_queues(client)
        await self._consume(client)
        await self._handle_messages(client)
        await self._replay(client)
        await self._use_rest_and_amqp()
        await self._use_mqtt()
        await self._run_rules(client)
        await self._exchange_with_far_site(client)
        await self._define_users()

    async def _call(self, method: str, path: str, document: object = None) -> Any:
        return await call(self.node, method, f"{path}?tenant={self._tenant}", document)

    async def _queue(self, name: str, *subscriptions: str, **settings: object) -> None:
        await self._call("PUT", f"queues/{name}", {"subscriptions": subscriptions, **settings})

    async def _reaches(self, queue: str, **facts: object) -> None:
        await queue_reaches(self.node, queue, self._tenant, **facts)

    async def _connect(self, node: LocalNode, tenant: str = "") -> meshmq.Client:
        self._clients.append(await meshmq.connect(f"{node.url}/{tenant or self._tenant}"))
        return self._clients[-1]

    async def _link(self, node: LocalNode) -> None:
        await call(self.node, "PUT", f"links/{node.site}", {"addresses": [str(node.peer_address)]})
        await far_site_reaches(self.node, node.site, reachable=True)

    async def _unlink(self, node: LocalNode) -> None:
        await call(self.node, "DELETE", f"links/{node.site}")
        await far_site_reaches(self.node, node.site, reachable=False)

    async def _meet_lab(self) -> None:
        await self._link(self._lab)
        await put_queue(self._lab, "samples", "samples/>")
        await self._unlink(self._lab)
        await self._lab.kill()
        await rest.publish(self.node, "/TOPIC/samples/1", b"for a site that will be forgotten")

    async def _define_tenant(self) -> None:
        path = f"tenants/{self._tenant}"
        limits = {"mqtt_session_expiry_ms": _LONG_MS, "mqtt_session_max_bytes": 10**7}
        limits |= {"retained_max_messages": 500, "retained_max_bytes": 10**7}
        limits |= {"max_bytes": 10**9, "replay_max_bytes": 10**9, "max_subscriptions": 900}
        await call(self._far, "PUT", path, {})
        await call(self.node, "PUT", path, limits)
        oauth = {"audience": "meshmq", "issuer": "tests", "jwks_url": f"{_UNUSED_URL}/keys"}
        changes = {"max_connections": 400, "max_publish_rate": 10**6, "oauth": oauth}
        await call(self.node, "PATCH", path, changes)
        logged = {"subscriptions": ["orders/>"], "max_age_ms": _LONG_MS, "max_bytes": 10**8}
        await self._call("PUT", "replay-log", logged)
        applied = {"queues": {"applied": {"subscriptions": ["orders/uk/>"]}}}
        await self._call("POST", "definitions", applied)
        noted = {"queueName": "noted", "maxTtl": 70, "deliveryCountEnabled": True, **ON}
        await Semp(self.node, self._tenant)("POST", "queues", noted)

    async def _fill_queues(self, client: meshmq.Client) -> None:
        await self._queue("failures", local=True)
        await self._queue("orders", "orders/>", "!orders/test/>", max_bytes=None, ttl_ms=_LONG_MS)
        await self._queue("british", "orders/>", selector="region = 'uk'", open_to_all=True)
        await self._queue("keyed", "orders/>", access="non-exclusive", order_by_key=True)
        await self._queue("latest", "orders/>", last_value="one")
        await self._queue("latest-by-key", "orders/>", last_value="per-key", owner="ann")
        await self._queue("ring", "orders/>", max_messages=3, overflow="drop-oldest")
        await self._queue("paused", "orders/uk/*", delivery_paused=True, dead_letter_queue=None)
        await self._queue("closed", "closed/>", publishing_paused=True)
        await self._queue("mixed", "mixed/>", ack_timeout_ms=_LONG_MS)
        await self._queue("fragile", "work/>", max_redeliveries=0, dead_letter_queue="failures")
        delays = {"redelivery_delay_ms": _LONG_MS, "redelivery_delay_max_ms": _LONG_MS}
        await self._queue("patient", "work/>", **delays)
        await self._call("PUT", "topic-endpoints/audit", {"subscription": "orders/*/1"})
        for number in range(9):
            region = ("uk", "fr", "br")[number % 3]
            await client.publish(
                f"orders/{region}/{number}",
                {"order": number, "region": region},
                key=f"customer-{number % 4}",
                properties={"region": region, "number": number},
            )
        await asyncio.gather(*(client.publish_nowait(f"work/{n}", f"job {n}") for n in range(5)))
        for priority in (1, 9, 4):
            await client.publish("mixed/ranked", f"priority {priority}", priority=priority)
        await client.publish("mixed/delayed", "delayed", delay_ms=_LONG_MS)
        await client.publish("mixed/mortal", "mortal", ttl_ms=_LONG_MS)
        await client.publish("mixed/expired", "expired", ttl_ms=1)
        await client.publish("mixed/large", _LARGE)
        await client.publish("mixed/promoted", "direct", persistent=False)
        await client.publish(
            meshmq.queue_topic("mixed"),
            bytes(range(256)),
            properties={"text": "né", "real": 0.5, "flag": True, "raw": b"\xff", "none": None},
            reply_to="replies/1",
            correlation_id="asked-1",
            content_type="application/octet-stream",
        )
        with contextlib.suppress(meshmq.Refused):
            await client.publish("closed/1", "refused")
        await self._reaches("mixed", depth=8)

    async def _consume(self, client: meshmq.Client) -> None:
        async with client.consume("fragile") as consumer:
            done, failed, rejected, released, _ = await take(consumer, 5)
            await done.ack(confirm=True)
            await failed.nack(confirm=True)
            await rejected.reject(confirm=True)
            await released.release(confirm=True)
        async with client.consume("patient", credit=1) as consumer:
            await (await take(consumer, 1))[0].nack(confirm=True)
        async with client.consume("orders", credit=2) as consumer:
            await take(consumer, 2)
        await take(await client.consume("orders", credit=3).__aenter__(), 3)
        await client.consume("orders").__aenter__()
        await take(await client.consume("keyed", selector="region = 'fr'").__aenter__(), 1)
        async with client.consume_endpoint("large", "totals/>", selector="number > 5"):
            await client.publish("totals/1", "for an endpoint", properties={"number": 6})
        # The queue's grace period starts only once a node finds that its consumer has gone.
        temporary = client.consume_temporary("notices/>", grace_ms=86_400_000)
        await temporary.__aenter__()
        await client.publish("notices/1", "for a temporary queue")
        await take(temporary, 1)

    async def _handle_messages(self, client: meshmq.Client) -> None:
        await self._queue("scratch", "scratch/>")
        await self._queue("shelf")
        scratch = client.queue("scratch")
        ids = [(await client.publish(f"scratch/{n}", f"scrap {n}")).id for n in range(5)]
        await scratch.copy_message(ids[0], "shelf")
        await scratch.move_message(ids[1], "shelf")
        await scratch.delete_message(ids[2])
        await scratch.purge()
        await client.publish("scratch/last", "deleted with its queue")
        await scratch.delete()
        dead_letters = [each async for each in client.queue("failures").browse()]
        await client.queue("failures").send_back(dead_letters[0].id)

    async def _replay(self, client: meshmq.Client) -> None:
        logged = [each async for each in client.replay_log().browse()]
        assert await client.replay_log().trim(logged[1].time)
        await self._queue("replayed", "orders/>")
        await client.queue("replayed").replay(after_id=logged[3].id)
        await self._reaches("replayed", replay_state="pending")
        # A replay fills only half of a queue, so these two stay active.
        for name in ("replaying", "cancelled"):
            await self._queue(name, "orders/>", max_messages=4)
            await client.queue(name).replay()
            await self._reaches(name, replay_state="active", depth=2)
        await client.queue("cancelled").cancel_replay()

    async def _use_rest_and_amqp(self) -> None:
        node, tenant = self.node, f"tenant={self._tenant}"
        await self._queue("pulled", "web/>", access="non-exclusive")
        for key in ("first", "first", "second", "third"):
            await rest.publish(node, f"/TOPIC/web/1?{tenant}", b"posted", {"Idempotency-Key": key})
        pulled = await rest.pull(node, "pulled", tenant)
        await rest.settle(node, f"{pulled.receipt}?{tenant}")
        await rest.pull(node, "pulled", f"{tenant}&hold=12h")
        client = await self._connections.enter_async_context(amqp.opened(node, self._tenant))
        durable = {"durable": 2, "expiry_policy": "never"}
        kept = await client.receiver(f"topic://{self._tenant}/>", 5, "kept", **durable)
        ended = await client.receiver(f"topic://{self._tenant}/>", 5, "ended", **durable)
        await client.store(f"topic://{self._tenant}/amqp", b"by AMQP")
        await client.take(1, handle=kept)
        await client.detach(ended)

    async def _use_mqtt(self) -> None:
        def connected(name: str, **options: Any) -> Any:
            return mqtt.connected(self.node, name, tenant=self._tenant, **options)

        await self._queue("wills", "wills/>")
        async with connected("sensor") as sensor:
            for topic, payload in [*_RETAINED.items(), ("state/gone", b"x"), ("state/gone", b"")]:
                await sensor.publish(topic, payload, retain=True)
            async with connected("away", **_LASTING) as away:
                await away.subscribe("readings/#", "state/+", "$share/crew/jobs/#", "dropped")
                for _ in _RETAINED:
                    await away.receive()
                await away.unsubscribe("dropped")
                await away.disconnect()
            will = mqtt_packets.will(5, "wills/busy", b"late", will_delay=_LONG_S)
            busy = await self._connections.enter_async_context(
                connected("busy", will=will, **_LASTING)
            )
            await busy.subscribe("readings/#", options=2)
            await sensor.publish("readings/1", b"21.5", qos=2)
            await sensor.publish("jobs/1", b"for the group")
        # The busy client stops halfway through a QoS 2 exchange in each direction.
        busy.send(mqtt_packets.ack(mqtt_packets.PUBREC, (await busy.expect(mqtt.PUBLISH)).id))
        await busy.expect(mqtt_packets.PUBREL)
        busy.send_publish("wills/not-one", b"never released", qos=2)
        await busy.expect(mqtt_packets.PUBREC)
        async with connected("crashed", will=mqtt_packets.will(5, "wills/crashed", b"gone")):
            pass
        await self._reaches("wills", depth=2)

    async def _run_rules(self, client: meshmq.Client) -> None:
        levels = [{"text": "partners"}, {"value": "country", "default": "none"}]
        receiver = {"url": f"{_UNUSED_URL}/events", "auth": {"type": "bearer", "token": "t0ken"}}
        rule = {"subscriptions": ["sap/>"], "topic_template": "by-country"}
        await self._queue("partners", "partners/>")
        await self._call("PUT", "topic-templates/by-country", {"levels": levels})
        await self._call("PUT", "receivers/crm", receiver | {"signing_secret": "s3cret"})
        await self._call("PUT", "rules/partners", rule)
        await self._call("PATCH", "rules/partners", {"payload_filter": "!blocked"})
        await self._call("PUT", "rules/crm", rule | {"receiver": "crm", "enabled": False})
        for name in ("partner-changed", "withdrawn"):
            await self._call("PUT", f"events/{name}", {"topic": "sap/*", "terms": ["partner"]})
        await self._call("DELETE", "events/withdrawn")
        for body in ({"country": "BR"}, {"blocked": True}, "not JSON", {"country": "FR"}):
            await client.publish("sap/partner", body)
        await self._reaches("#RULE/partners", depth=0)
        await self._reaches("partners", depth=2)

    async def _exchange_with_far_site(self, client: meshmq.Client) -> None:
        node, far, tenant = self.node, self._far, self._tenant
        remade = f"remade-{tenant}"
        policy = {"export": ["!private/>"], "export_to": {"lab": ["samples/>"]}, "compress": True}
        policy |= {"import": [f"!barred/{tenant}/>"], "outbox_max_messages": 10_000}
        await far_site_reaches(node, "us", reachable=True, outbox_depth=0)
        await call(node, "PUT", "mesh/policy", policy)
        await call(node, "PUT", "links/partner", {"secret": f"the link's own secret, {tenant}"})
        for each in (node, far):
            await call(each, "PUT", f"tenants/{remade}", {})
        await self._queue("imports", "us/all/>")
        await self._queue("picky", "us/picky/>", selector="wanted = TRUE")
        await self._queue("gone", "us/gone/>", "us/picky/gone")
        await call(node, "PUT", f"queues/first?tenant={remade}", {"subscriptions": ["us/>"]})
        await call(far, "PUT", f"queues/exports?tenant={tenant}", {"subscriptions": ["eu/>"]})
        there, to_remade_tenant = await self._connect(far), await self._connect(far, remade)

        async def is_routed() -> bool:
            routes = await call(far, "GET", f"routes/us/1?tenant={remade}")
            return bool(routes["queues"] and (await self._call("GET", "routes/eu/1"))["queues"])

        await eventually(is_routed)
        async with mqtt.connected(far, "watcher", tenant=tenant) as watcher:
            await watcher.subscribe("state/door")
            await watcher.receive()
        await client.publish("eu/1", "forwarded")
        await to_remade_tenant.publish("us/1", "deleted with its tenant")
        await there.publish("us/all/1", "imported", key="far", priority=7)
        await there.publish("us/all/large", _LARGE)
        await there.publish("us/picky/1", "selected", properties={"wanted": True})
        await there.publish("us/picky/2", "only a selector turns this down")
        await far_site_reaches(far, "eu", outbox_depth=0)
        await self._unlink(far)
        await there.publish("us/gone/1", "its queue has gone")
        await there.publish("us/picky/gone", "its queue has gone, and a selector turns it down")
        await to_remade_tenant.publish("us/2", "for the earlier tenant of this name")
        await self._call("DELETE", "queues/gone")
        await call(node, "DELETE", f"tenants/{remade}?discard=1")
        await call(node, "PUT", f"tenants/{remade}", {"max_bytes": 10**6})
        await call(node, "PUT", f"queues/second?tenant={remade}", {"subscriptions": ["us/>"]})
        await self._link(far)
        await far_site_reaches(far, "eu", outbox_depth=0)
        await far_site_reaches(node, "us", outbox_depth=0)
        await there.close()
        await to_remade_tenant.close()
        await far.kill()
        await client.publish("eu/2", "waits in the outbox")
        await client.publish("eu/3", "waits behind it")

    async def _define_users(self) -> None:
        await self._call("PUT", "profiles/tills", {"publish": ["orders/>"], "subscribe": [">"]})
        ann = {"password": PASSWORD, "profile": "tills", "queues": ["orders"], "role": "viewer"}
        await self._call("PUT", "users/ann", ann)
        await self._call("PATCH", "users/ann", {"description": "At the till"})
        await self._call("PUT", "users/bo", {"password": PASSWORD, "enabled": False})
        await self._call("PUT", "users/cy", {"publish": ["web/>"]})
        await self._call("DELETE", "users/cy")
        for password, refusal in (("wrong", 401), (PASSWORD, 403)):
            login = basic(f"ann@{self._tenant}", password)
            status, _ = await self.node.request("DELETE", "/api/v1/queues/orders", headers=login)
            assert status == refusal

        async def are_audited() -> bool:
            entries = (await self._call("GET", "audit"))["audit"]
            return {"change", "login", "denial"} <= {entry["kind"] for entry in entries}

        await eventually(are_audited)

    async def _cause_snapshot(self) -> None:
        """Write enough log to cause a snapshot. No queue takes these, and they compress well."""
        snapshot, first = self.node.data / "snapshot", self.node.data / "0000000001.segment"
        before = snapshot.stat().st_size
        client = await self._connect(self.node, "default")
        for _ in range(34):
            await client.publish("ballast", bytes(2**20))
        await eventually(lambda: snapshot.stat().st_size > before)
        await eventually(lambda: first.stat().st_size < 2**22)  # Only the needed bodies are left.

    async def _use_what_the_snapshot_holds(self) -> None:
        client = await self._connect(self.node, BEFORE)
        async with client.consume("british", credit=1) as consumer:
            await (await take(consumer, 1))[0].ack(confirm=True)
        await client.publish("orders/uk/9", "later", key="customer-1", properties={"number": 9})
        path = f"/TOPIC/web/1?tenant={BEFORE}"
        await rest.publish(self.node, path, b"posted", {"Idempotency-Key": "second"})

    async def _lose_a_node(self) -> None:
        """The site ends as one node again, so that this folder is all that it needs."""
        others = [self._site.add_node() for _ in range(2)]
        for node in others:
            await node.start()

        async def all_vote() -> bool:
            nodes = (await call(self.node, "GET", "site"))["nodes"]
            return sum(each["voter"] for each in nodes) == 3

        await eventually(all_vote)
        client = await self._connect(others[0])
        await take(await client.consume("applied", credit=2).__aenter__(), 2)
        await others[0].kill()
        await self._reaches("applied", consumers=[])
        for node in others:
            await call(self.node, "DELETE", f"site/nodes/{node.name}")
