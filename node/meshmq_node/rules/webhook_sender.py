"""Gathers a rule's events into bundles, and posts them, in order for each URL."""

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
_LETTER_OVERHEAD_BYTES = 600
_SENT = bytes([SENT])

Post = dict[int, RenderedEvent]  # By sequence.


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
        self._errands = retry_queue
        self._reporter = reporter
        self._clock = clock
        self._gathered: Post = {}
        self._gathered_bytes = 0
        self._cut_at = inf
        self._lanes: dict[str, deque[Post]] = {}  # By URL. The first of each is under way.
        self._share = share

    @property
    def room(self) -> int:
        return self._rule.bundle_size + 100 if self._share.has_room else 0

    @property
    def due_at(self) -> float:
        return min(self._cut_at, self._errands.due_at)

    def skip(self, sequence: int, fate: int) -> None:
        self._reporter.finish(sequence, bytes([fate]))

    def send(self, sequence: int, event: Event) -> None:
        """Raises InvalidInput."""
        letter = self._pipeline.letter(event)
        size = len(letter.body) + 1
        if self._gathered_bytes + size >= BUNDLE_BYTES_MAX:
            self._cut()
        if not self._gathered:
            self._cut_at = self._clock.now + self._rule.bundle_wait_ms / 1000
        self._gathered[sequence] = letter
        self._gathered_bytes += size
        self._share.add(_cost(letter))
        if len(self._gathered) >= self._rule.bundle_size:
            self._cut()

    def flush(self) -> None:
        # With no room and nothing under way, a bundle has nothing to wait for.
        if self._cut_at <= self._clock.now or not (self.room or self._lanes):
            self._cut()
        self._errands.dispatch()

    def _cut(self) -> None:
        posts: dict[tuple[str, Headers, str], Post] = {}
        for sequence, letter in self._gathered.items():
            topic = letter.topic if self._rule.topic_template else ""
            posts.setdefault((letter.url, letter.headers, topic), {})[sequence] = letter
        self._gathered, self._gathered_bytes, self._cut_at = {}, 0, inf
        for (url, _, _), post in posts.items():
            lane = self._lanes.setdefault(url, deque())
            lane.append(post)
            if len(lane) == 1:
                self._start(url, post)

    def _start(self, url: str, post: Post) -> None:
        compose, done = partial(self._compose, url, post), partial(self._done, url, post)
        self._errands.add(PendingRequest(compose, done, can_split=lambda: len(post) > 1))

    def _compose(self, url: str, post: Post) -> Request | None:
        for sequence in [each for each in post if not self._reporter.is_wanted(each)]:
            self._share.add(-_cost(post.pop(sequence)))
        if not post:
            return None
        clock = self._clock
        count, request = self._bundler.take(list(post.values()), clock.now, clock.wall_ms)
        self._split(url, post, count)
        return request

    def _split(self, url: str, post: Post, count: int) -> None:
        """The post that is under way keeps its first events, and the rest go next."""
        if count < len(post):
            self._lanes[url].insert(1, {each: post.pop(each) for each in list(post)[count:]})

    def _done(self, url: str, post: Post, outcome: Reply | InvalidInput | None) -> None:
        if isinstance(outcome, Reply) and not outcome.is_success:
            if outcome.added_head_bytes:
                self._bundler.added_head_bytes = outcome.added_head_bytes
            else:
                self._bundler.record_refusal(outcome.status, list(post.values()), self._clock.now)
                self._split(url, post, len(post) // 2)
            self._start(url, post)
            return
        for sequence, letter in post.items():
            self._share.add(-_cost(letter))
            if isinstance(outcome, InvalidInput):
                self._reporter.dead_letter(sequence, outcome)
            else:
                self._reporter.finish(sequence, _SENT)
        lane = self._lanes[url]
        lane.popleft()
        if lane:
            self._start(url, lane[0])
        else:
            del self._lanes[url]


def _cost(letter: RenderedEvent) -> int:
    texts = letter.body, letter.url, *(value for _, value in letter.headers)
    return sum(map(len, texts)) + letter.own_header_bytes + _LETTER_OVERHEAD_BYTES
