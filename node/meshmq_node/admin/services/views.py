"""Describes queues, outboxes and replays as the JSON that the API returns."""

from msgspec.structs import asdict, replace

from meshmq.units import format_time
from meshmq_consensus.membership import Membership
from meshmq_node.admin.services.management import Document
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.declaration import ClientDeclaration
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.replay import Replay, ReplayLog
from meshmq_node.statemachine.sites.remote_sites import Outbox


def queue(queue: Queue, membership: Membership, now_ms: int) -> Document:
    received, acknowledged = queue.meter.rates(now_ms)
    document = {
        "name": queue.name,
        "tenant": queue.tenant,
        "kind": queue.kind.label,
        **asdict(queue.settings),
        **_depth(queue.backlog, now_ms),
        "in_flight": queue.in_flight.count,
        "scheduled": queue.scheduled.count,
        "failing": queue.failing.count,
        "missed": queue.counters.missed,
        "epoch": queue.epoch,
        "rates": {"received": received, "acknowledged": acknowledged},
        "counters": asdict(queue.counters),
        "replay_state": queue.replay.state if queue.replay else "none",
        "replay": queue.replay and _replay(queue.replay),
        "exclusive": bool(queue.connection),
        "declared": queue.declaration and _declaration(queue.declaration),
        "restrictions": [],
        "home_status": None,
        "home_problem": None,
        "consumers": [
            {
                "client_id": consumer.client_id,
                "node": member.name if (member := membership.find(consumer.node)) else None,
                "site": consumer.site or None,
                "active": consumer.epoch != 0,
                "passive": consumer.is_passive,
                "epoch": consumer.epoch,
                "credit": consumer.credit,
                "in_flight": consumer.in_flight.count,
                "selector": consumer.selector or None,
            }
            for consumer in queue.consumers
        ],
    }
    if queue.kind is QueueKind.TOPIC_ENDPOINT:
        del document["subscriptions"]
        document["name"] = queue.kind.short_name(queue.name)
        document["subscription"] = next(iter(queue.settings.subscriptions), None)
    return document


def outbox(
    outbox: Outbox, max_bytes: int | None, max_messages: int | None, now_ms: int
) -> Document:
    """Describe an outbox with every key that a queue has, so that a list's rows have one shape."""
    as_queue = Queue(*outbox.place)
    as_queue.settings = replace(
        as_queue.settings, max_bytes=max_bytes, max_messages=max_messages, dead_letter_queue=None
    )
    as_queue.backlog, as_queue.counters.received = outbox.backlog, outbox.backlog.end
    return queue(as_queue, Membership(), now_ms) | {
        "kind": QueueKind.OUTBOX.label,
        "rates": None,
        "counters": None,
    }


def _declaration(declared: ClientDeclaration) -> Document:
    return {
        "type": "quorum" if declared.is_quorum else "classic",
        "durable": declared.is_durable,
        "arguments": dict(declared.arguments),
    }


def _depth(backlog: Backlog, now_ms: int) -> Document:
    age_ms = now_ms - backlog.arrival_ms(backlog.lowest) if backlog.count else None
    return {"depth": backlog.count, "bytes": backlog.bytes, "oldest_age_ms": age_ms}


def _replay(replay: Replay) -> Document:
    return {
        "state": replay.state,
        "scanned": replay.log_next - replay.log_start,
        "total": replay.log_end - replay.log_start,
        "replayed": replay.next - replay.start,
        "remaining": replay.held,
        "dead_lettered": replay.dead_lettered,
        "discarded": replay.discarded,
        "started_at": format_time(replay.started_ms),
        "reason": replay.failure,
    }


def replay_log(log: ReplayLog) -> Document:
    backlog = log.backlog
    return asdict(log.settings) | {
        "tenant": log.tenant,
        "depth": backlog.count,
        "bytes": backlog.bytes,
        "oldest_time": format_time(backlog.arrival_ms(backlog.lowest)) if backlog.count else None,
        "trimmed": log.trimmed,
    }
