"""Clients that make transactions with the real producer, and misbehave in all the usual ways."""

from functools import partial
from itertools import count

from meshmq import envelope, wire
from meshmq.client.commit import Commit
from meshmq.client.producer import Producer
from meshmq.errors import Problem
from meshmq.spans import joined
from meshmq.wire import MessageDisposition
from meshmq_node.cluster.costs import TRANSACTION_ENTRY_BYTES
from tests.simulator.checks import body_of, name_in
from tests.simulator.clients import Client, Consumer, Subscriber
from tests.simulator.events import Violation
from tests.simulator.transactions.checks import (
    EXTRA,
    FORBIDDEN,
    INVOICE,
    NOTE,
    ORDER,
    RARE,
    RARE_MAX,
    TENANT,
    UNMATCHED,
    Attempt,
    Taken,
)

KEEPING_CHANCE = 0.2  # That a worker holds on to the first of the messages that it rolls back.
_LARGE_CHANCE = 0.015
_LARGE_SIZES = [0, 100, 5_000, 90_000, 300_000, 700_000]
LOST_ANSWER_CHANCE = 0.06
_DEATH_CHANCE = 0.04
ROLLBACK_CHANCE = 0.12
_FLAW_CHANCE = 0.1
# The messages that get a transaction refused, by the code that they earn it.
_FLAWS = {
    "not-authorized": [FORBIDDEN],
    "no-match": [UNMATCHED],
    "queue-full": [RARE] * (RARE_MAX + 1),
}


class Reader(Consumer):
    tenant = TENANT


class Listener(Subscriber):
    tenant = TENANT

    def takes(self, topic, origin):
        return not topic.startswith("orders/")  # Those are another tenant's.


class Transactor(Client):
    tenant = TENANT

    def __init__(self, workload, name):
        super().__init__(workload, workload.site, name)
        self._timeout = self._random.choice([2, 30, 30])
        self._lives = count()
        self._in_doubt = []  # The deliveries that were in commits with an unknown outcome.
        self._start_life()
        self._events.after(0, self._expire)

    def _start_life(self):
        self.producer, self._producer_id = Producer(10_000, 2**30), self._random.randbytes(16)
        self._author, self._numbers = f"{self.name}.{next(self._lives)}", count()
        self._lost_answers = {}  # By sequence.
        self._is_dying = False

    def _die(self):
        """End the process. Its successor knows nothing of what it had sent."""
        self._events.note("transactors that died", self.name)
        self._is_dying = True
        self.leave()
        self.producer.abandon("The process died")
        self._start_life()

    def _expire(self):
        self._events.after(0.3, self._expire)
        self.producer.expire(self._events.now, self._timeout)

    def _post(self, *frames):
        if self.socket is not None and self.socket.is_welcomed:
            self.socket.send(*frames)

    def _send(self):
        if self.socket is not None and self.socket.is_welcomed:
            self.socket.send(*self.producer.take_frames(10_000_000, self._events.now))

    def welcomed(self):
        self._send()

    def left(self):
        if self.producer.awaits_receipts and not self._is_dying:
            self._events.counts["commits resent through a new connection"] += 1
        self.producer.rewind()

    def receive(self, frame):
        if not isinstance(frame, wire.Receipts):
            return
        answers = {
            each.sequence + at: (each.problem, each.incarnation, each.index, each.ordinal + at)
            for each in frame.outcomes
            for at in range(each.count)
        }
        self._compare(answers)
        if self._random.random() < LOST_ANSWER_CHANCE:
            self._lost_answers |= answers
            self.leave()
            return
        for outcome in frame.outcomes:
            self.producer.answer(outcome, self._events.now)

    def _compare(self, answers):
        """Check a resend's answers against those that were lost with an earlier connection."""
        for sequence in (each for each in answers if each in self._lost_answers):
            first, again = self._lost_answers.pop(sequence), answers[sequence]
            codes = {problem.code for problem, *_ in (first, again) if problem}
            # A node refuses for want of a standby without the log, and only a first sending.
            if codes & {"outcome-unknown", wire.NO_STANDBY_CODE} or self._checks.may_fork:
                continue
            if first[0] != again[0] or (not codes and first != again):
                raise Violation(f"resend: {self._author} was told {first}, and then {again}")
            self._events.counts["resent commits' answers compared"] += 1

    def _begin(self, topics, taken=(), flaw=None):
        """Return a new attempt, and its commit."""
        random, sizes = self._random, [self._random.randint(0, 150) for _ in topics]
        if topics and random.random() < _LARGE_CHANCE:
            self._events.counts["transactions too large for one entry"] += 1
            while sum(sizes) <= TRANSACTION_ENTRY_BYTES:
                sizes.insert(random.randint(0, len(sizes)), random.choice(_LARGE_SIZES))
                topics = [*topics, topics[0]]
        if flaw is None and random.random() < _FLAW_CHANCE:
            flaw = random.choice(list(_FLAWS))
            at = random.randint(0, len(topics))
            topics = topics[:at] + _FLAWS[flaw] + topics[at:]
            sizes[at:at] = [9] * len(_FLAWS[flaw])
        attempt = Attempt({(self._author, next(self._numbers)): each for each in topics})
        attempt.taken, attempt.flaw = list(taken), flaw
        self._checks.begun(attempt, self._site)
        envelopes = [
            envelope.pack(topic.encode(), b"", body_of(name, size))
            for (name, topic), size in zip(attempt.topics.items(), sizes, strict=True)
        ]
        mandatory = [each == UNMATCHED or random.random() < 0.2 for each in topics]
        done = partial(self._answered, attempt, self._events.now)
        return attempt, Commit(envelopes, mandatory, self._ack_frames(attempt), done)

    def _commit(self, attempt, commit):
        attempt.fate = "sent"
        self.producer.add_commit(commit, self._events.now)
        self._send()
        if self._random.random() < _DEATH_CHANCE:
            self._events.after(self._random.uniform(0, 0.01), self._die)

    def _answered(self, attempt, since, result):
        code, checks = result.code if isinstance(result, Problem) else None, self._checks
        is_unknown = code == "outcome-unknown" and not checks.may_not_know(self._site, None, "")
        is_given_up = (is_unknown or code == "not-sent") and not self._is_dying
        if is_given_up and self._events.now - since < self._timeout:
            raise Violation(f"{attempt} was answered {result} before its time-out")
        # A worker may keep a message after an unknown outcome, though that commit did settle it.
        is_repeat = code == "already-settled" and any(e in self._in_doubt for e in attempt.taken)
        if code == "outcome-unknown":
            self._in_doubt = attempt.taken + self._in_doubt
        elif code is not None and not is_repeat:
            is_late = self._has_lost_an_epoch(attempt)
            checks.check_cause(attempt, code, self._site, has_lost_an_epoch=is_late)
        checks.committed(attempt, result, self.socket and self.socket.host)

    def _ack_frames(self, attempt):
        return []

    def _has_lost_an_epoch(self, attempt):
        return False


class Feeder(Transactor):
    """Gives the workers their input, in transactions that only publish, and several at a time."""

    def __init__(self, workload, name):
        super().__init__(workload, name)
        self.is_publishing = True
        self._events.after(0, self._burst)

    def _burst(self):
        self._events.after(self._random.uniform(0.05, 0.8), self._burst)
        if self.is_publishing and len(self.producer) < 20:
            self.burst()

    def burst(self):
        random = self._random
        for _ in range(random.randint(1, 3)):
            topics = random.choices([ORDER, EXTRA], [3, 1], k=random.randint(1, 5))
            attempt, commit = self._begin(topics)
            if random.random() < ROLLBACK_CHANCE:
                self._post(*commit.frames(commit.envelopes), wire.Rollback())
                self._checks.rolled_back(attempt)
            else:
                self._commit(attempt, commit)


class _Intake:
    """What a worker has been sent from one queue, and has not given back or acknowledged."""

    def __init__(self, stream):
        self.stream = stream
        self.enter(0)

    def enter(self, epoch):
        self.epoch = epoch
        self.kept = []  # Messages that it has looked at, and that a rewind leaves with it.
        self.unread = []
        self.rewinds = 0
        self.acknowledged = None  # The last message that a commit acknowledged.

    def take(self, most):
        if self.rewinds:
            return []
        taken, self.kept, self.unread = self.kept + self.unread[:most], [], self.unread[most:]
        return taken


class Worker(Transactor):
    """Works on one transaction at a time, as the Python client's user would.

    Unlike that client, it leaves every refusal to the node.
    """

    def __init__(self, workload, name):
        super().__init__(workload, name)
        self.is_busy = False
        self._intakes = {queue: _Intake(1 + at) for at, queue in enumerate(workload.inputs)}
        self._queues = {each.stream: queue for queue, each in self._intakes.items()}

    def welcomed(self):
        for stream, queue in self._queues.items():
            self.socket.send(wire.Consume(stream, queue.name, self._random.choice([3, 10, 1000])))
        super().welcomed()

    def left(self):
        for intake in self._intakes.values():
            intake.enter(0)
        super().left()

    def receive(self, frame):
        if isinstance(frame, wire.Activity | wire.Deliver | wire.Rewound):
            queue = self._queues[frame.stream]
            self._take_in(queue, self._intakes[queue], frame)
            self._events.after(0, self._work)
        elif isinstance(frame, wire.Done) and frame.problem is not None:
            raise Violation(f"{self.name} was turned away: {frame.problem}")
        else:
            super().receive(frame)

    def _take_in(self, queue, intake, frame):
        if isinstance(frame, wire.Activity):
            intake.enter(frame.epoch)
            self._checks.activated(queue, frame.epoch)
        elif isinstance(frame, wire.Deliver):
            self._checks.delivered(queue, frame)
            for sequence, packed in enumerate(frame.envelopes, frame.sequence):
                intake.unread.append(Taken(queue, frame.epoch, sequence, name_in(packed)))
        elif frame.epoch == intake.epoch:
            intake.rewinds -= 1
            if frame.is_taken_back:
                self._events.counts["messages taken back by a rewind"] += len(intake.unread)
                intake.unread = []

    def _work(self):
        random = self._random
        if self.is_busy:
            return
        intakes = self._intakes.values()
        if taken := [each for intake in intakes for each in intake.take(random.randint(1, 4))]:
            self.is_busy = True
            # A long pause outlasts a connection, or a queue's time-out for acknowledgements.
            pause_s = 0.5 if random.random() < 0.03 else random.uniform(0, 0.005)
            self._events.after(pause_s, self._transact, taken)

    def _transact(self, taken):
        random, topics, flaw = self._random, [], None
        if self.is_stalled:
            self._events.after(0.3, self._transact, taken)
            return
        if random.random() < 0.85:
            others = random.choices([INVOICE, NOTE, RARE], [5, 3, 2], k=random.randint(0, 3))
            topics = [INVOICE, *others]
        settled = self._intakes[taken[0].queue].acknowledged
        if settled is not None and random.random() < 0.03:
            taken, flaw = [*taken, settled], "already-settled"
        attempt, commit = self._begin(topics, taken, flaw)
        if random.random() < ROLLBACK_CHANCE:
            # The node holds this transaction for a while, so that faults meet open ones.
            self._post(*commit.frames(commit.envelopes))
            self._events.after(random.choice([0, 0.01, 0.1]), self._roll_back, attempt)
            return
        for each in taken:
            each.queue.acknowledged.add(each.name)
        self._commit(attempt, commit)

    def _ack_frames(self, attempt):
        sequences = {}
        for each in attempt.taken:
            sequences.setdefault((each.queue, each.epoch), []).append(each.sequence)
        return [
            wire.StageAcks(self._intakes[queue].stream, epoch, joined(sorted(listed)))
            for (queue, epoch), listed in sequences.items()
        ]

    def _has_lost_an_epoch(self, attempt):
        return any(each.epoch != self._intakes[each.queue].epoch for each in attempt.taken)

    def _roll_back(self, attempt):
        self._checks.rolled_back(attempt)
        if self._random.random() < 0.15:
            self._die()
        self._post(wire.Rollback())
        self._give_back(attempt, MessageDisposition.NACK)

    def _answered(self, attempt, since, result):
        super()._answered(attempt, since, result)
        if attempt.fate != "accepted":
            self._give_back(attempt, MessageDisposition.RELEASE)
            return
        for each in attempt.taken:
            each.queue.confirmed[each.name] = each.epoch
            if (intake := self._intakes[each.queue]).epoch == each.epoch:
                intake.acknowledged = each
        self._go_on()

    def _give_back(self, attempt, how):
        for queue, intake in self._intakes.items():
            held = [e for e in attempt.taken if e.queue is queue and e.epoch == intake.epoch]
            held = [each for each in held if each is not intake.acknowledged]
            if len(held) > 1 and self._random.random() < KEEPING_CHANCE:
                intake.kept = [held.pop(0)]
            if held:
                spans = joined(sorted(each.sequence for each in held))
                kept = joined([each.sequence for each in intake.kept])
                intake.rewinds += 1
                self._post(
                    wire.Settle(0, intake.stream, intake.epoch, how, spans),
                    wire.Rewind(intake.stream, intake.epoch, kept),
                )
        self._go_on()

    def _go_on(self):
        self.is_busy = False
        self._events.after(0, self._work)
