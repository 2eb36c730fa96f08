"""The OpenAPI document, and the API held to it."""

import asyncio
import re
import sys

import pytest

from tests.support.admin import call, start_site
from tests.support.command_line import started
from tests.support.paths import ROOT

PASSWORD = "password"
# Not those that want every value of the right type to be accepted: names and topics have rules.
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,unsupported_method"
)


async def test_the_document_describes_each_route_that_is_served(mesh):
    (node,) = (await start_site(mesh, 1)).nodes
    document = await call(node, "GET", "openapi.json")
    names = [each["operationId"] for path in document["paths"].values() for each in path.values()]
    assert len(set(names)) == len(names)
    assert set(re.findall(r"#/components/schemas/([\w.]+)", str(document))) <= set(
        document["components"]["schemas"]
    )
    for path, operations in document["paths"].items():
        _, refusal = await node.request("TRACE", "/api/v1" + re.sub(r"{\w+}", "a", f"{path}?a"))
        served = set(re.findall("[A-Z]{3,}", refusal["remedy"])) - {"HEAD"}
        assert served == {method.upper() for method in operations}, path
        assert all(each["summary"] for each in operations.values()), path
    queue = await call(node, "PUT", "queues/orders", {})
    assert set(document["components"]["schemas"]["Queue"]["properties"]) == set(queue)


@pytest.mark.system
@pytest.mark.timeout(600)
async def test_schemathesis_finds_nothing(mesh, tmp_path):
    (node,) = (await start_site(mesh, 1, environment={"MESHMQ_ADMIN_PASSWORD": PASSWORD})).nodes
    named = {"0": {}}
    queues = {"0": {"subscriptions": [">"]}}
    held = {"queues": queues, "users": named, "profiles": named, "replay_log": {}}
    held |= {"topic_endpoints": {"0": {"subscription": ">"}}, "links": {"0": {"secret": "s"}}}
    await call(node, "POST", "definitions", held)
    await call(node, "PUT", "tenants/0", {})
    _, receipt = await node.request("POST", "/TOPIC/a", data="hello")
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0) as sink:
        running = started(
            *("run", f"{node.http_url}/api/v1/openapi.json", "--auth", f"admin:{PASSWORD}"),
            *("--seed", "1", "--max-examples", "15", "--phases", "fuzzing", "--checks", CHECKS),
            *("--generation-database", "none", "--no-shrink", "--no-color"),
            *("--suppress-health-check", "all", "--request-timeout", "60"),
            program=(sys.executable, "-m", "schemathesis.cli"),
            environment={
                "SCHEMATHESIS_HOOKS": "tests.support.schemathesis_hooks",
                "MESSAGE": receipt["id"],
                "PYTHONPATH": str(ROOT),
                "SINK": f"127.0.0.1:{sink.sockets[0].getsockname()[1]}",
            },
            cwd=tmp_path,
        )
        async with running as process:
            report = b"".join(await process.communicate()).decode()
    assert process.returncode == 0, report
    assert int(re.findall(r"(\d+) generated", report)[0]) > 500
