"""Takes each message through a rule's steps, in order, while a worker is the active consumer.

When the epoch ends, everything that it holds is dropped, because the site delivers the unfinished
messages again.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from traceback import extract_tb

import structlog

from meshmq.envelope import Stamp
from meshmq.errors import InvalidInput, quoted
from meshmq.templates.bodies import unusable
from meshmq.templates.events import Event
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.rules.budgets import Budgets, Share
from meshmq_node.rules.odata_pages import Pages
from meshmq_node.rules.outcome_reporter import OutcomeReporter
from meshmq_node.rules.pipeline import BYTES_PER_STEP, Pipeline
from meshmq_node.rules.plans import Plan
from meshmq_node.rules.republisher import Republisher
from meshmq_node.rules.requests import OpenPool, Reply, Request
from meshmq_node.rules.retries import IN_FLIGHT_MAX, PendingRequest, RetryQueue
from meshmq_node.rules.webhook_sender import HELD_BYTES_MAX, WebhookSender
from meshmq_node.statemachine.rules.commands import EVENT_FILTERED, PAYLOAD_FILTERED
from meshmq_node.statemachine.rules.parts import Receiver

log = structlog.get_logger()

_ARRIVED_BYTES_MAX = 2**20
_FETCHED_BYTES_MAX = 32 * 2**20
_ENVELOPE_OVERHEAD_BYTES = 48
_EFFORT_MAX = 10_000  # The work of one call to `step`, in expression steps: about 10 ms.
_MESSAGE_EFFORT = 8
_NO_RECORD = 404, 410


@dataclass(slots=True)
class _Fetch:
    """The lookup for one event, which may take a request for each page of the answer."""

    sequence: int
    event: Event
    request: Request
    pages: Pages
    held_bytes: int = 0
    is_done: bool = False
    outcome: Reply | InvalidInput | None = None


class WorkerEpoch:
    def __init__(
        self,
        gateway: Gateway,
        status: NodeStatus,
        plan: Plan,
        login: Login,
        reporter: OutcomeReporter,
        open_pool: OpenPool,
        budgets: Budgets,
        mark_due: Callable[[], None],
        on_answer: Callable[[bool], None],
    ) -> None:
        """Raises InvalidInput."""
        clock, rule = status.clock, plan.rule
        pipeline = Pipeline(plan, status.me.site, gateway.body_bytes_max)
        rights = gateway.access.rights(login)
        self._gateway = gateway
        self._clock = clock
        self._client = login.client
        self._pipeline = pipeline
        self._reporter = reporter
        # A rule that consumes an existing queue needs no check for each message, because the right
        # to use a queue covers all that it holds.
        self._may_read = None if rights.is_unlimited or rule.queue else rights.may_read
        self._arrived: deque[tuple[Stamp, list[bytes], int]] = deque()
        self._arrivals = Share(budgets.arrivals, login.tenant, _ARRIVED_BYTES_MAX)
        self._offset = 0  # How many messages of the first run in `_arrived` have been started.
        self._fetches: deque[_Fetch] = deque()
        self._records = Share(budgets.lookups, login.tenant, _FETCHED_BYTES_MAX)
        self._shares = [self._arrivals, self._records]
        self._retry_queues: list[RetryQueue] = []

        def add_retry_queue(name: str, receiver: Receiver) -> RetryQueue:
            connections = open_pool(receiver.in_rule(of_operator=login.is_operator))
            self._retry_queues.append(
                RetryQueue(name, receiver, connections, reporter, clock, mark_due)
            )
            return self._retry_queues[-1]

        self._lookups = (
            rule.lookup and plan.source and add_retry_queue(rule.lookup.receiver, plan.source)
        )
        self._output: WebhookSender | Republisher
        if rule.receiver and plan.receiver:
            posts = add_retry_queue(rule.receiver, plan.receiver)
            self._shares.append(share := Share(budgets.posts, login.tenant, HELD_BYTES_MAX))
            self._output = WebhookSender(plan, pipeline, posts, reporter, clock, share)
        else:
            self._output = Republisher(gateway, status, login, pipeline, reporter, on_answer)

    @property
    def has_room(self) -> bool:
        return self._arrivals.has_room

    def take(self, stamp: Stamp, envelopes: list[bytes], sequence: int) -> None:
        self._arrived.append((stamp, envelopes, sequence))
        self._arrivals.add(_size(envelopes))

    def close(self) -> None:
        for retry_queue in self._retry_queues:
            retry_queue.close()
        for share in self._shares:
            share.close()

    def step(self) -> float:
        """Do the pending work. Returns when the epoch is next due, unless marked due sooner."""
        now, effort, had_room = self._clock.now, self._pipeline.effort, self.has_room
        for retry_queue in self._retry_queues:
            retry_queue.collect()
        effort.steps = 0
        while effort.steps < _EFFORT_MAX and self._can_continue():
            if self._fetches and self._fetches[0].is_done:
                self._fetched(self._fetches.popleft())
            else:
                room = IN_FLIGHT_MAX - len(self._fetches) if self._lookups else self._output.room
                self._begin(room)
        if self._lookups:
            self._lookups.dispatch()
        self._output.flush()
        self._reporter.flush()
        if self._can_continue() or self.has_room != had_room:
            return now
        # Nothing signals when the log, the disk or a budget has room again, so poll while messages
        # wait.
        poll_at = [now + 0.1] if self._arrived or self._fetches else []
        return min([self._output.due_at, *poll_at, *(each.due_at for each in self._retry_queues)])

    def _can_continue(self) -> bool:
        if self._gateway.is_full(self._client) or not self._output.room:
            return False
        if self._fetches and self._fetches[0].is_done:
            return True
        if self._lookups and not self._records.has_room:
            return False
        return bool(self._arrived) and len(self._fetches) < IN_FLIGHT_MAX

    def _begin(self, count: int) -> None:
        """Start up to `count` of the arrived messages, beginning with the event filter."""
        (stamp, envelopes, start), effort = self._arrived[0], self._pipeline.effort
        admits, may_read = self._pipeline.admits, self._may_read
        next_step = self._fetch if self._lookups else self._finish
        for offset in range(self._offset, min(self._offset + count, len(envelopes))):
            packed, sequence = envelopes[offset], start + offset
            event = Event(stamp, offset, packed)
            effort.renew()
            try:
                if may_read is not None and not may_read(event.topic()):
                    message = f"The rule's owner may not read {quoted(event.topic())}."
                    raise unusable("not-authorized", message)
                if admits(event):
                    next_step(sequence, event)
                else:
                    self._output.skip(sequence, EVENT_FILTERED)
            except Exception as error:
                self._dead_letter(sequence, error)
            effort.steps += _MESSAGE_EFFORT + len(packed) // BYTES_PER_STEP
            if effort.steps >= _EFFORT_MAX:
                break
        self._offset = offset + 1
        if self._offset == len(envelopes):
            self._arrived.popleft()
            self._arrivals.add(-_size(envelopes))
            self._offset = 0

    def _finish(self, sequence: int, event: Event) -> None:
        if self._pipeline.passes(event):
            self._output.send(sequence, event)
        else:
            self._output.skip(sequence, PAYLOAD_FILTERED)

    def _fetch(self, sequence: int, event: Event) -> None:
        request = self._pipeline.lookup(event)
        fetch = _Fetch(sequence, event, request, self._pipeline.pages(request))
        self._fetches.append(fetch)
        self._hold(fetch, len(event.packed))
        self._request_page(fetch, request)

    def _request_page(self, fetch: _Fetch, request: Request) -> None:
        def done(outcome: Reply | InvalidInput | None) -> None:
            fetch.is_done, fetch.outcome = True, outcome
            if isinstance(outcome, Reply):
                self._hold(fetch, len(outcome.body or b""))

        fetch.is_done, fetch.outcome = False, None
        if self._lookups:
            compose = partial(self._request_if_wanted, fetch.sequence, request)
            self._lookups.add(PendingRequest(compose, done, _NO_RECORD))

    def _hold(self, fetch: _Fetch, size: int) -> None:
        fetch.held_bytes += size
        self._records.add(size)

    def _request_if_wanted(self, sequence: int, request: Request) -> Request | None:
        return request if self._reporter.is_wanted(sequence) else None

    def _fetched(self, fetch: _Fetch) -> None:
        """Handle a page of the oldest lookup: request the next page, or finish the event.

        Only the oldest lookup follows its links, so a rule holds at most one answer whose later
        pages are being read.
        """
        self._pipeline.effort.renew()
        try:
            if isinstance(reply := fetch.outcome, InvalidInput):
                raise reply
            if reply is not None:
                self._pipeline.effort.steps += len(reply.body or b"") // BYTES_PER_STEP
                if url := fetch.pages.add(reply):
                    self._fetches.appendleft(fetch)
                    self._request_page(fetch, fetch.request._replace(url=url))
                    return
                self._pipeline.take_record(fetch.event, fetch.pages.answer)
                self._finish(fetch.sequence, fetch.event)
        except Exception as error:
            self._dead_letter(fetch.sequence, error)
        self._records.add(-fetch.held_bytes)

    def _dead_letter(self, sequence: int, error: Exception) -> None:
        """Dead-letter a message whose step raised an error, even an unexpected one.

        If the error propagated, the message would stop each node in turn, at every start.
        """
        if not isinstance(error, InvalidInput):
            # The error's text is left out, because it may quote the body or a secret.
            kind, place = type(error).__name__, extract_tb(error.__traceback__)[-1]
            where = f"{place.filename}:{place.lineno}"
            log.error("a rule failed", rule=self._reporter.claim.rule, error=kind, at=where)
            error = unusable("rule-failed", f"The rule met a fault in the broker ({kind}).")
        self._reporter.dead_letter(sequence, error)


def _size(envelopes: list[bytes]) -> int:
    return sum(map(len, envelopes)) + len(envelopes) * _ENVELOPE_OVERHEAD_BYTES
