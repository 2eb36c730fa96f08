"""All that the API shows of a site's stored state, less what changes with the time."""

from typing import Any
from urllib.parse import quote

import meshmq
from meshmq_node.tools.local import LocalNode
from tests.support import mqtt, mqtt_packets
from tests.support.admin import call
from tests.support.load import PATIENT_S, take

_TENANT_LISTS = "users", "profiles", "topic-templates", "receivers", "rules", "events"
_OF_SITES = "name", "outbox_depth", "outbox_bytes", "forwarded", "subscriptions", "missed"
# A restore moves the epochs on, and a rule's consumer is named after its node.
_PASSING = {"oldest_age_ms", "rates", "epoch", "consumers", "node"}


async def survey(node: LocalNode) -> dict[str, Any]:
    tenants = (await call(node, "GET", "tenants"))["tenants"]
    sites = (await call(node, "GET", "mesh"))["sites"]
    links = (await call(node, "GET", "links"))["links"]
    return {
        "tenants": {each["name"]: await survey_tenant(node, each["name"]) for each in tenants},
        "definitions": await call(node, "GET", "definitions"),
        "policy": await call(node, "GET", "mesh/policy"),
        "links": [link | {"connections": None} for link in links],
        "sites": [{key: site[key] for key in _OF_SITES} for site in sites],
    }


async def deliveries(node: LocalNode, tenant: str) -> dict[str, Any]:
    """Consume and return the messages that cannot be browsed. This changes the site."""
    found = {}
    endpoints = (await call(node, "GET", f"topic-endpoints?tenant={tenant}"))["topic_endpoints"]
    async with meshmq.connect(f"{node.url}/{tenant}", timeout=PATIENT_S) as client:
        for endpoint in endpoints:
            async with client.consume_endpoint(endpoint["name"]) as consumer:
                taken = await take(consumer, endpoint["depth"])
            found[endpoint["name"]] = [[each.id, each.topic, each.body.hex()] for each in taken]
    retained = await mqtt.retained_at(node, "state/#", tenant=tenant)
    found["retained"] = {topic: payload.decode() for topic, payload in retained.items()}
    async with mqtt.connected(node, "away", tenant=tenant, clean=False) as away:
        found["session"] = sorted([(await away.receive()).payload.decode() for _ in range(2)])
    async with mqtt.connected(node, "busy", tenant=tenant, clean=False) as busy:
        found["exchange"] = (await busy.expect(mqtt_packets.PUBREL)).id
    return found


def messages_in(found: dict[str, Any]) -> dict[str, list[tuple[str, str]]]:
    return {
        f"{name}/{queue}": sorted((message["id"], message["body"]) for message in messages)
        for name, tenant in found["tenants"].items()
        for queue, messages in tenant["messages"].items()
    }


async def survey_tenant(node: LocalNode, name: str) -> dict[str, Any]:
    facts = await call(node, "GET", f"tenants/{name}")

    async def listed(kind: str) -> dict[str, Any]:
        answer = await call(node, "GET", f"{kind}?tenant={name}")
        return {each["name"]: _lasting(each) for each in answer[kind.replace("-", "_")]}

    found = {kind: await listed(kind) for kind in ("queues", "topic-endpoints", *_TENANT_LISTS)}
    paths = {queue: f"queues/{quote(queue, safe='')}" for queue in found["queues"]}
    if (await call(node, "GET", f"overview?tenant={name}"))["has_replay_log"]:
        found["replay-log"] = await call(node, "GET", f"replay-log?tenant={name}")
        paths["replay-log"] = "replay-log"
    messages = {key: await _browse(node, path, name) for key, path in paths.items()}
    status, semp = await node.request("GET", f"/SEMP/v2/config/msgVpns/{name}/queues?count=100")
    assert status == 200, semp
    audit = (await call(node, "GET", f"audit?tenant={name}"))["audit"]
    return found | {"facts": facts, "messages": messages, "semp": semp["data"], "audit": audit}


async def _browse(node: LocalNode, path: str, tenant: str) -> list[Any]:
    messages, more = [], ""
    while True:
        page = await call(node, "GET", f"{path}/messages?tenant={tenant}&limit=1000{more}")
        messages += page["messages"]
        if page["next_cursor"] is None:
            return messages
        more = f"&cursor={page['next_cursor']}"


def _lasting(document: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if key not in _PASSING}
