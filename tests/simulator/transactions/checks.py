"""The invariants of transactions. Each of their messages also gets the checks that any other does.

A transaction has *applied* if its client was told so, or if anybody saw one of its messages.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from meshmq.envelope import SALVAGED_PROPERTY
from meshmq.errors import Problem
from tests.simulator.checks import Checks, Queue, check_refusal, name_in
from tests.simulator.events import Violation

TENANT = "shop"
ORDER, EXTRA = "in/order", "in/extra"
INVOICE, NOTE, RARE = "out/invoice", "out/note", "out/rare"
FORBIDDEN, UNMATCHED = "secret/plan", "out/unmatched"
RARE_MAX = 2
_SALVAGED = SALVAGED_PROPERTY.encode()


class TopicsQueue(Queue):
    """A queue whose subscription is a tuple of whole topics."""

    def takes(self, topic, origin):
        return topic in self.subscription


class Taken(NamedTuple):
    """One delivery to a worker."""

    queue: Queue
    epoch: int
    sequence: int
    name: tuple


@dataclass(eq=False)
class Attempt:
    """One transaction, as its client made it."""

    topics: dict  # By each message's name.
    taken: list = field(default_factory=list)
    flaw: str | None = None  # The code of a refusal that it was made to deserve.
    fate: str = "open"  # Later "sent", and then "accepted", "refused", "unknown" or "rolled back".

    def __str__(self):
        return f"the transaction of {list(self.topics)} for {[each.name for each in self.taken]}"


class TransactionChecks(Checks):
    def __init__(self, world):
        super().__init__(world.events)
        self._usual, self._network = world.checks, world.network
        self._attempts = []
        self._attempt_with = {}  # By message.
        self._seen = set()
        self._salvaged = set()

    @property
    def may_fork(self):
        return self._usual.forked is not None

    def _is_outdated(self, host):
        """Whether a node may be of an old region that goes on beside its promoted standby."""
        return self.may_fork and (not host.core or host.core.me.incarnation == self._usual.forked)

    def may_not_know(self, site, name, reason):
        """A new generation doubts what it is sent again, and salvage takes over some answers."""
        return self._network.has_lost_a_site

    def is_in_doubt(self, name):
        return self.may_fork

    def begun(self, attempt, origin):
        self._attempts.append(attempt)
        for name, topic in attempt.topics.items():
            self._attempt_with[name] = attempt
            self.published(name, topic, origin)

    def rolled_back(self, attempt):
        self._end(attempt, "rolled back")
        self.fates |= dict.fromkeys(attempt.topics, ("refused", "rolled back"))

    def committed(self, attempt, result, host):
        """`result` is the receipts, or the problem, that a commit was answered with."""
        if isinstance(result, Problem):
            # An old region cannot tell that the standby has the commit from an earlier sending.
            is_unknown = result.code == "outcome-unknown" or (host and self._is_outdated(host))
            self._end(attempt, "unknown" if is_unknown else "refused")
            self._events.counts[f"transactions answered {result.code}"] += 1
            details = [result.code] * len(attempt.topics)
        elif attempt.flaw is not None:
            raise Violation(f"invention: {attempt} was accepted, and deserved {attempt.flaw}")
        else:
            self._end(attempt, "accepted")
            details = [receipt.id for receipt in result]
        for name, detail in zip(attempt.topics, details, strict=True):
            self.fates[name] = attempt.fate, detail

    def _end(self, attempt, fate):
        attempt.fate = fate
        self._events.note(f"transactions {fate}", *list(attempt.topics)[:1], len(attempt.taken))

    def check_cause(self, attempt, code, origin, *, has_lost_an_epoch):
        if code != attempt.flaw and not (code == "stale-consumer-epoch" and has_lost_an_epoch):
            check_refusal(attempt, code, origin, may_be_full=RARE in attempt.topics.values())

    def activated(self, queue, epoch):
        # The standby may inherit a Bind that the old region replaced, and ends its epoch at once.
        if not (self.may_fork and epoch in queue.epochs):
            super().activated(queue, epoch)

    def delivered(self, queue, frame):
        self._see(queue, frame)
        self._salvaged.update(name_in(each) for each in frame.envelopes if _SALVAGED in each)
        if not self.may_fork:
            super().delivered(queue, frame)

    def heard(self, listener, frame):
        self._see("a subscriber", frame)
        super().heard(listener, frame)

    def _see(self, who, frame):
        for name in map(name_in, frame.envelopes):
            attempt = self._attempt_with[name]
            if attempt.fate in ("open", "rolled back") or attempt.flaw is not None:
                raise Violation(f"invention: {who} was sent {name}, which was never committed")
            self._seen.add(name)

    def settled(self, queue, epoch, newest_epoch, problem, names=()):
        # An old region in async goes on until it hears the news.
        super().settled(queue, epoch, epoch if self.may_fork else newest_epoch, problem, names)

    def check_order(self, place, names):
        """Salvage brings a commit that had no answer after those that were accepted meanwhile."""
        late = {name for name in self._salvaged if self.fates[name][0] == "unknown"}
        super().check_order(place, [name for name in names if name not in late])

    def finish_transactions(self, inputs, outputs):
        """The first input has one order. The first output takes all that the workers publish."""
        applied = [each for each in self._attempts if self._has_applied(each)]
        self._check_takers(inputs, applied)
        if self.may_fork:
            self._check_salvage(applied, outputs)
            return
        for attempt in applied:
            self._check_whole(attempt, [*inputs, *outputs])
        self.finish([*inputs, *outputs])
        self._check_work_order(inputs[0], outputs[0], applied)

    def _has_applied(self, attempt):
        is_seen = not self._seen.isdisjoint(attempt.topics)
        if is_seen and attempt.fate == "refused":
            raise Violation(f"invention: {attempt} was refused, yet its messages were delivered")
        return is_seen or attempt.fate == "accepted"

    def _check_whole(self, attempt, queues):
        for name in attempt.topics:
            for queue in queues:
                if queue.takes(*self.topics[name]) and name not in queue.acknowledged:
                    raise Violation(f"half commit: {attempt} applied, and {queue} lacks {name}")

    def _check_takers(self, inputs, applied):
        """Every input has left its queue, which exactly one transaction must have brought about."""
        takers = defaultdict(list)
        for attempt in applied:
            for each in attempt.taken:
                takers[each.name].append(attempt)
        # Nothing shows whether a transaction applied, if it has no messages and had no answer.
        unknown = [each for each in self._attempts if each.fate == "unknown" and not each.topics]
        excused = {each.name for attempt in unknown for each in attempt.taken}
        for name in (name for attempt in applied for name in attempt.topics):
            if len(takers[name]) > 1 and not self.may_fork:
                raise Violation(f"half commit: {name} was worked on twice, in {takers[name][1]}")
            is_input = any(queue.takes(*self.topics[name]) for queue in inputs)
            if is_input and not takers[name] and name not in excused:
                raise Violation(f"half commit: {name} is gone, and no transaction applied with it")

    def _check_work_order(self, source, target, applied):
        worked = [each for each in applied if each.taken and each.topics]
        worked.sort(key=lambda attempt: target.stored[next(iter(attempt.topics))])
        taken = [each for attempt in worked for each in attempt.taken if each.queue is source]
        for earlier, later in pairwise(taken):
            if later.sequence < earlier.sequence:
                raise Violation(f"order: {earlier.name} was worked on before {later.name}")

    def _check_salvage(self, applied, outputs):
        """Past a fork, work may be done twice and out of order, but none of it is lost.

        The replay log misses what the old region's consumers had acknowledged. What the standby
        inherited uncommitted may miss other sites.
        """
        home = outputs[0].site
        for attempt in applied:
            owed = [each for each in outputs if attempt.fate == "accepted" or each.site is home]
            self._check_whole(attempt, [each for each in owed if each.name != "replayed"])
        self._events.counts["transactions checked across a fork"] += len(applied)
