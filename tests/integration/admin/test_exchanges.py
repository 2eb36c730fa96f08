"""Exchanges and bindings in the API, definitions, trace, metrics, the client and the commands."""

import asyncio
from functools import partial
from itertools import pairwise
from urllib.parse import quote

import pika
import pytest
import pytest_asyncio

import meshmq
from meshmq_node.base.exchange_topics import topic_for
from meshmq_node.statemachine.exchanges.settings import EXCHANGES_PASSED_MAX
from meshmq_node.tools.local import LocalMesh
from tests.support import metrics
from tests.support.admin import call, queue_reaches
from tests.support.command_line import run
from tests.support.meshes import start_mesh
from tests.support.tenancy import Tenancy, new_tenant  # noqa: F401
from tests.support.users import PASSWORD, put_user, url_for
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

ODD = "uk/orders 100%2F"
ODD_PATH = f"exchanges/{quote(ODD, safe='')}"
SHOP = {
    "settings": {},
    "queues": {"big": {}, "billing": {}, "lost": {}},
    "exchanges": {
        "amq.fanout": {"mesh": True},
        "orders": {"type": "topic", "alternate": "unrouted"},
        "sizes": {"type": "headers", "internal": True},
        "unrouted": {"type": "fanout"},
    },
    "bindings": {
        "orders": [{"queue": "billing", "key": "order.*"}, {"exchange": "sizes", "key": "#.eu"}],
        "sizes": [{"queue": "big", "arguments": {"n": None, "size": 3, "x-match": "any"}}],
        "unrouted": [{"queue": "lost", "arguments": {"raw": {"base64": "/w=="}}}],
    },
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("exchanges")) as mesh:
        await start_mesh(mesh, "eu-us")
        yield mesh


@pytest.fixture
def node(eu):
    return eu.nodes[0]


@pytest_asyncio.fixture(loop_scope="module")
async def client(node, tenant):
    async with meshmq.connect(f"{node.url}/{tenant.name}") as client:
        yield client


@pytest.fixture
def command(node, tenant):
    return partial(run, environment={"MESHMQ_URL": f"{node.http_url}/{tenant.name}"})


async def refusal(tenant, *request, **options):
    status, answer = await tenant.ask(*request, **options)
    return status, answer.get("code")


def changes_in(answer):
    return [(each["action"], each["kind"], each["name"]) for each in answer["changes"]]


async def test_an_exchange_is_made_changed_and_deleted_under_any_name(tenant):
    made = await tenant("PUT", ODD_PATH, {"type": "topic", "alternate": "other"})
    assert (made["name"], made["topic"]) == (ODD, topic_for(ODD, ""))
    schemas = (await tenant("GET", "openapi.json"))["components"]["schemas"]
    assert set(schemas["Exchange"]["properties"]) == set(made)
    assert await tenant("PUT", ODD_PATH, made) == made
    assert await tenant("PATCH", ODD_PATH, {"mesh": True}) == made | {"mesh": True}
    await tenant("PUT", "queues/q", {})
    bound = await tenant("POST", f"{ODD_PATH}/bind", {"queue": "q", "key": "a.#"})
    assert set(schemas["BindingChanged"]["properties"]) == set(bound)
    assert not (await tenant("POST", f"{ODD_PATH}/bind", bound))["changed"]
    assert await refusal(tenant, "PATCH", ODD_PATH, {"type": "fanout"}) == (409, "exchange-in-use")
    assert await refusal(tenant, "DELETE", f"{ODD_PATH}?if_unused=true") == (409, "exchange-in-use")
    for path, names in (ODD_PATH, ["q"]), ("queues/q", [ODD]):
        (group,) = (await tenant("GET", f"{path}/dependents"))["dependents"]
        assert group["names"] == names
    await tenant("DELETE", ODD_PATH)
    assert (await tenant("GET", "bindings"))["bindings"] == []
    for method in ("GET", "PATCH", "DELETE"):
        assert await refusal(tenant, method, ODD_PATH) == (404, "exchange-not-found")
    actions = [each["action"] for each in (await tenant("GET", "audit"))["audit"]]
    assert f"POST /api/v1/{ODD_PATH}/bind" in actions


async def test_bad_requests_name_their_cause(tenant):
    await tenant("PUT", "queues/q", {})
    bind = "POST", "exchanges/amq.headers/bind"
    for *request, status, code in [
        ("PUT", "exchanges/x", {"type": "round"}, 400, "invalid-setting"),
        ("PUT", "exchanges/x", {"alternate": "a\n"}, 400, "invalid-exchange-name"),
        ("PUT", "exchanges/%FF", {}, 400, "invalid-exchange-name"),
        ("DELETE", "exchanges/%FF", None, 400, "invalid-exchange-name"),
        ("PUT", "exchanges/amq.mine", {}, 403, "exchange-protected"),
        ("PATCH", "exchanges/amq.fanout", {"internal": True}, 403, "exchange-protected"),
        ("DELETE", "exchanges/amq.topic", None, 403, "exchange-protected"),
        ("POST", "exchanges/x/bind", {"queue": "q"}, 404, "exchange-not-found"),
        (*bind, {}, 400, "invalid-binding"),
        (*bind, {"queue": "q", "exchange": "amq.direct"}, 400, "invalid-binding"),
        (*bind, {"queue": "missing"}, 404, "queue-not-found"),
        (*bind, {"queue": "q", "key": 1}, 400, "invalid-setting"),
        (*bind, {"queue": "q", "arguments": {"a": [1]}}, 400, "invalid-binding"),
        (*bind, {"queue": "q", "arguments": {"a": {"base64": 1}}}, 400, "invalid-binding"),
        (*bind, {"queue": "q", "arguments": {"x-match": "some"}}, 400, "invalid-binding"),
    ]:
        assert await refusal(tenant, *request) == (status, code), request


async def test_changes_obey_their_conditions_and_none_is_silently_undone(node, tenant):
    async def send(method, headers, **settings):
        path = f"/api/v1/{tenant.path('exchanges/x')}"
        return (await node.request(method, path, json=settings, headers=headers))[0]

    assert [await send("PUT", {"If-None-Match": "*"}) for _ in range(2)] == [200, 412]
    assert await send("PATCH", {"If-Match": '"other"'}, mesh=True) == 412
    assert await send("DELETE", {"If-Match": '"other"'}) == 412
    settings = "mesh", "internal", "local"
    statuses = await asyncio.gather(*(send("PATCH", {}, **{each: True}) for each in settings))
    exchange = await tenant("GET", "exchanges/x")
    assert 200 in statuses
    assert [200 if exchange[each] else 412 for each in settings] == statuses


async def test_lists_are_paged_and_filtered(tenant):
    alike = [{"queue": "q", "arguments": {"n": number}} for number in range(5)]
    bindings = {"amq.headers": alike, "amq.direct": [{"exchange": "q", "key": "Needle"}]}
    file = {"queues": {"q": {}}, "exchanges": {"q": {}}, "bindings": bindings}
    await tenant("POST", "definitions", file)
    numbers, cursor = [], ""
    while cursor is not None:
        page = await tenant("GET", f"bindings?queue=q&limit=2&cursor={cursor}")
        numbers += [each["arguments"]["n"] for each in page["bindings"]]
        cursor = page["next_cursor"]
    assert sorted(numbers) == list(range(5))
    for query in ("exchange=q", "source=amq.direct", "search=needle"):
        (found,) = (await tenant("GET", f"bindings?{query}"))["bindings"]
        assert (found["exchange"], found["queue"]) == ("q", None)
    page = await tenant("GET", "exchanges?search=AMQ.&limit=3")
    assert [each["binding_count"] for each in page["exchanges"]] == [1, 0, 5]
    samples = await metrics.scrape(tenant.node)
    assert metrics.value(samples, "tenant_exchanges", tenant=tenant.name) == 1
    assert metrics.value(samples, "tenant_bindings", tenant=tenant.name) == 6


@pytest.mark.parametrize("form", ["yaml", "toml", "json"])
async def test_an_export_applies_to_another_tenant(node, tenant, form):
    await tenant("POST", "definitions", SHOP)
    assert await tenant("GET", "definitions") == SHOP
    assert (await tenant("POST", "definitions?prune=true", SHOP))["changes"] == []
    other = Tenancy(node, f"{tenant.name}-copy")
    _, text = await tenant.ask("GET", f"definitions?format={form}")
    await call(node, "PUT", f"tenants/{other.name}", {})
    body = {"json": text} if form == "json" else {"data": text}
    status, answer = await node.request("POST", f"/api/v1/{other.path('definitions')}", **body)
    assert status == 200, answer
    assert await other("GET", "definitions") == SHOP


async def test_only_pruning_removes_bindings_and_it_spares_what_is_local_or_passing(tenant):
    await tenant("POST", "definitions", SHOP)
    spared = {
        "queues": {"mine": {"local": True}, "worker": {"auto_delete": True}},
        "exchanges": {"replies": {"auto_delete": True}, "here": {"local": True}},
        "bindings": {
            "orders": [{"queue": "mine"}, {"queue": "worker"}, {"exchange": "here"}],
            "replies": [{"queue": "billing"}],
        },
    }
    await tenant("POST", "definitions", spared)
    assert (await tenant("POST", "definitions", spared))["changes"] == []
    assert await tenant("GET", "definitions") == SHOP
    less = SHOP | {"exchanges": {"orders": SHOP["exchanges"]["orders"]}}
    _, refused = await tenant.ask("POST", "definitions?prune=true", less)
    assert "bindings.orders.1: It needs exchange 'sizes', which pruning" in refused["message"]
    less["bindings"] = {"orders": SHOP["bindings"]["orders"][:1]}
    assert (await tenant("POST", "definitions", less))["changes"] == []
    assert changes_in(await tenant("POST", "definitions?prune=true", less)) == [
        *(("delete", "binding", each) for each in ("orders", "sizes", "unrouted")),
        *(("delete", "exchange", each) for each in ("sizes", "unrouted")),
    ]
    assert len((await tenant("GET", "bindings"))["bindings"]) == 5


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("bindings:\n  - {queue: q}", 1, "a list for each exchange"),
        ("bindings:\n  x: {queue: q}", 2, "must be a list"),
        ("bindings:\n  x:\n  - queue: q\n    key: #", None, "line 4: YAML takes what follows '#'"),
        ("bindings:\n  x:\n  - queue: q\n  - queue: q\n    key: 404", 5, "Put quotes"),
        ("bindings:\n  x:\n  - arguments: {a: []}\n    queue: q", 3, "argument 'a'"),
    ],
)
async def test_a_fault_in_a_binding_names_its_line(node, tenant, text, line, words):
    _, refused = await node.request("POST", f"/api/v1/{tenant.path('definitions')}", data=text)
    assert refused.get("line") == line
    assert words in f"{refused['message']} {refused['remedy']}"


@pytest.mark.slow
async def test_several_files_add_to_one_exchange_and_a_fault_changes_nothing(
    tenant, command, tmp_path
):
    first, second = tmp_path / "first.yaml", tmp_path / "second.toml"
    first.write_text("queues: {a: {}}\nexchanges: {x: {}}\nbindings:\n  x: [{queue: a}]\n")
    text = '[[bindings.x]]\nqueue = "a"\nkey = "k"\n[[bindings.x]]\nqueue = "{}"\n'
    second.write_text(text.format("missing"))
    assert "second.toml, line 4: " in (await command("apply", first, second)).error
    assert await refusal(tenant, "GET", "exchanges/x") == (404, "exchange-not-found")
    second.write_text(text.format("a"))
    assert "Made 4 changes" in (await command("apply", first, second)).text
    planned = (await command("apply", first, "--prune", "--dry-run")).text.splitlines()
    assert planned[0].startswith("- binding 'x'")
    assert [line.strip() for line in planned[1:3]] == ['queue: "a"', 'key: "k"']


async def test_a_forecast_and_a_trace_show_the_way_through_exchanges(node, tenant, client):
    async def forecast(key):
        answer = await tenant("GET", f"routes/{quote(topic_for('orders', key), safe='')}")
        queues = {each["queue"]: each["delivered"] for each in answer["queues"]}
        return [each["name"] for each in answer["exchanges"]], queues, answer["refusal"]

    def destinations(trace):
        bindings = (each for step in trace["exchanges"] for each in step["bindings"])
        return [each["queue"] or each["exchange"] for each in bindings]

    await tenant("POST", "definitions", SHOP)
    assert await forecast("other") == (["orders", "unrouted"], {"lost": True}, None)
    assert await forecast("order.eu") == (["orders", "sizes"], {"billing": True, "big": None}, None)
    for size, wanted in (2, ["billing", "sizes"]), (3, ["billing", "sizes", "big"]):
        receipt = await client.publish(topic_for("orders", "order.eu"), properties={"size": size})
        assert destinations(await tenant("GET", f"messages/{receipt.id}")) == wanted
    await client.queue("big").pause("publishing")
    assert "refused if its headers lead it there" in (await forecast("order.eu"))[2]
    assert (await tenant("GET", "routes/plain"))["exchanges"] == []

    for queues, wanted in (["big"], ["sizes", "big"]), ([], []):
        viewer = await put_user(node, tenant.name, "vi", role="viewer", queues=queues)
        _, trace = await tenant.ask("GET", f"messages/{receipt.id}", login=viewer)
        assert destinations(trace) == wanted


async def test_a_forecast_says_that_too_long_a_chain_would_be_refused(tenant):
    names = [f"x{at}" for at in range(EXCHANGES_PASSED_MAX + 2)]
    chain = {name: {"alternate": following} for name, following in pairwise(names)}
    await tenant("POST", "definitions", {"exchanges": chain | {names[-1]: {}}})
    assert (await tenant("GET", f"routes/{quote(topic_for('x0', ''), safe='')}"))["refusal"]


async def test_a_forecast_says_whether_an_exchange_reaches_another_site(us, tenant, client):
    async def barriers():
        answer = await tenant("GET", f"routes/{quote(topic_for('x', 'k'), safe='')}")
        return [(each["site"], each["exchange"], each["barrier"]) for each in answer["queues"]]

    file = {"queues": {"q": {}}, "exchanges": {"x": {"mesh": True}}}
    file["bindings"] = {"x": [{"queue": "q", "key": "k"}]}
    await call(us, "POST", "definitions", {"tenants": {tenant.name: file}})
    await client.exchange("x").create()
    assert await eventually(barriers) == [("us", "x", "not-mesh")]
    await client.exchange("x").update(mesh=True)
    assert await barriers() == [("us", "x", None)]
    await client.publish(topic_for("x", "k"))
    await queue_reaches(us, "q", tenant.name, depth=1)


async def test_a_user_publishes_only_to_the_exchanges_of_its_profile(node, tenant):
    await tenant("POST", "definitions", SHOP | {"profiles": {"shop": {"exchanges": ["ord*"]}}})
    login = await put_user(node, tenant.name, "till", profile="shop", exchanges=[">"])
    async with meshmq.connect(url_for(node, login)) as till:
        assert (await till.publish(topic_for("orders", "order.1"))).queues == 1
        with pytest.raises(meshmq.Refused, match="user's `exchanges`"):
            await till.publish(topic_for("unrouted", ""))
        with pytest.raises(meshmq.Refused, match="user's `role`"):
            await till.exchange("orders").delete()


def dial(node, tenant, user="guest", password="guest"):
    credentials = pika.PlainCredentials(user, password)
    return pika.BlockingConnection(
        pika.ConnectionParameters(node.host, node.amqp_port, tenant, credentials)
    )


def declare_billing(channel):
    """Returns the name of its exclusive queue."""
    arguments = {"x-dead-letter-exchange": "billing.dead", "x-queue-type": "quorum"}
    channel.exchange_declare("billing.dead", "fanout", durable=True)
    channel.queue_declare("billing.jobs", durable=True, arguments=arguments)
    channel.queue_bind("billing.jobs", "orders", "order.#")
    own = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(own, "billing.dead")
    return own


@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
async def test_what_a_client_declares_is_shown_exported_and_held_to_its_rights(node, tenant):
    await tenant("POST", "definitions", SHOP)
    names = ["billing.*", "amq.gen-*"]
    rights = {"exchanges": ["billing.*", "orders"], "queues": names, "declare": names}
    await put_user(node, tenant.name, "billing", local=True, **rights)
    with dial(node, tenant.name, "billing", PASSWORD) as connection:
        own = declare_billing(connection.channel())
        to_lost = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "lost"}
        for setting, attempt in [
            ("declare", lambda channel: channel.queue_delete("lost")),
            ("declare", lambda channel: channel.queue_unbind("billing", "orders", "order.*")),
            ("exchanges", lambda channel: channel.queue_bind(own, "unrouted")),
            ("subscribe", lambda channel: channel.queue_bind(own, "amq.topic", "#")),
            ("queues", lambda channel: channel.queue_declare("billing.x", arguments=to_lost)),
        ]:
            with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=f"403.*`{setting}`"):
                attempt(connection.channel())
        queue, jobs = [await tenant("GET", f"queues/{each}") for each in (own, "billing.jobs")]
        assert (queue["exclusive"], jobs["exclusive"]) == (True, False)
        assert (jobs["declared"]["type"], jobs["declared"]["durable"]) == ("quorum", True)
        (listed,) = (await tenant("GET", "clients"))["clients"]
        assert listed["protocol"] == "amqp091"
        measured = {each.labels.get("queue") for each in await metrics.scrape(node)}
        assert measured & {own, "billing.jobs"} == {"billing.jobs"}
        exported = await tenant("GET", "definitions")
        assert own not in str(exported)
        assert (await tenant("POST", "definitions?prune=true", exported))["changes"] == []

    other = f"{tenant.name}-copy"
    await call(node, "POST", "definitions", {"tenants": {other: exported}})
    with dial(node, other) as connection:
        declare_billing(connection.channel())
    assert await call(node, "GET", f"definitions?tenant={other}") == exported


async def test_the_python_clients_manage_an_exchange(node, tenant, client):
    binding = {"queue": "a/b", "arguments": {"raw": b"\xff", "n": 2**62}}

    def use_blocking_client():
        with meshmq.sync.connect(f"{node.url}/{tenant.name}") as blocking:
            exchange = blocking.exchange(ODD)
            assert ODD in [each["name"] for each in blocking.exchanges()]
            assert blocking.queue("a/b").bindings() == exchange.bindings() != []
            assert [exchange.unbind(**binding) for _ in range(2)] == [True, False]
            exchange.delete(if_unused=True)

    await client.queue("a/b").create()
    exchange = client.exchange(ODD)
    await exchange.create(type="headers")
    assert [await exchange.bind(**binding) for _ in range(2)] == [True, False]
    topic = (await exchange.describe())["topic"]
    assert (await client.publish(topic, properties=binding["arguments"])).queues == 1
    await asyncio.to_thread(use_blocking_client)
    with pytest.raises(meshmq.NotFound):
        await exchange.describe()


async def test_the_commands_make_bind_publish_and_delete(node, tenant, client, command):
    await client.queue("q").create()
    assert (await command("exchange", "create", ODD, "--type=headers", "--mesh")).status == 0
    binding = ODD, "q", "--argument=size:=3", "--argument=at=3"
    words = f"from exchange '{ODD}' to queue 'q', with at=\"3\" size=3"
    assert (await command("exchange", "bind", *binding)).text == f"Added a binding {words}.\n"
    assert f"from exchange '{ODD}', with" in (await command("queue", "show", "q")).text
    assert "headers decide" in (await command("trace", "--exchange", ODD)).text
    assert "no binding" in (await command("exchange", "unbind", *binding[:3])).error
    assert (await command("exchange", "unbind", *binding)).status == 0
    await client.exchange(ODD).bind(queue="q")
    sent = await command(
        "publish", "--exchange", ODD, "a.b", "hi", f"--url={node.url}/{tenant.name}"
    )
    assert "for 1 queue" in sent.text
    assert "to queue 'q'" in (await command("exchange", "show", ODD)).text
    assert "'q' will get no more" in (await command("exchange", "delete", ODD)).stderr
    assert ODD not in (await command("exchange", "list")).text
