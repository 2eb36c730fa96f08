"""The invariants of every run, checked against what clients saw and what replicas applied."""

import zlib
from collections import Counter
from dataclasses import dataclass, field

from meshmq import envelope, wire
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.simulator.events import Violation
from tests.simulator.host import EPOCH_MS
from tests.simulator.node_loss import NodeLosses
from tests.support.invariants import unaccounted


def body_of(name, size):
    label = f"{name[0]} {name[1]} {size} ".encode()
    return label + (label * (size // len(label) + 1))[:size]


def name_in(packed):
    body = packed[envelope.body_start(packed) :]
    publisher, number, size, _ = body.split(b" ", 3)
    name = publisher.decode(), int(number)
    if body != body_of(name, int(size)):
        raise Violation(f"the body of {name} was changed")
    return name


@dataclass(eq=False)
class Queue:
    site: object
    name: str
    subscription: str
    access: str = "exclusive"
    max_messages: int | None = None
    kept_from: object = None  # A site whose export list keeps its rare orders from this queue.
    stored: dict = field(default_factory=dict)  # Each message's sequence and id.
    first_deliveries: set = field(default_factory=set)
    last_first_delivery: dict = field(default_factory=dict)  # The sequence, by epoch.
    acknowledged: set = field(default_factory=set)
    # Counts those that were not refused.
    acknowledgements: Counter = field(default_factory=Counter)
    confirmed: dict = field(default_factory=dict)  # The epoch in which each was acknowledged.
    epochs: set = field(default_factory=set)

    def __str__(self):
        return f"{self.site.name}/{self.name}"

    def takes(self, topic, origin):
        if topic == "orders/rare" and origin is self.kept_from:
            return False
        return self.subscription in ("orders/>", topic)


def check_refusal(name, code, origin, *, may_be_full):
    """A refusal needs a cause at the publisher's own site, as other sites never refuse."""
    # A client says "not-sent" by itself, and its publisher checks that it waited long enough.
    causes = {"queue-full": may_be_full, "disk-full": origin.has_had_full_disk, "not-sent": True}
    causes[wire.NO_STANDBY_CODE] = origin.has_had_standby
    if not causes.get(code):
        raise Violation(f"{name} was refused with {code}, for no cause")


class Checks:
    forked = None  # The incarnation whose log an operator has let fork.

    def __init__(self, events):
        self.topics = {}
        self.fates = {}
        self.accepted = 0
        self.on_accepted = None  # A fault sets this, to strike just after a message is accepted.
        self.may_be_damaged = set()
        self.limited = []  # The queues that may be full.
        self.connections = {}  # By message: its publisher's connection when it was answered.
        self.sent_after_faults = set()
        # These callbacks get the host, the index, the entry and its batch. Each is called once for
        # each entry of a site, just after the first node has applied that entry.
        self.on_new_entry = []
        self._events = events
        self._node_losses = NodeLosses(events)
        self._heard = set()
        self._last_indexes = Counter()
        self._entries = {}
        self._states = {}

    def published(self, name, topic, origin):
        self.topics[name] = topic, origin

    def answered(self, name, fate, detail):
        self.fates[name] = fate, detail
        self._events.counts[f"messages {fate}"] += 1
        if fate == "refused":
            topic, origin = self.topics[name]
            may_be_full = any(q.site is origin and q.takes(topic, origin) for q in self.limited)
            check_refusal(name, detail, origin, may_be_full=may_be_full)
        if fate == "accepted":
            self.accepted += 1
            if self.on_accepted is not None:
                strike, self.on_accepted = self.on_accepted, None
                self._events.after(0, strike)

    def activated(self, queue, epoch):
        if epoch in queue.epochs:
            raise Violation(f"ownership: {queue} gave out epoch {epoch} twice")
        if epoch:
            queue.epochs.add(epoch)

    def delivered(self, queue, frame):
        for offset, packed in enumerate(frame.envelopes):
            name, stamp = name_in(packed), frame.stamp
            message_id = envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal + offset)
            place = frame.sequence + offset, message_id
            if queue.stored.setdefault(name, place) != place:
                raise Violation(
                    f"duplicate: {queue} stored {name} as {queue.stored[name]} and {place}"
                )
            # A replaced consumer's node may still be sending what it was given in an earlier epoch.
            # The epochs of a shared queue overlap, so there only the same one proves a repeat.
            settled_in = queue.confirmed.get(name)
            if settled_in == frame.epoch or (
                queue.access == "exclusive" and settled_in is not None and settled_in < frame.epoch
            ):
                raise Violation(f"duplicate: {queue} delivered {name} after its acknowledgement")
            if frame.redelivered:
                # A redelivery may be the first that any client sees of the message, if a broken
                # connection lost the earlier delivery. Its order is not checked, because it follows
                # whatever was sent before the message was requeued.
                self._events.counts["redeliveries"] += 1
                continue
            if name in queue.first_deliveries:
                raise Violation(f"duplicate: {queue} delivered {name} again, unmarked")
            if place[0] <= queue.last_first_delivery.get(frame.epoch, -1):
                raise Violation(f"order: {queue} delivered {name} late")
            queue.first_deliveries.add(name)
            queue.last_first_delivery[frame.epoch] = place[0]

    def heard(self, listener, frame):
        """No order is promised, since a route may change under a message."""
        for name in map(name_in, frame.envelopes):
            if (listener, name) in self._heard and not self.is_in_doubt(name):
                raise Violation(f"duplicate: a subscriber was sent {name} twice")
            self._heard.add((listener, name))

    def is_in_doubt(self, name):
        """Whether two generations of a site may each have dealt with the message."""
        return False

    def may_not_know(self, site, name, reason):
        """Whether a site has cause to answer a resend with "outcome unknown"."""
        return False

    def has_heard(self, listener, name):
        return (listener, name) in self._heard

    def acknowledging(self, queue, names):
        """Returns the newest epoch that any consumer had been told of by then."""
        # An acknowledgement whose answer is lost may have been applied, so it counts unless it is
        # refused.
        queue.acknowledged.update(names)
        queue.acknowledgements.update(names)
        return max(queue.epochs)

    def settled(self, queue, epoch, newest_epoch, problem, names=()):
        if problem is None:
            # A shared queue has an epoch for each consumer, and each consumer checks its own.
            if queue.access == "exclusive" and epoch < newest_epoch:
                raise Violation(f"ownership: {queue} took epoch {epoch} after {newest_epoch} began")
            queue.confirmed.update(dict.fromkeys(names, epoch))
            return
        self._events.counts[f"acknowledgements answered {problem.code}"] += 1
        if problem.code == "stale-consumer-epoch":
            queue.acknowledgements.subtract(names)
            queue.acknowledged -= {name for name in names if not queue.acknowledgements[name]}
        elif problem.code != "outcome-unknown":  # A node that takes a snapshot cannot know.
            raise Violation(f"{queue} answered an acknowledgement with {problem}")

    def damage_found(self, host, damage):
        # A host stays in the set, as it finds the same damage again if its repair is interrupted.
        if host not in self.may_be_damaged:
            raise Violation(f"damage where no bit was flipped: {damage}")
        self._events.note("repairs begun", damage)

    def watch(self, host):
        """Compare each entry that a replica applies, and now and then its state, with others."""
        core, install = host.core, host.core.replica._on_installed

        def check(index, entry):
            self._agree(self._entries, host, index, zlib.crc32(entry), "entry")
            if index > self._last_indexes[log := (host.site, core.state.incarnation)]:
                self._last_indexes[log] = index
                _, batch = open_entry(entry)
                self._node_losses.applied(host, index, batch)
                for watcher in self.on_new_entry:
                    watcher(host, index, entry, batch)
            if index % 24 == 0:
                self.compare_state(host, index)

        def counted_install(snapshot):
            self._events.counts["snapshots installed"] += bool(snapshot.state)
            install(snapshot)

        core.on_applied, core.replica._on_installed = check, counted_install
        self._node_losses.watch(host)

    def compare_state(self, host, index):
        state = host.core.state
        needs, parts = state_snapshot.capture(state)()
        self._agree(self._states, host, index, zlib.crc32(b"".join([needs, *parts])), "state")
        ahead_ms = state.now_ms - EPOCH_MS - self._events.now * 1000
        # A site that began as one node has had only that node's clock, so its time may be ahead,
        # but by no more than that clock was.
        allowed_ms = 0 if host.site.outvotes_a_wrong_clock else host.site.clock_lead_ms
        if ahead_ms > allowed_ms + 1000:
            raise Violation(f"one wrong clock put {host.site.name} {ahead_ms:.0f} ms ahead")
        for queue in state.queues():
            if unaccounted(queue):
                raise Violation(f"{host}: {queue.name} has messages that nobody holds or awaits")

    def _agree(self, table, host, index, digest, what):
        if table.setdefault((host.site.name, index), digest) != digest:
            raise Violation(f"agreement: {host} has another {what} at index {index}")

    def finish(self, queues):
        for queue in queues:
            for name, (fate, detail) in self.fates.items():
                if fate == "accepted" and queue.takes(*self.topics[name]):
                    if name not in queue.acknowledged:
                        raise Violation(f"loss: {name} was accepted, and left {queue} unconsumed")
                    if queue.stored[name][1] != detail:
                        raise Violation(f"duplicate: {name} has two ids in {queue}")
                elif name in queue.stored and (
                    fate == "refused" or not queue.takes(*self.topics[name])
                ):
                    raise Violation(f"invention: {name} was {fate} ({detail}), yet is in {queue}")
            self.check_order(queue, sorted(queue.stored, key=queue.stored.get))

    def check_order(self, place, names):
        """Persistent messages keep their publisher's order, and all keep their connection's.

        A direct message has no producer sequence, so a node that its publisher has already left may
        log it late.
        """
        last = {}
        for name in names:
            publisher, number = name
            lines = [] if self.fates[name][0] == "direct" else [publisher]
            lines += [self.connections[name]] if self.connections.get(name) else []
            for line in lines:
                if number < last.get(line, -1):
                    raise Violation(f"order: {place} has {publisher} {number} after {last[line]}")
                last[line] = number

    def check_unpromised(self, queues):
        """A direct message, or one whose outcome is unknown, is in all of its queues or in none.

        The exception is a queue that may be full, which may miss a direct message.
        """
        for name, (fate, _) in self.fates.items():
            if fate in ("direct", "unknown"):
                takers = [queue for queue in queues if queue.takes(*self.topics[name])]
                excused = self.limited if fate == "direct" else []
                if name in self.sent_after_faults or any(name in queue.stored for queue in takers):
                    for queue in takers:
                        if name not in queue.acknowledged and queue not in excused:
                            raise Violation(f"loss: {name} is {fate}, and {queue} lacks it")
        for _, name in self._heard:
            if self.fates[name][0] == "refused" and not self.is_in_doubt(name):
                raise Violation(f"invention: {name} was refused, yet a subscriber was sent it")
