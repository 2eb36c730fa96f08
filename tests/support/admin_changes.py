"""One of every kind of change that can be asked of a node, in a tenant that is made for it."""

import asyncio
from typing import Any

import meshmq
from meshmq_node.tools.local import LocalNode
from tests.support import rest
from tests.support.admin import call, queue_reaches
from tests.support.load import PATIENT_S
from tests.support.semp import ON, Semp

# The bodies that each of the tenant's queues is left with.
LEFT = {"orders": ["0", "4"], "shelf": ["0", "1"], "replayed": ["3", "4"], "purged": []}


async def change_everything(node: LocalNode, tenant: str) -> None:
    """Make every kind of change, and leave one object of each kind. Other tenants are untouched."""

    async def ask(method: str, path: str, document: object = None) -> Any:
        return await call(node, method, f"{path}?tenant={tenant}", document)

    await call(node, "PUT", f"tenants/{tenant}", {})
    await call(node, "PATCH", f"tenants/{tenant}", {"max_connections": 50})
    await _change_definitions(ask, Semp(node, tenant))
    await _change_messages(ask, node, tenant)
    await _change_site(node, tenant)


async def _change_definitions(ask, semp: Semp) -> None:

    made = {
        "queues": {"max_messages": 10},
        "topic-endpoints": {"subscription": "orders/1"},
        "profiles": {"publish": ["orders/>"]},
        "users": {"profile": "kept"},
        "topic-templates": {"levels": [{"text": "partners"}]},
        "receivers": {"url": semp.node.http_url},  # No rule posts to it.
        "rules": {"subscriptions": ["sap/>"], "topic_template": "kept"},
        "events": {"topic": "sap/*"},
    }

    async def change(kind: str) -> None:
        await ask("PUT", f"{kind}/kept", made[kind])
        await ask("PUT", f"{kind}/dropped", made[kind])
        await ask("PATCH", f"{kind}/kept", {"local": True})
        await ask("DELETE", f"{kind}/dropped")

    dependent = ["users", "rules"]  # These kinds refer to a profile and a topic template.
    for kinds in ([kind for kind in made if kind not in dependent], dependent):
        await asyncio.gather(*map(change, kinds))
    queues = {name: {"subscriptions": ["orders/>"]} for name in ("orders", "purged")}
    await ask("POST", "definitions", {"queues": queues})
    await semp("POST", "queues", {"queueName": "shelf", "maxTtl": 70, **ON})


async def _change_messages(ask, node: LocalNode, tenant: str) -> None:
    await ask("PUT", "replay-log", {})
    await ask("DELETE", "replay-log")
    await ask("PUT", "replay-log", {"subscriptions": ["orders/>"]})
    path = f"/TOPIC/orders/1?tenant={tenant}"
    ids = [await rest.publish(node, path, b"%d" % number) for number in range(5)]
    await ask("POST", f"queues/orders/messages/{ids[0]}/copy", {"to": "shelf"})
    await ask("POST", f"queues/orders/messages/{ids[1]}/move", {"to": "shelf"})
    for deleted in ids[2:4]:
        await ask("DELETE", f"queues/orders/messages/{deleted}")
    pulled = await rest.pull(node, "purged", f"tenant={tenant}")
    await rest.settle(node, f"{pulled.receipt}?tenant={tenant}", "REJECT")
    assert (await ask("POST", "queues/%23DEAD_MSG_QUEUE/send-back", {}))["sent_back"] == 1
    assert (await ask("DELETE", "queues/purged/messages"))["deleted_messages"] == 5
    # A replay fills only half of a queue, so the first is still active when it is cancelled.
    await ask("PUT", "queues/replayed", {"subscriptions": ["orders/>"], "max_messages": 4})
    await ask("POST", "queues/replayed/replay", {})
    await ask("DELETE", "queues/replayed/replay")
    await ask("PATCH", "queues/replayed", {"max_messages": None})
    await ask("POST", "queues/replayed/replay", {"after_id": ids[2]})
    await queue_reaches(node, "replayed", tenant, replay_state="pending")
    assert (await ask("POST", "replay-log/trim", {"before_time": None}))["deleted_messages"] == 5
    async with meshmq.connect(f"{node.url}/{tenant}", client_id="unwelcome", timeout=PATIENT_S):
        clients = (await ask("GET", "clients"))["clients"]
        (client,) = (each for each in clients if each["client_id"] == "unwelcome")
        await ask("DELETE", f"clients/{client['id']}")


async def _change_site(node: LocalNode, name: str) -> None:
    await call(node, "PUT", f"tenants/{name}-dropped", {})
    await call(node, "DELETE", f"tenants/{name}-dropped")
    await call(node, "PUT", f"links/{name}", {"secret": "for a site that would dial this one"})
    await call(node, "DELETE", f"links/{name}")
    await call(node, "PUT", "mesh/policy", {"import": [f"!{name}/>"]})
    status, answer = await node.request("DELETE", f"/api/v1/mesh/sites/{name}")
    assert (status, answer["code"]) == (404, "site-not-found")
