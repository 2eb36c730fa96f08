"""A reference model of a queue as the manual describes it: one list, searched on every call."""

from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count
from math import inf


@dataclass(eq=False)
class Message:
    position: int
    topic: str
    key: str | None
    priority: int
    due_ms: int
    expiry_ms: float
    place: tuple = ()  # Its rank in the queue.
    turn: int | None = None  # Its rank among its key's messages, once it is due.
    is_parked: bool = False
    is_replayed: bool = False
    is_outdated: bool = False
    holder: int | None = None
    was_delivered: bool = False
    failures: int = 0
    interruptions: int = 0
    is_restored: bool = False  # Replayed in place of one that the replay took out.
    rest_ms: int = 0
    handed: int = 0


@dataclass(eq=False)
class Consumer:
    credit: int
    known: set | None  # With a selector, the messages that it is known to match.
    timed: Message | None = None
    timed_since_ms: int = 0


class Model:
    def __init__(self, settings, now_ms):
        self.settings = settings
        self.now_ms = now_ms
        self.messages = []
        self.dead = []  # Each one's position and reason.
        self.log = []
        self.consumers = {}  # In order of their claim to be active.
        self.to_replay = None
        self.displaced = []
        self.is_scanned = True
        self.cancelled = set()  # Positions.
        self.is_held_up = False
        self.last_acknowledged = ()  # The highest place.
        self._counter = count()
        self._replays = 0

    def publish(self, message):
        """Returns whether it is accepted."""
        settings = self.settings
        replaces = (
            message.due_ms <= self.now_ms and self.to_replay is None and self._newest(message)
        )
        is_full = len(self.messages) - bool(replaces) >= (settings.max_messages or inf)
        if message.topic != "other":
            if settings.publishing_paused or (is_full and settings.overflow == "refuse"):
                return False
            self.add(replace(message))
        if message.topic != "unlogged":
            self.log.append(message)
        return True

    def acknowledge(self, message):
        self.last_acknowledged = max(self.last_acknowledged, message.place)
        self.remove(message)

    def commit(self, acknowledged, published):
        """Returns whether the transaction is accepted, which a copy finds out by trying."""
        shared = {id(each): each for each in (self.settings, self._counter)}
        for model, messages in (deepcopy((self, acknowledged), shared), (self, acknowledged)):
            for message in messages:
                model.acknowledge(message)
            if not all(map(model.publish, published)):
                return False
        return True

    def add(self, message):
        message.place = self._replays, not message.is_replayed, next(self._counter)
        if self.settings.ttl_ms:
            ends_ms = max(message.due_ms, self.now_ms) + self.settings.ttl_ms
            message.expiry_ms = min(message.expiry_ms, ends_ms)
        self.messages = sorted([*self.messages, message], key=lambda each: each.place)
        if message.due_ms <= self.now_ms:
            self._admit(message, may_park=not message.is_replayed)

    def _admit(self, message, *, may_park):
        message.is_parked = may_park and self.to_replay is not None
        if message.is_parked:
            return
        if old := self._newest(message):
            old.is_outdated = True
            if old.holder is None:
                self.messages.remove(old)
        message.turn = next(self._counter)

    def _newest(self, message):
        mode = self.settings.last_value
        for each in self.messages:
            is_same = mode == "one" or (mode == "per-key" and each.key == message.key is not None)
            if is_same and each.turn is not None and not each.is_outdated:
                return each
        return None

    def remove(self, message, reason=None):
        self.messages.remove(message)
        self._release(message)
        self._dead_letter(message, reason)

    def delete(self, message):
        if message.turn is None and not message.is_parked:
            self.cancelled.add(message.position)
        self.remove(message)

    def _dead_letter(self, message, reason):
        if reason and self.settings.dead_letter_queue:
            self.dead.append((message.position, reason))

    def _release(self, message):
        consumer, message.holder = self.consumers.get(message.holder), None
        if consumer and consumer.timed is message:
            consumer.timed = None

    def requeue(self, message, *, is_failure, how=None, tended_ms=inf):
        """`how` a failure came about is "nack", "late" or "left"."""
        settings = self.settings
        self._release(message)
        message.failures += is_failure
        if message.is_outdated:
            self.remove(message)
        elif message.expiry_ms <= min(self.now_ms, tended_ms):
            self.remove(message, "expired")
        elif (
            is_failure
            and settings.max_redeliveries is not None
            and message.failures > settings.max_redeliveries
        ):
            self.remove(message, "max-redeliveries")
        elif is_failure:
            first_ms, count = settings.redelivery_delay_ms, message.failures
            if how == "left" or not first_ms:
                first_ms, count = 100, count - (5 if how == "left" else 2)
            if count > 0:
                delay_ms = min(first_ms * 2 ** (count - 1), settings.redelivery_delay_max_ms)
                message.rest_ms = self.now_ms + delay_ms
                self.is_held_up |= how != "nack"

    @property
    def has_total_order(self):
        return self.settings.access == "exclusive" and not self.settings.order_by_key

    def backing_off(self):
        return [each for each in self.messages if each.rest_ms > self.now_ms]

    def hand_over(self, number):
        """Call as a consumer is about to leave."""
        is_takeover = len(self.consumers) > 1 and number == next(iter(self.consumers))
        is_strict = self.is_held_up or self.settings.redelivery_delay_ms
        if is_takeover and self.has_total_order and not is_strict:
            for message in self.messages:
                message.rest_ms = 0

    def held_by(self, number):
        return [each for each in self.messages if each.holder == number]

    def purge(self):
        for message in self.messages[:]:
            self.remove(message)

    def start_replay(self, first, keep_existing):
        if not keep_existing:
            self.displaced += self.messages
            self.is_scanned = not self.displaced
            self.purge()
        self._replays += 1
        for message in self.messages:
            message.is_replayed = False
        wanted = [each for each in self.log[first:] if each.topic != "other"]
        self.to_replay = wanted
        if not self.log[first:]:
            self.end_replay()

    def record_scan(self):
        returning = {each.position for each in self.to_replay} - self.cancelled
        for message in self.displaced:
            self._dead_letter(message, message.position not in returning and "not-replayed")
        self.displaced = [each for each in self.displaced if each.position in returning]
        self.is_scanned = True

    def replay_next(self):
        if (logged := self.to_replay.pop(0)).position in self.cancelled:
            return
        left = [each for each in self.displaced if each.position != logged.position]
        is_restored, self.displaced = len(left) < len(self.displaced), left
        self.add(replace(logged, expiry_ms=inf, is_replayed=True, is_restored=is_restored))

    def end_replay(self):
        for message in self.displaced:
            self._dead_letter(message, "not-replayed")
        self.to_replay, self.displaced, self.is_scanned = None, [], True

    def cancel_replay(self):
        self.end_replay()
        for message in self.messages[:]:
            if message.is_replayed and message.holder is None:
                self.remove(message, message.is_restored and "not-replayed")

    def pass_time(self, before_ms):
        now_ms, timeout_ms = self.now_ms, self.settings.ack_timeout_ms
        for number, consumer in list(self.consumers.items()):
            if consumer.timed and consumer.timed_since_ms + timeout_ms <= now_ms:
                self.requeue(consumer.timed, is_failure=True, how="late", tended_ms=before_ms)
                for message in self.held_by(number):
                    message.interruptions += 1
                    self.requeue(message, is_failure=False, tended_ms=before_ms)
                self.consumers[number] = self.consumers.pop(number)
        for message in self.messages[:]:
            if message.expiry_ms <= now_ms and message.holder is None:
                self.remove(message, "expired")
        for message in self.messages[:]:
            if message.is_parked and self.to_replay is None:
                self._admit(message, may_park=False)
        scheduled = [each for each in self.messages if each.turn is None and not each.is_parked]
        for message in sorted(scheduled, key=lambda each: (each.due_ms, each.place[2])):
            if message.due_ms <= now_ms:
                self._admit(message, may_park=True)
        self.is_held_up &= bool(self.backing_off())

    def next_for(self, number):
        """The message that this consumer must be given next, if any."""
        settings, consumer = self.settings, self.consumers[number]
        is_exclusive = settings.access == "exclusive"
        kept = len(self.backing_off()) if self.has_total_order else 0
        if (
            settings.delivery_paused
            or len(self.held_by(number)) + kept >= consumer.credit
            or (is_exclusive and number != next(iter(self.consumers)))
            or (kept and (settings.redelivery_delay_ms or self.is_held_up))
            or (kept and self.last_acknowledged < self.backing_off()[0].place)
        ):
            return None
        ready = [each for each in self.messages if self._is_ready(each)]
        ready = [each for each in ready if consumer.known is None or each in consumer.known]
        return min(ready, key=lambda each: (-each.priority, each.place), default=None)

    def _is_ready(self, message):
        if message.turn is None or message.holder is not None or message.rest_ms > self.now_ms:
            return False
        return not (self.settings.order_by_key and message.key is not None) or not any(
            each.key == message.key and each.turn is not None and each.turn < message.turn
            for each in self.messages
        )

    def start_timers(self):
        for number, consumer in self.consumers.items() if self.settings.ack_timeout_ms else ():
            if consumer.timed is None and (held := self.held_by(number)):
                consumer.timed = min(held, key=lambda each: each.handed)
                consumer.timed_since_ms = self.now_ms

    def hand(self, message, number):
        message.holder, message.was_delivered, message.handed = number, True, next(self._counter)

    def drop_overflow(self):
        for message in self.messages[:] if self.settings.overflow == "drop-oldest" else ():
            live = [each for each in self.messages if not each.is_replayed]
            is_over = len(live) > (self.settings.max_messages or inf) and message in live
            is_newest = message is self.messages[-1] and not message.place[0] < self._replays
            if is_over and message.holder is None and not is_newest:
                self.remove(message)
