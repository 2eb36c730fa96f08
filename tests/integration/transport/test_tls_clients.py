"""Paho and Proton log in by certificate."""

import asyncio

import pytest

from tests.support.admin import call, put_queue, start_site
from tests.support.certificates import files_for
from tests.support.load import drain

pytestmark = pytest.mark.system


def by_paho(node, files, transport):
    from paho.mqtt import publish

    port = node.mqtt_port if transport == "tcp" else node.http_port
    own = {"ca_certs": files.ca, "certfile": files.cert, "keyfile": files.key}
    publish.single("t", transport, 1, hostname=node.host, port=port, tls=own, transport=transport)


def by_proton(node, files):
    from proton import Message, SSLDomain
    from proton.utils import BlockingConnection

    domain = SSLDomain(SSLDomain.MODE_CLIENT)
    domain.set_trusted_ca_db(files.ca)
    domain.set_credentials(files.cert, files.key, None)
    domain.set_peer_authentication(SSLDomain.VERIFY_PEER)
    url = f"amqps://{node.host}:{node.amqp_port}"
    connection = BlockingConnection(url, 60, ssl_domain=domain, allowed_mechs="EXTERNAL")
    try:
        connection.create_sender("topic://t").send(Message(b"proton", durable=True))
    finally:
        connection.close()


async def test_real_clients_publish_as_the_user_that_their_certificate_names(mesh):
    site = await start_site(mesh, 1, tls=True, environment={"MESHMQ_ADMIN_PASSWORD": "password"})
    await call(site, "PUT", "users/alice", {"publish": ["t"]})
    await put_queue(site, "q", "t")
    (node,) = site.nodes
    files = files_for(node, mesh.authority.issue("alice"))
    for transport in ("tcp", "websockets"):
        await asyncio.to_thread(by_paho, node, files, transport)
    await asyncio.to_thread(by_proton, node, files)
    assert [message.user for message in await drain(node.url, "q")] == ["alice"] * 3
