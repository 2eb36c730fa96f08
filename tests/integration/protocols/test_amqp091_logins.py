"""AMQP 0-9-1 on a node that has TLS and needs logins."""

import pika.data
import pytest
import pytest_asyncio

from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, depth, put_queue, start_site
from tests.support.amqp091 import Closed, message, method, opened
from tests.support.certificates import context_for
from tests.support.logs import checked_logs
from tests.support.oauth_issuer import KEYS, OAUTH, public, token
from tests.support.users import ADMIN_PASSWORD, PASSWORD, SECRET, put_user

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def secure(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("amqp091")) as mesh:
        environment = {"MESHMQ_SECRET": SECRET, "MESHMQ_ADMIN_PASSWORD": ADMIN_PASSWORD}
        await start_site(mesh, 1, tls=True, environment=environment)
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def node(secure, name):
    """In the tenant `name`, the user ann may use the queue `work`."""
    with checked_logs(secure):
        node = secure.nodes[0]
        oauth = OAUTH | {"jwks": {"keys": [public(KEYS["old"])]}}
        await call(node, "PUT", f"tenants/{name}", {"oauth": oauth})
        await put_user(node, name, "ann", queues=["work"])
        await put_queue(node, "work", tenant=name)
        yield node


def as_ann(node, vhost, user="ann", password=PASSWORD, issued=None, **options):
    return opened(node, user, password, vhost, context=context_for(node, issued), **options)


async def test_each_mechanism_logs_in_and_user_id_must_name_that_user(secure, node, name):
    table = []
    pika.data.encode_table(table, {"LOGIN": "ann", "PASSWORD": PASSWORD})
    issued = secure.authority.issue(f"ann@{name}")
    for login in (
        as_ann(node, name),
        as_ann(node, "/", f"ann@{name}"),
        as_ann(node, name, login={"mechanism": "AMQPLAIN", "response": b"".join(table)[4:]}),
        as_ann(node, name, issued=issued, login={"mechanism": "EXTERNAL", "response": ""}),
        as_ann(node, name, "bob", token(padding="x" * 20_000)),
    ):
        async with login as client:
            client.write(message("work", user_id="ann"))
            assert (await client.get("work", no_ack=True)).properties == {"user_id": "ann"}
            client.write(message("work", user_id="bob"))
            assert (await client.refusal()).code == 406


async def test_wrong_credentials_are_refused(node, name):
    for login in as_ann(node, name, password="wrong"), as_ann(node, "/", "guest", "guest"):
        with pytest.raises(Closed, match=r"403, .ACCESS_REFUSED"):
            async with login:
                pass


@pytest.mark.parametrize(
    "denied",
    [message("k", exchange="amq.direct"), message("work", reply_to="other")],
    ids=["exchange", "reply address"],
)
async def test_nothing_takes_effect_after_a_publish_that_is_not_allowed(node, name, denied):
    async with as_ann(node, name) as client:
        await client.call("confirm.select")
        client.write(message("work"))
        await client.get("work")
        client.write(message("work") + denied + method("basic.ack", delivery_tag=1))
        assert (await client.refusal()).code == 403
        await client.close()
    assert await depth(node, "work", name) == 2


async def test_declaring_needs_its_own_right(node, name):
    async with as_ann(node, name) as client:
        assert await client.waiting("work") == 0
        with pytest.raises(Closed, match=r"403, .*`declare`"):
            await client.declare("work", durable=True)


async def test_a_lost_right_closes_the_channel_and_a_lost_login_the_connection(node, name):
    async with as_ann(node, name) as client:
        await client.consume("work")
        await put_user(node, name, "ann", "PATCH", queues=[])
        closed = await client.refusal()
        assert (closed.ends, closed.code) == ("channel", 403)
        await put_user(node, name, "ann", "PATCH", enabled=False)
        closed = await client.refusal()
        assert (closed.ends, closed.code) == ("connection", 320)


async def test_a_new_token_replaces_the_old_one_but_not_the_user(node, name):
    await put_user(node, name, "bob")
    async with as_ann(node, name, "", token()) as client:
        await client.consume("work")
        await client.call("connection.updatesecret", 0, new_secret=token(seconds=9999), reason="")
        client.write(message("work"))
        await client.take(1)
        client.send("connection.updatesecret", 0, new_secret=token(sub="bob"), reason="")
        assert "another user's" in (await client.refusal()).text
