"""The commands for rules and their parts, and their place in `export` and `apply`."""

import json
import shlex

import pytest

from tests.support.admin import call, put_queue
from tests.support.command_line import run
from tests.support.receivers import put, rule_reaches, serving

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture
def meshmq(us, tmp_path):
    def command(line, tenant="", url=us.nodes[0].http_url, **options):
        return run(*shlex.split(line), "--url", f"{url}/{tenant}", cwd=tmp_path, **options)

    return command


async def test_a_rule_is_made_tried_run_and_deleted(us, meshmq, tmp_path):
    (tmp_path / "token").write_text("hush\n")
    (tmp_path / "thin.json").write_text('{"id": 7}', "utf-16")
    (tmp_path / "record.json").write_text('{"Country": "BR", "Total": 5}')
    (tmp_path / "bad.json").write_text("{")
    async with serving() as server:
        for line in (
            "topic-template create t --level out --level value:Country",
            f"receiver create erp --to {server.url}/x --auth bearer --secret-file token",
            "rule create r --subscribe 'in/>' --event-filter \"kind = 'a'\" --lookup erp "
            "--lookup-path '/${value:id}' --payload-filter 'Total > `1`' --field Total "
            "--topic-template t --receiver erp --disable",
        ):
            assert (await meshmq(line)).text.startswith("Created")
        tried = await meshmq("rule test r thin.json --property kind=a --record record.json")
        lines = [" ".join(line.split()) for line in tried.text.splitlines()]
        assert lines[:9] + lines[-1:] == [
            "subscriptions in/> passed",
            "event filter passed",
            f"lookup {server.url}/x/7",
            'record {"Country": "BR", "Total": 5}',
            "payload filter passed",
            'output {"Total": 5}',
            "topic out/BR",
            f"post POST {server.url}/x",
            "MeshMQ-Topic: out/BR",
            "It would be posted. Nothing was sent.",
        ]
        assert "as not-json" in (await meshmq("rule test r bad.json --property kind=a")).text
        for sample, outcome in (
            ({"body": {"id": 1}, "properties": {"kind": "a"}}, "needs-record"),
            ({"body": {"id": 1}}, "dropped"),
            ({"topic": "other", "properties": {"kind": "a"}}, "dropped"),
        ):
            assert (await call(us, "POST", "rules/r/test", sample))["outcome"] == outcome
        assert server.asked == []
        await rule_reaches(us, "r", depth=0, requests=0, event_filtered=0)

        await put(us, "topic-templates", "in", levels=[{"text": "in"}, {"value": "id"}])
        sent = await meshmq("publish --template in --file thin.json", url=us.nodes[0].url)
        assert "1 queue" in sent.text
        assert "in/7" in (await meshmq("catalogue in")).text
        assert "used by rule 'r'" in (await meshmq("receiver delete erp")).error
        assert "holds 1 message" in (await meshmq("rule delete r")).error
        await meshmq("rule update r --enable --event-filter '' --lookup '' --payload-filter ''")
        (post,) = await server.has_taken(1)
        assert post.headers["Authorization"] == "Bearer hush"
        await put_queue(us, "orders")
        assert (await meshmq("receiver bind erp orders --json")).document["queue"] == "orders"
        listed = (await meshmq("topic-template list")).text
        assert [line.split()[:2] for line in listed.splitlines()[1:]] == [["in", "-"], ["t", "r"]]
        await rule_reaches(us, "r", depth=0)
        assert "Deleted rule 'r'" in (await meshmq("rule delete r")).text


async def test_rules_move_by_export_and_apply_but_secrets_do_not(us, meshmq, tmp_path):
    async def apply(tenant, document, query=""):
        path = f"/api/v1/definitions?tenant={tenant}{query}"
        return await us.nodes[0].request("POST", path, json=document)

    for tenant in "here", "there":
        await call(us, "PUT", f"tenants/{tenant}", {})
    async with serving() as server:
        auth = {"type": "bearer", "token": "hush"}
        await put(us, "receivers", "erp", "here", url=server.url, auth=auth)
        await put(us, "topic-templates", "t", "here", levels=[{"value": "a", "default": "b"}])
        await put(us, "events", "e", "here", topic="in", description="Described")
        rule = {"subscriptions": ["in"], "receiver": "erp", "topic_template": "t"}
        await put(us, "rules", "r", "here", **rule)
        await put(us, "rules", "own", "here", **rule, local=True)
        exported = (await call(us, "GET", "definitions"))["tenants"]["here"]
        assert exported["rules"] == {"r": rule | {"owner": "admin"}}
        assert "hush" not in json.dumps(exported)
        assert (await apply("here", exported, "&prune=true"))[1]["changes"] == []
        status, error = await apply("there", exported)
        assert status == 400 and "auth.token is hidden" in error["message"]
        assert (await call(us, "GET", "topic-templates?tenant=there"))["topic_templates"] == []

        exported["receivers"]["erp"]["auth"]["token"] = {"env": "ERP_TOKEN"}
        (tmp_path / "there.json").write_text(json.dumps(exported))
        applied = await meshmq("apply there.json", "there", environment={"ERP_TOKEN": "hush2"})
        assert "hush" not in applied.text
        await us.nodes[0].request("POST", "/TOPIC/in?tenant=there", json={})
        (post,) = await server.has_taken(1)
        assert (post.headers["Authorization"], post.headers["MeshMQ-Topic"]) == (
            "Bearer hush2",
            "b",
        )
        await rule_reaches(us, "r", "there", depth=0)
    status, answer = await apply("there", {"rules": {}}, "&prune=true")
    kinds = [change["kind"] for change in answer["changes"]]
    assert kinds == ["event", "rule", "receiver", "topic template"]
