"""The secret between nodes, and the admin's password."""

import base64

import pytest

import meshmq
from tests.support.admin import call, put_queue, start_site
from tests.support.load import drain
from tests.support.logs import log_of
from tests.support.raw import dialled
from tests.support.waiting import eventually

SECRET, LINK_SECRET, PASSWORD = "the-site-secret-1", "the-link-secret-1", "pä:ss@/word-of-admin"


def basic(login: str) -> dict[str, str]:
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


async def test_with_a_password_only_the_admin_gets_in_and_no_log_shows_it(mesh):
    environment = {"MESHMQ_SECRET": SECRET, "MESHMQ_ADMIN_PASSWORD": PASSWORD}
    (node,) = (await start_site(mesh, 1, environment=environment)).nodes
    await call(node, "PUT", "tenants/acme", {})
    await put_queue(node, "q", "t", tenant="acme")
    address = f"{node.host}:{node.port}"
    for login in ("", "admin@", "admin:wrong@", f"root:{PASSWORD}@", f"admin:{PASSWORD}x@"):
        with pytest.raises(meshmq.LoginFailed):
            await meshmq.connect(f"meshmq://{login}{address}/acme")
    wrong = [basic("admin:wrong"), basic(f"root:{PASSWORD}"), basic("admin")]
    for headers in [*wrong, *({"Authorization": text} for text in ("", "Basic é", "Bearer x"))]:
        for request in ("POST /TOPIC/t?tenant=acme", "GET /api/v1/site", "GET /nothing"):
            status, error = await node.request(*request.split(), headers=headers)
            assert (status, error["code"]) == (401, "login-failed")
    for path in ("/healthz", "/readyz"):
        assert (await node.request("GET", path, headers=wrong[0]))[0] == 200

    headers = basic(f"admin@acme:{PASSWORD}")
    assert (await node.request("POST", "/TOPIC/t", headers=headers))[0] == 200
    async with meshmq.connect(f"meshmq://admin@acme:{PASSWORD}@{address}") as client:
        await client.publish("t")
    assert [message.user for message in await drain(f"{node.url}/acme", "q")] == ["admin"] * 2

    token = headers["Authorization"]
    malformed = f"GET / HTTP/1.1\r\nAuthorization: {token}\0\r\n\r\n".encode()
    async with dialled(node, node.http_port, malformed) as raw:
        assert (await raw.response())[0] == 400
    await node.stop()
    assert not [text for text in (SECRET, "word-of-admin", token) if text in log_of(node)]


async def test_the_link_secret_links_sites_and_admits_no_node_to_one(mesh):
    def secrets(own: str) -> dict[str, str]:
        return {"MESHMQ_SECRET": own, "MESHMQ_LINK_SECRET": LINK_SECRET}

    eu = mesh.add_site("eu", nodes=1, environment=secrets(SECRET))
    mesh.add_site("us", nodes=1, link_to=eu, environment=secrets("another-site-secret"))
    await mesh.start()
    stranger = mesh.add_site("asia", nodes=1, link_to=eu, environment={"MESHMQ_SECRET": SECRET})
    joiner = eu.add_node()
    joiner.environment = secrets(LINK_SECRET)
    refused = [joiner, *stranger.nodes]
    for node in refused:
        await node.start(wait=False)
    await eventually(lambda: all("secrets differ" in log_of(node) for node in refused))
    assert [node["name"] for node in (await call(eu, "GET", "site"))["nodes"]] == ["eu1"]
    assert [site["name"] for site in (await call(eu, "GET", "mesh"))["sites"]] == ["us"]
    (link,) = (await call(stranger, "GET", "mesh"))["links"]
    assert not link["up"]
    assert not any(text in log_of(node) for node in mesh.nodes for text in (SECRET, LINK_SECRET))
