"""`meshmq link`, `mesh`, `trace` and `request`."""

import json
import pty

import pytest

import meshmq
from meshmq_node.cli.links import link
from tests.support.admin import call, far_site_reaches, put_queue
from tests.support.command_line import ended, line_with, run, started
from tests.support.waiting import eventually


def at(node):
    return lambda *words, **options: run(*words, f"--url={node.http_url}", **options)


def rows(result):
    return [line.split() for line in result.text.splitlines()]


@pytest.fixture
async def chain(mesh):
    """The nodes of sites a, b and c. Each site dials the one before it."""
    a = mesh.add_site("a", nodes=1)
    mesh.add_site("c", nodes=1, link_to=mesh.add_site("b", nodes=1, link_to=a))
    await mesh.start()
    await far_site_reaches(a, "c", hops=2)
    await put_queue(mesh.sites[2], "orders", "orders/>")
    await far_site_reaches(a, "c", subscriptions=1)
    return mesh.nodes


async def test_a_link_is_added_listed_and_removed(mesh):
    (eu,), (us,) = (mesh.add_site(name, nodes=1).nodes for name in ("eu", "us"))
    await mesh.start()
    assert "no links" in (await at(eu)("link", "list")).text
    address, vacant = str(us.peer_address), f"127.0.0.1:{mesh.ports.claim()}"
    added = await at(eu)("link", "add", "west", address, vacant, "--timeout=60")
    assert added.text == "Link 'west' is up, to site us.\n"
    assert f"{vacant}: It cannot be reached" in added.stderr
    assert ["west", address, "us", "up"] in [row[:4] for row in rows(await at(eu)("link", "list"))]
    assert rows(await at(us)("link", "list"))[1][:4] == ["-", "(incoming)", "eu", "up"]
    await call(eu, "PUT", "links/west", {"addresses": [vacant], "local": True})
    again = (await at(eu)("link", "add", "west", address, "--json")).document
    assert (again["addresses"], again["local"]) == ([address], True)
    assert "Removed link 'west'" in (await at(eu)("link", "remove", "west")).text
    await far_site_reaches(eu, "us", reachable=False)
    assert "no link named 'west'" in (await at(eu)("link", "remove", "west")).error


async def test_a_link_that_is_refused_says_why_and_is_kept(mesh):
    (eu,) = mesh.add_site("eu", nodes=1).nodes
    (us,) = mesh.add_site("us", nodes=1, environment={"MESHMQ_LINK_SECRET": "other"}).nodes
    await mesh.start()
    added = await at(eu)("link", "add", str(us.peer_address), "--json", "--timeout=60")
    assert (added.document["name"], added.document["up"]) == (f"{us.host}-{us.peer_port}", False)
    assert "secrets differ" in json.loads(added.stderr)["note"]
    assert (await at(eu)("link", "list", "--json")).document["links"][0]["state"] == "refused"
    assert "is not an address" in (await at(eu)("link", "add", "x", "127.0.0.1:0")).error


@pytest.mark.parametrize(
    ("words", "name", "count"),
    [
        (("us", "us1", "us2,us3"), "us", 3),
        (("us1,us2",), "us1", 2),
        (("127.0.0.2", "127.0.0.3"), "127.0.0.2", 2),
        (("[::1]:7", "us2"), "__1-7", 2),
        (("a" * 60 + ".example:7",), "a" * 60 + ".-7", 1),
    ],
)
def test_a_link_without_a_name_is_named_after_its_first_address(words, name, count):
    found, addresses = link._name_and_addresses(words)
    assert (found, len(addresses)) == (name, count)


async def test_the_mesh_shows_routes_and_a_site_is_forgotten_only_after_asking(chain):
    a, b, c = chain
    assert ["c", "up", "2", "b", "0", "-"] in [row[:6] for row in rows(await at(a)("mesh"))]
    assert rows(await at(b)("link", "list"))[1][:3] == ["(--link)", b.links[0], "a"]
    assert "learnt again" in (await at(a)("mesh", "forget", "c")).stderr
    await c.kill()
    await far_site_reaches(a, "c", reachable=False)
    await a.request("POST", "/TOPIC/orders/1", data=b"x")
    assert "No chain of links" in (await at(a)("mesh")).text
    assert "holds 1 message, the oldest for" in (await at(a)("mesh", "forget", "c")).error
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(b"n\n")
        assert (await at(a)("mesh", "forget", "c", stdin=stdin)).status == 1
    words = "mesh", "--json", f"--url={a.http_url}", "forget", "c", "--yes"
    forgotten = await run(*words, environment={"MESHMQ_URL": b.http_url})
    assert forgotten.document == {
        "name": "c",
        "dead_lettered_messages": 1,
        "still_moving": 0,
        "discarded_messages": 0,
    }
    assert json.loads((await run(*words)).error)["code"] == "site-not-found"
    words = "mesh", f"--url={b.http_url}", "forget", "c", "--yes"
    assert "knows of no other" in (await at(a)(*words)).error


async def test_the_policy_changes_only_where_it_is_told_to(mesh):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    await mesh.start()

    def policy(*words):
        return at(node)("mesh", "policy", "--yes", *words)

    assert ["export", "everything"] in rows(await policy())
    words = "--export=!eu/>", "--export-to=p=everything", "--export-to=q=a", "--export-to=q=b=c"
    assert "everything but 'eu/>'" in (await policy(*words, "--compress")).text
    words = "--import=nothing", "--relays=p,q", "--export-to=p=default", "--outbox-max-bytes=none"
    assert ["import", "nothing"] in rows(await policy(*words, "--outbox-max-messages=7"))
    assert await call(node, "GET", "mesh/policy") == {
        "local": False,
        "export": ["!eu/>"],
        "export_to": {"q": ["a", "b=c"]},
        "import": [],
        "relays": ["p", "q"],
        "compress": True,
        "outbox_max_bytes": None,
        "outbox_max_messages": 7,
    }
    undone = (await policy("--no-compress", "--relays=everything", "--json")).document
    assert (undone["compress"], undone["relays"], undone["import"]) == (False, None, [])
    assert "stand alone" in (await policy("--export=nothing", "--export=a")).error
    assert "SITE=PATTERN" in (await policy("--export-to=p")).error


async def test_a_message_and_a_topic_are_traced(chain):
    a, b, c = chain
    _, receipt = await a.request("POST", "/TOPIC/orders/1", data=b"x")

    async def has_arrived():
        traced = await at(b)("trace", receipt["id"])
        return ["c", "orders", "waiting", "0"] in [row[:4] for row in rows(traced)]

    await eventually(has_arrived)
    forecast = (await at(a)("trace", "--topic", "orders/100% #?")).text
    assert "c queue orders yes b > c It subscribes to orders/>." in " ".join(forecast.split())
    await call(a, "PUT", "mesh/policy", {"export": []})
    assert "export list keeps" in (await at(a)("trace", "--topic=orders/1")).text
    assert "Nothing subscribes to '/x'" in (await at(a)("trace", "--topic=/x")).text

    await c.kill()
    await far_site_reaches(a, "c", reachable=False)
    await call(a, "PUT", "mesh/policy?confirm=true", {})
    waiting = rows(await at(a)("trace", "--topic=orders/1"))
    assert waiting[-1][:5] == ["c", "queue", "orders", "later", "none"]
    missing = await at(a)("trace", "0" * 16 + "-1-0")
    assert b"Nothing was found" in missing.stdout and "c did not answer" in missing.error
    assert "not a message's id" in (await at(a)("trace", "orders/1")).error
    assert "either" in (await at(a)("trace")).error


async def test_a_shared_subscriber_two_hops_away_answers_requests(chain):
    a, _, c = chain
    assert "no reply" in (await run("request", "a/1", "--timeout=0.1", f"--url={a.url}")).error
    words = "subscribe", "#share/g/a/>", "--reply=pong\x1b", "--count=4", f"--url={c.url}"
    async with started(*words) as responder:
        await line_with(responder.stderr, "Subscribed")

        async def is_known():
            return (await call(a, "GET", "routes/a/1"))["subscribers"]

        await eventually(is_known)
        async with meshmq.connect(a.url) as client:
            await client.publish("a/plain")
            await client.publish("a/unanswerable", reply_to="x" * 300)
        assert (await run("request", "a/1", "ping", f"--url={a.url}")).text == "pong\\x1b\n"
        words = "request", "a/2", "-", "--json", f"--url={a.url}"
        assert (await run(*words, given=b"piped")).document["body"] == "pong\x1b"
        result = await ended(responder)
    assert result.text.endswith("a/1\tping\na/2\tpiped\n") and "Could not answer" in result.stderr
