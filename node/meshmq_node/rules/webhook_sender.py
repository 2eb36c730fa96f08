"""Gathers a rule's events into bundles and posts them, keeping their order for each URL."""

from collections import deque
from functools import partial
from math import inf

from meshmq.errors import InvalidInput
from meshmq.templates.events import Event
from meshmq_node.base.context import Clock
from meshmq_node.rules.budgets import Share
from meshmq_node.rules.bundles import BUNDLE_BYTES_MAX, Bundler
from meshmq_node.rules.outcome_reporter import OutcomeReporter
from meshmq_node.rules.pipeline import Pipeline, RenderedEvent
from meshmq_node.rules.plans import Plan
from meshmq_node.rules.request_templates import Headers
from meshmq_node.rules.requests import Reply, Request
from meshmq_node.rules.retries import PendingRequest, RetryQueue
from meshmq_node.statemachine.rules.commands import SENT

HELD_BYTES_MAX = 8 * 2**20
_EVENT_OVERHEAD_BYTES = 600
_SENT = bytes([SENT])

Bundle = dict[int, RenderedEvent]  # The events of one request, by sequence number.


class WebhookSender:
    def __init__(
        self,
        plan: Plan,
        pipeline: Pipeline,
        retry_queue: RetryQueue,
        reporter: OutcomeReporter,
        clock: Clock,
        share: Share,
    ) -> None:
        self._rule = plan.rule
        self._bundler = Bundler(plan.receiver.method if plan.receiver else "POST")
        self._pipeline = pipeline
        self._retry_queue = retry_queue
        self._reporter = reporter
        self._clock = clock
        self._gathered: Bundle = {}
        self._gathered_bytes = 0
        self._cut_at = inf
        # The bundles that wait for each URL. Only the first of each is being sent.
        self._bundles_by_url: dict[str, deque[Bundle]] = {}
        self._share = share

    @property
    def room(self) -> int:
        return self._rule.bundle_size + 100 if self._share.has_room else 0

    @property
    def due_at(self) -> float:
        return min(self._cut_at, self._retry_queue.due_at)

    def skip(self, sequence: int, fate: int) -> None:
        self._reporter.finish(sequence, bytes([fate]))

    def send(self, sequence: int, event: Event) -> None:
        """Raises InvalidInput."""
        rendered = self._pipeline.render(event)
        size = len(rendered.body) + 1
        if self._gathered_bytes + size >= BUNDLE_BYTES_MAX:
            self._cut()
        if not self._gathered:
            self._cut_at = self._clock.now + self._rule.bundle_wait_ms / 1000
        self._gathered[sequence] = rendered
        self._gathered_bytes += size
        self._share.add(_held_bytes(rendered))
        if len(self._gathered) >= self._rule.bundle_size:
            self._cut()

    def flush(self) -> None:
        # With no room for more events and no request in flight, the bundle cannot grow, so there is
        # no reason to wait.
        if self._cut_at <= self._clock.now or not (self.room or self._bundles_by_url):
            self._cut()
        self._retry_queue.dispatch()

    def _cut(self) -> None:
        """Turn the gathered events into bundles, one for each URL, set of headers and topic."""
        bundles: dict[tuple[str, Headers, str], Bundle] = {}
        for sequence, rendered in self._gathered.items():
            topic = rendered.topic if self._rule.topic_template else ""
            bundles.setdefault((rendered.url, rendered.headers, topic), {})[sequence] = rendered
        self._gathered, self._gathered_bytes, self._cut_at = {}, 0, inf
        for (url, _, _), bundle in bundles.items():
            waiting = self._bundles_by_url.setdefault(url, deque())
            waiting.append(bundle)
            if len(waiting) == 1:
                self._start(url, bundle)

    def _start(self, url: str, bundle: Bundle) -> None:
        compose, done = partial(self._compose, url, bundle), partial(self._done, url, bundle)
        self._retry_queue.add(PendingRequest(compose, done, can_split=lambda: len(bundle) > 1))

    def _compose(self, url: str, bundle: Bundle) -> Request | None:
        for sequence in [each for each in bundle if not self._reporter.is_wanted(each)]:
            self._share.add(-_held_bytes(bundle.pop(sequence)))
        if not bundle:
            return None
        clock = self._clock
        count, request = self._bundler.take(list(bundle.values()), clock.now, clock.wall_ms)
        self._split(url, bundle, count)
        return request

    def _split(self, url: str, bundle: Bundle, count: int) -> None:
        """Keep the first `count` events in the current bundle, and queue the rest right after."""
        if count < len(bundle):
            rest = {each: bundle.pop(each) for each in list(bundle)[count:]}
            self._bundles_by_url[url].insert(1, rest)

    def _done(self, url: str, bundle: Bundle, outcome: Reply | InvalidInput | None) -> None:
        if isinstance(outcome, Reply) and not outcome.is_success:
            if outcome.added_head_bytes:
                self._bundler.added_head_bytes = outcome.added_head_bytes
            else:
                self._bundler.record_refusal(outcome.status, list(bundle.values()), self._clock.now)
                self._split(url, bundle, len(bundle) // 2)
            self._start(url, bundle)
            return
        for sequence, rendered in bundle.items():
            self._share.add(-_held_bytes(rendered))
            if isinstance(outcome, InvalidInput):
                self._reporter.dead_letter(sequence, outcome)
            else:
                self._reporter.finish(sequence, _SENT)
        waiting = self._bundles_by_url[url]
        waiting.popleft()
        if waiting:
            self._start(url, waiting[0])
        else:
            del self._bundles_by_url[url]


def _held_bytes(rendered: RenderedEvent) -> int:
    texts = rendered.body, rendered.url, *(value for _, value in rendered.headers)
    return sum(map(len, texts)) + rendered.own_header_bytes + _EVENT_OVERHEAD_BYTES
