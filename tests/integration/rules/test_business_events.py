"""Events out of a business system, from end to end, while a receiver and a node fail."""

import asyncio

from aiohttp import web

import meshmq
from tests.support.admin import call, put_queue, start_site
from tests.support.load import drain
from tests.support.receivers import put, rule_reaches, serving
from tests.support.waiting import eventually

SOURCE = "sap/BusinessPartner/Changed"
COUNTRIES = "BR", "DE", None
ROUND = 60


def record_of(number):
    country = COUNTRIES[number % 3]
    return {"Partner": number, "Blocked": number % 5 == 0} | (
        {"Country": country} if country else {}
    )


def is_handled(number):
    return number % 4 != 0


async def define(site, erp, crm, dead):
    system = [{"system": field} for field in ("site", "tenant")]
    levels = [{"text": "partners"}, *system, {"value": "Country"}]
    await put(site, "topic-templates", "partners", levels=levels)
    for name, server in {"erp": erp, "crm": crm, "dead": dead}.items():
        patience = {"retry_delay_ms": 20, "retry_delay_max_ms": 200}
        await put(site, "receivers", name, url=server.url, **patience)
    await put(site, "events", "partner-changed", topic=SOURCE, terms=["customer", "supplier"])
    await put_queue(site, "changes", "partners/>")
    shared = {"subscriptions": [SOURCE], "event_filter": "group = 'retail'"}
    rules = {
        "records": {
            "lookup": {"receiver": "erp", "path": "/Partners/${system:key}", "select": "d"},
            "payload_filter": "!Blocked",
            "topic_template": "partners",
            "receiver": "crm",
            "bundle_size": 10,
            "bundle_wait_ms": 100,
        },
        "changes": {
            "output": "metadata",
            "keys": "key",
            "before": "old",
            "after": "new",
            "topic_template": "partners",
        },
        "ids": {
            "output": "id",
            "keys": "key",
            "receiver": "dead",
            "bundle_size": 50,
            "local": True,
        },
    }
    for name, rule in rules.items():
        await put(site, "rules", name, **shared, **rule)


async def test_nothing_is_lost_and_a_dead_receiver_delays_no_other(mesh):
    site = await start_site(mesh, 3)
    in_mid_bundle, has_killed = asyncio.Event(), asyncio.Event()

    async def look_up(post):
        return web.json_response({"d": record_of(int(post.target.rpartition("/")[2]))})

    async def slow(post):
        await asyncio.sleep(0.05)

    async def failing(post):
        return web.Response(status=503)

    async def hanging(post):
        await asyncio.Event().wait()

    async def interrupted(post):
        if not in_mid_bundle.is_set():
            in_mid_bundle.set()
            await has_killed.wait()
            return web.Response(status=500)  # So this bundle is lost, unless another node sends it.
        return None

    async with (
        serving() as erp,
        serving() as crm,
        serving() as dead,
        meshmq.connect(site.url, timeout=60) as client,
    ):
        erp.answer, dead.answer = look_up, hanging
        await define(site, erp, crm, dead)
        sent = []

        def send_round():
            receipts = []
            for number in range(len(sent), len(sent) + ROUND):
                sent.append(number)
                group = {"group": "retail" if is_handled(number) else "internal"}
                body = {"key": number, "old": {"City": "A"}, "new": {"City": "B"}}
                receipts.append(
                    client.publish_nowait(SOURCE, body, key=str(number), properties=group)
                )
            return asyncio.gather(*receipts)

        def wanted():
            return [n for n in sent if is_handled(n) and not record_of(n)["Blocked"]]

        async def is_held_up_by(words):
            rule = await rule_reaches(site, "records", state="retrying")
            return words in rule["problem"]["message"]

        crm.answer = slow
        await send_round()
        await rule_reaches(site, "records", posted=len(wanted()), depth=0)

        crm.answer = failing
        await send_round()
        await eventually(lambda: is_held_up_by("answered 503"))

        await crm.stop()
        await send_round()
        await eventually(lambda: is_held_up_by("was not reached"))

        crm.answer = interrupted
        await crm.start()
        await asyncio.wait_for(in_mid_bundle.wait(), 60)
        worker = (await call(site, "GET", "rules/records"))["node"]
        last_round = send_round()
        await next(node for node in site.nodes if node.name == worker).kill()
        has_killed.set()
        await last_round

        handled = [number for number in sent if is_handled(number)]
        counts = {"event_filtered": len(sent) - len(handled), "dead_lettered": 0, "depth": 0}
        dropped = len(handled) - len(wanted())
        rule = await rule_reaches(site, "records", payload_filtered=dropped, **counts)
        assert (rule["counters"]["posted"], rule["node"] == worker) == (len(wanted()), False)
        await rule_reaches(site, "changes", published=len(handled), **counts)

        # All that has happened while the other receiver has answered nothing.
        assert dead.asked and not dead.taken
        await dead.stop()
        dead.answer = slow
        await dead.start()
        await rule_reaches(site, "ids", posted=len(handled), **counts)

    arrivals = {}
    for post in crm.taken:
        assert 1 <= len(post.json) <= 10
        for message_id, record in zip(
            post.headers["MeshMQ-IDs"].split(","), post.json, strict=True
        ):
            assert record == record_of(record["Partner"])
            arrivals.setdefault(post.headers["MeshMQ-Topic"], {})[message_id] = record["Partner"]
    assert {topic: list(numbers.values()) for topic, numbers in arrivals.items()} == {
        "/".join(filter(None, ("partners/eu/default", country))): [
            number for number in wanted() if COUNTRIES[number % 3] == country
        ]
        for country in COUNTRIES
    }
    ids = {event["id"]: event["keys"] for post in dead.taken for event in post.json}
    assert list(ids.values()) == handled
    changes = [message.json() for message in await drain(site.url, "changes")]
    assert [change["keys"] for change in changes] == handled  # Each exactly once.
    assert (changes[0]["before"], changes[0]["after"]) == ({"City": "A"}, {"City": "B"})

    (found,) = (await call(site, "GET", "catalogue?search=customer"))["events"]
    assert found["subscribers"]["rules"] == ["changes", "ids", "records"]
    exported = await call(site, "GET", "definitions")
    assert list(exported["tenants"]["default"]["rules"]) == ["changes", "records"]
