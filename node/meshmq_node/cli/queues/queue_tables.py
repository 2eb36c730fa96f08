"""Shows queues and topic endpoints as text."""

from meshmq_node.cli.common import quantities
from meshmq_node.cli.queues import queue_settings
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Document


def subscriptions_of(queue: Document) -> list[str]:
    return list(queue["subscriptions"]) if "subscriptions" in queue else [queue["subscription"]]


def print_list(queues: list[Document]) -> None:
    heading = "NAME", "ACCESS", "DEPTH", "BYTES", "CONSUMERS", "SUBSCRIPTIONS", "OLDEST", "STATE"
    output.say_table([heading, *map(_row, queues)])


def _row(queue: Document) -> list[str]:
    counts = queue["depth"], queue["bytes"], len(queue["consumers"]), len(subscriptions_of(queue))
    states = [f"{end} paused" for end in paused_ends(queue)]
    states += [f"{queue[key]:,} {key}" for key in ("missed", "failing") if queue.get(key)]
    if queue["replay_state"] not in ("none", "complete"):
        states.append(f"replay {queue['replay_state']}")
    return [
        queue["name"],
        queue["access"],
        *(f"{count:,}" for count in counts),
        quantities.shown_age(queue["oldest_age_ms"]),
        ", ".join(states),
    ]


def paused_ends(queue: Document) -> list[str]:
    return [end for end in ("publishing", "delivery") if queue[f"{end}_paused"]]


def print_queue(queue: Document) -> None:
    rows = [(key, queue[key]) for key in ("name", "tenant", "kind")]
    rows += [(key, f"{queue[key]:,}") for key in ("depth", "in_flight", "scheduled", "bytes")]
    rows += [(key, f"{queue[key]:,}") for key in ("failing", "missed") if queue.get(key)]
    rows += [("oldest", quantities.shown_age(queue["oldest_age_ms"])), ("epoch", queue["epoch"])]
    for key, count in (queue["counters"] or {}).items():  # An outbox has none.
        rate = f" ({queue['rates'][key]:,.1f} a second)" if key in queue["rates"] else ""
        if (count and key != "missed") or rate or key == "redelivered":
            rows.append((key, f"{count:,}{rate}"))
    rows.append(("replay", describe_replay(queue)))
    rows += [("consumer", _describe_consumer(each)) for each in queue["consumers"]]
    rows += [("", ""), *_settings(queue)]
    output.say_table([(key.replace("_", " "), value) for key, value in rows])


def _settings(queue: Document) -> list[tuple[str, object]]:
    return [
        *queue_settings.rows(queue),
        ("paused", " and ".join(paused_ends(queue)) or "no"),
        *(("restriction", each) for each in queue.get("restrictions", ())),
        *(("subscription", each) for each in subscriptions_of(queue)),
    ]


def _describe_consumer(consumer: Document) -> str:
    state = f"active, {consumer['in_flight']:,} in flight" if consumer["active"] else "standing by"
    selector = f", selecting {consumer['selector']}" if consumer["selector"] else ""
    return f"{consumer['client_id']} on {consumer['node']}, {state}{selector}"


def describe_replay(queue: Document) -> str:
    if (replay := queue["replay"]) is None:
        return "none"
    state, replayed = replay["state"], f"{output.counted(replay['replayed'], 'message')} replayed"
    for key in ("dead_lettered", "discarded"):
        replayed += f", {replay[key]:,} {key.replace('_', '-')}" if replay.get(key) else ""
    if state == "active":
        return f"active: {replay['scanned']:,} of {replay['total']:,} read, {replayed}"
    if state == "pending":
        return f"pending: {replayed}, {replay['remaining']:,} still to be consumed"
    reason = f". {replay['reason'].removesuffix('.')}" if replay["reason"] else ""
    return f"{state}: {replayed}{reason}"
