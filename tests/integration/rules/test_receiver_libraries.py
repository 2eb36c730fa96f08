"""What a rule posts is read by the libraries of CloudEvents and Standard Webhooks."""

import base64
import json

import pytest

from meshmq_node.rules import requests
from tests.support import receivers
from tests.support.receivers import posting, rule_reaches, send

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]
server = receivers.server

KEY = base64.b64encode(bytes(range(224, 256))).decode()  # The encoded key has '+', '/' and padding.


@pytest.mark.parametrize("bundle_size", [1, 2])
@pytest.mark.parametrize(
    "secret",
    [f"whsec_{KEY}", f"whsec_{KEY.rstrip('=')}", KEY, KEY.rstrip("="), "0f" * 32, "my-own secret"],
)
async def test_a_signature_is_verified(us, name, server, secret, bundle_size):
    from standardwebhooks import Webhook, WebhookVerificationError

    await posting(us, name, server.url, {"bundle_size": bundle_size}, signing_secret=secret)
    await send(us, name, *[{"é": 1}] * bundle_size)
    await rule_reaches(us, name, posted=bundle_size)
    post = server.taken[0]
    assert Webhook(secret).verify(post.body, dict(post.headers)) == post.json
    if not secret.startswith("whsec_"):
        assert Webhook(secret.encode()).verify(post.body, dict(post.headers)) == post.json
    with pytest.raises(WebhookVerificationError):
        Webhook(b"another").verify(post.body, dict(post.headers))


@pytest.mark.parametrize("secret", ["hush5", "geheimnis-ü", "!!!"])
async def test_a_secret_that_is_not_base64_signs_as_its_own_bytes(us, name, server, secret):
    from standardwebhooks import Webhook

    assert requests.signing_keys(secret) == [secret.encode()]
    await posting(us, name, server.url, signing_secret=secret)
    await send(us, name, "1")
    (post,) = await server.has_taken(1)
    assert Webhook(secret.encode()).verify(post.body, dict(post.headers)) == 1


async def test_a_batch_holds_the_events_that_were_sent_in_either_mode(us, name, server):
    from cloudevents.core.bindings import http
    from cloudevents.core.formats.json import JSONFormat
    from cloudevents.core.v1.event import CloudEvent

    attributes = {"source": "/shöp", "type": "order", "subject": "a b", "plant": "7"}
    data_by_type = {"application/json": {"é": [1]}, "text/plain": "é", "image/png": b"\xff\0"}
    sent = [
        (CloudEvent(attributes | {"datacontenttype": content_type}, data), write)
        for content_type, data in data_by_type.items()
        for write in (http.to_binary, http.to_structured)
    ]
    await posting(us, name, server.url, {"bundle_size": len(sent), "bundle_wait_ms": "1h"})
    for event, write in sent:
        message = write(event, JSONFormat())
        options = {"headers": message.headers, "data": message.body}
        assert (await us.nodes[0].request("POST", f"/TOPIC/{name}/a", **options))[0] == 200
    (post,) = await server.has_taken(1)
    assert post.headers["Content-Type"] == "application/cloudevents-batch+json"
    # The library has no reader of batches, so it reads each member.
    read = [JSONFormat().read(None, json.dumps(member)) for member in post.json]
    assert [(each.get_attributes(), each.get_data()) for each in read] == [
        (each.get_attributes(), each.get_data()) for each, _ in sent
    ]
