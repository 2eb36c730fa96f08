"""Short forms of SEMP v2, and a site that needs logins. Each form checks the envelope."""

from base64 import b64encode
from urllib.parse import quote

import pytest
import pytest_asyncio

import meshmq
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import start_site
from tests.support.logs import checked_logs
from tests.support.meshes import PATIENT_S
from tests.support.waiting import eventually

PASSWORD = "the-operator's-own"
ON = {"ingressEnabled": True, "egressEnabled": True}
ENVIRONMENT = {"MESHMQ_ADMIN_PASSWORD": PASSWORD}


def escaped(name: str) -> str:
    return quote(name, safe="")


def basic(user: str, password: str) -> dict[str, str]:
    return {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}


class Semp:
    """A path is under one VPN, unless it starts with a slash."""

    def __init__(self, node, vpn, api="config", headers=None):
        self.node, self.vpn, self.api, self.headers = node, vpn, api, headers

    @property
    def monitor(self):
        return Semp(self.node, self.vpn, "monitor", self.headers)

    @property
    def action(self):
        return Semp(self.node, self.vpn, "action", self.headers)

    def by(self, user, password="secret"):
        return Semp(self.node, self.vpn, self.api, basic(user, password))

    def path(self, path):
        whole = path if path.startswith("/") else f"/msgVpns/{self.vpn}/{path}".removesuffix("/")
        return f"/SEMP/v2/{self.api}{whole}"

    async def ask(self, method, path="", body=None):
        sent = {"data": body} if isinstance(body, bytes) else {"json": body}
        status, answer = await self.node.request(
            method, self.path(path), headers=self.headers, **sent
        )
        meta = answer["meta"]
        assert (meta["responseCode"], meta["request"]["method"]) == (status, method)
        assert meta["request"]["uri"].startswith(f"{self.node.http_url}/SEMP/")
        assert ("error" in meta) == (status != 200)
        return answer

    async def __call__(self, method, path="", body=None):
        answer = await self.ask(method, path, body)
        assert "error" not in answer["meta"], answer["meta"]["error"]
        return answer.get("data")

    async def refused(self, method, path="", body=None):
        """Return the error's status, and its description."""
        answer = await self.ask(method, path, body)
        assert list(answer) == ["meta"] and answer["meta"]["responseCode"] == 400, answer
        return answer["meta"]["error"]["status"], answer["meta"]["error"]["description"]

    async def native(self, method, path, body=None):
        mark = "&" if "?" in path else "?"
        target = f"/api/v1/{path}{mark}tenant={self.vpn}"
        status, answer = await self.node.request(method, target, json=body)
        assert status == 200, answer
        return answer

    async def publish(self, topic, body="m"):
        status, answer = await self.node.request(
            "POST", f"/TOPIC/{topic}?tenant={self.vpn}", data=body
        )
        assert status == 200, answer

    async def shows(self, path, **wanted):
        async def does():
            found = await self("GET", path)
            assert {name: found[name] for name in wanted} == wanted
            return True

        await eventually(does)

    def connect(self, user="admin", password=PASSWORD):
        place = f"{self.node.host}:{self.node.port}/{self.vpn}"
        return meshmq.connect(f"meshmq://{user}:{escaped(password)}@{place}", timeout=PATIENT_S)


@pytest_asyncio.fixture(scope="module", loop_scope="module", name="_guarded")
async def guarded(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("semp")) as mesh:
        await start_site(mesh, 1, environment=ENVIRONMENT)
        yield mesh


@pytest.fixture(name="node")
def guarded_node(_guarded):
    with checked_logs(_guarded):
        yield _guarded.nodes[0]


@pytest_asyncio.fixture(loop_scope="module", name="semp")
async def semp_of_new_vpn(node, name):
    semp = Semp(node, name)
    await semp("POST", "/msgVpns", {"msgVpnName": name, "enabled": True})
    return semp
