"""The commands that look inside queues, and those for topic endpoints and replay."""

import json
import pty
from functools import partial

import pytest
import pytest_asyncio

from meshmq import units
from meshmq_node.cli.common import quantities
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, depth, get_queue, put_queue, queue_reaches, start_site
from tests.support.browsing import browse, ids_in, queue_subpath
from tests.support.command_line import ended, line_with, run, started
from tests.support.load import drain, publish_all, take
from tests.support.logs import checked_logs
from tests.support.meshes import connect
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _lone(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("lone")) as mesh:
        await start_site(mesh, 1)
        yield mesh


@pytest.fixture
def node(_lone):
    with checked_logs(_lone):
        yield _lone.nodes[0]


@pytest_asyncio.fixture(loop_scope="module")
async def client(node):
    async with connect(node) as client:
        yield client
    await node.request("DELETE", "/api/v1/replay-log")


@pytest.fixture
def manage(node):
    return partial(run, environment={"MESHMQ_URL": node.http_url, "TZ": "XYZ-2"})


@pytest.fixture
def native(node):
    return partial(run, environment={"MESHMQ_URL": node.url, "TZ": "XYZ-2"})


async def typing(key: bytes, command, *words):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(key + b"\n")
        return await command(*words, stdin=stdin)


def rows(result) -> list[str]:
    return [" ".join(line.split()) for line in result.text.splitlines()]


async def test_every_setting_is_typed_as_people_do_and_can_be_cleared(node, manage, name):
    await put_queue(node, f"{name}-dead")
    words = (
        *("queue", "create", name, "--access=non-exclusive", "--order-by-key", "--json"),
        *("--max-bytes", "1 GiB", "--overflow=drop-oldest", "--ttl=1h30m", "--selector=n > 1"),
        *("--max-redeliveries=0", "--redelivery-delay=500ms", "--redelivery-delay-max=2m"),
        *("--ack-timeout=30s", f"--dead-letter-queue={name}-dead"),
    )
    wanted = {
        "order_by_key": True,
        "max_bytes": 2**30,
        "overflow": "drop-oldest",
        "ttl_ms": 5_400_000,
        "selector": "n > 1",
        "max_redeliveries": 0,
        "redelivery_delay_ms": 500,
        "redelivery_delay_max_ms": 120_000,
        "ack_timeout_ms": 30_000,
        "dead_letter_queue": f"{name}-dead",
    }
    assert wanted.items() <= (await manage(*words)).document.items()
    assert (await manage(*words)).status == 0
    shown = rows(await manage("queue", "show", name))
    assert {"ttl 1h30m", "max redeliveries 0", "order by key yes"} <= set(shown)
    clearing = "--ttl=none", "--selector=none", "--dead-letter-queue=none", "--no-order-by-key"
    cleared = await manage("queue", "update", name, *clearing, "--last-value=none", "--json")
    wanted |= {"ttl_ms": None, "selector": None, "dead_letter_queue": None, "order_by_key": False}
    assert (wanted | {"last_value": "none"}).items() <= cleared.document.items()


@pytest.mark.parametrize("group", ["queue", "endpoint"])
async def test_the_owner_and_open_to_all_are_set_shown_and_cleared(manage, name, group):
    rights = "--owner=ann", "--open-to-all"
    made = (await manage(group, "create", name, "--subscribe=none", *rights, "--json")).document
    assert (made["owner"], made["open_to_all"]) == ("ann", True)
    shown = set(rows(await manage(group, "show", name)))
    assert {"owner ann", "open to all yes", "subscription none"} <= shown
    assert "1 to 200 characters" in (await manage(group, "update", name, "--owner=")).error
    kept = (await manage(group, "update", name, "--no-open-to-all", "--json")).document
    assert (kept["owner"], kept["open_to_all"]) == ("ann", False)
    assert (await manage(group, "update", name, "--owner=none", "--json")).document["owner"] is None
    assert not [row for row in rows(await manage(group, "show", name)) if row.startswith("owner")]


@pytest.mark.parametrize("duration_ms", [0, 1, 999, 64_000, 90_061_001])
async def test_a_duration_is_shown_as_it_may_be_typed(duration_ms):
    assert units.parse_duration_ms(quantities.shown_duration(duration_ms)) == duration_ms


async def test_either_end_is_paused_and_show_tells_of_consumers(node, client, manage, name):
    await put_queue(node, name, name)
    await publish_all(client, name, 2)
    assert "has delivery paused" in (await manage("queue", "pause", name)).text
    await manage("queue", "pause", name, "--publishing")
    assert (await node.request("POST", f"/TOPIC/{name}"))[1]["code"] == "queue-paused"
    async with client.consume(name) as consumer, client.consume(name):
        assert (await get_queue(node, name))["in_flight"] == 0
        assert "has publishing paused" in (await manage("queue", "resume", name, "--delivery")).text
        await (await take(consumer, 2))[0].nack(confirm=True)
        shown = rows(await manage("queue", "show", name))
    who = f"consumer {client.client_id} on {node.name}"
    assert {f"{who}, active, 2 in flight", f"{who}, standing by", "redelivered 1"} <= set(shown)
    assert "has nothing paused" in (await manage("queue", "resume", name)).text


async def test_browsing_pages_and_prints_nothing_harmful(node, client, manage, name):
    await put_queue(node, name, name)
    body = b"\x1b[2J\xff" + bytes(3_000_000)
    odd = (await client.publish(name, body, key="\n", properties={"n": 1})).id
    ids = await publish_all(client, name, 1200)
    browsing = partial(manage, "queue", "browse", name)
    assert [each["id"] for each in (await browsing("--limit=none", "--json")).documents] == [
        odd,
        *ids,
    ]
    some = await browsing("--limit=2")
    _, first, second = rows(some)
    assert "key \\n \\x1b[2J\\xff" in first and first.endswith("(3,000,005 bytes)")
    assert second.startswith(ids[0]) and "raise --limit" in some.stderr
    assert len(rows(await browsing("--selector=n = 1"))) == 2
    assert (await manage("queue", "show-message", name, odd, "--raw")).stdout == body
    assert f"topic {name}" in rows(await manage("queue", "show-message", name, ids[0]))
    assert await depth(node, name) == 1201


async def test_messages_are_copied_moved_and_sent_back(node, client, manage, name):
    other = f"{name}/other"
    await put_queue(node, name, name)
    await put_queue(node, other)
    ids = await publish_all(client, name, 5)
    assert "Copied" in (await manage("queue", "copy", name, ids[0], f"--to={other}")).text
    mistyped = await manage("queue", "move", name, ids[1], ids[4] + "0", f"--to={other}")
    assert ids[4] + "0" in mistyped.error and await depth(node, name) == 5
    await manage("queue", "move", name, ids[1], f"--to={other}")
    assert await ids_in(node, queue_subpath(other)) == ids[:2]
    async with client.consume(name) as consumer:
        for message in await take(consumer, 4):
            await message.reject()
    assert f"rejected in {name}" in (await manage("queue", "browse", "#DEAD_MSG_QUEUE")).text
    sending = partial(manage, "queue", "send-back")
    assert (await sending("#DEAD_MSG_QUEUE", ids[4])).text == (
        f"Sent back {ids[4]} to queue '{name}'.\n"
    )
    assert (await sending(f"--origin={name}", "--dry-run")).text == "Would send back 3 messages.\n"
    await call(node, "PATCH", queue_subpath(name), {"max_messages": 3})
    partly = await sending(f"--origin={name}")
    assert partly.stdout == b"Sent back 2 messages.\n" and "1 message stayed" in partly.error
    assert await ids_in(node, queue_subpath(name)) == [ids[4], ids[0], ids[2]]


@pytest.mark.parametrize(
    ("words", "stake", "queued", "logged"),
    [
        ("queue purge NAME", "holds 3 messages", 0, 3),
        ("queue delete-message NAME ID", "deletes 1 message", 2, 3),
        ("queue update NAME --overflow=drop-oldest --max-messages=1", "oldest 2 of its 3", 1, 3),
        ("replay start NAME --after ID", "delete 3 messages from queue", 2, 3),
        ("replay-log trim --all", "delete 3 messages", 3, 0),
        ("replay-log set --max-age=1ms", "drop the 3 from before", 3, 0),
        ("replay-log set --max-bytes=1500", "holds 3 messages, and would drop", 3, 1),
    ],
)
async def test_a_command_that_destroys_messages_counts_and_asks(
    node, client, manage, name, words, stake, queued, logged
):
    await call(node, "PUT", "replay-log", {})
    await put_queue(node, name, name)
    ids = await publish_all(client, name, 3, size=1000)
    words = words.replace("NAME", name).replace("ID", ids[0]).split()
    unasked = (await manage(*words)).error
    assert stake in unasked and "Pass --yes" in unasked
    assert await ids_in(node, queue_subpath(name)) == await ids_in(node, "replay-log") == ids
    agreed = await typing(b"y", manage, *words)
    assert agreed.status == 0 and stake in agreed.stderr
    await queue_reaches(node, name, depth=queued)

    async def is_trimmed() -> bool:
        return (await call(node, "GET", "replay-log"))["depth"] == logged

    await eventually(is_trimmed)


async def test_setting_the_replay_log_keeps_what_has_no_flag(node, client, manage):
    await call(node, "PUT", "replay-log", {"paused": True, "local": True})
    log = (await manage("replay-log", "set", "--max-bytes=5MB", "--json")).document
    assert (log["max_bytes"], log["paused"], log["local"]) == (5_000_000, True, True)


async def test_scheduled_messages_are_listed_and_cancelled(node, manage, native, name):
    await put_queue(node, name, name)
    publishing = partial(native, "publish", name, "x", "--json")
    at = await publishing("--deliver-at=2999-01-01 12:00")
    assert "2999-01-01T10:00:00.000Z" in json.loads(at.stderr)["note"]
    delayed = (await publishing("--delay=1h")).document["id"]
    now = (await publishing("--priority=9", "--key=k", "--ttl=1d")).document["id"]
    first, _, third = await browse(node, queue_subpath(name))
    assert first["deliver_at"] == "2999-01-01T10:00:00.000Z"
    assert (third["priority"], third["key"]) == (9, "k")
    times = [units.parse_time_ms(third[key], local=False) for key in ("time", "expires_at")]
    assert times[1] - times[0] == 86_400_000
    listed = (await manage("queue", "scheduled", name, "--json")).documents
    assert [each["id"] for each in listed] == [at.document["id"], delayed]
    assert "not scheduled" in (await manage("queue", "cancel", name, delayed, now, "-y")).error
    assert (await typing(b"n", manage, "queue", "cancel", name, delayed)).status == 1
    assert await depth(node, name) == 3
    await manage("queue", "cancel", name, delayed, "--yes")
    assert await ids_in(node, queue_subpath(name)) == [at.document["id"], now]


async def test_the_replay_log_is_changed_one_setting_at_a_time(client, manage, name):
    log = partial(manage, "replay-log")
    assert "Created" in (await log("set", "--max-bytes=400MB", f"--subscribe={name}")).text
    ids = await publish_all(client, name, 2)
    await log("set", "--max-age=7d")
    wanted = {"depth 2", "max bytes 400,000,000", "max age 7d", f"subscription {name}"}
    assert wanted <= set(rows(await log("show")))
    assert [line.split()[0] for line in rows(await log("browse"))] == ["ID", *ids]
    assert "would delete 2" in (await log("trim", "--before=2999-01-01", "--dry-run")).text
    assert (await log("set", "--all-topics", "--json")).document["subscriptions"] == []
    assert "holds 2 messages" in (await log("delete")).error
    assert (await log("delete", "--yes")).text == "Deleted the replay log and 2 messages.\n"


async def test_a_replay_is_counted_followed_and_cancelled(node, client, manage, name):
    await call(node, "PUT", "replay-log", {"subscriptions": [name]})
    ids = await publish_all(client, name, 3)
    await put_queue(node, name, name)
    counted = await manage("replay", "start", name, "--from=2020-06-01", "--dry-run")
    assert counted.text.endswith("and replay 3.\n") and "2020-05-31T22:00:00.000Z" in counted.stderr
    ancient = "replay", "start", name, "--until=2020-06-01T00:00:00Z", "--keep-existing", "--wait"
    assert "complete: 0 messages replayed" in (await manage(*ancient)).text
    async with started("replay", "start", name, "-y", "--wait", f"--url={node.http_url}") as waiter:
        await line_with(waiter.stderr, "3 still to be consumed. There is no consumer.")
        assert [message.id for message in await drain(node.url, name)] == ids
        assert "complete: 3 messages replayed" in (await ended(waiter)).text
    await call(node, "POST", queue_subpath(name, "/replay"), {})
    await queue_reaches(node, name, replay_state="pending")
    assert "holds 3 replayed messages" in (await manage("replay", "cancel", name)).error
    assert "Cancelled" in (await manage("replay", "cancel", name, "--yes")).text
    assert "It was cancelled." in (await manage("replay", "status", name)).error


async def test_a_topic_endpoint_from_creation_to_deletion(node, client, manage, native, name):
    await call(node, "PUT", "replay-log", {})
    endpoint = partial(manage, "endpoint")
    assert "Created topic endpoint" in (await endpoint("create", name, "--subscribe=none")).text
    assert "other subscription" in (await endpoint("create", name, f"--subscribe={name}")).error
    await endpoint("update", name, f"--subscribe={name}")
    await publish_all(client, name, 2)
    assert any(line.startswith(f"{name} exclusive 2") for line in rows(await endpoint("list")))
    assert "Deleted 2 messages" in (await endpoint("purge", name, "--yes")).text
    await manage("replay", "start", name, "--endpoint", "--yes")
    assert (await native("consume", "--endpoint", name, "--count=2", "--raw")).text == "01"
    assert "replay complete: 2 messages replayed" in rows(await endpoint("show", name))
    assert "Deleted topic endpoint" in (await endpoint("delete", name, "--yes")).text


async def test_consuming_with_a_selector_or_a_replay(node, client, native, name):
    await call(node, "PUT", "replay-log", {})
    await put_queue(node, name, name)
    ids = [(await client.publish(name, b"%d" % n, properties={"n": n})).id for n in range(3)]
    consuming = partial(native, "consume", name, "--raw")
    assert (await consuming("--selector=n = 1", "--count=1")).text == "1"
    assert "holds 2 messages" in (await consuming("--replay")).error
    assert (await consuming(f"--replay-after={ids[0]}", "--count=2", "--yes")).text == "12"
    assert await depth(node, name) == 0


async def test_a_look_without_acknowledging_is_no_failed_attempt(node, client, native, name):
    await put_queue(node, name, name, max_redeliveries=0)
    await publish_all(client, name, 3)
    assert (await native("consume", name, "--no-ack", "--count=2", "--raw")).text == "01"
    assert [each["failures"] for each in await browse(node, queue_subpath(name))] == [0, 0, 0]


async def test_a_temporary_queue_lasts_as_long_as_the_command(node, client, name):
    words = "consume", "--temporary", f"--subscribe={name}", "--count=1", f"--url={node.url}"
    async with started(*words) as consumer:
        await line_with(consumer.stderr, "Bound to temporary queue '#P2P/QTMP/")
        assert (await client.publish(name, b"x")).queues == 1
        assert (await ended(consumer)).text == f"{name}\tx\n"
    assert (await client.publish(name)).queues == 0


async def test_a_consumer_says_when_it_stands_by_and_when_it_is_active(node, client, name):
    await put_queue(node, name, name)
    async with client.consume(name) as first, started("consume", name, "--url", node.url) as second:
        await line_with(second.stderr, "Standing by")
        await first.close()
        await line_with(second.stderr, "Now active")


@pytest.mark.parametrize(
    ("words", "part"),
    [
        ("queue create q --ttl=30", "30s or 30ms"),
        ("queue create q --max-bytes=lots", "20MB"),
        ("queue create q --max-redeliveries=-1", "0 or more"),
        ("queue create q --selector=a==1", "position 2"),
        ("queue update q", "Give a setting"),
        ("queue delete-message q ..", "not a message's id"),
        ("queue send-back q 1 --dry-run", "neither"),
        ("endpoint create e", "--subscribe"),
        ("endpoint create e --subscribe=a --subscribe=b", "one subscription"),
        ("replay start q --from=yesterday", "2026-03-01 14:30"),
        ("replay start q --from=2026-03-01T00:00Z --after=1", "one of"),
        ("replay-log trim", "--before"),
        ("replay-log show", "no replay log"),
        ("publish a x --priority=10", "0<=x<=9"),
        ("publish a x --delay=1s --deliver-at=2999-01-01T00:00Z", "one of"),
        ("consume", "QUEUE"),
        ("consume q --subscribe=a", "--temporary"),
    ],
)
async def test_bad_input_is_one_line(manage, native, words, part):
    command = native if words.startswith(("publish", "consume")) else manage
    assert part in (await command(*words.split())).error
