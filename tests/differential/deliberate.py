"""Where MeshMQ differs from RabbitMQ on purpose. docs/rabbitmq-differences.md gives the reasons.

Each has a sequence that pins what both brokers do. Random sequences skip a step that would show
one, since the brokers' states would part there.
"""

from collections.abc import Callable
from typing import NamedTuple

from tests.differential.operation import Operation
from tests.differential.picture import is_expiring
from tests.differential.scripts import OTHER, Q, consume, declare, get, publish


class Deliberate(NamedTuple):
    title: str  # As the docs have it.
    operations: list
    place: tuple  # Where to look in the last operation's results.
    theirs: object
    ours: object
    shows: Callable = lambda operation, picture: False


def _argument(operation, name):
    return operation.get("arguments", {}).get(name)


def _expires_behind_another(operation, picture):
    published = picture.flow(operation).published
    return any(is_expiring(each) and any(map(picture.ready, queues)) for each, queues in published)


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
    is_missing = operation.get("queue") not in picture.side.queues
    return is_missing and isinstance(_argument(operation, "x-priority"), str)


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
        "`x-delivery-limit` that is not a number",
        [declare(queue_type="quorum", delivery_limit="1")],
        *(_METHOD, _DECLARED, _CLOSED),
        lambda operation, _: isinstance(_argument(operation, "x-delivery-limit"), str),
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
    """Return a step's results, less the count of consumers where RabbitMQ's includes a get."""
    got = {each.queue for channel in side.channels.values() for each in channel.held if not each.consumer}
    blurred = {
        queue
        for queue, declared in side.queues.items()
        if queue in got and _argument(declared, "x-queue-type") == "quorum"
    }
    seen = dict(side.seen)
    seen["queues"] = {
        queue: counts | {"consumer": None} if queue in blurred else counts
        for queue, counts in seen["queues"].items()
    }
    if seen.get("reply", [{}])[0].get("queue") in blurred:
        seen["reply"] = [seen["reply"][0] | {"consumer_count": None}]
    return seen
