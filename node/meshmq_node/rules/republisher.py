"""Republishes a rule's output.

One command both publishes the output and acknowledges its source messages, so that neither can
happen without the other.
"""

from collections.abc import Callable
from functools import partial
from math import inf

from meshmq.envelope import topic_of
from meshmq.errors import Problem, quoted
from meshmq.templates.bodies import unusable
from meshmq.templates.events import Event
from meshmq.topics import QUEUE_PREFIX
from meshmq.wire import Outcome
from meshmq_node.cluster import costs
from meshmq_node.cluster.costs import ENTRY_BYTES
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.rules.outcome_reporter import OutcomeReporter
from meshmq_node.rules.pipeline import Pipeline
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.rules.commands import SENT, RuleInput

WINDOW_MAX = 16_384

_RUN_MAX = 2048


class Republisher:
    due_at = inf

    def __init__(
        self,
        gateway: Gateway,
        status: NodeStatus,
        login: Login,
        pipeline: Pipeline,
        reporter: OutcomeReporter,
        on_answer: Callable[[bool], None],
    ) -> None:
        """`on_answer` is called for each command, with whether the site stored its messages."""
        self._gateway = gateway
        self._status = status
        self._login = login
        self._pipeline = pipeline
        self._reporter = reporter
        self._on_answer = on_answer
        self._rights = gateway.access.rights(login)
        self._tenant = status.state.tenants[login.tenant]
        self._start = self._bytes = self._cost_ns = self._unanswered = 0
        self._route: Route | None = None  # The route of the last message that was gathered.
        self._fates = bytearray()
        self._envelopes: list[bytes] = []
        # The window is how many messages may await the site's answer. A refusal ends the epoch and
        # wastes all that was sent, so each epoch starts with a window of one message.
        self._window = 1

    @property
    def room(self) -> int:
        if self._status.full_disk is not None:
            return 0
        return max(self._window - self._unanswered - len(self._envelopes), 0)

    def skip(self, sequence: int, fate: int) -> None:
        if sequence != self._start + len(self._fates) or len(self._fates) >= _RUN_MAX:
            self.flush()
            self._start = sequence
        self._fates.append(fate)

    def send(self, sequence: int, event: Event) -> None:
        """Raises InvalidInput."""
        packed = self._pipeline.republished(event)
        if not self._rights.is_unlimited or packed.startswith(b"#", 3):
            self._check(topic_of(packed))
        route = self._tenant.route(topic_of(packed).decode())
        if problem := costs.refusal(route, packed):
            raise unusable("too-large", problem.message)
        cost_ns, first_ns = costs.message_ns(route, packed), costs.run_ns(route)
        is_new_run = route is not self._route
        total_ns = self._cost_ns + cost_ns + first_ns * is_new_run
        if self._bytes + len(packed) > ENTRY_BYTES or total_ns > costs.entry_ns_max(first_ns):
            self.flush()
        self.skip(sequence, SENT)
        self._envelopes.append(packed)
        self._bytes += len(packed)
        self._cost_ns += cost_ns + (0 if route is self._route else first_ns)
        self._route = route

    def _check(self, topic: bytes) -> None:
        if not self._rights.may_publish(text := topic.decode()):
            raise unusable("not-authorized", f"The rule's owner may not publish to {quoted(text)}.")
        if text.startswith(QUEUE_PREFIX) and (problem := self._tenant.route(text).problem):
            raise unusable("bad-topic", problem.message)

    def flush(self) -> None:
        if envelopes := self._envelopes:
            source = RuleInput(self._reporter.claim, self._start, bytes(self._fates))
            self._unanswered += len(envelopes)
            self._gateway.publishers.republish(
                self._login, envelopes, source, partial(self._done, len(envelopes)), self._cost_ns
            )
        elif self._fates:
            self._reporter.finish(self._start, self._fates)
        self._fates, self._envelopes, self._bytes, self._cost_ns = bytearray(), [], 0, 0
        self._route = None

    def _done(self, count: int, outcomes: list[Outcome] | Problem) -> None:
        self._unanswered -= count
        self._window = min(self._window * 4, WINDOW_MAX)
        if not isinstance(outcomes, Problem):  # A Problem means that the epoch had already ended.
            self._on_answer(outcomes[-1].problem is None)
