"""The rule workload: one rule republishes orders into a small queue, and one posts bundles."""

import json

from meshmq.templates.levels import Level
from meshmq_node.rules.requests import Reply
from meshmq_node.rules.supervisor import Supervisor
from meshmq_node.statemachine.commands import PutQueue
from meshmq_node.statemachine.rules.commands import PutPart
from meshmq_node.statemachine.rules.parts import Receiver, Rule, TopicTemplate
from meshmq_node.statemachine.settings import QueueChanges
from tests.simulator.checks import Queue
from tests.simulator.clients import Consumer
from tests.simulator.events import Violation

TENANT, USUAL = "default", "orders/usual"
DEPTHS_MAX = [12, None]


class RuleWorkload:
    def __init__(self, world):
        random = world.events.random
        self.site = random.choice([world.sites[0], *world.sites[:2]])
        self.posted = {}  # The ids that the receiver has taken, in the order that they first came.
        self._world = world
        self._queue = Queue(self.site, "shaped", "shaped/>", max_messages=random.choice(DEPTHS_MAX))

    def install(self, host):
        core = host.core
        parts = host.gateway, core.status, core.batcher, core.consumers
        core.step_rules = Supervisor(*parts, lambda receiver: UnreliableReceiver(self, host)).step

    def definitions(self):
        usual = {"subscriptions": ("orders/>",), "event_filter": f"@topic = '{USUAL}'"}
        bundled = {"output": "id", "bundle_size": 5, "bundle_wait_ms": 30}
        parts = [
            ("t", TopicTemplate(levels=(Level(text="shaped"), Level(level=2)))),
            ("r", Receiver(url="http://simulated", retry_delay_ms=10, retry_delay_max_ms=50)),
            ("shape", Rule(topic_template="t", **usual)),
            ("post", Rule(receiver="r", **usual, **bundled)),
        ]
        changes = QueueChanges("exclusive", ("shaped/>",), None, self._queue.max_messages)
        return [PutQueue(TENANT, "shaped", changes, True), *(PutPart(TENANT, *p) for p in parts)]

    def open(self):
        return [Consumer(self._world, self.site, "shaped0", self._queue)]

    def finish(self):
        """Check both rules' output. The consumer has checked that nothing was stored twice."""
        checks, stored = self._world.checks, self._queue.stored
        usual = {
            name: each for name, each in checks.fates.items() if checks.topics[name][0] == USUAL
        }
        accepted = {name: id_ for name, (fate, id_) in usual.items() if fate == "accepted"}
        # A direct message, or one whose outcome is unknown, is owed too if the site stored it.
        witness = next(queue for queue in self._world.queues if queue.site is self.site)
        owed = accepted | {name: id_ for name, (_, id_) in witness.stored.items() if name in usual}
        if lost := owed.keys() - self._queue.acknowledged:
            raise Violation(f"loss: the rule never republished {sorted(lost)[:5]}")
        if lost := [name for name, id_ in owed.items() if id_ not in self.posted]:
            raise Violation(f"loss: the rule never posted {lost[:5]}")
        if made_up := [name for name in stored if name not in owed]:
            raise Violation(f"invention: the rule republished {made_up[:5]}")
        checks.check_order("the rule's queue", sorted(owed, key=stored.get))
        # Only an event's first posting counts, as one whose answer was lost must be posted again.
        checks.check_order("the receiver", sorted(owed, key=lambda name: self.posted[owed[name]]))
        progress = self.site.leader.core.state.tenants[TENANT].rule_table.progress
        counted = tuple(each.published + each.posted for each in progress.values())
        if counted != (len(stored), len(self.posted)):
            raise Violation(f"counts: {counted}, for {len(stored)} and {len(self.posted)}")
        self._world.events.counts["messages republished once by a rule"] += len(stored)


class UnreliableReceiver:
    """A receiver that is slow, fails, and sometimes takes a request but loses its answer."""

    def __init__(self, rules, host):
        self._posted = rules.posted
        self._host = host
        self._is_closed = False

    def send(self, request, done):
        random = self._host.events.random
        status, is_taken = random.choices([(200, True), (500, False), (0, True)], [8, 1, 1])[0]
        for event in json.loads(request.body) if is_taken else ():
            self._posted.setdefault(event["id"], len(self._posted))
        self._host.later(random.choice([0.001, 0.01, 0.05]), self._answer, done, Reply(status))

    def close(self):
        self._is_closed = True

    def _answer(self, done, reply):
        if not self._is_closed:
            self._host.feed(done, reply)
