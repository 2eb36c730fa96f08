"""Shows queues and topic endpoints as text."""

from meshmq_node.cli.common import quantities
from meshmq_node.cli.exchanges import binding_text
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
    if queue.get("exclusive"):
        states.append("one connection's")
    if queue.get("auto_delete"):
        states.append("auto-delete")
    if queue.get("home"):
        states.append(f"remote, at {queue['home']}")
    if queue["replay_state"] not in ("none", "complete"):
        states.append(f"replay {queue['replay_state']}")
    return [
        queue["name"],
        "-" if queue.get("home") else queue["access"],
        *(f"{count:,}" for count in counts),
        quantities.shown_age(queue["oldest_age_ms"]),
        ", ".join(states),
    ]


def paused_ends(queue: Document) -> list[str]:
    return [end for end in ("publishing", "delivery") if queue[f"{end}_paused"]]


def print_queue(queue: Document, bindings: list[Document]) -> None:
    rows = [(key, queue[key]) for key in ("name", "tenant", "kind")]
    rows += [("declared", _describe_declaration(queue))] if queue.get("declared") else []
    rows += _facts_at_home(queue) if queue.get("home") else _facts(queue)
    rows += [("", ""), *_settings(queue)]
    rows += [("binding", binding_text.incoming(each)) for each in bindings]
    output.say_table([(key.replace("_", " "), value) for key, value in rows])


def _describe_declaration(queue: Document) -> str:
    declared = queue["declared"]
    words = [declared["type"], "durable" if declared["durable"] else "transient"]
    words += ["exclusive to its connection"] if queue["exclusive"] else []
    return ", ".join([*words, *(f"{name}={each}" for name, each in declared["arguments"].items())])


def _facts_at_home(queue: Document) -> list[tuple[str, object]]:
    if (status := queue["home_status"]) is None:
        return [("problem", "{message} {remedy}".format(**queue["home_problem"]))]
    counts = "depth", "in_flight", "bytes", "consumers"
    return [
        *((f"{key} at home", f"{status[key]:,}") for key in counts),
        ("oldest", quantities.shown_age(status["oldest_age_ms"])),
        ("access", status["access"]),
        ("epoch", status["epoch"]),
        ("active at", ", ".join(status["active_sites"]) or "no site"),
    ]


def _facts(queue: Document) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = []
    rows += [(key, f"{queue[key]:,}") for key in ("depth", "in_flight", "scheduled", "bytes")]
    rows += [(key, f"{queue[key]:,}") for key in ("failing", "missed") if queue.get(key)]
    rows += [("oldest", quantities.shown_age(queue["oldest_age_ms"])), ("epoch", queue["epoch"])]
    for key, count in (queue["counters"] or {}).items():  # An outbox has none.
        rate = f" ({queue['rates'][key]:,.1f} a second)" if key in queue["rates"] else ""
        if (count and key != "missed") or rate or key == "redelivered":
            rows.append((key, f"{count:,}{rate}"))
    rows.append(("replay", describe_replay(queue)))
    return rows + [("consumer", _describe_consumer(each)) for each in queue["consumers"]]


def _settings(queue: Document) -> list[tuple[str, object]]:
    return [
        *queue_settings.rows(queue),
        ("paused", " and ".join(paused_ends(queue)) or "no"),
        *(("restriction", each) for each in queue.get("restrictions", ())),
        *(("subscription", each) for each in subscriptions_of(queue)),
    ]


def _describe_consumer(consumer: Document) -> str:
    state = f"active, {consumer['in_flight']:,} in flight" if consumer["active"] else "standing by"
    if consumer.get("passive"):
        state = f"only holding {consumer['in_flight']:,}"
    selector = f", selecting {consumer['selector']}" if consumer["selector"] else ""
    place = f"at site {consumer['site']}" if consumer.get("site") else f"on {consumer['node']}"
    return f"{consumer['client_id']} {place}, {state}{selector}"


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
