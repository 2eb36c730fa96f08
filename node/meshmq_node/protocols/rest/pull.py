"""One pull: a consumer that gets one batch of messages, and lasts until they are settled."""

import asyncio
import os
import re
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from meshmq.envelope import Stamp, StampedRun
from meshmq.errors import MeshMQError, Problem, invalid, quoted
from meshmq.wire import MessageDisposition
from meshmq_node.delivery.binding import Binding
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.rest.waits import Wait
from meshmq_node.statemachine.apply.pull_tickets import SPENT
from meshmq_node.statemachine.commands import Redeem
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.transport import waiting

RECEIPT = re.compile(r"(?:r-)?([0-9a-z]{1,64})-([0-9]{1,18})-([0-9a-f]{24})(?:-([0-9]{1,18}))?")
REMOTE = "r-"  # Starts the receipt of a pull from a remote queue, which names a node of its home.
_MESSAGE_OVERHEAD_BYTES = 300
_PULL_BYTES = 2**20
_NO_ANSWER = Problem(
    "no-quorum",
    "The site did not take the pull in time. Every message stays in its queue.",
    "Try another node, or start the site's missing nodes.",
)


@dataclass(frozen=True, slots=True)
class PullOptions:
    queue: str
    count: int
    selector: str
    hold_s: float
    releases: bool = False  # If true, a message left unsettled does not count as a failure.


class Pulled(NamedTuple):
    stamp: Stamp
    envelope: bytes
    epoch: int
    sequence: int
    history: DeliveryHistory


def read_receipt(receipt: str, tenant: str, disposition: MessageDisposition) -> Redeem:
    """Raises InvalidInput."""
    if not (found := RECEIPT.fullmatch(receipt)):
        message = f"{quoted(receipt)} is not a receipt. Nothing was settled."
        raise invalid("receipt", message, "Use the MeshMQ-Receipt of a pull, not the message's id.")
    node, number, ticket, sequence = found.groups()
    which = None if sequence is None else int(sequence)
    return Redeem(tenant, node, int(number), bytes.fromhex(ticket), which, disposition)


class Pull:
    def __init__(
        self, gateway: Gateway, login: Login, options: PullOptions, wait: Wait, pulls: "set[Pull]"
    ) -> None:
        """Bind to the queue. The pull stays in `pulls` until it is over. Raises Refused."""
        self.is_over = False
        self._gateway, self._login, self._options, self._pulls = gateway, login, options, pulls
        self._wait: Wait = wait
        self._messages: list[Pulled] = []
        self._held_bytes = 0
        self._problem: Problem | None = None
        self._is_started = False
        self._expiry: asyncio.TimerHandle | None = None  # Set once its messages are taken.
        self._binding = self._bind()
        pulls.add(self)

    @property
    def has_room(self) -> bool:
        """A pull's batch is small, so once it has begun it is read whatever memory is left."""
        return bool(self._messages) or self._wait.throttle.has_memory

    @property
    def is_active(self) -> bool:
        """False while the pull stands by, because another consumer has the exclusive queue."""
        return self._binding.epoch != 0

    def _bind(self) -> Binding:
        options, ticket = self._options, os.urandom(12)
        return self._gateway.queues.bind(
            self._login,
            options.queue,
            options.count,
            self,
            selector=options.selector,
            ticket=ticket,
        )

    def receipt(self, message: Pulled | None = None) -> str:
        """Return the receipt for one message, or for the whole pull.

        A receipt names the consumer and its node, so that any node can settle it.
        """
        binding, node, number = self._binding, self._gateway.node_id, self._binding.number
        if binding.at_home is not None:
            node, number = REMOTE + binding.at_home.node, binding.at_home.number
        whole = f"{node}-{number}-{binding.ticket.hex()}"
        return whole if message is None else f"{whole}-{message.sequence}"

    async def start(self) -> None:
        """Wait until the consumer is bound. Raises MeshMQError."""
        if not await self._wait.until(self._has_started, waiting.ANSWER_S_MAX):
            raise MeshMQError(_NO_ANSWER)

    async def take(self, seconds: float) -> list[Pulled]:
        """Wait for the pull's messages, and start the hold timer. Raises MeshMQError."""
        if not await self._wait.until(self._is_filled, seconds):
            await self._finish_selecting()
            if not await self._wait.until(self._is_filled, 0):
                return []
        await self._wait.wait_for_scheduler(len(self._messages))
        if not await self._wait.until(self._is_filled, 0):
            return []
        messages = self._messages
        self._release_messages()
        self._expiry = asyncio.get_running_loop().call_later(self._options.hold_s, self.abandon)
        return messages

    async def _finish_selecting(self) -> None:
        """Finish applying the selector, so that even a short wait finds a queued message."""
        binding, gateway = self._binding, self._gateway
        if binding.selector and binding.epoch:
            await waiting.until(
                lambda: not gateway.queues.is_examining(binding), waiting.ANSWER_S_MAX
            )
            await waiting.callback(partial(gateway.flush, self._login))
        await self._wait.until(lambda: not self._binding.is_sending, waiting.ANSWER_S_MAX)

    def _has_started(self) -> bool:
        if self._problem is not None:
            raise MeshMQError(self._problem)
        return self._is_started

    def _is_filled(self) -> bool:
        return self._has_started() and bool(self._messages) and not self._binding.is_sending

    def abandon(self) -> None:
        """End the pull because of its client. Messages that it took and left count one failure."""
        if self._end():
            has_failed = self._expiry is not None and not self._options.releases
            self._gateway.queues.unbind(self._binding, seen=None if has_failed else [])

    def withdraw(self) -> None:
        """End the pull for the node's own reasons, so that no message counts a failure."""
        if self._end():
            self._gateway.queues.unbind(self._binding, seen=[])

    def _end(self) -> bool:
        was_open, self.is_over = not self.is_over, True
        self._pulls.discard(self)
        self._release_messages()
        self._wait.notify()
        if self._expiry is not None:
            self._expiry.cancel()
        return was_open

    def _release_messages(self) -> None:
        self._wait.throttle.output.add(-self._held_bytes)
        self._messages, self._held_bytes = [], 0

    def started(self) -> None:
        self._is_started = True
        self._wait.notify()

    def epoch_changed(self, epoch: int) -> None:
        self._release_messages()
        # The receipts are now void. The core is in the middle of a step, so unbind afterwards.
        if self._expiry is not None:
            asyncio.get_running_loop().call_soon(self.withdraw)

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        messages = [
            (stamp.skip(offset), packed)
            for stamp, envelopes in runs
            for offset, packed in enumerate(envelopes)
        ]
        size = sum(len(packed) + _MESSAGE_OVERHEAD_BYTES for _, packed in messages)
        if not self._messages and self._binding.is_sending:
            # Reserve memory for the rest of the batch, which is always accepted.
            size += _PULL_BYTES
        self._wait.throttle.output.add(size)
        self._held_bytes += size
        self._messages += (
            Pulled(stamp, packed, epoch, at, history)
            for at, (stamp, packed) in enumerate(messages, sequence)
        )
        self._wait.notify()

    def ended(self, problem: Problem) -> None:
        self._release_messages()
        if problem != SPENT:
            self._problem = problem
        elif self._expiry is None:  # The messages were deleted before the client saw them.
            self._binding = self._bind()
            return
        self._end()
