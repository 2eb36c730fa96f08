"""`meshmq queue` and `meshmq status`, and what all commands share."""

import json
import pty
import sys
from functools import partial
from pathlib import Path
from urllib.parse import quote

import click
import pytest

import meshmq
from meshmq.addresses import parse_url
from meshmq_node.cli.program import COMMANDS, program
from meshmq_node.tools import target
from tests.support.command_line import run
from tests.support.waiting import eventually

NAME = "uk/orders 100%"


@pytest.fixture
async def node(mesh):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    await mesh.start()
    return node


@pytest.fixture
def queue(node):
    return partial(run, "queue", environment={"MESHMQ_URL": node.http_url})


async def test_a_queue_is_changed_one_setting_at_a_time(queue):
    created = await queue("create", NAME, "--subscribe", "a/>", "--max-bytes", "2MB")
    assert created.text == f"Created queue '{NAME}'.\n"
    assert "3 subscriptions" in (await queue("subscribe", NAME, "b/*", "!b/x")).text
    assert "no subscription 'c'" in (await queue("unsubscribe", NAME, "a/>", "c")).stderr
    changes = "--access=non-exclusive", "--max-messages=7", "--json"
    updated = (await queue("update", NAME, *changes)).document
    assert (updated["access"], updated["max_messages"]) == ("non-exclusive", 7)
    assert (updated["subscriptions"], updated["max_bytes"]) == (["b/*", "!b/x"], 2_000_000)
    assert (await queue("update", NAME, "--max-bytes=none")).status == 0
    shown = [line.split() for line in (await queue("show", NAME)).text.splitlines()]
    assert ["max", "bytes", "none"] in shown and ["subscription", "!b/x"] in shown
    _, dead, ours = (await queue("list")).text.splitlines()
    assert dead.startswith("#DEAD_MSG_QUEUE")
    assert ours.removeprefix(NAME).split() == ["non-exclusive", "0", "0", "0", "2", "-"]


async def test_creating_again_never_resets_a_queue(queue):
    before = (await queue("create", "q", "--subscribe=a", "--max-messages=5", "--json")).document
    assert "unchanged" in (await queue("create", "q")).text
    assert "exists with other subscriptions" in (await queue("create", "q", "--subscribe=b")).error
    after = (await queue("show", "q", "--json")).document
    assert after | {"pending_sites": []} == before


async def test_deleting_shows_the_depth_and_asks(node, queue):
    await node.request("PUT", "/api/v1/queues/q")
    await node.request("POST", "/QUEUE/q", data=b"x")
    assert "Pass --yes" in (await queue("delete", "q")).error
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(b"n\n")
        declined = await queue("delete", "q", stdin=stdin)
        assert declined.status == 1 and "holds 1 message." in declined.stderr
        keys.write(b"y\n")
        assert "and 1 message." in (await queue("delete", "q", stdin=stdin)).text
    assert json.loads((await queue("delete", "q", "--yes", "--json")).error)["code"] == (
        "queue-not-found"
    )


async def test_a_cut_link_shows_in_the_status_and_as_a_warning(mesh):
    eu = mesh.add_site("eu", nodes=1)
    (node,) = mesh.add_site("us", nodes=1, link_to=eu).nodes
    await mesh.start()
    url = f"--url={node.http_url}"
    await eu.nodes[0].request("PUT", "/api/v1/queues/q", json={"subscriptions": ["a"]})
    assert "Site us, led by us1" in (await run("status", url)).text
    eu.cut_link()

    async def link_problem():
        return (await node.probe("/api/v1/mesh"))["links"][0]["problem"]

    await eventually(link_problem)
    await node.request("POST", "/TOPIC/a", data=b"x")
    rows = [line.split() for line in (await run("status", url)).text.splitlines()]
    assert ["eu", "unreachable", "-", "-", "1"] in [row[:5] for row in rows]
    assert rows[-1][:3] == [node.links[0], "eu", "down"] and " ".join(rows[-1]).endswith(".")
    created = await run("queue", "create", "q", "--subscribe=b", url)
    assert created.status == 0 and "not yet in effect at eu" in created.stderr


async def test_status_tries_each_node_and_fails_without_a_quorum(mesh):
    first, second, _ = mesh.add_site("eu", nodes=3).nodes
    await second.start(wait=False)
    await eventually(lambda: second.probe("/healthz"))
    url = f"--url={first.http_url},{second.host}:{second.http_port}"
    result = await run("status", url, "--json")
    assert json.loads(result.stdout)["site"]["node"] == second.name
    assert json.loads(result.error)["code"] == "no-quorum"
    assert "Could not reach" in (await run("status", "--url", first.http_url)).error
    assert "Could not connect" in (await run("publish", "a", "b", "--url", first.url)).error


async def test_the_password_comes_from_the_url_or_the_environment_and_skips_proxies(mesh):
    password = "p@ss/wö:rd%41"
    locked = {"MESHMQ_ADMIN_PASSWORD": password}
    (node,) = mesh.add_site("eu", nodes=1, environment=locked).nodes
    await mesh.start()
    await node.request("PUT", "/api/v1/tenants/shop")
    proxy = f"http://127.0.0.1:{mesh.ports.claim()}"
    environment = locked | {"http_proxy": proxy, "no_proxy": ""}
    http, native = f"{node.host}:{node.http_port}", f"{node.host}:{node.port}"

    assert "MESHMQ_ADMIN_PASSWORD" in (await run("status", "--url", http)).error
    assert "wrong1" not in (await run("publish", "a", "b", f"--url=admin:wrong1@{native}")).error
    words = "queue", "create", "q", "--json", f"--url=http://{http}/shop"
    assert (await run(*words, environment=environment)).document["tenant"] == "shop"
    words = "publish", "--queue=q", "x", "--json", f"--url={native}/shop"
    assert (await run(*words, environment=environment)).document["queues"] == 1
    login = f"admin:{quote(password, safe='')}"
    words = "queue", "show", "q", "--json", f"--url=http://{login}@{http}?tenant=shop"
    assert (await run(*words)).document["depth"] == 1


async def test_the_native_port_is_not_taken_for_http(node):
    assert "HTTP port" in (await run("status", f"--url={node.host}:{node.port}")).error


@pytest.mark.parametrize(
    ("url", "scheme", "addresses"),
    [
        ("eu1", "http", ["eu1:8080"]),
        ("eu1:81,[::1]", "http", ["eu1:81", "[::1]:8080"]),
        ("meshmq://admin:a/b@eu1,eu2:7/shop", "http", ["eu1:8080", "eu2:8080"]),
        ("HTTP://eu1:8080/", "http", ["eu1:8080"]),
        ("https://eu1", "https", ["eu1:443"]),
    ],
)
def test_management_finds_the_http_port_in_any_url(url, scheme, addresses):
    found_scheme, found = target.http_url(url)
    assert (found_scheme, list(map(str, found.addresses))) == (scheme, addresses)


def test_a_password_in_the_url_beats_the_environment(monkeypatch):
    monkeypatch.setenv("MESHMQ_ADMIN_PASSWORD", "variable")
    assert parse_url(target.client_url("admin:url@eu1")).password == "url"


def every_command():
    for name in COMMANDS:
        command = program.get_command(click.Context(program), name)
        yield from getattr(command, "commands", {name: command}).values()


@pytest.mark.parametrize("command", list(every_command()), ids=lambda command: command.name)
def test_every_command_has_json_and_examples(command):
    page = command.get_help(click.Context(command))
    assert "--json" in page and "Examples:" in page


async def test_the_version_and_a_mistyped_command():
    form = "pure" if Path(meshmq.envelope_bytes.__file__).suffix == ".py" else "compiled"
    assert (await run("--version")).text == f"meshmq {meshmq.__version__} ({form})\n"
    assert "No such command 'publsh'" in (await run("publsh")).error


async def modules_loaded_by(name):
    code = "import sys; from meshmq_node.cli import program\n"
    code += f"program.program.get_command(None, {name!r})"
    loaded = (await run("-c", f"{code}; print(*sys.modules)", program=[sys.executable])).text
    return set(loaded.split())


@pytest.mark.parametrize(
    "name",
    ["publish", "consume", "request", "queue", "replay-log", "status", "mesh", "link", "trace"],
)
async def test_a_client_command_loads_no_server(name):
    server = {"aiohttp", "meshmq_consensus", "structlog", "meshmq_node.server.server"}
    assert not server & await modules_loaded_by(name)


async def test_a_promotion_does_not_wait_for_salvage_to_load():
    loaded = await modules_loaded_by("standby")
    assert "meshmq_node.cli.maintenance.standby" in loaded
    assert not {"meshmq_node.cluster.recovery.salvage", "meshmq_node.statemachine.state"} & loaded
