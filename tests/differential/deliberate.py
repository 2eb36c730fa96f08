"""Where MeshMQ differs from RabbitMQ on purpose. docs/rabbitmq-differences.md gives the reasons.

Each has a sequence that pins what both brokers do. Random sequences skip a step that would show
one, since the brokers' states would part there.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from tests.differential.operation import Operation
from tests.differential.picture import is_expiring
from tests.differential.scripts import OTHER, TO_OTHER, Q, consume, declare, get, publish, reject
from tests.differential.wrong import WRONG


class Deliberate(NamedTuple):
    title: str  # As the docs have it.
    operations: list
    place: tuple  # Where to look in the last operation's results.
    theirs: object
    ours: object
    shows: Callable = lambda operation, picture: False

    def found_in(self, seen):
        """Return what is at `place`, or None."""
        with contextlib.suppress(LookupError):
            return functools.reduce(operator.getitem, self.place, seen)


def _argument(operation, name):
    return operation.get("arguments", {}).get(name)


def _expires_behind_another(operation, picture):
    flow = picture.flow(operation)
    queues = [queue for each, some in flow.published if is_expiring(each) for queue in some]
    queues += [each.queue for each in flow.returned if each.expiration == "0"]
    has_company = len(flow.published) + len(flow.returned) > 1
    return any(has_company or picture.ready(each) for each in queues)


def _may_be_refused(queue, picture):
    return picture.arguments(queue).get("x-overflow") == "reject-publish"


def _is_refused_in_part(operation, picture):
    published = picture.flow(operation).published
    queues = [queue for _, queues in published for queue in queues]
    is_several = len(queues) > 1 or operation.name == "tx.commit"
    return is_several and any(_may_be_refused(each, picture) for each in queues)


def _has_priority_in_quorum_queue(operation, picture):
    return any(
        "priority" in each.get("properties", {}) and any(map(picture.is_quorum, queues))
        for each, queues in picture.flow(operation).published
    )


def _has_two_faults(operation, picture):
    """Its arguments may be invalid, and its queue is missing or locked."""
    if not operation.get("arguments") or all(each.fields != operation.fields for each in WRONG):
        return False
    if (declared := picture.side.queues.get(operation.get("queue"))) is None:
        return operation.name in ("queue.bind", "basic.consume")
    return declared.get("exclusive") or operation.get("exclusive")


def _reroutes_a_transaction(operation, picture):
    kind, _, verb = operation.name.partition(".")
    is_change = kind in ("queue", "exchange") and verb != "purge" and not operation.get("passive")
    return is_change and picture.has_uncommitted_messages


def _ranks_standby_consumers(operation, picture):
    queue = picture.queue_of(operation)
    is_single = picture.arguments(queue).get("x-single-active-consumer")
    return is_single and picture.is_quorum(queue) and _argument(operation, "x-priority")


def _has_unused_delivery_limit(operation, picture):
    limit = _argument(operation, "x-delivery-limit")
    is_classic = _argument(operation, "x-queue-type") != "quorum"
    is_repeat = operation.get("queue") in picture.side.queues
    return isinstance(limit, str) or (limit is not None and is_classic and is_repeat)


def _requeues_past_a_limit(operation, picture):
    for queue in {each.queue for each in picture.flow(operation).returned}:
        is_limited = picture.arguments(queue).keys() & {"x-max-length", "x-max-length-bytes"}
        if is_limited and not _may_be_refused(queue, picture) and picture.counts[queue]["consumer"]:
            return True
    return False


def _requeues_out_of_order(operation, picture):
    returned = picture.flow(operation).returned
    for queue in filter(picture.is_quorum, {each.queue for each in returned}):
        own = [each for each in returned if each.queue == queue]
        is_mixed = any(each.is_redelivered or each.consumer != own[0].consumer for each in own)
        if queue in picture.with_returns or (len(own) > 1 and is_mixed):
            return True
    return False


def _requeues_and_publishes(operation, picture):
    flow = picture.flow(operation)
    reached = {queue for _, queues in flow.published for queue in queues}
    both = reached & {each.queue for each in flow.returned}
    return any(picture.counts[each]["consumer"] for each in both)


def _deletes_quorum_queue_if(operation, picture):
    has_condition = operation.get("if_empty") or operation.get("if_unused")
    return has_condition and picture.is_quorum(operation.get("queue"))


_FULL = declare(max_length=0, overflow="reject-publish")
_METHOD, _WAITING = ("reply", 0, "method"), ("queues", Q, "message")
_DECLARED, _CLOSED = "queue.declareok", "channel.close"

DELIBERATE = [
    Deliberate(
        "`x-overflow: reject-publish-dlx`",
        [declare(overflow="reject-publish-dlx")],
        *(_METHOD, _DECLARED, _CLOSED),
        lambda operation, _: _argument(operation, "x-overflow") == "reject-publish-dlx",
    ),
    Deliberate(
        "An `x-delivery-limit` that can have no effect",
        [declare(queue_type="quorum", delivery_limit="1")],
        *(_METHOD, _DECLARED, _CLOSED),
        _has_unused_delivery_limit,
    ),
    Deliberate(
        "A message that expires behind others",
        [declare(), publish(), publish(expiration="0")],
        *(_WAITING, 2, 1),
        _expires_behind_another,
    ),
    Deliberate(
        "A message for several queues, of which one refuses it",
        [
            *(declare(), _FULL.but(queue=OTHER)),
            *(Operation(1, "queue.bind", queue=each, exchange="amq.fanout") for each in (Q, OTHER)),
            publish(exchange="amq.fanout"),
        ],
        *(_WAITING, 1, 0),
        _is_refused_in_part,
    ),
    Deliberate(
        "Priorities in a quorum queue",
        [declare(queue_type="quorum"), publish("first", priority=1), publish("second"), get()],
        *(("reply", 0, "body"), b"first", b"second"),
        _has_priority_in_quorum_queue,
    ),
    Deliberate(
        "Requeued messages that exceed `x-max-length`",
        [
            *(declare(max_length=1), consume(1, "a"), publish("first"), publish("second")),
            Operation(1, "basic.recover", requeue=True),
        ],
        *(("consumer 1 a", 0, "body"), b"second", b"first"),
        _requeues_past_a_limit,
    ),
    Deliberate(
        "A dead letter that goes from one quorum queue to another",
        [
            *(declare(OTHER, queue_type="quorum"), declare(queue_type="quorum", **TO_OTHER)),
            *(publish(), get(), reject(requeue=False), get(OTHER)),
        ],
        *(("reply", 0, "redelivered"), True, False),
    ),
    Deliberate(
        "The order of requeued messages in a quorum queue",
        [
            *(declare(queue_type="quorum"), publish("first"), publish("second"), get(), get(Q, 3)),
            *(reject(3, requeue=True), reject(1, requeue=True), get()),
        ],
        *(("reply", 0, "body"), b"second", b"first"),
        _requeues_out_of_order,
    ),
    Deliberate(
        "Deleting a quorum queue with `if_empty` or `if_unused`",
        [declare(queue_type="quorum"), Operation(1, "queue.delete", queue=Q, if_empty=True)],
        *(_METHOD, "connection.close", "queue.deleteok"),
        _deletes_quorum_queue_if,
    ),
    Deliberate(
        "A transaction, of which a queue refuses a part",
        [
            *(declare(max_length=1, overflow="reject-publish"), Operation(1, "tx.select")),
            *(publish(), publish(), Operation(1, "tx.commit")),
        ],
        *(_WAITING, 1, 0),
    ),
    Deliberate(
        "A transaction that requeues a message and publishes to its queue",
        [
            *(declare(), publish("old"), consume(1, "a"), Operation(1, "tx.select")),
            *(reject(requeue=True), publish("new"), Operation(1, "tx.commit")),
        ],
        *(("consumer 1 a", 0, "body"), b"new", b"old"),
        _requeues_and_publishes,
    ),
    Deliberate(
        "Queues or bindings that change during a transaction",
        [
            *(declare(), Operation(1, "tx.select"), publish(exchange="amq.fanout")),
            Operation(1, "queue.bind", queue=Q, exchange="amq.fanout"),
            Operation(1, "tx.commit"),
        ],
        *(_WAITING, 0, 1),
        _reroutes_a_transaction,
    ),
    Deliberate(
        "`x-priority` among a quorum queue's single active consumers",
        [
            declare(queue_type="quorum", single_active_consumer=True),
            *(consume(1, "a"), consume(3, "b", arguments={"x-priority": 1}), publish()),
        ],
        *(("consumer 3 b", 0, "body"), b"m", None),
        _ranks_standby_consumers,
    ),
    Deliberate(
        "`x-max-priority: 0`",
        [declare(max_priority=0), publish("first"), publish("second", priority=1), get()],
        *(("reply", 0, "body"), b"second", b"first"),
        lambda operation, _: _argument(operation, "x-max-priority") == 0,
    ),
    Deliberate(
        "The headers `CC` and `BCC`",
        [declare(), publish(key=OTHER, headers={"CC": [Q]})],
        *(_WAITING, 1, 0),
    ),
    Deliberate(
        "An unknown queue argument that starts with `x-`",
        [declare(unknown=1)],
        *(_METHOD, _DECLARED, _CLOSED),
    ),
    Deliberate("Streams", [declare(queue_type="stream")], _METHOD, _DECLARED, _CLOSED),
    Deliberate(
        "Names of queues",
        [declare("diff.*").but(exclusive=True)],
        *(_METHOD, _DECLARED, _CLOSED),
    ),
    Deliberate(
        "Long routing keys",
        [publish(key="k" * 255, exchange="amq.direct")],
        *(("reply", 0, "reply_code"), None, 406),
    ),
    Deliberate(
        "A table or an array in a binding's arguments",
        [
            declare(),
            Operation(1, "queue.bind", queue=Q, exchange="amq.match", arguments={"h": [1]}),
        ],
        *(_METHOD, "queue.bindok", _CLOSED),
    ),
    Deliberate(
        "Properties in an unusual form",
        [declare(), publish(expiration="+03600000"), get()],
        *(("reply", 0, "expiration"), "3600000", "+03600000"),
    ),
    Deliberate(
        "What a lasting queue discards, if no exchange takes it",
        [
            Operation(1, "queue.purge", queue="#DEAD_MSG_QUEUE"),
            *(declare(), publish("rejected"), get(), reject(requeue=False)),
            Operation(1, "basic.get", queue="#DEAD_MSG_QUEUE"),
        ],
        *(("reply", 0, "body"), None, b"rejected"),
    ),
    Deliberate(
        "A method with two faults",
        [consume(1, "a", arguments={"x-priority": "high"})],
        *(("reply", 0, "reply_code"), 404, 406),
        _has_two_faults,
    ),
    Deliberate(
        "A quorum queue's count of consumers",
        [declare(queue_type="quorum"), publish(), get()],
        *(("queues", Q, "consumer"), 1, 0),
    ),
]


def shown_by(operation, picture):
    return next((each for each in DELIBERATE if each.shows(operation, picture)), None)


def comparable(side):
    """Return a step's results, less a quorum queue's count of consumers where that differs."""
    got = {
        each.queue
        for channel in side.channels.values()
        for each in channel.held
        if each.consumer not in channel.consumers
    }
    blurred = {
        queue
        for queue, declared in side.queues.items()
        if _argument(declared, "x-queue-type") == "quorum"
        and (queue in got or _argument(declared, "x-single-active-consumer"))
    }
    seen = dict(side.seen)
    seen["queues"] = {
        queue: counts | {"consumer": None} if queue in blurred else counts
        for queue, counts in seen["queues"].items()
    }
    if seen.get("reply", [{}])[0].get("queue") in blurred:
        seen["reply"] = [seen["reply"][0] | {"consumer_count": None}]
    return seen
