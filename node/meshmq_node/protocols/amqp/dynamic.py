"""AMQP's dynamic nodes, which the broker names for a client: reply queues and temporary topics.

A reply queue subscribes to a topic of its own name, and that topic is its address. A topic can be
reached from every site, while the name of a queue cannot.
"""

import secrets
from collections.abc import Callable

from meshmq.envelope import StampedRun
from meshmq.errors import Problem
from meshmq.wire import QueueDeclaration
from meshmq_node.delivery.binding import Binding
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.amqp.conditions import unsupported
from meshmq_node.protocols.amqp.value_types import Described, Map
from meshmq_node.statemachine.access.rights import TEMPORARY_TOPIC_PREFIX
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.queues.kinds import QueueKind

_LIFETIMES = 0x2B, "amqp:delete-on-close:list", 0x2C, "amqp:delete-on-no-links:list"


def new_name(login: Login) -> str:
    return QueueKind.TEMPORARY.queue_name(f"{login.user_hash}/{secrets.token_hex(12)}")


def new_topic(login: Login) -> str:
    return f"{TEMPORARY_TOPIC_PREFIX}{login.user_hash}/{secrets.token_hex(12)}"


def check(node_properties: Map) -> None:
    """Raises Refused."""
    policy = node_properties.get("lifetime-policy")
    if policy is not None and not (type(policy) is Described and policy.descriptor in _LIFETIMES):
        message = (
            "A dynamic node ends with the link that made it, and has no other lifetime-policy."
        )
        raise unsupported("lifetime-policy", message, "Use delete-on-close.")


class ReplyQueue:
    """A reply queue that a sending link has made, as JMS clients do, for another link to consume.

    A temporary queue lasts only while its owner is bound to it. So whenever no link consumes the
    queue, this object binds as a placeholder consumer that never takes a message.
    """

    has_room = False

    def __init__(
        self,
        gateway: Gateway,
        login: Login,
        owner: bytes,
        name: str,
        ready: Callable[[], None],
        fail: Callable[[Problem], None],
    ) -> None:
        """`ready` and `fail` tell the link that made the queue that it exists, or has ended."""
        self.name = name
        self._gateway = gateway
        self._login = login
        self._owner = owner
        self._ready: Callable[[], None] | None = ready
        self._fail = fail
        self._fail_consumer: Callable[[Problem], None] | None = None
        self._is_deleted = False
        self._binding = self._bind(QueueDeclaration((name,)))

    @property
    def has_consumer(self) -> bool:
        return self._fail_consumer is not None

    def hand_over(self, fail_consumer: Callable[[Problem], None]) -> None:
        """Unbind, so that a receiving link can bind. Deleting the queue then fails that link."""
        self._fail_consumer = fail_consumer
        self._gateway.queues.unbind(self._binding)

    def take_back(self) -> None:
        self._fail_consumer = None
        if not self._is_deleted:
            self._binding = self._bind(None)

    def delete(self) -> None:
        self._is_deleted = True
        if self._fail_consumer is not None:
            self._fail_consumer(Problem("queue-not-found", "The temporary queue was deleted."))
            self._binding = self._bind(None)
        self._gateway.queues.unbind(self._binding, is_final=True)

    def _bind(self, create: QueueDeclaration | None) -> Binding:
        return self._gateway.queues.bind(
            self._login, self.name, 1, self, owner=self._owner, create=create, is_metered=True
        )

    def started(self) -> None:
        ready, self._ready = self._ready, None
        if ready is not None:
            self._gateway.reach_sites(ready)

    def epoch_changed(self, epoch: int) -> None:
        pass

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        raise AssertionError("a consumer without room was sent messages")

    def ended(self, problem: Problem) -> None:
        self._fail(problem)
