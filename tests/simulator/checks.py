"""The promises that must hold in every run, judged from what clients saw and replicas applied."""

import zlib
from dataclasses import dataclass, field

from meshmq import envelope
from node.broker import image
from tests.simulator.events import Violation
from tests.simulator.host import EPOCH_MS
from tests.support.books import unaccounted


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
    epochs: set = field(default_factory=set)

    def __str__(self):
        return f"{self.site.name}/{self.name}"

    def takes(self, topic, origin):
        if topic == "orders/rare" and origin is self.kept_from:
            return False
        return self.subscription in ("orders/>", topic)


class Checks:
    def __init__(self, events):
        self.topics = {}
        self.fates = {}
        self.accepted = 0
        self.on_accepted = None  # For a fault that strikes at the worst moment.
        self.may_be_damaged = set()
        self._events = events
        self._heard = set()
        self._entries = {}
        self._states = {}

    def published(self, name, topic, origin):
        self.topics[name] = topic, origin

    def answered(self, name, fate, detail):
        self.fates[name] = fate, detail
        self._events.counts[f"messages {fate}"] += 1
        if fate == "refused" and detail not in ("queue-full", "disk-full", "not-sent"):
            raise Violation(f"{name} was refused with {detail}")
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
            if frame.redelivered:
                self._events.counts["redeliveries"] += 1
                continue
            if name in queue.first_deliveries:
                raise Violation(f"duplicate: {queue} delivered {name} again, unmarked")
            if place[0] <= queue.last_first_delivery.get(frame.epoch, -1):
                raise Violation(f"order: {queue} delivered {name} late")
            queue.first_deliveries.add(name)
            queue.last_first_delivery[frame.epoch] = place[0]

    def heard(self, listener, frame):
        for name in map(name_in, frame.envelopes):
            if (listener, name) in self._heard:
                raise Violation(f"duplicate: a subscriber was sent {name} twice")
            self._heard.add((listener, name))

    def acknowledging(self, queue, names):
        """Returns the newest epoch that any consumer had been told of by then."""
        queue.acknowledged.update(names)
        return max(queue.epochs)

    def settled(self, queue, epoch, newest_epoch, problem):
        if problem is not None:
            self._events.counts[f"acknowledgements answered {problem.code}"] += 1
        elif queue.access == "exclusive" and epoch < newest_epoch:
            raise Violation(f"ownership: {queue} took epoch {epoch} after {newest_epoch} began")

    def damage_found(self, host, damage):
        if host not in self.may_be_damaged:
            raise Violation(f"damage where no bit was flipped: {damage}")
        self._events.note("repairs begun", damage)

    def watch(self, host):
        """Compare each entry that a replica applies, and now and then its state, with others."""
        core, install = host.core, host.core.replica._on_installed

        def check(index, entry):
            self._agree(self._entries, host, index, zlib.crc32(entry), "entry")
            if index % 24 == 0:
                self.compare_state(host, index)

        def counted_install(snapshot):
            self._events.counts["snapshots installed"] += bool(snapshot.state)
            install(snapshot)

        core.on_applied, core.replica._on_installed = check, counted_install

    def compare_state(self, host, index):
        state = host.core.state
        needs, parts = image.capture(state)()
        self._agree(self._states, host, index, zlib.crc32(b"".join([needs, *parts])), "state")
        ahead_ms = state.now_ms - EPOCH_MS - self._events.now * 1000
        if ahead_ms > 1000 and host.site.outvotes_a_wrong_clock:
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
            last = {}
            for publisher, number in sorted(queue.stored, key=queue.stored.get):
                if self.fates[publisher, number][0] == "direct":
                    continue  # It has no number, so a node that was left behind may log it late.
                if number < last.get(publisher, -1):
                    raise Violation(
                        f"order: {queue} has {publisher} {number} after {last[publisher]}"
                    )
                last[publisher] = number
